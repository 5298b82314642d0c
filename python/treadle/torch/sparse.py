"""Attention over lists of keys, and the two layers that make their own lists. See docs/listed_attention.md.

Tensors are [batch, heads, tokens, features], with any strides. `sequences` stands for the keywords of _sequences.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import sparse_ops as ops
from .graph_op import autocast


def _sequences(
    seq_len_kv: Tensor | None = None,
    cu_seq_len_q: Tensor | None = None,
    cu_seq_len_kv: Tensor | None = None,
    max_seq_len_q: int | None = None,
    max_seq_len_kv: int | None = None,
) -> tuple[Any, ...]:
    return seq_len_kv, cu_seq_len_q, cu_seq_len_kv, max_seq_len_q, max_seq_len_kv


def top_k(input: Tensor, k: int, counts: Tensor | None = None) -> Tensor:
    """The int32 indices of the k largest elements along the last axis, in ascending order and filled up with -1.

    -inf is never chosen, nor is anything past a row's entry in `counts`.
    """
    indices: Tensor = ops.top_k(input.detach(), counts, k)
    return indices


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    indices: Tensor,
    *,
    counts: Tensor | None = None,
    block_size: int = 1,
    value_features: int | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    sinks: Tensor | None = None,
    page_table: Tensor | None = None,
    return_lse: bool = False,
    **sequences: Any,
) -> Any:
    """Each query attends to the keys in its own list. The log-sum-exp has no gradient.

    Args:
        value: With None, the values are the first `value_features` of the keys.
        indices: [batch, key heads or 1, queries, entries], each naming `block_size` keys. Those that are negative,
            outside the sequence or past the list's entry in `counts` are masked.
        is_causal: Also masks the keys after the query, the last query being at the last key.
        page_table: [batch, pages], with `seq_len_kv`. The keys are then [pages, heads, page size, features].
    """
    tensors = (*autocast(query, key, value), indices, counts, None if sinks is None else sinks.float(), page_table)
    results = ops.attention(*tensors, *_sequences(**sequences), block_size, value_features, is_causal, scale)
    return results if return_lse else results[0]


def latent_attention(
    query: Tensor,
    cache: Tensor,
    seq_len_kv: Tensor,
    page_table: Tensor | None = None,
    *,
    value_features: int = 512,
    is_causal: bool = True,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """MLA decoding: attention over a cache whose first `value_features` are also the values. It has no gradient."""
    results = ops.latent(*autocast(query), cache, seq_len_kv, page_table, value_features, is_causal, scale)
    return results if return_lse else results[0]


def indexer_scores(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    indices: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    causal_ratio: int = 0,
    scale: float | None = None,
    page_table: Tensor | None = None,
    **sequences: Any,
) -> Tensor:
    """The sum over heads of weights * relu(scale * query . key), for all keys or the listed ones; -inf where masked.

    `weights` is [batch, heads, queries], and the result is fp32 [batch, key heads, queries, keys or entries].
    """
    tensors = (*autocast(query, key), weights, indices, counts, page_table)
    scores: Tensor = ops.indexer(*tensors, *_sequences(**sequences), causal_ratio, scale)
    return scores


def indexer_top_k(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    k: int,
    *,
    counts: Tensor | None = None,
    causal_ratio: int = 0,
    scale: float | None = None,
    page_table: Tensor | None = None,
    **sequences: Any,
) -> Tensor:
    """top_k of indexer_scores, which never holds the scores of all queries at once."""
    tensors = (*autocast(query.detach(), key.detach()), weights.detach(), counts, page_table)
    indices: Tensor = ops.indexer_top_k(*tensors, *_sequences(**sequences), k, causal_ratio, scale)
    return indices


def key_importance(
    query: Tensor,
    key: Tensor,
    lse: Tensor,
    indices: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    causal_ratio: int = 0,
    scale: float | None = None,
    page_table: Tensor | None = None,
    **sequences: Any,
) -> Tensor:
    """As indexer_scores, but the sum of the attention probabilities that `lse` implies. It has no gradient."""
    tensors = (*autocast(query.detach(), key.detach()), lse.detach(), indices, counts, page_table)
    scores: Tensor = ops.importance(*tensors, *_sequences(**sequences), causal_ratio, scale)
    return scores


def deepseek_sparse_attention(
    query: Tensor,
    latent: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    index_weights: Tensor,
    k: int = 2048,
    *,
    value_features: int = 512,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_loss: bool = False,
    **sequences: Any,
) -> Any:
    """Causal attention over the k tokens that the indexer ranks highest. `sequences` may include a page table.

    With `return_loss` it also returns each query's KL divergence of the indexer's softmax over those tokens from the
    attention that they got, [batch, 1, queries]. That is the only way by which the indexer's inputs get a gradient.
    """
    indexer = (index_query, index_key, index_weights)
    indices = indexer_top_k(*indexer, k, causal_ratio=1, **sequences)
    output, lse = sparse_attention(
        query,
        latent,
        None,
        indices,
        value_features=value_features,
        scale=scale,
        sinks=sinks,
        return_lse=True,
        **sequences,
    )
    if not return_loss:
        return output
    target = torch.nn.functional.normalize(key_importance(query, latent, lse, indices, scale=scale, **sequences), 1, -1)
    # A finite floor keeps a row that has no tokens free of NaN.
    predicted = indexer_scores(*indexer, indices, **sequences).nan_to_num(math.nan, neginf=-1e30).log_softmax(-1)
    return output, (torch.xlogy(target, target) - target * predicted).sum(-1)


def native_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: Tensor,
    *,
    block_size: int = 64,
    block_count: int = 16,
    window_size: int = 512,
    compress_stride: int | None = None,
    compress_size: int | None = None,
    compressed: tuple[Tensor, Tensor] | None = None,
    window: tuple[Tensor, Tensor] | None = None,
    initial_blocks: int = 1,
    local_blocks: int = 2,
    scale: float | None = None,
    return_indices: bool = False,
    **sequences: Any,
) -> Any:
    """A gated sum of causal attention over compressed keys, over the most important blocks, and over a window.

    Args:
        gates: [batch, heads, queries, 3], for the branches in that order. No sigmoid is applied.
        compress_stride, compress_size: A compressed key stands for so many tokens. Both default to `block_size`.
        compressed, window: That branch's own keys and values. By default, means of `key` and `value`, and themselves.
        initial_blocks, local_blocks: So many first blocks, and blocks up to the query's own, are always chosen.
    """
    query, key, value, *own = autocast(query, key, value, *(compressed or (None, None)), *(window or (None, None)))
    sizes = (block_size, block_count, window_size, compress_stride, compress_size, initial_blocks, local_blocks)
    results = ops.native(query, key, value, gates, *own, *_sequences(**sequences), *sizes, scale)
    return results[:2] if return_indices else results[0]
