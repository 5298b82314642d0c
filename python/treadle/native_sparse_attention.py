"""The original's NSA entry points: the three branches and the choice of blocks, one at a time."""

import math
from types import SimpleNamespace
from typing import Any

import torch

import treadle
from treadle.api_base import Arguments, Declaration, EntryPoint
from treadle.standalone.attention import AttentionOperands
from treadle.standalone.sparse_operands import INT32, SparseOperands


def _packing(x: SparseOperands) -> dict[str, Any]:
    return {
        "cu_seq_len_q": x.bind("cum_seqlen_q", "d") or x.bind("cumulative_s_q", "d"),
        "cu_seq_len_kv": x.bind("cum_seqlen_k", "d") or x.bind("cumulative_s_k", "d"),
        "max_seq_len_q": x.given.max_s_q,
        "max_seq_len_kv": x.given.max_s_k,
    }


def _selection(declaration: Declaration) -> None:
    """Each token attends to its listed blocks, with no causal mask. l is the row's sum, m its maximum."""
    x = SparseOperands(declaration)
    o, _ = x.g.sparse_attention(
        *(x.bind(name, "thd") for name in ("q", "k", "v", "block_indices")),
        counts=x.bind("block_counts", "th"),
        block_size=x.given.block_size,
        attn_scale=x.scale(x.given.scale_softmax),
        score_max=x.bind("m", "th", treadle.tensor()),
        score_sum_exp=x.bind("l", "th", treadle.tensor()),
        **_packing(x),
    )
    x.bind("o", "thd", o)


def _compression(declaration: Declaration) -> None:
    """Attention over compressed keys. Each stands for queries // keys tokens, and is seen once those have ended."""
    x, given = SparseOperands(declaration), declaration.given
    g = x.g
    vars(given).update(window_size=(-1, -1), is_causal=False, max_s_q=None, max_s_k=None)
    attention = AttentionOperands(declaration)
    q, k, v = map(attention.bind, "qkv")
    lengths: list[Any] = [q.get_dim()[2], k.get_dim()[2]]
    if attention.starts:
        ends = [[g.slice(each, [part]) for part in (slice(1, None), slice(-1))] for each in attention.starts.values()]
        lengths = [x.integer(g.sub, *pair) for pair in ends]
    stride = x.integer(g.max, x.integer(g.div, *lengths), 1)

    def mask(_: treadle.pygraph, score: treadle.tensor) -> Any:
        query, key = (x.integer(g.add, x.coordinate(t.get_dim()[2], axis), 1) for t, axis in ((q, 2), (k, 3)))
        has_ended = g.cmp_le(x.integer(g.mul, key, stride), query, compute_data_type=INT32)
        return g.binary_select(score, x.number(-math.inf), has_ended)

    attention.options["attn_scale"] = x.scale(given.scale_softmax) * given.scale_q * given.scale_k
    if given.scale_v * given.inv_scale_o != 1:  # The factors of a user's dropout multiply the probabilities.
        attention.options["dropout"] = x.number(float(given.scale_v)), x.number(float(given.inv_scale_o))
    o, lse = g.sdpa(q, k, v, generate_stats=declaration.has("lse"), score_mod=mask, **attention.options)
    attention.bind("o", o)
    if lse is not None:
        attention.bind("lse", lse)


def _sliding_window(declaration: Declaration) -> None:
    """Attention in a band about the top-left diagonal. Packed tensors need lengths, and may have ragged offsets."""
    x, given = SparseOperands(declaration), declaration.given
    g, is_packed = x.g, len(declaration.layout("q").shape) == 3
    lengths = {side: x.bind(f"seq_len_{side}", "b") for side in ("q", "kv")}
    if is_packed and None in lengths.values():
        raise ValueError("packed tensors need seq_len_q and seq_len_kv")

    def bind(name: str, output: treadle.tensor | None = None) -> Any:
        tensor = x.bind(name, "thd" if is_packed else "bhtd", output)
        if not is_packed or tensor is None:
            return tensor
        side = "kv" if name in "kv" else "q"
        batch, (_, heads, tokens, features) = lengths[side].get_dim()[0], tensor.get_dim()
        tensor.set_dim([batch, heads, getattr(given, f"max_seq_len_{side}", None) or tokens, features])
        if offsets := x.bind(f"{name}_ragged_offset", "b"):
            return tensor.set_ragged_offset(offsets)
        is_earlier = g.cmp_lt(x.coordinate(batch, 3), x.coordinate(batch + 1, 0), compute_data_type=INT32)
        earlier = x.integer(g.binary_select, g.transpose(lengths[side], [3, 1, 2, 0]), 0, is_earlier)
        starts = g.reduction(earlier, treadle.reduction_mode.ADD, INT32).set_dim([batch + 1, 1, 1, 1])
        return tensor.set_ragged_offset(starts.set_data_type(INT32)).set_ragged_offset_multiplier(
            tensor.get_stride()[2]
        )

    o, stats = g.sdpa(
        *map(bind, "qkv"),
        generate_stats=declaration.has("stats"),
        attn_scale=x.scale(given.attn_scale),
        use_padding_mask=lengths["q"] is not None,
        seq_len_q=lengths["q"],
        seq_len_kv=lengths["kv"],
        diagonal_band_left_bound=given.left_bound,
        diagonal_band_right_bound=given.right_bound,
    )
    bind("o", o)
    bind("stats", stats)


def _top_k(declaration: Declaration) -> None:
    """The blocks whose compressed keys got the most attention, but for the first and the last two that have ended.

    As in the original, `lse` is the log-sum-exp times -log2(e).
    """
    x, given = SparseOperands(declaration), declaration.given
    g, packing = x.g, _packing(x)
    starts = packing["cu_seq_len_q"]
    axes = "thd" if starts else "bhtd"
    q, k = x.bind("q", axes), x.bind("k", axes)
    rows = [q.get_dim()[0], k.get_dim()[1], q.get_dim()[2]]
    positions = x.coordinate(rows[2], 2)
    if starts:
        begun = x.integer(g.binary_select, starts, 0, g.cmp_le(starts, positions, compute_data_type=INT32))
        start = g.reduction(begun, treadle.reduction_mode.MAX, INT32).set_dim([1, 1, rows[2], 1]).set_data_type(INT32)
        positions = x.integer(g.sub, positions, start)
    scores = g.key_importance(
        q,
        k,
        g.mul(x.bind("lse", axes[:-1]), x.number(-math.log(2))),
        counts=x.ended(positions, given.compress_stride) if given.is_causal else None,
        attn_scale=x.scale(given.scale_softmax),
        **packing,
    )
    if given.compress_stride < 1 or given.selection_block_size % given.compress_stride:
        raise ValueError("compress_stride must divide selection_block_size")
    keys = min(k.get_dim()[2], given.max_s_k) if starts and given.max_s_k else k.get_dim()[2]
    per_block = given.selection_block_size // given.compress_stride
    blocks = keys // per_block
    total = g.binary_select(x.number(0.0), x.number(-math.inf), x.coordinate(blocks, 3))
    for part in range(per_block):
        total = g.add(total, g.slice(scores, [slice(None)] * 3 + [slice(part, blocks * per_block, per_block)]))
    counts = x.integer(g.sub, x.ended(positions, given.selection_block_size), 2)
    indices, values = g.top_k(total, given.k_value, counts, generate_values=True)
    x.bind("topk_indices", axes, indices)
    x.bind("topk_scores", axes, values)


def _output(x: SimpleNamespace) -> torch.Tensor:
    result: torch.Tensor = x.q.new_empty(*x.q.shape[:-1], x.v.shape[-1], dtype=x.o_dtype)
    return result


def _rows(x: SimpleNamespace, *last: int) -> torch.Tensor:
    result: torch.Tensor = x.q.new_empty(*x.q.shape[:-1], *last, dtype=torch.float32)
    return result


def _allocate_top_k(x: SimpleNamespace) -> Arguments:
    shape = (x.q.shape[0], x.k.shape[1], *x.q.shape[2:-1], x.k_value)
    return {
        "topk_scores": x.q.new_empty(shape, dtype=x.acc_dtype),
        "topk_indices": x.q.new_empty(shape, dtype=torch.int32),
    }


_PACKING = "cum_seqlen_q*?, cum_seqlen_k*?"
_SCALES = (
    "qk_acc_dtype=float32, pv_acc_dtype=float32, mma_tiler_mn=(128, 128), is_persistent=False, scale_q=1.0, "
    "scale_k=1.0, scale_v=1.0, inv_scale_o=1.0, scale_softmax?"
)
_RAGGED = ", ".join(f"{name}_ragged_offset*?" for name in ("q", "k", "v", "o", "stats"))
_TYPES = "intermediate_data_type=float32, compute_data_type=float32, cudnn_handle?"
_CHOICE = (
    "max_s_q?, max_s_k?, acc_dtype=float32, k_value=16, selection_block_size=64, compress_stride=32, "
    "is_causal=True, mma_tiler_mn=(128, 128), scale_softmax?"
)
_ENTRY_POINTS = [
    EntryPoint(
        "SelectionAttention",
        "selection_attention_wrapper",
        _selection,
        lambda x: {"o": _output(x), "l": _rows(x, 1), "m": _rows(x, 1)},
        "@q, @k, @v, @o, @l, @m, @block_indices, @block_counts, @cum_seqlen_q?, @cum_seqlen_k?, max_s_q?, max_s_k?, "
        "acc_dtype=float32, block_size=64, scale_softmax?",
        f"q*, k*, v*, o*, l*, m*, block_indices*, block_counts*, {_PACKING}, scale_softmax?, current_stream?",
        f"q*, k*, v*, block_indices*, block_counts*, {_PACKING}, block_size=64, scale_softmax?, o_dtype?, "
        "acc_dtype=float32, max_s_q?, max_s_k?, stream?",
    ),
    EntryPoint(
        "CompressionAttention",
        "compression_attention_wrapper",
        _compression,
        lambda x: {"o": _output(x), "lse": _rows(x, *[1] * (x.q.dim() == 3)) if x.enable_lse else None},
        f"@q, @k, @v, @o, @lse?, @cum_seqlen_q?, @cum_seqlen_k?, {_SCALES}",
        f"q*, k*, v*, o*, lse*?, {_PACKING}, current_stream?, scale_q?, scale_k?, scale_v?, inv_scale_o?, "
        "scale_softmax?",
        f"q*, k*, v*, {_PACKING}, enable_lse=False, o_dtype?, {_SCALES}, stream?",
    ),
    EntryPoint(
        "SlidingWindowAttention",
        "sliding_window_attention_wrapper",
        _sliding_window,
        lambda x: {"o": _output(x), "stats": None if x.is_infer else _rows(x, 1)},
        "@q, @k, @v, @o, @stats?, left_bound=0, right_bound=0, @seq_len_q?, @seq_len_kv?, @q_ragged_offset?, "
        "@k_ragged_offset?, @v_ragged_offset?, @o_ragged_offset?, @stats_ragged_offset?, max_seq_len_q?, "
        f"max_seq_len_kv?, attn_scale?, {_TYPES}",
        f"q*, k*, v*, o*, stats*?, seq_len_q*?, seq_len_kv*?, {_RAGGED}, current_stream?, cudnn_handle?, skip_compile?",
        f"q*, k*, v*, seq_len_q*?, seq_len_kv*?, {_RAGGED}, left_bound=0, right_bound=0, is_infer=False, attn_scale?, "
        f"o_dtype?, {_TYPES}, stream?",
    ),
    EntryPoint(
        "TopKReduction",
        "topk_reduction_wrapper",
        _top_k,
        _allocate_top_k,
        f"@q, @k, @lse, @topk_scores, @topk_indices, @cum_seqlen_q?, @cum_seqlen_k?, {_CHOICE}",
        "q*, k*, lse*, topk_scores*, topk_indices*, cumulative_s_q*?, cumulative_s_k*?, current_stream?",
        f"q*, k*, lse*, {_PACKING}, {_CHOICE}, current_stream?",
    ),
]

NSA = SimpleNamespace(**{name: value for entry in _ENTRY_POINTS for name, value in entry.define().items()})
globals().update(vars(NSA))
