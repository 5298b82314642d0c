"""The original's DSA wrappers: attention over listed tokens, the indexer, top-k, and what trains the indexer."""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

import treadle
from treadle import tensor
from treadle.api_base import Arguments, Declaration, Parameters, TupleDict, run
from treadle.standalone.sparse_operands import SparseOperands

DSA = SimpleNamespace()
ADD = treadle.reduction_mode.ADD
Declare = Callable[[SparseOperands], None]


def _wrapper(text: str, allocate: Callable[[SimpleNamespace], Arguments]) -> Callable[[Declare], Declare]:
    """Defines DSA.<name>_wrapper for a function _<name>. `allocate` gives the results, under the original's keys."""

    def define(function: Declare) -> Declare:
        name = f"{function.__name__[1:]}_wrapper"
        parameters = Parameters(name, f"{text}, stream?")

        def declare(declaration: Declaration) -> None:
            function(SparseOperands(declaration))

        def results_of(x: SimpleNamespace) -> Arguments:
            given = {key: value for key, value in vars(x).items() if value is not None}
            return {key: given.get(key, made) for key, made in allocate(x).items()}

        def wrapper(*arguments: Any, **named: Any) -> TupleDict:
            return TupleDict(run(declare, parameters.bind(*arguments, **named), results_of))

        wrapper.__name__, wrapper.__doc__ = name, function.__doc__
        vars(wrapper)["__signature__"] = inspect.signature(parameters.bind)
        setattr(DSA, name, wrapper)
        return function

    return define


def _floats(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _value_features(features: int) -> int:
    """Of a latent that ends in 64 rotated channels, the others are the values."""
    return 512 if features == 576 else features


def _attention_inputs(x: SparseOperands) -> dict[str, Any]:
    q = x.bind("q", "thd")
    return {
        "q": q,
        "k": x.bind("kv", "td"),
        "indices": x.bind("topk_idxs", "td"),
        "counts": x.bind("topk_length", "t"),
        "value_features": _value_features(q.get_dim()[3]),
        "attn_scale": x.scale(x.given.softmax_scale),
    }


def _swap_infinity(x: SparseOperands, value: tensor, infinity: float) -> Any:
    """The original's log-sum-exp of an empty row is +inf, where the graph's is -inf."""
    return x.g.binary_select(x.number(-infinity), value, x.g.cmp_eq(value, x.number(infinity)))


@_wrapper(
    "q, kv, topk_idxs, attn_sink?, topk_length?, softmax_scale?, indexer_topk=0",
    lambda x: (
        {"out": x.q.new_empty(*x.q.shape[:2], _value_features(x.q.shape[2]))}
        | {name: _floats(x.q, *x.q.shape[:2]) for name in ("max_logits", "lse")}
        | {"lse_indexer": _floats(x.q, *x.q.shape[:2]) if x.indexer_topk else None}
    ),
)
def _sparse_attention_forward(x: SparseOperands) -> None:
    """The statistics leave the sink out. lse_indexer is over the first `indexer_topk` entries."""
    g, inputs = x.g, _attention_inputs(x)
    largest = x.bind("max_logits", "th", treadle.tensor())
    out, lse = g.sparse_attention(**inputs, generate_stats=True, score_max=largest)
    if sinks := x.bind("attn_sink", "h"):
        share = g.binary_select(g.sigmoid(g.sub(lse, sinks)), x.number(0.0), g.cmp_gt(lse, x.number(-math.inf)))
        out = g.mul(out.set_data_type(inputs["q"].get_data_type()), share)
    x.bind("out", "thd", out)
    x.bind("lse", "th", _swap_infinity(x, lse, -math.inf))
    if x.given.indexer_topk:
        inputs["indices"] = g.slice(inputs["indices"], [slice(None)] * 3 + [slice(x.given.indexer_topk)])
        out, lse = g.sparse_attention(**inputs | {"value_features": 8}, generate_stats=True)
        x.bind("lse_indexer", "th", _swap_infinity(x, lse, -math.inf))


@_wrapper(
    "q, kv, out, dout, lse, attn_sink, topk_idxs, softmax_scale?, topk_length?, dq?, dkv?, block_tile=64",
    lambda x: {
        "dq": torch.empty_like(x.q),
        "dkv": torch.empty_like(x.kv),
        "d_sink": None if x.attn_sink is None else _floats(x.q, x.q.shape[1]),
    },
)
def _sparse_attention_backward(x: SparseOperands) -> None:
    """The gradients of sparse_attention_forward_wrapper."""
    g, sinks = x.g, x.bind("attn_sink", "h")
    lse = _swap_infinity(x, x.bind("lse", "th"), math.inf)
    if sinks:
        larger, smaller = g.max(lse, sinks), g.min(lse, sinks)
        with_both = g.add(larger, g.softplus(g.sub(smaller, larger)))
        lse = g.binary_select(with_both, larger, g.cmp_gt(smaller, x.number(-math.inf)))
    saved = {"o": x.bind("out", "thd"), "dO": x.bind("dout", "thd"), "stats": lse}
    d_q, d_kv, _, d_sink = g.sparse_attention_backward(**_attention_inputs(x), **saved, sink_token=sinks)
    x.bind("dq", "thd", d_q)
    x.bind("dkv", "td", d_kv)
    x.bind("d_sink", "h", d_sink)


def _scored(x: SparseOperands, *names: str) -> list[Any]:
    """Queries, keys with or without an axis of heads, and a term for each head."""
    has_heads = len(x.declaration.layout(names[1]).shape) == 4
    return [x.bind(*each) for each in zip(names, ("bthd", "bthd" if has_heads else "btd", "bth"), strict=True)]


def _causal(x: SparseOperands, q: tensor) -> dict[str, Any]:
    """A key stands for `ratio` positions. The first query is at position 0, or at its batch entry's offset."""
    if x.given.ratio < 1:
        raise ValueError(f"ratio is {x.given.ratio}, but must be positive")
    positions = x.coordinate(q.get_dim()[2], 2)
    if offsets := x.bind("q_causal_offsets", "b"):
        positions = x.integer(x.g.add, positions, offsets)
    return {"counts": x.ended(positions, x.given.ratio)}


def _first_keys(x: SparseOperands, k: tensor) -> tensor:
    """Of each batch entry, where the keys of all are numbered together."""
    batch, _, keys, _ = k.get_dim()
    return x.integer(x.g.mul, x.coordinate(batch, 0), keys)


def _listed(x: SparseOperands, k: tensor) -> dict[str, Any]:
    indices = x.bind("topk_indices", "btd")
    if x.given.topk_indices_global:
        indices = x.integer(x.g.sub, indices, _first_keys(x, k))
    return {"indices": indices, "counts": x.bind("topk_length", "bt")}


def _rows(q: tensor) -> list[int]:
    return [q.get_dim()[0], 1, q.get_dim()[2]]


def _share(x: SparseOperands, scores: tensor, total: tensor) -> Any:
    return x.g.div(scores, x.g.max(total, x.number(1e-30)))


_INDEXER = "ratio=4, qhead_per_kv_head?, m_block_size=128, n_block_size=128, q_stage=2, kv_stage=4, sm_scale=1.0"


@_wrapper(
    f"q, k, w, {_INDEXER}, q_causal_offsets?",
    lambda x: {"scores": _floats(x.q, *x.q.shape[:2], x.k.shape[1])},
)
def _indexer_forward(x: SparseOperands) -> None:
    """The sum over heads of w * relu(q . k), and -inf for the keys that have not ended."""
    inputs = _scored(x, "q", "k", "w")
    x.bind("scores", "btd", x.g.indexer_scores(*inputs, attn_scale=x.given.sm_scale, **_causal(x, inputs[0])))


def _allocate_choice(x: SimpleNamespace) -> Arguments:
    shape = (*x.q.shape[:2], x.top_k)
    results = {
        "indices": x.q.new_empty(shape, dtype=torch.int32) if x.out_indices is None else x.out_indices,
        "logits": _floats(x.q, *shape) if x.out_logits is None else x.out_logits,
    }
    if x.softmax_out is not None or x.return_softmax is not False:
        results["softmax"] = _floats(x.q, *shape) if x.softmax_out is None else x.softmax_out
    return results


@_wrapper(
    f"q, k, w, top_k, {_INDEXER}, q_causal_offsets?, return_softmax?, softmax_out?, microbatch_rows=-1, "
    "topk_indices_global=True, out_indices?, out_logits?, deterministic=False",
    _allocate_choice,
)
def _indexer_forward_top_k(x: SparseOperands) -> None:
    """The best keys of indexer_forward_wrapper, their scores, and the softmax of those. -1 fills a short list."""
    g, inputs = x.g, _scored(x, "q", "k", "w")
    options = {"attn_scale": x.given.sm_scale, "generate_values": True, **_causal(x, inputs[0])}
    indices, logits = g.indexer_top_k(*inputs, x.given.top_k, **options)
    if x.given.topk_indices_global:
        shifted = x.integer(g.add, indices, _first_keys(x, inputs[1]))
        indices = x.integer(g.binary_select, indices, shifted, x.integer(g.cmp_lt, indices, 0))
    x.bind("indices", "btd", indices)
    x.bind("logits", "btd", logits)
    if x.declaration.has("softmax"):
        x.bind("softmax", "btd", g.softmax(logits))


@_wrapper(
    "input_values, seq_lens, top_k, next_n=1, return_val=True, num_copy_bits=256",
    lambda x: {
        "indices": x.input_values.new_empty(len(x.input_values), x.top_k, dtype=torch.int32),
        "values": x.input_values.new_empty(len(x.input_values), x.top_k) if x.return_val else None,
    },
)
def _indexer_top_k(x: SparseOperands) -> None:
    """Each length has `next_n` rows. The last of them sees all of it, and each earlier one a column fewer."""
    g, values, lengths, drafts = x.g, x.bind("input_values", "td"), x.bind("seq_lens", "t"), x.given.next_n
    rows = values.get_dim()[2]
    if rows != lengths.get_dim()[2] * drafts:
        raise ValueError(f"there are {rows} rows, but {lengths.get_dim()[2]} lengths for {drafts} rows each")
    counts = x.integer(g.add, lengths, x.integer(g.sub, x.coordinate(drafts, 3), drafts - 1))
    counts = g.reshape(counts, reshape_mode=treadle.reshape_mode.LOGICAL).set_dim([1, 1, rows, 1])
    indices, chosen = g.top_k(values, x.given.top_k, counts, generate_values=x.given.return_val)
    x.bind("indices", "td", indices)
    x.bind("values", "td", chosen)


_LISTED = "qhead_per_kv_head?, topk_length?, topk_indices_global=False, out?"


@_wrapper(
    f"q_indexer, k_indexer, weights, topk_indices, {_LISTED}",
    lambda x: {"predict": _floats(x.weights, *x.topk_indices.shape) if x.out is None else x.out},
)
def _sparse_indexer_score_recompute(x: SparseOperands) -> None:
    """The softmax of the indexer's scores over the listed tokens."""
    inputs = _scored(x, "q_indexer", "k_indexer", "weights")
    x.bind("predict", "btd", x.g.softmax(x.g.indexer_scores(*inputs, **_listed(x, inputs[1]))))


@_wrapper(
    f"q_attn, k_attn, lse, topk_indices, softmax_scale, {_LISTED}",
    lambda x: {"target": _floats(x.lse, *x.topk_indices.shape) if x.out is None else x.out},
)
def _sparse_attn_score_recompute(x: SparseOperands) -> None:
    """Each listed token's share of the attention of all heads."""
    inputs = _scored(x, "q_attn", "k_attn", "lse")
    scores = x.g.key_importance(*inputs, attn_scale=x.given.softmax_scale, **_listed(x, inputs[1]))
    x.bind("target", "btd", _share(x, scores, x.reduce(scores, ADD, _rows(inputs[0]))))


def _allocate_dense(x: SimpleNamespace) -> Arguments:
    denominators = _floats(x.q, *x.q.shape[:2]) if x.denom_out is None else x.denom_out
    return {"out": _floats(x.q, *x.q.shape[:2], x.k.shape[1]), "denom": denominators}


@_wrapper(
    "q, k, weights, qhead_per_kv_head?, out?, denom_out?, sm_scale=1.0, ratio=1, q_causal_offsets?", _allocate_dense
)
def _dense_indexer_score_recompute(x: SparseOperands) -> None:
    """The indexer's scores, 0 where they are masked, and each row's log-sum-exp."""
    g, inputs = x.g, _scored(x, "q", "k", "weights")
    scores = g.indexer_scores(*inputs, attn_scale=x.given.sm_scale, **_causal(x, inputs[0]))
    g.softmax(scores, stats=x.bind("denom", "bt", treadle.tensor()))
    x.bind("out", "btd", g.binary_select(x.number(0.0), scores, g.cmp_eq(scores, x.number(-math.inf))))


@_wrapper("q, k, lse, softmax_scale, qhead_per_kv_head?, out?, denom_out?, ratio=1, q_causal_offsets?", _allocate_dense)
def _dense_attn_score_recompute(x: SparseOperands) -> None:
    """The attention of all heads to each key, and each row's sum."""
    inputs = _scored(x, "q", "k", "lse")
    scores = x.g.key_importance(*inputs, attn_scale=x.given.softmax_scale, **_causal(x, inputs[0]))
    x.bind("denom", "bt", x.reduce(x.bind("out", "btd", scores), ADD, _rows(inputs[0])))


def _allocate_gradients(x: SimpleNamespace) -> Arguments:
    return {f"d_{name}": torch.empty_like(getattr(x, name)) for name in ("index_q", "weights", "index_k")}


def _train(x: SparseOperands, inputs: list[Any], target: tensor, predicted: tensor, keys: dict[str, Any]) -> None:
    """The gradients of the mean over queries of the KL divergence of `predicted` from `target`."""
    g, rows = x.g, _rows(inputs[0])
    upstream = (
        x.number(float(x.given.grad_loss)) if isinstance(x.given.grad_loss, int | float) else x.bind("grad_loss", "")
    )
    factor = g.mul(upstream, x.number(x.given.loss_coeff / max(math.prod(rows), 1)))
    d_scores = g.mul(g.sub(g.mul(predicted, x.reduce(target, ADD, rows)), target), factor)
    d_q, d_k, d_weights = g.indexer_scores_backward(*inputs, d_scores, attn_scale=x.given.sm_scale, **keys)
    x.bind("d_index_q", "bthd", d_q)
    x.bind("d_index_k", "btd", d_k)
    x.bind("d_weights", "bth", d_weights)


_LOSS = "sm_scale=1.0, loss_coeff=1.0, grad_loss=1.0, block_I=128"
_GRADIENTS = "d_index_q?, d_weights?, d_index_k?"


@_wrapper(
    f"index_q, weights, index_k, attn_score, index_score, topk_indices, {_LOSS}, topk_indices_global=False, "
    + _GRADIENTS,
    _allocate_gradients,
)
def _indexer_backward(x: SparseOperands) -> None:
    """Trains the indexer on the results of the two sparse recomputations, which it leaves as they are."""
    inputs = _scored(x, "index_q", "index_k", "weights")
    _train(x, inputs, x.bind("attn_score", "btd"), x.bind("index_score", "btd"), _listed(x, inputs[1]))


@_wrapper(
    f"index_q, weights, index_k, attn_score, attn_l1norm, index_score, index_lse, {_LOSS}, ratio=1, {_GRADIENTS}, "
    "q_causal_offsets?",
    _allocate_gradients,
)
def _dense_indexer_backward(x: SparseOperands) -> None:
    """The same on the results of the two dense recomputations."""
    inputs = _scored(x, "index_q", "index_k", "weights")
    target = _share(x, x.bind("attn_score", "btd"), x.bind("attn_l1norm", "bt"))
    predicted = x.g.exp(x.g.sub(x.bind("index_score", "btd"), x.bind("index_lse", "bt")))
    _train(x, inputs, target, predicted, _causal(x, inputs[0]))


globals().update(vars(DSA))
