"""The original's calls of causal_conv1d on the addresses of contiguous tensors, on the current device."""

import torch

import treadle
from treadle.api_base import Addressed, Declaration, run

# By their numbers in cudnn.h.
_TYPES = {0: torch.float32, 2: torch.float16, 9: torch.bfloat16}
_ACTIVATIONS = {0: treadle.pointwise_mode.IDENTITY, 1: treadle.pointwise_mode.SWISH_FWD}


def causal_conv1d_forward(
    stream: int, x: int, weight: int, bias: int, out: int,
    batch: int, dim: int, seq_len: int, kernel_size: int, data_type: int, activation: int,
) -> None:  # fmt: skip
    """x and out are [batch, dim, seq_len], weight is [dim, kernel_size], and bias is [dim] or 0."""
    tensors = _at((batch, dim, seq_len), data_type, x=x, out=out) | _filter(dim, kernel_size, data_type, weight, bias)
    run(_forward, tensors | {"stream": stream, "activation": activation})


def causal_conv1d_backward(
    stream: int, x: int, weight: int, bias: int, dy: int, dx: int, dweight: int, dbias: int,
    batch: int, dim: int, seq_len: int, kernel_size: int, data_type: int, dw_data_type: int, activation: int,
) -> None:  # fmt: skip
    """The gradients of causal_conv1d_forward. dweight and dbias have dw_data_type, and are overwritten."""
    tensors = _at((batch, dim, seq_len), data_type, x=x, dy=dy, dx=dx)
    tensors |= _filter(dim, kernel_size, data_type, weight, bias)
    tensors |= {f"d{name}": each for name, each in _filter(dim, kernel_size, dw_data_type, dweight, dbias).items()}
    run(_backward, tensors | {"stream": stream, "activation": activation})


def _at(shape: tuple[int, ...], data_type: int, **addresses: int) -> dict[str, Addressed]:
    if data_type not in _TYPES:
        raise ValueError(f"a data type is {data_type}, but must be one of {_TYPES}")
    return {name: Addressed(address, shape, _TYPES[data_type]) for name, address in addresses.items() if address}


def _filter(dim: int, kernel_size: int, data_type: int, weight: int, bias: int) -> dict[str, Addressed]:
    return _at((dim, kernel_size), data_type, weight=weight) | _at((dim,), data_type, bias=bias)


def _bind(call: Declaration, name: str, tensor: treadle.tensor | None = None) -> treadle.tensor:
    return call.bind(name, tensor or call.graph.tensor([]), call.layout(name).shape)


def _operands(
    call: Declaration,
) -> tuple[treadle.tensor, treadle.tensor, treadle.tensor | None, treadle.pointwise_mode]:
    if call.given.activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {call.given.activation}, but must be 0 for none or 1 for SiLU")
    bias = _bind(call, "bias") if call.has("bias") else None
    return _bind(call, "x"), _bind(call, "weight"), bias, _ACTIVATIONS[call.given.activation]


def _forward(call: Declaration) -> None:
    _bind(call, "out", call.graph.causal_conv1d(*_operands(call)))


def _backward(call: Declaration) -> None:
    gradients = call.graph.causal_conv1d_backward(_bind(call, "dy"), *_operands(call))
    for name, gradient in zip(("dx", "dweight", "dbias"), gradients, strict=True):
        if gradient:
            _bind(call, name, gradient)
