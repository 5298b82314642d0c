"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import treadle

from .checks import require_axes, require_floating, require_shape
from .epilogue import activate, activation_gradient, add, narrow, total
from .gradients import Gradients
from .graph_op import GraphOp, autocast, is_training
from .op_graph import OpGraph

Steps = int | Sequence[int]


def _function(rank: int) -> Any:
    def each_axis(value: Steps) -> Sequence[int]:
        return (value,) * rank if isinstance(value, int) else (*value,) * rank if len(value) == 1 else value

    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Steps = 1,
        padding: Steps | str = 0,
        dilation: Steps = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """PyTorch's function of this name, then `activation`, then `+ residual`. Channels-last tensors are fastest."""
        if input.dim() == rank + 1:
            fused = {"activation": activation, "residual": None if residual is None else residual[None]}
            return convolve(input[None], weight, bias, stride, padding, dilation, groups, **fused)[0]
        input, weight = autocast(input, weight)
        stride, dilation = each_axis(stride), each_axis(dilation)
        if isinstance(padding, str):
            before, after = _named_padding(padding, weight.shape[2:], stride, dilation)
        else:
            before = after = each_axis(padding)
        keeps = activation is not None and is_training(input, weight, bias)
        output: Tensor = layer(
            input, weight, bias, residual, stride, before, after, dilation, groups, activation, keeps
        )[0]
        return output

    convolve.__name__ = convolve.__qualname__ = f"conv{rank}d"
    return convolve


conv1d, conv2d, conv3d = map(_function, (1, 2, 3))


def _named_padding(
    name: str, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]]:
    if name not in ("valid", "same") or (name == "same" and max(stride) > 1):
        raise ValueError(f"padding is '{name}', but must be numbers, 'valid', or 'same' with a stride of 1")
    totals = [step * (size - 1) if name == "same" else 0 for size, step in zip(window, dilation, strict=True)]
    return [each // 2 for each in totals], [each - each // 2 for each in totals]


def _is_channels_last(tensor: Tensor) -> bool:
    return bool(tensor.stride(1) == 1 and tensor.shape[1] > 1 and tensor.stride(-1) > 1)


def _new(model: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    if not channels_last:
        return model.new_empty(shape, dtype=dtype)
    order = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted(shape, order, dtype=dtype or model.dtype, device=model.device)


def _allocate_layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: list[int],
    before: list[int],
    after: list[int],
    dilation: list[int],
    groups: int,
    activation: str | None,
    keeps: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and what the activation was given."""
    require_floating(input=input, weight=weight)
    require_axes("input", input, "batch", "channels", *["space"] * len(stride))
    require_axes("weight", weight, "outputs", "channels / groups", *["window"] * len(stride))
    require_shape("input", input, (input.shape[0], weight.shape[1] * groups, *input.shape[2:]))
    require_shape("bias", bias, weight.shape[:1])
    if min(*stride, *dilation) < 1:
        raise ValueError(f"the stride is {stride} and the dilation {dilation}, but both must be positive")
    shape = [input.shape[0], weight.shape[0]]
    for size, window, step, low, high, gap in zip(
        input.shape[2:], weight.shape[2:], stride, before, after, dilation, strict=True
    ):
        shape.append((size + low + high - gap * (window - 1) - 1) // step + 1)
        if shape[-1] < 1:
            raise ValueError(f"a window of {window} with a dilation of {gap} does not fit in {size + low + high}")
    require_shape("residual", residual, shape)
    channels_last = _is_channels_last(input) or _is_channels_last(weight)
    dtype = None if residual is None else torch.promote_types(input.dtype, residual.dtype)
    return _new(input, shape, channels_last, dtype), _new(input, shape, channels_last) if keeps else input.new_empty(0)


def _geometry(given: Any) -> dict[str, Any]:
    return {
        "pre_padding": given.before,
        "post_padding": given.after,
        "stride": given.stride,
        "dilation": given.dilation,
    }


def _along_channels(graph: OpGraph) -> Any:
    return lambda vector: vector.view(1, len(vector), *[1] * len(graph.named.stride))


def _declare_layer(graph: OpGraph, *_: Any) -> list[treadle.tensor | None]:
    given = graph.named
    value = graph.conv_fprop(given.input, given.weight, **_geometry(given))
    value = add(graph, value, given.bias and graph.view(given.bias, _along_channels(graph)))
    kept = graph.identity(value) if given.keeps else None
    return [add(graph, activate(graph, given.activation, value), given.residual), kept]


def _declare_layer_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    gradient = activation_gradient(graph, given.activation, given.gradient, given.kept)
    if "bias" in wanted:
        graph.write(total(graph, gradient), wanted["bias"], _along_channels(graph))
    gradient = narrow(graph, gradient, graph.arguments["input"].dtype)
    if "input" in wanted:
        graph.write(graph.conv_dgrad(gradient, given.weight, **_geometry(given)), wanted["input"])
    if "weight" in wanted:
        graph.write(graph.conv_wgrad(given.input, gradient, **_geometry(given)), wanted["weight"])


layer = GraphOp("convolution", _allocate_layer, _declare_layer)
Gradients(
    layer,
    _declare_layer_gradients,
    ["input", "weight", "bias"],
    saves={"kept": 1},
    like=torch.empty_like,
    added="residual",
)


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """A depthwise convolution that sees only the past, as in Mamba. The result has the layout of x.

    Args:
        x: [batch, channels, length], with any strides.
        weight: [channels, window].
        activation: None or "identity", or "silu".
    """
    output: Tensor = causal(x, weight, bias, activation)
    return output


def _allocate_causal(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return torch.empty_like(x)


def _causal_mode(activation: str | None) -> treadle.pointwise_mode:
    if activation not in (None, "identity", "silu"):
        raise ValueError(f"the activation is '{activation}', but must be 'identity' or 'silu'")
    return treadle.pointwise_mode.SWISH_FWD if activation == "silu" else treadle.pointwise_mode.IDENTITY


def _declare_causal(graph: OpGraph, x: Any, weight: Any, bias: Any, activation: str | None) -> list[treadle.tensor]:
    return [graph.causal_conv1d(x, weight, bias, _causal_mode(activation))]


def _declare_causal_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    found = graph.causal_conv1d_backward(
        given.gradient, given.x, given.weight, given.bias, _causal_mode(given.activation)
    )
    for name, gradient in zip(("x", "weight", "bias"), found, strict=True):
        if name in wanted:
            graph.write(gradient, wanted[name])


causal = GraphOp("causal_conv1d", _allocate_causal, _declare_causal)
Gradients(causal, _declare_causal_gradients, ["x", "weight", "bias"], like=torch.empty_like)
