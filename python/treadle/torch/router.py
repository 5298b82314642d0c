"""A layer of experts together with its router."""

from typing import Any

import torch
from torch import Tensor

import treadle

from .checks import require_axes, require_floating, require_shape
from .epilogue import add, narrow
from .experts import room_for_layer
from .gradients import Gradients
from .graph_op import GraphOp, is_training
from .narrowing import as_narrowed, autocast_but_for_wide_weights, narrowed, room_to_narrow
from .op_graph import OpGraph

INT32 = treadle.data_type.INT32
_WEIGHTS = ("router", "up", "down")


def routed_moe_mlp(
    x: Tensor, w_router: Tensor, w_up: Tensor, w_down: Tensor, top: int, *, return_logits: bool = False
) -> Any:
    """`moe_mlp` on the `top` largest of each token's logits x @ w_router.T, weighted by their softmax.

    Args:
        return_logits: Also return the logits, in fp32. They have a gradient, for a loss that balances the experts.
    """
    tensors = autocast_but_for_wide_weights(x, w_router, w_up, w_down)
    results = layer(*tensors, top, is_training(*tensors))
    return results[:2] if return_logits else results[0]


def _allocate(
    x: Tensor, w_router: Tensor, w_up: Tensor, w_down: Tensor, top: int, keeps: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the logits, the choices and their weights, and what both passes of the parts share."""
    require_floating(x=x, w_router=w_router)
    require_axes("x", x, "tokens", "width")
    require_shape("w_router", w_router, (*w_up.shape[:1], x.shape[1]))
    if not 1 <= top <= w_router.shape[0]:
        raise ValueError(f"top is {top}, but must be from 1 to the number of experts, {w_router.shape[0]}")
    ids = x.new_empty(x.shape[0], top, dtype=torch.int32)
    logits, weights = (x.new_empty(x.shape[0], columns, dtype=torch.float32) for columns in (w_router.shape[0], top))
    output, saved, narrow_up, narrow_down = room_for_layer(x, w_up, w_down, ids, weights, keeps)
    return output, logits, ids, weights, saved, room_to_narrow(w_router, x), narrow_up, narrow_down


def _of_row(graph: OpGraph, value: treadle.tensor, mode: treadle.reduction_mode) -> treadle.tensor:
    return graph.reduction(value, mode).set_dim([graph.arguments["x"].shape[0], 1])


def _declare(graph: OpGraph, x: Any, w_router: Any, w_up: Any, w_down: Any, top: int, keeps: bool) -> Any:
    _, logits, ids, weights, _, *rooms = graph.results
    w_router, w_up, w_down = (narrowed(graph, *pair) for pair in zip((w_router, w_up, w_down), rooms, strict=True))
    scores = graph.write(graph.matmul(x, graph.transpose(w_router, [1, 0])), logits)
    choices, values = graph.top_k(scores, top, generate_values=True)
    powers = graph.exp(graph.sub(values, _of_row(graph, values, treadle.reduction_mode.MAX)))
    shares = graph.div(powers, _of_row(graph, powers, treadle.reduction_mode.ADD))
    output, saved = graph.moe_mlp(x, w_up, w_down, graph.write(choices, ids), graph.write(shares, weights), keeps)
    return [output, None, None, None, saved, None, None, None]


def _gradient_of_logits(graph: OpGraph, d_weights: treadle.tensor) -> treadle.tensor:
    given, tokens, experts = graph.named, graph.arguments["x"].shape[0], graph.arguments["w_router"].shape[0]
    mean = _of_row(graph, graph.mul(d_weights, given.weights), treadle.reduction_mode.ADD)
    of_choices = graph.reshape(graph.mul(given.weights, graph.sub(d_weights, mean))).set_dim([tokens, given.top, 1])
    expert = graph.gen_index(graph.tensor_scalar(0), 2, INT32).set_dim([1, 1, experts]).set_data_type(INT32)
    is_chosen = graph.cmp_eq(graph.view(given.ids, lambda ids: ids[..., None]), expert, INT32)
    spread = graph.binary_select(of_choices, graph.tensor_scalar(0.0), is_chosen)
    summed = graph.reduction(spread, treadle.reduction_mode.ADD).set_dim([tokens, 1, experts])
    return add(graph, graph.reshape(summed).set_dim([tokens, experts]), given.d_logits)


def _declare_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given, dtype = graph.named, graph.arguments["x"].dtype
    named = vars(given)
    w_router, w_up, w_down = (as_narrowed(graph, named[f"w_{name}"], named[f"narrow_{name}"]) for name in _WEIGHTS)
    d_x, d_up, d_down, d_weights = graph.moe_mlp_backward(
        given.gradient, given.x, w_up, w_down, given.ids, given.weights, given.saved
    )
    d_logits = narrow(graph, _gradient_of_logits(graph, d_weights), dtype)
    found = {
        "x": graph.add(d_x.set_data_type(dtype), graph.matmul(d_logits, w_router)),
        "w_router": graph.matmul(graph.transpose(d_logits, [1, 0]), given.x),
        "w_up": d_up,
        "w_down": d_down,
    }
    for name, result in wanted.items():
        graph.write(found[name], result)


layer = GraphOp("routed_moe_mlp", _allocate, _declare)
Gradients(
    layer,
    _declare_gradients,
    ["x", "w_router", "w_up", "w_down"],
    saves={"ids": 2, "weights": 3, "saved": 4, "narrow_router": 5, "narrow_up": 6, "narrow_down": 7},
    second="d_logits",
)
