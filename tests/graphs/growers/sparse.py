"""Growers for top_k and the ops over lists of keys. tests/sparse has their options."""

import numpy as np
import sparse_references as ref
from number_formats import BF16, F16, F32, I32
from random_graph import require

from .layers import rounding_of
from .registry import grows


def queries_and_keys(r):
    q = r.pick([4], least=1)
    require(q.dtype in (F32, F16, BF16) and np.abs(q.exact).max() < 8 and q.exact.size < 4000)
    batch, heads, _, depth = q.shape
    return q, r.fresh((batch, r.choice([1, heads]), r.choice([1, 7, 33]), depth), q.dtype), 1 / depth


def add(r, op, inputs, reference, build):
    """The kernels round inner values to the inputs' type, which costs a little of each result's largest element."""
    results = reference(*(value.exact for value in inputs))
    floors = [8 * rounding_of(inputs[0].dtype) * (1 + np.abs(result).max(initial=0)) for result in results]
    r.add(op, inputs, reference, build, floor=floors, dtypes=[F32] * len(results))


@grows("top_k")
def top_k(r, op):
    x = r.pick(least=1)
    require(x.dtype in (F32, F16, BF16) and not x.slack.any())
    k = r.choice([1, min(3, x.shape[-1])])

    def reference(x):
        indices = ref.top_k(x, k)
        return indices, np.take_along_axis(x, indices, -1)

    def build(x):
        return r.graph.top_k(x, k, generate_values=True)

    r.add(op, [x], reference, build, compute=None, error=0, dtypes=[I32, F32])


@grows("sparse_attention", "sparse_attention_backward")
def sparse_attention(r, op):
    q, k, scale = queries_and_keys(r)
    v, d_o = r.fresh((*k.shape[:3], 8), q.dtype), r.fresh((*q.shape[:3], 8), q.dtype)
    block_size = r.choice([1, 4])
    indices = r.rng.integers(-1, k.shape[2] // block_size + 2, (*k.shape[:2], q.shape[2], 3)).astype(I32)
    times, is_forward = ref.listed_keys(indices, None, k.shape[2], block_size).sum(3), op == "sparse_attention"

    def reference(q, k, v, d_o):
        return (
            ref.attention(q, k, v, times, scale)[:1]
            if is_forward
            else ref.attention_backward(q, k, v, d_o, times, scale)[:3]
        )

    def build(q, k, v, d_o, **compute):
        inputs, options = (q, k, v, r.graph.input(indices)), {"block_size": block_size, "attn_scale": scale, **compute}
        o, stats = r.graph.sparse_attention(*inputs, generate_stats=not is_forward, **options)
        return o if is_forward else r.graph.sparse_attention_backward(*inputs, o, d_o, stats, **options)

    add(r, op, [q, k, v, d_o], reference, build)


@grows("indexer_scores", "indexer_scores_backward", "key_importance")
def key_scores(r, op):
    q, k, scale = queries_and_keys(r)
    inputs = [q, k, r.fresh((*q.shape[:3], 1), F32)]
    formula = {"indexer_scores": ref.indexer, "key_importance": ref.importance}.get(op, ref.indexer_backward)
    if op == "indexer_scores_backward":  # Its ReLU must not be at the kink.
        require(not q.slack.any() and np.abs(ref.products(q.exact, k.exact, scale)).min() > 1e-5)
        inputs.append(r.fresh((*k.shape[:2], q.shape[2], k.shape[2]), F32))

    def reference(*x):
        results = formula(*x, scale)
        return results if isinstance(results, tuple) else (results,)

    add(r, op, inputs, reference, lambda *x, **compute: getattr(r.graph, op)(*x, attn_scale=scale, **compute))


@grows("indexer_top_k")
def indexer_top_k(r, op):
    """Every key is chosen, so that rounding cannot change the choice."""
    q, k, scale = queries_and_keys(r)

    def build(*x, **compute):
        options = {"generate_values": True, "queries_per_pass": -(-q.shape[2] // 2), **compute}
        return r.graph.indexer_top_k(*x, k.shape[2], attn_scale=scale, **options)[1]

    add(r, op, [q, k, r.fresh((*q.shape[:3], 1), F32)], lambda *x: [ref.indexer(*x, scale)], build)


@grows("native_sparse_attention", "native_sparse_attention_backward")
def native_sparse_attention(r, op):
    """Only forced blocks are chosen, so that rounding cannot change the choice."""
    q, k, scale = queries_and_keys(r)
    v, d_o, gates = (r.fresh((*like.shape[:3], n), q.dtype) for like, n in ((k, 8), (q, 8), (q, 3)))
    sizes = {"block_size": 4, "window_size": 3, "compress_stride": 2, "compress_size": r.choice([2, 4])}
    is_forward = op == "native_sparse_attention"

    def reference(q, k, v, gates, d_o):
        layer = ref.Native(q, k, v, gates, scale, **sizes)
        layer.choose(ref.top_k(layer.block_scores(), 3))
        return [layer.output()] if is_forward else [layer.gradients(d_o)[name] for name in ("q", "k", "v", "gates")]

    def build(*tensors, **compute):
        options = {"block_count": 3, "attn_scale": scale, **sizes, **compute}
        o, *saved = r.graph.native_sparse_attention(*tensors[:4], is_training=not is_forward, **options)
        return o if is_forward else r.graph.native_sparse_attention_backward(*tensors, *saved, **options)

    add(r, op, [q, k, v, gates, d_o], reference, build)
