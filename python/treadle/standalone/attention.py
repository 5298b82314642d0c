"""The attention entry points that the original has for head size 256; here they take any."""

import math
from types import SimpleNamespace
from typing import Any

import torch

import treadle
from treadle.api_base import Arguments, Declaration


class AttentionOperands:
    """Tensors are (B, H, S, D), or with cumulative lengths (T, H, D) or (1, T, H, D). lse lacks the last axis."""

    def __init__(self, declaration: Declaration) -> None:
        self.declaration, self.graph, given = declaration, declaration.graph, declaration.given
        left, right = given.window_size
        self.starts: dict[str, treadle.tensor] = {}
        self.options: dict[str, Any] = {
            "attn_scale": given.scale_softmax or declaration.layout("q").shape[-1] ** -0.5,
            "diagonal_alignment": treadle.diagonal_alignment.BOTTOM_RIGHT,
            "diagonal_band_left_bound": left + 1 if left >= 0 else None,
            "diagonal_band_right_bound": 0 if given.is_causal else right if right >= 0 else None,
        }
        if declaration.has("cum_seqlen_q") or declaration.has("cum_seqlen_k"):
            self.batch = math.prod(declaration.layout("cum_seqlen_q").shape) - 1
            self.starts = {side: declaration.read(f"cum_seqlen_{side}", [self.batch + 1, 1, 1, 1]) for side in "qk"}
            self.options |= {"cu_seq_len_q": self.starts["q"], "cu_seq_len_kv": self.starts["k"]}
            self.options |= {"use_padding_mask": True, "max_total_seq_len_q": declaration.layout("q").shape[-3]}

    def bind(self, name: str, tensor: treadle.tensor | None = None) -> treadle.tensor:
        tensor = tensor or self.graph.tensor([])
        shape, stride, *_ = self.declaration.layout(name)
        if name == "lse":
            rank = 2 if self.starts else 3
            shape, stride = [*shape[:rank], 1], [*stride[:rank], 1]
        if not self.starts:
            return self.declaration.bind(name, tensor, shape, stride)
        side = "k" if name[-1] in "kv" else "q"
        (tokens, heads, size), (token_step, head_step, step) = shape[-3:], stride[-3:]
        longest = getattr(self.declaration.given, f"max_s_{side}") or tokens
        dims, strides = [self.batch, heads, longest, size], [longest * token_step, head_step, token_step, step]
        self.declaration.bind(name, tensor, dims, strides)
        return tensor.set_ragged_offset(self.starts[side]).set_ragged_offset_multiplier(token_step)


def forward(declaration: Declaration) -> None:
    """o = scale_output softmax(scale_softmax q k^T) v, and each row's log-sum-exp. Bands start at the bottom right."""
    attention = AttentionOperands(declaration)
    if declaration.given.scale_output != 1:
        # The two factors of a user's dropout multiply the probabilities, inside the kernel.
        factors = (declaration.given.scale_output, 1.0)
        attention.options["dropout"] = tuple(
            declaration.graph.tensor_scalar(x, treadle.scalar_type.RUNTIME_PARAM) for x in factors
        )
    q, k, v = map(attention.bind, "qkv")
    o, lse = declaration.graph.sdpa(q, k, v, generate_stats=True, **attention.options)
    attention.bind("o", o)
    attention.bind("lse", lse)


def backward(declaration: Declaration) -> None:
    """The gradients of attention, from its result and log-sum-exp."""
    attention = AttentionOperands(declaration)
    q, k, v, o, do, lse = map(attention.bind, ("q", "k", "v", "o", "do", "lse"))
    gradients = declaration.graph.sdpa_backward(q, k, v, o, do, lse, **attention.options)
    for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
        attention.bind(name, gradient)


def allocate_forward(x: SimpleNamespace) -> Arguments:
    rows = x.q.shape[:3] if x.cum_seqlen_q is None else x.q.shape[-3:-1]
    return {"o": torch.empty_like(x.q), "lse": x.q.new_empty(rows, dtype=torch.float32)}


def allocate_backward(x: SimpleNamespace) -> Arguments:
    return {"dq": torch.empty_like(x.q), "dk": torch.empty_like(x.k), "dv": torch.empty_like(x.v)}
