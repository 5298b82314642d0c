"""Attention, with the original's signature."""

from typing import Any

import torch
from torch import Tensor

from treadle.torch import attention, attention_op

# The original's private names, which programs read and clear.
_fprop_cache = attention_op.forward.graphs
_bprop_cache = attention_op.backward.graphs


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    diagonal_alignment: int = 0,
    left_bound: int = -1,
    right_bound: int = -1,
    seq_len_q: Tensor | None = None,
    seq_len_kv: Tensor | None = None,
    cumulative_seq_len_q: Tensor | None = None,
    cumulative_seq_len_kv: Tensor | None = None,
) -> Tensor:
    """treadle.torch.scaled_dot_product_attention, where -1 is no bound and an alignment of 1 is bottom right.

    The cumulative lengths are ragged offsets: they count elements, with heads inside tokens.
    """
    options: dict[str, Any] = {
        "dropout_p": dropout_p,
        "is_causal": is_causal and right_bound < 0,
        "scale": scale,
        "left_bound": left_bound if left_bound >= 0 else None,
        "right_bound": right_bound if right_bound >= 0 else None,
        "bottom_right": bool(int(diagonal_alignment)),
        "seq_len_q": seq_len_q,
        "seq_len_kv": seq_len_kv,
    }
    if cumulative_seq_len_q is None and cumulative_seq_len_kv is None:
        return attention.scaled_dot_product_attention(query, key, value, attn_mask, enable_gqa=enable_gqa, **options)
    if attn_mask is not None:
        raise NotImplementedError("packed sequences take no attn_mask")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}; that needs enable_gqa=True")
    tokens = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    starts = _starts(cumulative_seq_len_q, query), _starts(cumulative_seq_len_kv, key)
    packed = attention.varlen_attention(*tokens, *starts, query.shape[2], key.shape[2], **options)  # type: ignore[call-arg]
    return packed.unflatten(0, (query.shape[0], query.shape[2])).transpose(1, 2)


def _starts(offsets: Tensor | None, tensor: Tensor) -> Tensor:
    batch, heads, tokens, features = tensor.shape
    if offsets is None:
        return torch.arange(batch + 1, device=tensor.device) * tokens
    return offsets.flatten() // (heads * features)
