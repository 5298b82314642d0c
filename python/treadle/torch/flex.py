"""Attention with PyTorch's own score functions and block masks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as theirs

import treadle

from .attention_op import fold_lse_gradient, in_layout_of, scale_of
from .checks import require_axes
from .gradients import Gradients
from .graph_op import GraphOp, annotate, autocast, like_if
from .masked_attention import block_map_of_lists
from .op_graph import OpGraph
from .score_graph import ScoreGraph, Value
from .score_tensors import FULL_BLOCK, PARTIAL_BLOCK, Attention, captured_gradients
from .score_trace import INT32, MAX_TENSORS, Trace

BLOCK_MULTIPLE = 64
_LISTS = ("kv_indices", "kv_num_blocks", "full_kv_indices", "full_kv_num_blocks")
_CAPTURED = [f"captured_{index}" for index in range(MAX_TENSORS)]
_LIST_AXES = (4, 3, 4, 3)
_ARGUMENTS: dict[str, Any] = (
    dict.fromkeys(("query", "key", "value"), Tensor)
    | dict.fromkeys((*_LISTS, *_CAPTURED), Tensor | None)
    | {"score": str, "mask": str, "integers": list[int], "reals": list[float], "block_size": list[int]}
    | {"scale": float | None, "wants_maxima": bool}
)
_OF_CAPTURED = dict.fromkeys(("gradient", "output", "lse"), Tensor) | _ARGUMENTS | {"wanted": list[bool]}


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: theirs.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: theirs.AuxRequest | None = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, fused without torch.compile. `kernel_options` is ignored."""
    query, key, value = autocast(query, key, value)
    shape, key_shape = query.shape, key.shape
    if len(shape) == len(key_shape) == 4:
        if not enable_gqa and shape[1] != key_shape[1]:
            raise ValueError(f"query has {shape[1]} heads and key {key_shape[1]}; that needs enable_gqa=True")
        if key_shape[0] != shape[0]:
            key, value = key.expand(shape[0], -1, -1, -1), value.expand(shape[0], -1, -1, -1)

    trace = Trace(query.device)
    score = "" if score_mod is None else trace.program(score_mod, takes_score=True)
    mask, lists, block_size = "", (None,) * len(_LISTS), (0, 0)
    if block_mask is not None:
        if tuple(block_mask.seq_lengths) != (shape[-2], key_shape[-2]):
            raise ValueError(f"block_mask is for the lengths {block_mask.seq_lengths}, not {shape[-2], key_shape[-2]}")
        if block_mask.mask_mod is not theirs.noop_mask:
            mask = trace.program(block_mask.mask_mod, takes_score=False)
        lists, block_size = tuple(getattr(block_mask, name) for name in _LISTS), block_mask.BLOCK_SIZE
    captured = (*trace.tensors, *[None] * (MAX_TENSORS - len(trace.tensors)))
    wants_maxima = return_aux is not None and return_aux.max_scores
    settings = (score, mask, trace.integers, trace.reals, block_size, scale, wants_maxima)
    output, lse, maxima = forward(query, key, value, *lists, *captured, *settings)
    if return_aux is not None:
        return output, theirs.AuxOutput(lse if return_aux.lse else None, maxima if wants_maxima else None)
    return (output, lse) if return_lse else output


def _allocate(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and largest score."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_axes(name, tensor, "batch", "heads", "tokens", "features")
    rows, wants_maxima = query.shape[:3], rest[-1]
    lse, maxima = (query.new_empty(shape, dtype=torch.float32) for shape in (rows, rows if wants_maxima else 0))
    return in_layout_of(query, value.shape[3]), lse, maxima


annotate(_allocate, _ARGUMENTS, result_count=3)


def _as_column(rows: Tensor) -> Tensor:
    return rows[..., None]


def _with_axes(count: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor[(None,) * (count - tensor.dim())]


def _block_map(graph: OpGraph, keys: int) -> treadle.tensor:
    lists = [getattr(graph.named, name) for name in _LISTS]
    lists = [each and graph.view(each, _with_axes(count)) for each, count in zip(lists, _LIST_AXES, strict=True)]
    return graph.block_map_of_lists(lists[0], lists[1], lists[2], lists[3], -(-keys // graph.named.block_size[1]))


def _in_small_blocks(scores: ScoreGraph, block_map: treadle.tensor, kept: Value) -> Value:
    """The kernels cannot skip such blocks, so each score looks its own up."""
    batch, heads = (1, 1, *scores.graph.arguments["kv_indices"].shape[:-2])[-2:]
    place = [scores.coordinate(axis) if extent > 1 else scores.number(0) for axis, extent in enumerate((batch, heads))]
    for axis, size in enumerate(scores.graph.named.block_size, 2):
        place.append(scores.divide(scores.coordinate(axis), scores.number(size))[0])
    kind = scores.gather(block_map, place, INT32)
    return scores.apply("cmp_ge", kind, scores.choose(kept, scores.number(PARTIAL_BLOCK), scores.number(FULL_BLOCK)))


def _options(graph: OpGraph) -> dict[str, Any]:
    """The keywords that both passes share."""
    given = graph.named
    dims = [*graph.arguments["query"].shape[:3], graph.arguments["key"].shape[2]]
    scores = ScoreGraph(graph, dims, [getattr(given, name) for name in _CAPTURED])
    options = {"q": given.query, "k": given.key, "v": given.value, "attn_scale": scale_of(graph)}
    options |= {"use_deterministic_algorithm": torch.are_deterministic_algorithms_enabled(), "name": "flex_attention"}
    if given.score:
        options["score_mod"] = lambda _, score: scores.run(given.score, score).tensor
    if given.kv_indices is None:
        return options

    def kept(score: treadle.tensor) -> Value:
        return scores.run(given.mask, score) if given.mask else scores.number(1)

    block_map = _block_map(graph, dims[3])
    if any(size % BLOCK_MULTIPLE for size in given.block_size):
        return options | {"mask_mod": lambda _, score: _in_small_blocks(scores, block_map, kept(score)).tensor}
    if given.mask:
        options["mask_mod"] = lambda _, score: kept(score).tensor
    return options | dict(
        zip(("query_block_size", "key_block_size"), given.block_size, strict=True), block_map=block_map
    )


def _declare(graph: OpGraph, *_: Any) -> None:
    output, lse, maxima = graph.results
    largest = graph.write(treadle.tensor(), maxima, _as_column) if graph.named.wants_maxima else None
    found = graph.sdpa(generate_stats=True, score_max=largest, **_options(graph))
    graph.write(found[0], output)
    graph.write(found[1], lse, _as_column)


def _declare_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    found = graph.sdpa_backward(
        o=given.output,
        dO=given.gradient,
        stats=graph.view(given.lse, _as_column),
        **_options(graph),
    )
    for name, gradient in zip(("query", "key", "value"), found, strict=True):
        gradient.set_data_type(graph.arguments[name].dtype)
        if name in wanted:
            graph.write(gradient, wanted[name])


def _allocate_of_captured(gradient: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    given = dict(zip(_OF_CAPTURED, (gradient, *rest), strict=True))
    return tuple(like_if(is_wanted, given[name], gradient) for name, is_wanted in zip(_CAPTURED, rest[-1], strict=True))


def _gradients_of_captured(*arguments: Any) -> tuple[Tensor, ...]:
    given, results = dict(zip(_OF_CAPTURED, arguments, strict=True)), _allocate_of_captured(*arguments)
    given |= {"captured": [given[name] for name in _CAPTURED], "block_map": None}
    if given["kv_indices"] is not None:
        pairs = zip((given[name] for name in _LISTS), _LIST_AXES, strict=True)
        lists = [None if each is None else _with_axes(count)(each) for each, count in pairs]
        given["block_map"] = block_map_of_lists(*lists, key_blocks=-(-given["key"].shape[2] // given["block_size"][1]))
    wanted = [index for index, is_wanted in enumerate(given["wanted"]) if is_wanted]
    found = captured_gradients(Attention(*(given[name] for name in Attention._fields)), wanted)
    for index, gradient in zip(wanted, found, strict=True):
        results[index].copy_(gradient)
    return results


class _Gradients(Gradients):
    def _find(self, found: list[Tensor | None], needed: Sequence[bool], arguments: Sequence[Any]) -> None:
        super()._find(found, needed, arguments)
        first = list(_ARGUMENTS).index(_CAPTURED[0])
        if any(wanted := list(needed[first : first + MAX_TENSORS])):
            gradients = zip(of_captured(*arguments, wanted), wanted, strict=True)
            found[first : first + MAX_TENSORS] = [each if is_wanted else None for each, is_wanted in gradients]


forward = GraphOp("flex_attention", _allocate, _declare)
_Gradients(
    forward,
    _declare_gradients,
    ["query", "key", "value"],
    saves={"output": 0, "lse": 1},
    like=in_layout_of,
    fold=fold_lse_gradient,
    shown=3,
)
annotate(_gradients_of_captured, _OF_CAPTURED, MAX_TENSORS)
of_captured = torch.library.custom_op("treadle::flex_captured_backward", _gradients_of_captured, mutates_args=())
of_captured.register_fake(_allocate_of_captured)
