"""The ops behind the functions of sparse.py."""

from typing import Any

import torch
from torch import Tensor

import treadle

from .attention_op import as_column, clamped, in_layout_of, scale_of
from .checks import require_axes
from .gradients import Gradients
from .graph_op import GraphOp
from .op_graph import OpGraph

NATIVE_INPUTS = ("query", "key", "value", "gates", "k_compressed", "v_compressed", "k_window", "v_window")


def _require_heads(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            require_axes(name, tensor, "batch", "heads", "tokens", "features")


def _per_row(tensor: Tensor) -> Tensor:
    return tensor[..., None]


def _per_head(sinks: Tensor) -> Tensor:
    return sinks[None, :, None, None]


def _pages(table: Tensor) -> Tensor:
    require_axes("page_table", table, "batch", "pages")
    return table[:, None, :, None]


def _options(graph: OpGraph, *names: str) -> dict[str, Any]:
    """Those that are named, and the ones that describe the sequences. Tensors get the graph's four axes."""
    views = {"counts": _per_row, "page_table": _pages}
    names += ("seq_len_kv", "cu_seq_len_q", "cu_seq_len_kv", "max_seq_len_q", "max_seq_len_kv")
    given = {name: value for name in names if (value := getattr(graph.named, name)) is not None}
    options = {name: graph.view(value, views[name]) if name in views else value for name, value in given.items()}
    return options | {"attn_scale": scale_of(graph)}


def _write_gradients(graph: OpGraph, wanted: dict[str, Tensor], found: dict[str, Any], **views: Any) -> None:
    for name, gradient in found.items():
        if name in wanted:
            graph.write(gradient, wanted[name], views.get(name, lambda whole: whole))
        elif gradient is not None:
            gradient.set_data_type(graph.arguments[name].dtype)


def _refuse_pages(graph: OpGraph) -> None:
    if graph.named.page_table:
        raise RuntimeError("there is no gradient through a page table")


def _allocate_top_k(input: Tensor, counts: Tensor | None, k: int) -> Tensor:
    return input.new_empty(*input.shape[:-1], k, dtype=torch.int32)


def _declare_top_k(graph: OpGraph, input: Any, counts: Any, k: int) -> list[treadle.tensor]:
    return graph.top_k(input, k, counts and graph.view(counts, _per_row))[:1]


def _allocate_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    indices: Tensor,
    counts: Tensor | None,
    sinks: Tensor | None,
    page_table: Tensor | None,
    seq_len_kv: Tensor | None,
    cu_seq_len_q: Tensor | None,
    cu_seq_len_kv: Tensor | None,
    max_seq_len_q: int | None,
    max_seq_len_kv: int | None,
    block_size: int,
    value_features: int | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    _require_heads(query=query, key=key, value=value)
    features = value_features if value is None else value.shape[3]
    return in_layout_of(query, features), query.new_empty(query.shape[:3], dtype=torch.float32)


def _attention_inputs(graph: OpGraph) -> dict[str, Any]:
    given = graph.named
    options = _options(graph, "indices", "counts", "page_table", "block_size", "value_features", "is_causal")
    sinks = given.sinks and graph.view(given.sinks, _per_head)
    return options | {"q": given.query, "k": given.key, "v": given.value, "sink_token": sinks}


def _declare_attention(graph: OpGraph, *_: Any) -> None:
    output, lse = graph.sparse_attention(generate_stats=True, **_attention_inputs(graph))
    graph.write(output, graph.results[0])
    graph.write(lse, graph.results[1], _per_row)


def _declare_attention_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    _refuse_pages(graph)
    found = graph.sparse_attention_backward(
        o=given.output, dO=given.gradient, stats=graph.view(given.lse, _per_row), **_attention_inputs(graph)
    )
    _write_gradients(graph, wanted, dict(zip(("query", "key", "value", "sinks"), found, strict=True)), sinks=_per_head)


def _allocate_scores(
    query: Tensor,
    key: Tensor,
    row_terms: Tensor,
    indices: Tensor | None,
    counts: Tensor | None,
    page_table: Tensor | None,
    seq_len_kv: Tensor | None,
    cu_seq_len_q: Tensor | None,
    cu_seq_len_kv: Tensor | None,
    max_seq_len_q: int | None,
    max_seq_len_kv: int | None,
    causal_ratio: int,
    scale: float | None,
) -> Tensor:
    _require_heads(query=query, key=key)
    entries = key.shape[2] * (1 if page_table is None else page_table.shape[-1])
    if max_seq_len_kv is not None and (page_table is not None or cu_seq_len_kv is not None):
        entries = min(entries, max_seq_len_kv)
    entries = entries if indices is None else indices.shape[-1]
    return query.new_empty(len(query), key.shape[1], query.shape[2], entries, dtype=torch.float32)


def _scores(graph: OpGraph, op: Any, *more: Any) -> Any:
    given = graph.named
    options = _options(graph, "indices", "counts", "page_table", "causal_ratio")
    return op(given.query, given.key, graph.view(given.row_terms, _per_row), *more, **options)


def _allocate_choice(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    counts: Tensor | None,
    page_table: Tensor | None,
    seq_len_kv: Tensor | None,
    cu_seq_len_q: Tensor | None,
    cu_seq_len_kv: Tensor | None,
    max_seq_len_q: int | None,
    max_seq_len_kv: int | None,
    k: int,
    causal_ratio: int,
    scale: float | None,
) -> Tensor:
    _require_heads(query=query, key=key)
    return query.new_empty(len(query), key.shape[1], query.shape[2], k, dtype=torch.int32)


def _declare_choice(graph: OpGraph, query: Any, key: Any, weights: Any, *_: Any) -> list[treadle.tensor]:
    options = _options(graph, "counts", "page_table", "causal_ratio")
    return graph.indexer_top_k(query, key, graph.view(weights, _per_row), graph.named.k, **options)[:1]


def _declare_indexer_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    _refuse_pages(graph)
    found = _scores(graph, graph.indexer_scores_backward, graph.named.gradient)
    _write_gradients(graph, wanted, dict(zip(("query", "key", "row_terms"), found, strict=True)), row_terms=_per_row)


def _allocate_native(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: Tensor,
    k_compressed: Tensor | None,
    v_compressed: Tensor | None,
    k_window: Tensor | None,
    v_window: Tensor | None,
    seq_len_kv: Tensor | None,
    cu_seq_len_q: Tensor | None,
    cu_seq_len_kv: Tensor | None,
    max_seq_len_q: int | None,
    max_seq_len_kv: int | None,
    block_size: int,
    block_count: int,
    window_size: int,
    compress_stride: int | None,
    compress_size: int | None,
    initial_blocks: int,
    local_blocks: int,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _require_heads(query=query, key=key, value=value)
    branch_rows = (3 if window_size else 2, *query.shape[:3])
    return (
        in_layout_of(query, value.shape[3]),
        query.new_empty(len(query), key.shape[1], query.shape[2], block_count, dtype=torch.int32),
        query.new_empty(*branch_rows, value.shape[3]),
        query.new_empty(*branch_rows, 1, dtype=torch.float32),
    )


def _native(graph: OpGraph, op: Any, *more: Any, **keywords: Any) -> Any:
    sizes = ("block_size", "block_count", "window_size", "compress_stride", "compress_size")
    inputs = (getattr(graph.named, name) for name in NATIVE_INPUTS[:4])
    return op(*inputs, *more, **_options(graph, *NATIVE_INPUTS[4:], *sizes), **keywords)


def _declare_native(graph: OpGraph, *_: Any) -> Any:
    forced = {"initial_blocks": graph.named.initial_blocks, "local_blocks": graph.named.local_blocks}
    return _native(graph, graph.native_sparse_attention, is_training=True, **forced)


def _declare_native_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    saved = given.gradient, given.block_indices, given.branch_o, given.branch_stats
    found = _native(graph, graph.native_sparse_attention_backward, *saved)
    _write_gradients(graph, wanted, dict(zip(NATIVE_INPUTS, found, strict=True)))


def _allocate_latent(
    query: Tensor,
    cache: Tensor,
    seq_len_kv: Tensor,
    page_table: Tensor | None,
    value_features: int,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    _require_heads(query=query, cache=cache)
    if not 0 < value_features <= cache.shape[3]:
        raise ValueError(f"value_features is {value_features}, but the cache has {cache.shape[3]} features")
    if page_table is not None and len(cache) == 0:
        raise ValueError("the cache has no pages")
    return in_layout_of(query, value_features), query.new_empty(query.shape[:3], dtype=torch.float32)


def _declare_latent(graph: OpGraph, query: Any, cache: Any, seq_len_kv: Any, table: Any, *_: Any) -> None:
    if table:
        last_page = graph.tensor_scalar(cache.get_dim()[0] - 1)
        table = clamped(graph, graph.view(table, _pages), graph.tensor_scalar(0), last_page)
    output, lse = graph.sdpa(
        query,
        cache,
        graph.slice(cache, [slice(None)] * 3 + [slice(graph.named.value_features)]),
        generate_stats=True,
        attn_scale=scale_of(graph),
        use_padding_mask=True,
        seq_len_kv=as_column(graph, seq_len_kv),
        use_causal_mask_bottom_right=graph.named.is_causal,
        paged_attention_k_table=table,
        paged_attention_v_table=table,
        use_deterministic_algorithm=torch.are_deterministic_algorithms_enabled(),
    )
    graph.write(output, graph.results[0])
    graph.write(lse, graph.results[1], _per_row)


top_k = GraphOp("top_k", _allocate_top_k, _declare_top_k)
attention = GraphOp("sparse_attention", _allocate_attention, _declare_attention)
indexer = GraphOp("indexer_scores", _allocate_scores, lambda graph, *_: [_scores(graph, graph.indexer_scores)])
indexer_top_k = GraphOp("indexer_top_k", _allocate_choice, _declare_choice)
importance = GraphOp("key_importance", _allocate_scores, lambda graph, *_: [_scores(graph, graph.key_importance)])
native = GraphOp("native_sparse_attention", _allocate_native, _declare_native)
latent = GraphOp("latent_attention", _allocate_latent, _declare_latent)

Gradients(
    attention,
    _declare_attention_gradients,
    ("query", "key", "value", "sinks"),
    saves={"output": 0, "lse": 1},
    shown=2,
    like=in_layout_of,
)
Gradients(indexer, _declare_indexer_gradients, ("query", "key", "row_terms"), like=in_layout_of)
Gradients(
    native,
    _declare_native_gradients,
    NATIVE_INPUTS,
    saves={"block_indices": 1, "branch_o": 2, "branch_stats": 3},
    shown=2,
    like=in_layout_of,
)
