"""Block-sparse and HSTU attention, dense or packed. See docs/sparse_attention.md and docs/hstu.md."""

from typing import Any

import torch
from torch import Tensor

import treadle

from .attention_op import Side, fold_lse_gradient, in_layout_of, scale_of
from .checks import require_axes
from .gradients import Gradients
from .graph_op import GraphOp, autocast
from .op_graph import OpGraph

BlockSize = int | tuple[int, int]
Packing = tuple[Tensor, Tensor, int, int]
"""Where each sequence's queries and keys start, as [sequences + 1] integers, and the most that one has of each."""


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_map: Tensor | None = None,
    *,
    block_size: BlockSize = 128,
    key_intervals: Tensor | None = None,
    key_mask: Tensor | None = None,
    is_causal: bool = False,
    bottom_right: bool = False,
    scale: float | None = None,
    packing: Packing | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Softmax attention over the blocks of scores that `block_map` keeps. A row that sees no key gives zeros.

    Args:
        query, key, value: [batch, heads, tokens, features], or with `packing` [tokens, heads, features].
        block_map: [1 or batch, a divisor of the heads, blocks of queries, blocks of keys]: 0 or False for an empty
            block, 1 or True for a partial one, and 2 for a full one.
        key_intervals: int32 [1 or batch, 1 or heads, queries, an odd number]. In partial blocks a query with the bounds
            F keeps the keys in [0, F0), [F1, F2) and so on. Without a `block_map`, they derive one.
        key_mask: Boolean [1 or batch, 1 or heads, 1 or queries, keys]: what partial blocks keep.
        return_lse: Also return each row's log(sum(exp(score))), in fp32. It has a gradient.
    """
    starts_q, starts_kv, *longest = packing or (None, None, 0, 0)
    tensors = (None, block_map, key_intervals, key_mask, None, None, starts_q, starts_kv, None)
    band = (None, 0 if is_causal else None, bottom_right)
    results = forward(
        *autocast(query, key, value), *tensors, *longest, *_sides(block_size), scale, None, *band, deterministic
    )
    return results if return_lse else results[0]


def hstu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    output_scale: float = 1.0,
    is_causal: bool = False,
    left_bound: int | None = None,
    right_bound: int | None = None,
    bottom_right: bool = True,
    key_intervals: Tensor | None = None,
    packing: Packing | None = None,
    deterministic: bool = False,
) -> Tensor:
    """output_scale * silu(scale * query @ key.mT + bias) @ value, over the keys that each query sees.

    The bounds are those of scaled_dot_product_attention, and the other options those of block_sparse_attention.
    """
    starts_q, starts_kv, *longest = packing or (None, None, 0, 0)
    tensors = (bias, None, key_intervals, None, None, None, starts_q, starts_kv, None)
    band = (left_bound, 0 if is_causal else right_bound, bottom_right)
    settings = (*longest, *_sides(128), scale, output_scale, *band, deterministic)
    output: Tensor = forward(*autocast(query, key, value), *tensors, *settings)[0]
    return output


def block_map_of_lists(
    indices: Tensor,
    counts: Tensor | None = None,
    full_indices: Tensor | None = None,
    full_counts: Tensor | None = None,
    *,
    key_blocks: int,
) -> Tensor:
    """A block map from the partial and the full blocks of keys that each block of queries lists.

    Indices are [batch, heads, blocks of queries, any number], and counts lack the last axis. An index that is out of
    range or past its count is ignored.
    """
    block_map: Tensor = _of_lists(indices, counts, full_indices, full_counts, key_blocks)
    return block_map


def block_map_of_intervals(key_intervals: Tensor, keys: int, block_size: BlockSize = 128) -> Tensor:
    """The map that block_sparse_attention would derive in each call."""
    block_map: Tensor = _of_intervals(key_intervals, keys, *_sides(block_size))
    return block_map


def unpack_intervals(bounds: Tensor, starts: Tensor, longest: int) -> Tensor:
    """The `key_intervals` of packed queries, from bounds that are [1 or heads, an odd number, tokens].

    A sequence's last row also fills its padding, so that its blocks may still be full.
    """
    require_axes("the mask's bounds", bounds, "heads", "bounds", "tokens")
    rows = torch.minimum(starts[:-1, None] + torch.arange(longest, device=starts.device), starts[1:, None] - 1)
    return bounds[:, :, rows.clamp(0, bounds.shape[2] - 1)].permute(2, 0, 3, 1)


def _sides(block_size: BlockSize) -> tuple[int, int]:
    return (block_size, block_size) if isinstance(block_size, int) else block_size


def _allocate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    block_map: Tensor | None,
    key_intervals: Tensor | None,
    key_mask: Tensor | None,
    seq_len_q: Tensor | None,
    seq_len_kv: Tensor | None,
    starts_q: Tensor | None,
    starts_kv: Tensor | None,
    page_table: Tensor | None,
    longest_q: int,
    longest_kv: int,
    query_block_size: int,
    key_block_size: int,
    scale: float | None,
    output_scale: float | None,
    left_bound: int | None,
    right_bound: int | None,
    bottom_right: bool,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    """An `output_scale` makes it HSTU, whose log-sum-exp is empty. The `page_table` must hold valid pages."""
    packed, dense = ("tokens", "heads", "features"), ("batch", "heads", "tokens", "features")
    require_axes("query", query, *(dense if starts_q is None else packed))
    for name, tensor in (("key", key), ("value", value)):
        require_axes(name, tensor, *(dense if starts_kv is None else packed))
    if starts_kv is not None and key.shape[0] != value.shape[0]:
        raise ValueError(f"key has {key.shape[0]} tokens, but value has {value.shape[0]}")
    rows = query.shape[:3] if starts_q is None else (query.shape[1], query.shape[0])
    lse = query.new_empty(rows if output_scale is None else 0, dtype=torch.float32)
    return in_layout_of(query, value.shape[-1]), lse


def _options(graph: OpGraph) -> tuple[Side, Side, dict[str, Any]]:
    """The keywords that both passes share."""
    given = graph.named
    queries, keys = (Side(graph, *names, graph.tensor_scalar(0)) for names in (("query", "q"), ("key", "kv")))
    alignment = treadle.diagonal_alignment
    options = {name: getattr(given, name) for name in ("bias", "block_map", "query_block_size", "key_block_size")}
    options |= {"q": queries.read(given.query), "k": keys.read(given.key), "v": keys.read(given.value)}
    rows = options["q"].get_dim()[2]
    options |= {
        "attn_scale": scale_of(graph),
        "key_intervals": given.key_intervals
        and graph.view(given.key_intervals, lambda bounds: bounds[..., :rows, :] if given.starts_q else bounds),
        "mask_mod": given.key_mask and (lambda *_: given.key_mask),
        "diagonal_band_left_bound": given.left_bound,
        "diagonal_band_right_bound": given.right_bound,
        "diagonal_alignment": alignment.BOTTOM_RIGHT if given.bottom_right else alignment.TOP_LEFT,
        "use_padding_mask": bool(queries.options),
        "use_deterministic_algorithm": given.deterministic or torch.are_deterministic_algorithms_enabled(),
    }
    return queries, keys, options | queries.options | keys.options


def _declare(graph: OpGraph, *operands: Any) -> None:
    queries, _, options = _options(graph)
    if table := graph.named.page_table:
        options |= {"paged_attention_k_table": table, "paged_attention_v_table": table}
    if graph.named.output_scale is None:
        output, lse = graph.sdpa(generate_stats=True, **options)
        queries.write(lse, graph.results[1], is_lse=True)
    else:
        output = graph.hstu_attention(output_scale=graph.named.output_scale, **options)
    queries.write(output, graph.results[0])


def _declare_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    queries, keys, options = _options(graph)
    options["dO"] = queries.read(given.gradient)
    if "bias" in wanted:
        options["dBias"] = graph.write(treadle.tensor(), wanted["bias"])
    if given.output_scale is None:
        found = graph.sdpa_backward(o=queries.read(given.output), stats=queries.read(given.lse, is_lse=True), **options)
    else:
        found = graph.hstu_attention_backward(output_scale=given.output_scale, **options)
    for name, gradient in zip(("query", "key", "value"), found, strict=True):
        gradient.set_data_type(graph.arguments[name].dtype)
        if name in wanted:
            (queries if name == "query" else keys).write(gradient, wanted[name])


def _fold(d_lse: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    return fold_lse_gradient(d_lse, *saved) if d_lse.dim() > 1 else saved


forward = GraphOp("masked_attention", _allocate, _declare)
backward = Gradients(
    forward,
    _declare_gradients,
    ["query", "key", "value", "bias"],
    saves={"output": 0, "lse": 1},
    like=in_layout_of,
    fold=_fold,
)


def _allocate_of_lists(
    indices: Tensor, counts: Tensor | None, full_indices: Tensor | None, full_counts: Tensor | None, key_blocks: int
) -> Tensor:
    return indices.new_empty(*indices.shape[:3], key_blocks, dtype=torch.uint8)


def _allocate_of_intervals(key_intervals: Tensor, keys: int, query_block_size: int, key_block_size: int) -> Tensor:
    require_axes("key_intervals", key_intervals, "batch", "heads", "queries", "bounds")
    batch, heads, queries, _ = key_intervals.shape
    blocks = -(-queries // query_block_size), -(-keys // key_block_size)
    return key_intervals.new_empty(batch, heads, *blocks, dtype=torch.uint8)


_of_lists = GraphOp("block_map_of_lists", _allocate_of_lists, lambda g, *given: [g.block_map_of_lists(*given)])
_of_intervals = GraphOp(
    "block_map_of_intervals", _allocate_of_intervals, lambda g, *given: [g.block_map_of_intervals(*given)]
)
