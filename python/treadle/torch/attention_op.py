"""The op behind the functions of attention.py, and what it shares with flex attention."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

import treadle

from .checks import require_axes
from .gradients import Gradients
from .graph_op import GraphOp
from .op_graph import OpGraph

INT32 = treadle.data_type.INT32


def in_layout_of(model: Tensor, features: int | None = None) -> Tensor:
    """Models keep heads inside tokens, and can then merge the heads without a copy."""
    shape = (*model.shape[:-1], model.shape[-1] if features is None else features) if model.dim() else ()
    if model.dim() == 4 and model.stride(1) < model.stride(2):
        return model.new_empty_strided(shape, (math.prod(shape[1:]), shape[3], shape[1] * shape[3], 1))
    return model.new_empty(shape)


def _allocate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    seq_len_q: Tensor | None,
    seq_len_kv: Tensor | None,
    starts_q: Tensor | None,
    starts_kv: Tensor | None,
    page_table: Tensor | None,
    key_intervals: Tensor | None,
    seed: Tensor | None,
    longest_q: int,
    longest_kv: int,
    dropout_p: float,
    scale: float | None,
    soft_cap: float | None,
    left_bound: int | None,
    right_bound: int | None,
    bottom_right: bool,
) -> tuple[Tensor, Tensor]:
    """A side that has `starts` is packed."""
    for name, tensor, starts in (("query", query, starts_q), ("key", key, starts_kv), ("value", value, starts_kv)):
        require_axes(
            name, tensor, *(("batch", "heads", "tokens") if starts is None else ("tokens", "heads")), "features"
        )
    if starts_kv is not None and key.shape[0] != value.shape[0]:
        raise ValueError(f"key has {key.shape[0]} tokens, but value has {value.shape[0]}")
    if starts_q is not None and longest_q < 1 and query.shape[0] > 0:
        raise ValueError(f"max_seq_len_q is {longest_q}, but must be at least the longest length")
    if page_table is not None:
        require_axes("page_table", page_table, "batch", "pages")
    rows = query.shape[:3] if starts_q is None else (query.shape[1], query.shape[0])
    return in_layout_of(query, value.shape[-1]), query.new_empty(rows, dtype=torch.float32)


def as_column(graph: OpGraph, vector: treadle.tensor) -> treadle.tensor:
    return graph.view(vector, lambda tensor: tensor.view(tensor.numel(), 1, 1, 1))


def clamped(graph: OpGraph, index: treadle.tensor, lowest: treadle.tensor, highest: treadle.tensor) -> treadle.tensor:
    """The kernels trust offsets and pages, and these come from the user's data."""
    return graph.min(graph.max(index, lowest, INT32).set_data_type(INT32), highest, INT32).set_data_type(INT32)


class Side:
    """The queries or the keys, dense or packed."""

    def __init__(self, graph: OpGraph, name: str, suffix: str, zeros: Any) -> None:
        lengths, starts, longest = (
            getattr(graph.named, f"{what}_{suffix}") for what in ("seq_len", "starts", "longest")
        )
        self.graph, self.starts = graph, None
        self.options: dict[str, Any] = {f"seq_len_{suffix}": as_column(graph, lengths)} if lengths else {}
        if starts is None:
            return
        tokens = len(graph.arguments[name])
        end = graph.tensor_scalar(tokens)
        # A graph leaves an output with no elements alone, and this one's padding must still be cleared.
        if graph.tensor_of(starts).numel() == 1:
            starts, lengths = graph.view(starts, lambda only: only.expand(2, 1, 1, 1)), None
        else:
            starts = as_column(graph, starts)
        self.batch, self.capacity = starts.get_dim()[0] - 1, min(max(longest, 1), tokens)
        self.starts = clamped(graph, starts, zeros, end)
        if lengths:
            room = graph.sub(end, graph.slice(self.starts, [slice(0, self.batch)]), INT32).set_data_type(INT32)
            self.options = {
                f"seq_len_{suffix}": clamped(graph, as_column(graph, lengths), graph.tensor_scalar(0), room)
            }
        else:
            self.options = {f"cu_seq_len_{suffix}": self.starts}
        self.options[f"max_total_seq_len_{suffix}"] = tokens
        self.options["zero_padding"] = True

    def read(self, operand: treadle.tensor, is_lse: bool = False) -> treadle.tensor:
        return self._spread(self.graph.view(operand, functools.partial(self._arrange, is_lse)))

    def write(self, output: treadle.tensor, result: Tensor, is_lse: bool = False) -> None:
        self._spread(self.graph.write(output, result, functools.partial(self._arrange, is_lse)))

    def _arrange(self, is_lse: bool, tensor: Tensor) -> Tensor:
        tensor = tensor[..., None] if is_lse else tensor.transpose(0, 1) if self.starts else tensor
        return tensor[None] if self.starts else tensor

    def _spread(self, tensor: treadle.tensor) -> treadle.tensor:
        """From one long sequence to a ragged batch."""
        if self.starts:
            (_, heads, _, features), token_stride = tensor.get_dim(), tensor.get_stride()[2]
            tensor.set_dim([self.batch, heads, self.capacity, features])
            if token_stride == 0:  # Expanded, as the gradient of a sum is. A multiplier cannot be 0.
                return tensor.set_stride([0, *tensor.get_stride()[1:]])
            tensor.set_ragged_offset(self.starts).set_ragged_offset_multiplier(token_stride)
        return tensor


def _along_heads(sinks: Tensor) -> Tensor:
    return sinks.view(1, sinks.numel(), 1, 1)


def scale_of(graph: OpGraph) -> float:
    scale: float | None = graph.named.scale
    return 1 / math.sqrt(graph.arguments["query"].shape[-1]) if scale is None else scale


def _common(graph: OpGraph) -> tuple[Side, Side, dict[str, Any]]:
    """The keywords that both passes share."""
    given = graph.named
    zeros = None
    if given.starts_q:  # Both sides' offsets are clamped in one kernel because they share this.
        count = graph.arguments["starts_q"].numel()
        zeros = graph.identity(graph.tensor_scalar(0), INT32).set_dim([count, 1, 1, 1]).set_data_type(INT32)
    queries, keys = Side(graph, "query", "q", zeros), Side(graph, "key", "kv", zeros)

    def cap(graph: treadle.pygraph, score: treadle.tensor) -> treadle.tensor:
        squashed = graph.tanh(graph.mul(score, graph.tensor_scalar(1 / given.soft_cap)))
        return graph.mul(squashed, graph.tensor_scalar(given.soft_cap))

    alignment = treadle.diagonal_alignment
    options = {
        "q": queries.read(given.query),
        "k": keys.read(given.key),
        "v": keys.read(given.value),
        "attn_scale": scale_of(graph),
        "bias": given.bias,
        "key_intervals": given.key_intervals,
        "sink_token": given.sinks and graph.view(given.sinks, _along_heads),
        "dropout": given.seed and (given.dropout_p, as_column(graph, given.seed), graph.tensor_scalar(0)),
        "score_mod": cap if given.soft_cap else None,
        "diagonal_band_left_bound": given.left_bound,
        "diagonal_band_right_bound": given.right_bound,
        "diagonal_alignment": alignment.BOTTOM_RIGHT if given.bottom_right else alignment.TOP_LEFT,
        "use_padding_mask": bool(queries.options or keys.options),
        "use_deterministic_algorithm": torch.are_deterministic_algorithms_enabled(),
        "name": "attention",
    }
    return queries, keys, options | queries.options | keys.options


def _declare(graph: OpGraph, *_: Any) -> None:
    queries, _keys, options = _common(graph)
    if table := graph.named.page_table:
        pages = min(len(graph.arguments[name]) for name in ("key", "value"))
        if pages == 0:
            raise ValueError("the cache has no pages")
        table = graph.view(table, lambda each: each[:, None, :, None])
        table = clamped(graph, table, graph.tensor_scalar(0), graph.tensor_scalar(pages - 1))
        options |= {"paged_attention_k_table": table, "paged_attention_v_table": table}
    output, lse = graph.sdpa(generate_stats=True, **options)
    queries.write(output, graph.results[0])
    queries.write(lse, graph.results[1], is_lse=True)


def _declare_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    if given.page_table:
        raise RuntimeError("paged_attention has no gradient")
    queries, keys, options = _common(graph)
    if "bias" in wanted:
        options["dBias"] = graph.write(treadle.tensor(), wanted["bias"])
    if "sinks" in wanted:
        options["dSink_token"] = graph.write(treadle.tensor(), wanted["sinks"], _along_heads)
    found = graph.sdpa_backward(
        o=queries.read(given.output),
        dO=queries.read(given.gradient),
        stats=queries.read(given.lse, is_lse=True),
        **options,
    )
    for name, side, gradient in zip(("query", "key", "value"), (queries, keys, keys), found, strict=True):
        if name in wanted:
            side.write(gradient, wanted[name])
        else:
            gradient.set_data_type(graph.arguments[name].dtype)


def _allocate_folded(gradient: Tensor, output: Tensor, d_lse: Tensor) -> tuple[Tensor, Tensor]:
    return in_layout_of(output), in_layout_of(output)


def _declare_folded(graph: OpGraph, gradient: Any, output: Any, d_lse: Any) -> list[treadle.tensor]:
    """The backward pass reads O only in dO . O, and the gradient g of the log-sum-exp only subtracts from that product.

    So O - g dO / |dO|^2 in place of O gives it on every engine. Where dO is so small beside g that this would overflow,
    dO is raised, by far less than the rounding error of g.
    """
    shape, is_half = graph.arguments["output"].shape, graph.dtype == torch.float16
    d_lse = graph.view(d_lse, lambda rows: (rows if len(shape) == 4 else rows.T)[..., None])

    def of_row(value: treadle.tensor, mode: treadle.reduction_mode) -> treadle.tensor:
        return graph.reduction(value, mode).set_dim([*shape[:-1], 1])

    least = graph.tensor_scalar(2.0**-24 if is_half else 2.0**-100)
    needed = graph.mul(graph.abs(d_lse), graph.tensor_scalar(2.0**-14 if is_half else 2.0**-40))
    largest = of_row(gradient, treadle.reduction_mode.AMAX)
    is_small = graph.cmp_lt(largest, needed)
    largest = graph.max(graph.max(largest, needed), least)
    gradient = graph.binary_select(largest, gradient, is_small)
    rounded = graph.identity(gradient).set_data_type(graph.dtype)
    direction = graph.div(rounded, largest)
    length = graph.max(of_row(graph.mul(direction, direction), treadle.reduction_mode.ADD), least)
    return [rounded, graph.sub(output, graph.mul(direction, graph.div(graph.div(d_lse, largest), length)))]


folded = GraphOp("attention_lse_backward", _allocate_folded, _declare_folded)


def fold_lse_gradient(d_lse: Tensor, gradient: Tensor, output: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    return *folded(gradient, output, d_lse), lse


forward = GraphOp("attention", _allocate, _declare)
backward = Gradients(
    forward,
    _declare_gradients,
    ["query", "key", "value", "bias", "sinks"],
    saves={"output": 0, "lse": 1},
    like=in_layout_of,
    fold=fold_lse_gradient,
)
