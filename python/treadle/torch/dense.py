"""Linear layers, in 16 or 32 bits or in fp8, and the gated MLP."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import treadle

from .checks import require_axes, require_floating, require_shape
from .epilogue import activate, activation_gradient, add, narrow, total
from .gradients import Gradients
from .graph_op import GraphOp, autocast, is_training
from .narrowing import as_narrowed, autocast_but_for_wide_weights, narrowed, room_to_narrow
from .op_graph import OpGraph, as_rows

FP8 = torch.float8_e4m3fn
SMALLEST_SCALE = 2.0**-100


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias) + residual, in one kernel. The result has the type of the sum."""
    input, weight = autocast_but_for_wide_weights(input, weight)
    keeps = activation is not None and is_training(input, weight, bias)
    output: Tensor = layer(input, weight, None, bias, residual, activation, False, keeps)[0]
    return output


def fp8_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear` with all three products in e4m3. Each factor is scaled by its largest magnitude along the sum.

    Args:
        weight_scale: For a weight that is in fp8 already: one scale, or one for each output feature. Such a weight
            gets no gradient.
    """
    (input,) = autocast(input)
    weight = weight if weight_scale is None else weight.detach()
    keeps = activation is not None and is_training(input, weight, bias)
    output: Tensor = layer(input, weight, weight_scale, bias, residual, activation, True, keeps)[0]
    return output


def _matrix(graph: OpGraph, weight: treadle.tensor) -> treadle.tensor:
    return graph.view(weight, lambda tensor: tensor[None])


def _transposed(graph: OpGraph, matrix: treadle.tensor) -> treadle.tensor:
    return graph.transpose(matrix, [0, 2, 1])


def _room_for_product(input: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
    require_floating(input=input, weight=weight)
    shape = (*input.shape[:-1], weight.shape[0])
    require_shape("residual", residual, shape)
    return input.new_empty(shape, dtype=None if residual is None else torch.promote_types(input.dtype, residual.dtype))


def _allocate_layer(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    in_fp8: bool,
    keeps: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, what the activation was given, and the weight in the input's type."""
    require_axes("weight", weight, "outputs", "inputs")
    require_shape("input", input, (*input.shape[:-1], weight.shape[1]))
    require_shape("bias", bias, weight.shape[:1])
    if weight_scale is not None and weight_scale.numel() != 1:
        require_shape("weight_scale", weight_scale, (weight.shape[0], 1)[: max(weight_scale.dim(), 1)])
    if in_fp8 and (weight.element_size() == 1) != (weight_scale is not None):
        raise ValueError(f"weight is of {weight.dtype}; one in fp8 needs a weight_scale, and no other takes one")
    output = _room_for_product(input, weight, residual)
    narrow_weight = input.new_empty(0) if in_fp8 else room_to_narrow(weight, input)
    return output, input.new_empty(output.shape if keeps else 0), narrow_weight


class _Factor(NamedTuple):
    values: treadle.tensor
    """[1, rows, depth]."""
    scale: treadle.tensor | None = None
    """[1, rows, 1]."""


def _factor(graph: OpGraph, matrix: treadle.tensor, rows: int, depth: int, is_turned: bool = False) -> _Factor:
    """A turned matrix is [1, depth, rows]. In fp8 it is read twice, since the tensor cores need the depth contiguous,
    and a kernel that holds whole rows cannot also transpose them."""
    values = _transposed(graph, matrix) if is_turned else matrix
    if not graph.named.in_fp8:
        return _Factor(values)
    largest = graph.reduction(matrix, treadle.reduction_mode.AMAX).set_dim([1, 1, rows] if is_turned else [1, rows, 1])
    scale = graph.mul(largest, graph.tensor_scalar(1 / torch.finfo(FP8).max))
    scale = graph.max(scale, graph.tensor_scalar(SMALLEST_SCALE))
    scale = _transposed(graph, scale) if is_turned else scale
    rounded = graph.mul(values, graph.reciprocal(scale)).set_data_type(FP8)
    return _Factor(rounded.set_dim([1, rows, depth]).set_stride([rows * depth, depth, 1]), scale)


def _product(graph: OpGraph, a: _Factor, b: _Factor) -> treadle.tensor:
    """a times b transposed."""
    value = graph.matmul(a.values, _transposed(graph, b.values))
    if a.scale and b.scale:
        return graph.mul(graph.mul(value, a.scale), _transposed(graph, b.scale))
    return value


def _given_scale(graph: OpGraph) -> treadle.tensor:
    return graph.view(graph.named.weight_scale, lambda scale: scale.view(1, -1, 1))


def _sizes(graph: OpGraph) -> tuple[int, int, int]:
    """Tokens, outputs and inputs."""
    return graph.arguments["input"].shape[:-1].numel(), *graph.arguments["weight"].shape


def _declare_layer(graph: OpGraph, *_: Any) -> None:
    given, (output, before, narrow_weight) = graph.named, graph.results
    tokens, outputs, inputs = _sizes(graph)
    x = _factor(graph, graph.rows(given.input), tokens, inputs)
    weight = narrowed(graph, given.weight, narrow_weight, lambda matrix: matrix[None])
    if given.weight_scale is None:
        value = _product(graph, x, _factor(graph, weight, outputs, inputs))
    else:
        value = _product(graph, x, _Factor(weight, _given_scale(graph)))
    value = add(graph, value, given.bias and graph.rows(given.bias))
    if given.keeps:
        graph.write(graph.identity(value), before, as_rows)
    value = add(graph, activate(graph, given.activation, value), given.residual and graph.rows(given.residual))
    graph.write(value, output, as_rows)


def _declare_layer_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given, (tokens, outputs, inputs) = graph.named, _sizes(graph)
    gradient, dtype = graph.rows(given.gradient), graph.arguments["input"].dtype
    if given.activation:
        gradient = activation_gradient(graph, given.activation, gradient, graph.rows(given.before))
    if "bias" in wanted:
        graph.write(total(graph, gradient), wanted["bias"], as_rows)
    gradient = narrow(graph, gradient, dtype)
    if "input" in wanted:
        weight = _matrix(graph, as_narrowed(graph, given.weight, given.narrow_weight))
        if given.weight_scale is not None:
            weight = graph.mul(weight, _given_scale(graph))
        factors = _factor(graph, gradient, tokens, outputs), _factor(graph, weight, inputs, outputs, is_turned=True)
        graph.write(_product(graph, *factors), wanted["input"], as_rows)
    if "weight" in wanted:
        x = _factor(graph, graph.rows(given.input), inputs, tokens, is_turned=True)
        graph.write(
            _product(graph, _factor(graph, gradient, outputs, tokens, is_turned=True), x), wanted["weight"], as_rows
        )


layer = GraphOp("linear", _allocate_layer, _declare_layer)
Gradients(
    layer,
    _declare_layer_gradients,
    ["input", "weight", "bias"],
    saves={"before": 1, "narrow_weight": 2},
    added="residual",
)


def gated_mlp(
    input: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    residual: Tensor | None = None,
) -> Tensor:
    """(activation(input @ w_gate.T) * (input @ w_up.T)) @ w_down.T + residual, in two kernels."""
    tensors = autocast_but_for_wide_weights(input, w_gate, w_up, w_down)
    output: Tensor = mlp(*tensors, residual, activation, is_training(*tensors))[0]
    return output


def _allocate_mlp(
    input: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, residual: Tensor | None, activation: str, keeps: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the gated product and its slope in each projection, and the weights in the input's type."""
    require_axes("w_down", w_down, "outputs", "hidden")
    for name, weight in (("w_gate", w_gate), ("w_up", w_up)):
        require_shape(name, weight, (w_down.shape[1], input.shape[-1]))
    hidden, gate_slope, up_slope = (
        input.new_empty((*input.shape[:-1], w_down.shape[1]) if keeps else 0) for _ in range(3)
    )
    narrow_gate, narrow_up, narrow_down = (room_to_narrow(weight, input) for weight in (w_gate, w_up, w_down))
    return _room_for_product(input, w_down, residual), hidden, gate_slope, up_slope, narrow_gate, narrow_up, narrow_down


def _declare_mlp(graph: OpGraph, *_: Any) -> None:
    given, output, kept, rooms = graph.named, graph.results[0], graph.results[1:4], graph.results[4:]
    pairs = zip((given.w_gate, given.w_up, given.w_down), rooms, strict=True)
    w_gate, w_up, w_down = (narrowed(graph, weight, room, lambda matrix: matrix.T[None]) for weight, room in pairs)
    x = graph.rows(given.input)
    gate, up = graph.matmul(x, w_gate), graph.matmul(x, w_up)
    activated = activate(graph, given.activation, gate)
    hidden = narrow(graph, graph.mul(activated, up), graph.dtype)
    if given.keeps:
        slopes = activation_gradient(graph, given.activation, up, gate), graph.identity(activated)
        for value, result in zip((hidden, *slopes), kept, strict=True):
            graph.write(value, result, as_rows)
    value = add(graph, graph.matmul(hidden, w_down), given.residual and graph.rows(given.residual))
    graph.write(value, output, as_rows)


def _declare_mlp_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given, dtype = graph.named, graph.arguments["input"].dtype
    x, hidden, gradient = map(graph.rows, (given.input, given.hidden, given.gradient))
    gradient = narrow(graph, gradient, dtype)
    pairs = ((given.w_gate, given.narrow_gate), (given.w_up, given.narrow_up), (given.w_down, given.narrow_down))
    w_gate, w_up, w_down = (_matrix(graph, as_narrowed(graph, *pair)) for pair in pairs)
    d_hidden = graph.matmul(gradient, w_down)
    slopes = map(graph.rows, (given.gate_slope, given.up_slope))
    d_gate, d_up = (narrow(graph, graph.mul(d_hidden, slope), dtype) for slope in slopes)
    for name, rows, columns in (("w_down", gradient, hidden), ("w_gate", d_gate, x), ("w_up", d_up, x)):
        if name in wanted:
            graph.write(graph.matmul(_transposed(graph, rows), columns), wanted[name], as_rows)
    if "input" in wanted:
        first = graph.matmul(d_gate, w_gate).set_data_type(dtype)
        graph.write(graph.add(first, graph.matmul(d_up, w_up)), wanted["input"], as_rows)


mlp = GraphOp("gated_mlp", _allocate_mlp, _declare_mlp)
Gradients(
    mlp,
    _declare_mlp_gradients,
    ["input", "w_gate", "w_up", "w_down"],
    saves={"hidden": 1, "gate_slope": 2, "up_slope": 3, "narrow_gate": 4, "narrow_up": 5, "narrow_down": 6},
    added="residual",
)
