"""indexer_scores with its gradients, indexer_top_k and key_importance."""

import numpy as np
import pytest
import sparse_references as ref
from sparse_batches import BF16, F16, F32, Batch, assert_close, draw, hostile_lists, tokens_outside

import treadle

SCALE = 0.125
slow = pytest.mark.slow
FIELDS = "lengths, layout, heads, key_heads, features, entries, ratio, dtype"
CASES = [
    pytest.param([(37, 9), (0, 5), (21, 300)], "packed", 6, 2, 64, None, 4, BF16, id="dense"),
    pytest.param([(0, 5), (3, 20), (1, 2)] * 12 + [(70, 30)], "packed", 6, 2, 64, None, 4, BF16, id="many_sequences"),
    pytest.param([(3, 150), (3, 40)], "padded", 20, 1, 64, 70, 1, BF16, id="listed"),
    pytest.param([(9, 130)], "dense", 64, 1, 128, None, 1, F16, id="deepseek", marks=slow),
    pytest.param([(3, 130)], "dense", 128, 1, 576, 140, 0, BF16, id="latent", marks=slow),
    pytest.param([(3, 70)], "dense", 130, 1, 20, 9, 0, F32, id="fp32", marks=slow),
]
PAGED = pytest.param([(1, 300), (1, 7)], "paged", 32, 1, 100, None, 0, BF16, id="paged", marks=slow)


def quarters(rng, shape):
    return np.round(4 * rng.standard_normal(shape)) / 4


class Problem:
    def __init__(self, rng, lengths, layout, heads, key_heads, features, entries, ratio, dtype):
        self.batch, self.entries, self.ratio, self.dtype = Batch(lengths, layout), entries, ratio, dtype
        # In quarters, products are exact in fp32, and so on the same side of the ReLU's kink as in float64.
        self.q = [quarters(rng, (1, heads, queries, features)) for queries in self.batch.queries]
        self.k = [quarters(rng, (1, key_heads, keys, features)) for keys in self.batch.keys]
        self.terms = [draw(rng, (*q.shape[:3], 1), F32) for q in self.q]
        self.width = entries or self.batch.join_keys(self.k).shape[2]
        if not entries and layout in ("packed", "paged"):
            self.width = max(self.batch.keys) if layout == "packed" else self.batch.pages_each() * Batch.PAGE
        self.lists = [hostile_lists(rng, (1, key_heads, queries, self.width), keys) for queries, keys in lengths]
        self.names = []
        for (queries, keys), (indices, counts) in zip(lengths, self.lists, strict=True):
            indices = indices if entries else np.broadcast_to(np.arange(self.width), indices.shape)
            seen = (keys * ratio - queries + np.arange(queries)[:, None, None] + 1) // ratio if ratio else keys
            self.names.append(ref.listed_keys(indices, counts, keys) & (np.arange(keys) < seen))

    def declare(self, g):
        q, k = self.batch.join_queries(self.q), self.batch.join_keys(self.k)
        inputs = [g.input(tokens_outside(x, self.dtype)) for x in (q, k)]
        indices, counts = (self.batch.join_queries(part) for part in zip(*self.lists, strict=True))
        return [*inputs, g.input(self.batch.join_queries(self.terms).astype(F32))], self.batch.options(g) | {
            "indices": g.input(indices) if self.entries else None,
            "counts": g.input(counts),
            "causal_ratio": self.ratio,
            "attn_scale": SCALE,
        }

    def sequences(self):
        return zip(self.q, self.k, self.terms, self.names, strict=True)


@pytest.mark.parametrize("op", ["indexer_scores", "key_importance"])
@pytest.mark.parametrize(FIELDS, [*CASES, PAGED])
def test_scores(device, rng, op, lengths, layout, heads, key_heads, features, entries, ratio, dtype):
    problem, g = Problem(rng, lengths, layout, heads, key_heads, features, entries, ratio, dtype), device.graph()
    reference, fill = (ref.indexer, -np.inf) if op == "indexer_scores" else (ref.importance, 0)
    exact = [ref.at_entries(reference(q, k, terms, SCALE), names, fill) for q, k, terms, names in problem.sequences()]
    inputs, options = problem.declare(g)
    plans = dict(g.run_every_plan(getattr(g, op)(*inputs, **options)))
    assert dtype == F32 or not device.is_gpu or "hopper_key_scores" in next(iter(plans))
    for plan, result in plans.items():
        assert_close(result, problem.batch.join_queries(exact), F32, plan)


@pytest.mark.parametrize(
    "lengths, layout, ratio, queries_per_pass",
    [
        pytest.param([(37, 9), (0, 5), (21, 300)], "packed", 4, 16, id="packed"),
        pytest.param([(9, 70), (9, 4)], "padded", 1, 4, id="padded", marks=slow),
        pytest.param([(2, 70), (2, 7)], "paged", 0, 1, id="paged", marks=slow),
        pytest.param([(9, 70)], "dense", 1, None, id="one_pass", marks=slow),
    ],
)
def test_indexer_top_k(device, rng, lengths, layout, ratio, queries_per_pass):
    problem, g = Problem(rng, lengths, layout, 6, 2, 64, None, ratio, BF16), device.graph()
    problem.terms = [quarters(rng, terms.shape) for terms in problem.terms]  # Then no rounding decides a choice.
    exact = [ref.at_entries(ref.indexer(q, k, w, SCALE), names, -np.inf) for q, k, w, names in problem.sequences()]
    exact = problem.batch.join_queries(exact)
    inputs, options = problem.declare(g)
    del options["indices"]
    indices, values = g.run(
        *g.indexer_top_k(*inputs, 11, generate_values=True, queries_per_pass=queries_per_pass, **options)
    )
    np.testing.assert_array_equal(indices, ref.top_k(exact, 11))
    np.testing.assert_array_equal(values, np.where(indices < 0, -np.inf, np.take_along_axis(exact, indices, 3)))


@pytest.mark.parametrize("op", ["indexer_top_k", "native_sparse_attention"])
def test_the_workspace_for_choosing_grows_in_proportion_to_the_tokens(op):
    def workspace(tokens):
        types = treadle.data_type
        g = treadle.pygraph(op, types.BFLOAT16, types.FLOAT, types.FLOAT, handle=treadle.create_handle("cpu"))
        q, k = g.tensor([1, 16, tokens, 128]), g.tensor([1, 1, tokens, 128])
        if op == "indexer_top_k":
            result, _ = g.indexer_top_k(q, k, g.tensor([1, 16, tokens, 1]), 16, causal_ratio=1)
        else:
            result, *_ = g.native_sparse_attention(q, k, k, g.tensor([1, 16, tokens, 3]), compress_stride=4)
        result.set_output(True)
        g.build([treadle.heur_mode.A])
        return g.get_workspace_size()

    assert workspace(1 << 17) <= 2.1 * workspace(1 << 16)


@pytest.mark.parametrize(FIELDS, CASES)
def test_indexer_gradients(device, rng, lengths, layout, heads, key_heads, features, entries, ratio, dtype):
    problem, g = Problem(rng, lengths, layout, heads, key_heads, features, entries, ratio, dtype), device.graph()
    upstream, exact = [], []
    for q, k, weights, names in problem.sequences():
        d_scores = draw(rng, names.shape[:4], F32)
        upstream.append(np.where(names.any(4), d_scores, np.nan))
        exact.append(ref.indexer_backward(q, k, weights, (d_scores[..., None] * names).sum(3), SCALE))
    d_q, d_k, d_weights = zip(*exact, strict=True)
    batch = problem.batch
    expected = batch.join_queries(d_q), batch.join_keys(d_k, 0), batch.join_queries(d_weights)

    inputs, options = problem.declare(g)
    gradients = g.indexer_scores_backward(*inputs, g.input(batch.join_queries(upstream).astype(F32)), **options)
    for plan, results in g.run_every_plan(*(g.output(gradient, dtype) for gradient in gradients)):
        for result, value in zip(results, expected, strict=True):
            assert_close(result, value, dtype, plan)
