"""A whole attention layer with an output gate, as one graph for each pass."""

from typing import Any

import torch
from torch import Tensor

from treadle.gated_attention_block.graphs import Block, GatedAttentionBlockGeometry

from .checks import require_axes
from .gradients import Gradients
from .graph_op import GraphOp, autocast
from .op_graph import OpGraph

_INPUTS = ("input", "w_qkvg", "w_q_norm", "w_k_norm", "cos", "sin", "w_o")
_LEAVES = ("input", "w_qkvg", "w_q_norm", "w_k_norm", "w_o")


def gated_attention(
    input: Tensor,
    w_qkvg: Tensor,
    w_q_norm: Tensor | None,
    w_k_norm: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    w_o: Tensor,
    heads: int,
    *,
    eps: float = 1e-6,
    scale: float | None = None,
    is_causal: bool = True,
    left_bound: int | None = None,
    seq_len_kv: Tensor | None = None,
) -> Tensor:
    """(attention(rope(norm(q)), rope(norm(k)), v) * sigmoid(gate)) @ w_o.T, for an input [batch, tokens, width].

    Args:
        w_qkvg: Its rows give Q, the gate, K and V, in that order. K and V may have fewer than `heads` heads.
        w_q_norm, w_k_norm: The weights of each head's RMS norm, or both None for no norm.
        cos, sin: [batch or 1, tokens, channels], which get no gradient. The first half of so many leading channels of
            a head is rotated against the second.
        left_bound: A query sees this many keys up to and including its own.
    """
    if left_bound is not None and left_bound < 1:
        raise ValueError(f"left_bound is {left_bound}, but must be positive")
    input, w_qkvg, w_o = autocast(input, w_qkvg, w_o)
    tensors = (input, w_qkvg, w_q_norm, w_k_norm, cos.detach(), sin.detach(), w_o, seq_len_kv)
    output: Tensor = forward(*tensors, heads, eps, scale, is_causal, left_bound)[0]
    return output


def _allocate(
    input: Tensor,
    w_qkvg: Tensor,
    w_q_norm: Tensor | None,
    w_k_norm: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    w_o: Tensor,
    seq_len_kv: Tensor | None,
    heads: int,
    eps: float,
    scale: float | None,
    is_causal: bool,
    left_bound: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require_axes("input", input, "batch", "tokens", "width")
    require_axes("w_o", w_o, "width", "heads * features")
    if heads < 1 or w_o.shape[1] < heads:
        raise ValueError(f"heads is {heads}, but w_o has {w_o.shape[1]} columns")
    batch, tokens, _ = input.shape
    return (
        input.new_empty(input.shape),
        input.new_empty(1, batch * tokens, w_qkvg.shape[0]),
        input.new_empty(batch, tokens, heads, w_o.shape[1] // heads).transpose(1, 2),
        input.new_empty(batch, heads, tokens, 1, dtype=torch.float32),
    )


def _block(graph: OpGraph) -> Block:
    given = graph.named
    width, columns = given.w_o.get_dim()
    features = columns // given.heads
    geometry = GatedAttentionBlockGeometry(
        d_model=width,
        h_q=given.heads,
        h_kv=given.w_qkvg.get_dim()[0] // (2 * features) - given.heads,
        d_head=features,
        rope_dim=given.cos.get_dim()[-1],
        qk_norm=given.w_q_norm is not None,
        qk_norm_eps=given.eps,
        attn_scale=given.scale,
        is_causal=given.is_causal,
        window_left=(given.left_bound or 0) - 1,
    )
    return Block(graph, geometry, [getattr(given, name) for name in _INPUTS])


def _declare_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    found: list[Any] = _block(graph).backward(
        given.gradient, (given.projection, given.mixed, given.stats), given.seq_len_kv
    )
    for name, result in wanted.items():
        graph.write(found[_LEAVES.index(name)], result)


forward = GraphOp("gated_attention", _allocate, lambda graph, *_: _block(graph).forward(graph.named.seq_len_kv))
backward = Gradients(forward, _declare_gradients, _LEAVES, saves={"projection": 1, "mixed": 2, "stats": 3})
