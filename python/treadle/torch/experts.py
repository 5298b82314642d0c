"""Mixtures of experts."""

from typing import Any

import torch
from torch import Tensor

import treadle

from .graph_op import GraphOp, autocast, like_if


def moe_mlp(x: Tensor, w_up: Tensor, w_down: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    """A layer of SwiGLU experts: each token's weighted sum over the experts that it chose. It is repeatable.

    Args:
        x: [tokens, D].
        w_up: [experts, 2N, D], with the gate's rows first.
        w_down: [experts, D, N].
        expert_ids: [tokens, top], int32 or int64. A choice that names no expert adds nothing.
        expert_weights: [tokens, top].
    """
    x, w_up, w_down = autocast(x, w_up, w_down)
    is_training = torch.is_grad_enabled() and any(t.requires_grad for t in (x, w_up, w_down, expert_weights))
    output: Tensor = layer(x, w_up, w_down, expert_ids, expert_weights, is_training)[0]
    return output


def _allocate_layer(
    x: Tensor, w_up: Tensor, w_down: Tensor, expert_ids: Tensor, expert_weights: Tensor, is_training: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(expert_ids.numel() if is_training else 0, 3 * w_down.shape[-1])


def _allocate_gradients(
    gradient: Tensor,
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    saved: Tensor,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_x, d_up, d_down, d_weights = map(like_if, wanted, (x, w_up, w_down, expert_weights), [x] * 4)
    return d_x, d_up, d_down, d_weights


def _declare_gradients(graph: treadle.pygraph, *arguments: Any) -> list[treadle.tensor | None]:
    *tensors, wanted = arguments
    gradients = graph.moe_mlp_backward(*tensors)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-1], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Or autograd fills a gradient for the saved activations with zeros.


def _differentiate(ctx: Any, gradient: Tensor, _: object) -> tuple[Tensor | None, ...]:
    wanted = [ctx.needs_input_grad[index] for index in (0, 1, 2, 4)]
    results = layer_backward(gradient, *ctx.saved_tensors, wanted)
    x, w_up, w_down, weights = (
        result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)
    )
    return x, w_up, w_down, None, weights, None


layer = GraphOp("moe_mlp", _allocate_layer, treadle.pygraph.moe_mlp)
layer_backward = GraphOp("moe_mlp_backward", _allocate_gradients, _declare_gradients)
layer.differentiate(_save, _differentiate)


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
