"""Mixtures of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import treadle

from .checks import require_floating, require_shape
from .gradients import Gradients
from .graph_op import GraphOp, autocast, is_training
from .narrowing import as_narrowed, autocast_but_for_wide_weights, narrowed, room_to_narrow
from .op_graph import OpGraph, as_rows


def moe_mlp(x: Tensor, w_up: Tensor, w_down: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    """A layer of SwiGLU experts: each token's weighted sum over the experts that it chose. It is repeatable.

    Args:
        x: [tokens, D].
        w_up: [experts, 2N, D], with the gate's rows first.
        w_down: [experts, D, N].
        expert_ids: [tokens, top], int32 or int64. A choice that names no expert adds nothing.
        expert_weights: [tokens, top].
    """
    x, w_up, w_down = autocast_but_for_wide_weights(x, w_up, w_down)
    output: Tensor = layer(x, w_up, w_down, expert_ids, expert_weights, is_training(x, w_up, w_down, expert_weights))[0]
    return output


def room_for_layer(
    x: Tensor, w_up: Tensor, w_down: Tensor, expert_ids: Tensor, expert_weights: Tensor, keeps: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    saved = x.new_empty((expert_ids.numel(), 3 * w_down.shape[-1]) if keeps else 0)
    return x.new_empty(x.shape), saved, room_to_narrow(w_up, x), room_to_narrow(w_down, x)


def _declare_layer(graph: OpGraph, x: Any, w_up: Any, w_down: Any, *rest: Any) -> list[treadle.tensor | None]:
    w_up, w_down = narrowed(graph, w_up, graph.results[2]), narrowed(graph, w_down, graph.results[3])
    return [*graph.moe_mlp(x, w_up, w_down, *rest), None, None]


_TRAINED = ("x", "w_up", "w_down", "expert_weights")


def _declare_layer_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    gradient, saved, narrow_up, narrow_down, x, w_up, w_down, ids, weights = graph.operands[:9]
    w_up, w_down = as_narrowed(graph, w_up, narrow_up), as_narrowed(graph, w_down, narrow_down)
    gradients = graph.moe_mlp_backward(gradient, x, w_up, w_down, ids, weights, saved)
    for name, found in zip(_TRAINED, gradients, strict=True):
        if name in wanted:
            graph.write(found, wanted[name])


layer = GraphOp("moe_mlp", room_for_layer, _declare_layer)
Gradients(layer, _declare_layer_gradients, _TRAINED, saves={"saved": 1, "narrow_up": 2, "narrow_down": 3})


def grouped_mm(
    mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """torch.nn.functional.grouped_mm, for any sizes and strides. Rows in no group are not read, and give zeros.

    `offs` has the end of each group: along the rows of a 2D mat_a, the columns of a 2D mat_b, or the sum if both are.
    """
    mat_a, mat_b = autocast(mat_a, mat_b)
    if mat_a.dim() == 3 and mat_b.dim() == 2:
        return groups(mat_b.mT, mat_a.mT, offs, out_dtype).mT
    output: Tensor = groups(mat_a, mat_b, offs, out_dtype)
    return output


def _allocate_groups(a: Tensor, b: Tensor, ends: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    require_floating(mat_a=a, mat_b=b)
    ranks = (a.dim(), b.dim(), None if ends is None else ends.dim())
    if ranks not in ((2, 3, 1), (2, 2, 1), (3, 3, None)) or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"the matrices have the shapes {tuple(a.shape)} and {tuple(b.shape)}; they must multiply and have 2 or 3 "
            "axes, and a vector of offsets goes with those that have 2"
        )
    if ends is None:
        require_shape("mat_a", a, (b.shape[0], *a.shape[1:]))
    elif b.dim() == 3:
        require_shape("offs", ends, b.shape[:1])
        return a.new_empty(a.shape[0], b.shape[2], dtype=dtype)
    return a.new_empty((a if ends is None else ends).shape[0], a.shape[-2], b.shape[-1], dtype=dtype)


def _starts(graph: OpGraph, ends: treadle.tensor, count: int) -> treadle.tensor:
    """0 and then the ends. The index before the first gathers a zero."""
    integer = treadle.data_type.INT32
    place = graph.gen_index(graph.tensor_scalar(0), 0, integer).set_dim([count, 1, 1]).set_data_type(integer)
    return graph.gather(ends, [graph.sub(place, graph.tensor_scalar(1), integer).set_data_type(integer)])


def _declare_groups(graph: OpGraph, a: Any, b: Any, ends: Any, dtype: object) -> None:
    (output,) = graph.results
    if ends is None:
        graph.write(graph.matmul(a, b), output)
    elif output.dim() == 2:
        # The last group runs on to the last row, so that every row is written.
        product = graph.moe_grouped_matmul(graph.rows(a), b, _starts(graph, ends, b.get_dim()[0]))
        row = graph.gen_index(product, 1, treadle.data_type.INT32).set_data_type(treadle.data_type.INT32)
        is_grouped = graph.cmp_lt(row, graph.view(ends, lambda each: each[-1:]), treadle.data_type.INT32)
        graph.write(graph.binary_select(product, graph.tensor_scalar(0.0), is_grouped), output, as_rows)
    else:
        # Two offsets for one expert would be two groups, so a lone expert gets a second that is dropped.
        count, rows = len(output), graph.view(a, lambda matrix: matrix.T[None])
        product = graph.moe_grouped_matmul_bwd(graph.rows(b), rows, _starts(graph, ends, count + 1))
        product.set_dim([max(count, 2), *output.shape[1:]])
        graph.write(product if count > 1 else graph.slice(product, [slice(0, 1)]), output)


def _save_groups(ctx: Any, arguments: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*arguments[:3])


def _differentiate_groups(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b, ends = ctx.saved_tensors
    gradient = gradient.to(a.dtype)

    def product(first: Tensor, second: Tensor, model: Tensor) -> Tensor:
        """In the layout of the model, or the gradient of a transposed weight would have to be copied."""
        if model.dim() == 3 and model.stride(1) == 1:
            return grouped_mm(second.mT, first.mT, offs=ends).mT
        return grouped_mm(first, second, offs=ends)

    d_a = product(gradient, b.mT, a) if ctx.needs_input_grad[0] else None
    return d_a, product(a.mT, gradient, b) if ctx.needs_input_grad[1] else None, None, None


groups = GraphOp("grouped_mm", _allocate_groups, _declare_groups)
groups.differentiate(_save_groups, _differentiate_groups)


def moe_grouped_matmul(
    token: Tensor,
    weight: Tensor,
    first_token_offset: Tensor,
    token_index: Tensor | None = None,
    token_ks: Tensor | None = None,
    mode: str = "none",
    top_k: int = 1,
) -> Tensor:
    """The graph operation of this name, in the mode "none", "gather" or "scatter". It has no gradient.

    Args:
        token: [1, rows, K], sorted by expert unless the mode is "gather".
        weight: [experts, K, N].
        first_token_offset: [groups, 1, 1], int32: the first row of each group.
        token_index, token_ks: [1, rows, 1], int32: each row's token, and which of its choices the row is.
    """
    if mode not in ("none", "gather", "scatter"):
        raise ValueError(f"mode is '{mode}', but must be 'none', 'gather' or 'scatter'")
    token, weight = autocast(token, weight)
    output: Tensor = grouped(token.detach(), weight.detach(), first_token_offset, token_index, token_ks, mode, top_k)
    return output


def _allocate_grouped(
    token: Tensor,
    weight: Tensor,
    first_token_offset: Tensor,
    token_index: Tensor | None,
    token_ks: Tensor | None,
    mode: str,
    top_k: int,
) -> Tensor:
    rows = token_index if mode == "gather" and token_index is not None else token
    return token.new_empty(1, rows.shape[1], weight.shape[2])


def _declare_grouped(graph: treadle.pygraph, *arguments: Any) -> list[treadle.tensor]:
    token, weight, offsets, index, choices, mode, top_k = arguments
    mode = treadle.moe_grouped_matmul_mode[mode.upper()]
    return [graph.moe_grouped_matmul(token, weight, offsets, index, choices, mode, top_k=top_k)]


grouped = GraphOp("moe_grouped_matmul", _allocate_grouped, _declare_grouped)
