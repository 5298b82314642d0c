"""Attention: dense, packed and paged."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .attention_op import forward
from .graph_op import autocast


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
    left_bound: int | None = None,
    right_bound: int | None = None,
    bottom_right: bool = False,
    seq_len_q: Tensor | None = None,
    seq_len_kv: Tensor | None = None,
    key_intervals: Tensor | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """torch.nn.functional.scaled_dot_product_attention, with more options. A row that sees no key gives zeros.

    Args:
        left_bound: A query sees this many keys up to the diagonal, the diagonal among them: a sliding window.
        right_bound: It sees this many beyond the diagonal. `is_causal` makes it 0.
        bottom_right: The diagonal ends at the last query and key, as decoding needs.
        seq_len_q, seq_len_kv: The length of each batch entry, as integers on the device.
        key_intervals: int32 [batch or 1, heads or 1, queries, n], with n odd. With the bounds F0 <= F1 <= ...,
            a query sees the keys in [0, F0), [F1, F2) and so on. Other blocks are skipped.
        sinks: One more logit for each head, which has no value.
        soft_cap: Scores become soft_cap * tanh(score / soft_cap), before the mask is added.
        return_lse: Also return each row's log(sum(exp(score))), in fp32. It has a gradient.
    """
    query, key, value = autocast(query, key, value)
    shape, key_shape, value_shape = query.shape, key.shape, value.shape
    is_regular = len(shape) == len(key_shape) == len(value_shape) == 4 and shape[0] == key_shape[0] == value_shape[0]
    if not enable_gqa and not (is_regular and shape[1] == key_shape[1] == value_shape[1]):
        heads = [tensor.shape[-3] if tensor.dim() > 2 else 1 for tensor in (query, key, value)]
        if any(count not in (1, heads[0]) for count in heads):
            raise ValueError(f"query, key and value have {heads} heads; grouped-query attention needs enable_gqa=True")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype).log()  # 0 or -inf.

    batch = (shape[0],)
    if not is_regular:
        batch = torch.broadcast_shapes(shape[:-3], key_shape[:-3], value_shape[:-3])
        query, key, value = (_with_one_batch_axis(tensor, batch) for tensor in (query, key, value))
    if attn_mask is not None and not (is_regular and attn_mask.dim() == 4):
        attn_mask = _with_one_batch_axis(attn_mask, batch if math.prod(attn_mask.shape[:-3]) > 1 else ())

    tensors = (
        attn_mask,
        _in_fp32(sinks),
        seq_len_q,
        seq_len_kv,
        None,
        None,
        None,
        key_intervals,
        _seed(query, dropout_p),
    )
    band = (left_bound, 0 if is_causal else right_bound, bottom_right)
    output, lse = forward(query, key, value, *tensors, 0, 0, dropout_p, scale, soft_cap, *band)
    if not is_regular:
        rank = min(max(len(shape), len(key_shape), len(value_shape)), 3)
        output, lse = output.view(*batch, *output.shape[-rank:]), lse.view(*batch, *lse.shape[1 - rank :])
    return (output, lse) if return_lse else output


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_len_q: Tensor,
    cu_seq_len_kv: Tensor,
    max_seq_len_q: int,
    max_seq_len_kv: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    left_bound: int | None = None,
    right_bound: int | None = None,
    bottom_right: bool = True,
    seq_len_q: Tensor | None = None,
    seq_len_kv: Tensor | None = None,
    zero_padding: bool = True,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within each of several sequences that lie end to end. See scaled_dot_product_attention for the options.

    Args:
        query, key, value: [tokens, heads, features]. The result is too, and the log-sum-exp is [heads, tokens].
        cu_seq_len_q, cu_seq_len_kv: [sequences + 1] integers on the device: where each starts, and where the last ends.
        max_seq_len_q, max_seq_len_kv: At least the longest length.
        seq_len_q, seq_len_kv: For sequences that do not fill the room up to the next.
        zero_padding: It has no effect: tokens that are in no sequence always get zeros, in the gradients too.
    """
    query, key, value = autocast(query, key, value)
    tensors = (_in_fp32(sinks), seq_len_q, seq_len_kv, cu_seq_len_q, cu_seq_len_kv, None, None, _seed(query, dropout_p))
    band = (left_bound, 0 if is_causal else right_bound, bottom_right)
    sizes = (max_seq_len_q, max_seq_len_kv)
    results = forward(query, key, value, None, *tensors, *sizes, dropout_p, scale, soft_cap, *band)
    return results if return_lse else results[0]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_len_kv: Tensor,
    *,
    cu_seq_len_q: Tensor | None = None,
    max_seq_len_q: int = 0,
    is_causal: bool = True,
    scale: float | None = None,
    left_bound: int | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention over a paged cache, for decoding and chunked prefill. It has no gradient.

    Args:
        query: [batch, heads, queries, features], which are the last tokens of each sequence. With `cu_seq_len_q` and
            `max_seq_len_q` they are packed, as for varlen_attention.
        key_cache, value_cache: [pages, heads, page size, features], with any strides.
        page_table: [batch, pages of a sequence]. Entries beyond a sequence's length may hold anything.
        seq_len_kv: [batch]: the tokens in the cache, the queries' own among them.
    """
    (query,) = autocast(query)
    tensors = (None, _in_fp32(sinks), None, seq_len_kv, cu_seq_len_q, None, page_table, None, None)
    band = (left_bound, 0 if is_causal else None, True)
    results = forward(query, key_cache, value_cache, *tensors, max_seq_len_q, 0, 0.0, scale, soft_cap, *band)
    return results if return_lse else results[0]


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The attention over all of several sets of keys, and its log-sum-exp, from those over each set.

    A log-sum-exp has its output's shape without the features, so transpose those of varlen_attention.
    """
    parts = torch.stack(list(lses))
    sees_nothing = parts.isneginf().all(0)
    parts = parts.masked_fill(sees_nothing, 0)  # Or the weights and their gradients would be NaN.
    merged = (parts.softmax(0)[..., None] * torch.stack(list(outputs))).sum(0)
    return merged.to(outputs[0].dtype), parts.logsumexp(0).masked_fill(sees_nothing, -math.inf)


def _in_fp32(sinks: Tensor | None) -> Tensor | None:
    return None if sinks is None else sinks.float()


def _seed(query: Tensor, dropout_p: float) -> Tensor | None:
    """It is drawn on the device, so each replay of a CUDA graph has its own."""
    return torch.randint_like(query.new_empty(1, dtype=torch.int64), 1 << 62) if dropout_p else None


def _with_one_batch_axis(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    rest = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest) if batch else tensor.reshape(1, *rest)
