"""RMS and layer norm, with the residual before them and the activation after."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import treadle

from .checks import require_floating, require_shape
from .epilogue import activate, activation_gradient, add
from .graph_op import GraphOp, like_if
from .op_graph import OpGraph, as_rows


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """torch.nn.functional.rms_norm, with more options. The result has the input's type.

    With a residual it normalises `input + residual`, and returns the result and that sum.
    """
    results = forward(input, residual, weight, bias, normalized_shape, eps, False, activation)
    return results[0] if residual is None else results[:2]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """torch.nn.functional.layer_norm, with the options and results of `rms_norm`."""
    results = forward(input, residual, weight, bias, normalized_shape, eps, True, activation)
    return results[0] if residual is None else results[:2]


def _allocate_forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: list[int],
    eps: float | None,
    is_centered: bool,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the sum, and for each row the inverse of its deviation and then its mean."""
    require_floating(input=input)
    rows = input.shape[: max(input.dim() - len(normalized_shape), 0)]
    require_shape("input", input, (*rows, *normalized_shape))
    require_shape("residual", residual, input.shape)
    require_shape("weight", weight, normalized_shape)
    require_shape("bias", bias, normalized_shape)
    stream = input.new_empty(0)
    if residual is not None:
        stream = input.new_empty(input.shape, dtype=torch.promote_types(input.dtype, residual.dtype))
    statistics = input.new_empty(1 + is_centered, *rows, dtype=torch.promote_types(input.dtype, torch.float32))
    return input.new_empty(input.shape), stream, statistics


def _statistic(index: int, statistics: Tensor) -> Tensor:
    return as_rows(statistics[index], 0)


def _scale(graph: OpGraph, axes: int) -> Any:
    """It tells the graph's norms their axes, so there must be one."""
    if graph.named.weight is not None:
        return graph.rows(graph.named.weight, axes)
    shape = graph.arguments["input"].shape
    return graph.identity(graph.tensor_scalar(1.0)).set_dim([1, 1, shape[len(shape) - axes :].numel()])


def _declare_forward(graph: OpGraph, *_: Any) -> None:
    given, (output, stream, statistics) = graph.named, graph.results
    axes = len(given.normalized_shape)
    flat = functools.partial(as_rows, axes=axes)
    x = graph.rows(given.input, axes)
    if given.residual is not None:
        x = graph.write(graph.add(x, graph.rows(given.residual, axes)), stream, flat)
    epsilon = graph.tensor_scalar(torch.finfo(statistics.dtype).eps if given.eps is None else given.eps)
    norm: Any = graph.layernorm if given.is_centered else graph.rmsnorm
    bias = given.bias and graph.rows(given.bias, axes)
    y, *found = norm(treadle.norm_forward_phase.TRAINING, x, _scale(graph, axes), bias, epsilon)
    graph.write(activate(graph, given.activation, y), output, flat)
    for index, value in enumerate(reversed(found)):
        graph.write(value, statistics, functools.partial(_statistic, index))


def _allocate_backward(
    gradient: Tensor,
    d_stream: Tensor | None,
    input: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    axes: int,
    activation: str | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`input` is what was normalised. If that is a sum of a wider type, its gradient is written in both types."""
    d_input, d_sum, d_weight, d_bias = map(like_if, wanted, (gradient, input, weight, bias), [input] * 4)
    return d_input, d_sum, d_weight, d_bias


def _declare_backward(graph: OpGraph, *_: Any) -> None:
    given, axes = graph.named, graph.named.axes
    gradient, x, scale = graph.rows(given.gradient, axes), graph.rows(given.input, axes), _scale(graph, axes)
    count = len(graph.arguments["statistics"])
    inverse, *mean = (graph.view(given.statistics, functools.partial(_statistic, index)) for index in range(count))
    if given.activation:
        normalized = graph.mul(graph.sub(x, mean[0]) if mean else x, inverse)
        before = add(graph, graph.mul(normalized, scale), given.bias and graph.rows(given.bias, axes))
        gradient = activation_gradient(graph, given.activation, gradient, before)
    if mean:
        d_input, *others = graph.layernorm_backward(gradient, x, scale, mean[0], inverse)
    else:
        d_input, *others = graph.rmsnorm_backward(gradient, x, scale, inverse, has_dbias=True)
    d_input = add(graph, d_input, given.d_stream and graph.rows(given.d_stream, axes))
    for value, result, is_wanted in zip((d_input, d_input, *others), graph.results, given.wanted, strict=True):
        if is_wanted:
            graph.write(graph.identity(value), result, functools.partial(as_rows, axes=axes))


def _save(ctx: Any, arguments: Sequence[Any], output: Sequence[Tensor]) -> None:
    input, residual, weight, bias, normalized_shape, _, _, activation = arguments
    ctx.save_for_backward(input if residual is None else output[1], output[2], weight, bias)
    ctx.settings = len(normalized_shape), activation, residual is not None


def _differentiate(ctx: Any, gradient: Tensor | None, d_stream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needed, (*settings, has_stream) = ctx.needs_input_grad, ctx.settings
    d_stream = d_stream if has_stream else None  # Tracing makes one up for the empty result.
    found = (d_stream, d_stream, None, None)
    if gradient is not None:
        saved = ctx.saved_tensors
        is_wider = saved[0].dtype != gradient.dtype
        wanted = [needed[0] or (needed[1] and not is_wider), needed[1] and is_wider, needed[2], needed[3]]
        d_input, d_sum, d_weight, d_bias = backward(gradient, d_stream, *saved, *settings, wanted)
        found = (d_input, d_sum if is_wider else d_input, d_weight, d_bias)
    return tuple([found[index] if is_needed else None for index, is_needed in enumerate(needed)])


forward = GraphOp("norm", _allocate_forward, _declare_forward)
backward = GraphOp("norm_backward", _allocate_backward, _declare_backward)
forward.differentiate(_save, _differentiate, differentiable=2)
