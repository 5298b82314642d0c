"""sparse_attention and its gradients."""

from dataclasses import dataclass

import numpy as np
import pytest
import sparse_references as ref
from sparse_batches import BF16, F16, F32, Batch, assert_close, draw, hostile_lists, tokens_outside

import treadle


@dataclass
class Case:
    lengths: tuple = ((5, 150), (5, 150))
    layout: str = "dense"
    heads: int = 6
    key_heads: int = 2
    features: int = 64
    value_features: int = 64
    shares_values: bool = False
    entries: int = 9
    block_size: int = 16
    is_causal: bool = False
    has_sinks: bool = False
    dtype: np.dtype = BF16
    spread: float = 1.0
    scale: float | None = None


class Problem:
    def __init__(self, case, rng):
        self.case, self.batch = case, Batch(case.lengths, case.layout)
        self.scale = case.features**-0.5 if case.scale is None else case.scale
        self.sinks = draw(rng, (1, case.heads, 1, 1), F32) if case.has_sinks else None
        self.sequences = [self._draw(rng, *lengths) for lengths in case.lengths]

    def _draw(self, rng, queries, keys):
        c = self.case
        q = draw(rng, (1, c.heads, queries, c.features), c.dtype, c.spread)
        k = draw(rng, (1, c.key_heads, keys, c.features), c.dtype)
        v = k[..., : c.value_features] if c.shares_values else draw(rng, (*k.shape[:3], c.value_features), c.dtype)
        d_o = draw(rng, (*q.shape[:3], c.value_features), c.dtype)
        indices, counts = hostile_lists(rng, (1, c.key_heads, queries, c.entries), keys // c.block_size + 1)
        times = ref.listed_keys(indices, counts, keys, c.block_size, c.is_causal).sum(3)
        o, stats = ref.attention(q, k, v, times, self.scale, self.sinks)
        d_q, d_k, d_v, d_sinks = ref.attention_backward(q, k, v, d_o, times, self.scale, self.sinks)
        if c.shares_values:
            d_k[..., : c.value_features] += d_v
        unlisted = times.sum(2)[..., None] == 0  # These must never be read into a result.
        return locals() | {"k": np.where(unlisted, np.nan, k), "v": np.where(unlisted, np.nan, v)}

    def of_queries(self, name):
        return self.batch.join_queries([sequence[name] for sequence in self.sequences])

    def of_keys(self, name, fill=np.nan):
        return self.batch.join_keys([sequence[name] for sequence in self.sequences], fill)

    def declare(self, g):
        c = self.case
        tensors = [self.of_queries("q"), self.of_keys("k"), None if c.shares_values else self.of_keys("v")]
        inputs = [None if x is None else g.input(tokens_outside(x, c.dtype)) for x in tensors]
        return [*inputs, g.input(self.of_queries("indices"))], self.batch.options(g) | {
            "counts": g.input(self.of_queries("counts")),
            "block_size": c.block_size,
            "value_features": c.value_features if c.shares_values else None,
            "is_causal": c.is_causal,
            "sink_token": None if self.sinks is None else g.input(self.sinks.astype(F32)),
            "attn_scale": self.scale,
        }


LATENT = {"key_heads": 1, "features": 576, "value_features": 512, "shares_values": True, "block_size": 1}
TILES = {"block_size": 64, "entries": 4, "is_causal": True}
CASES = {
    "blocks": Case(((7, 40), (0, 3), (3, 0), (9, 170)), "packed", is_causal=True, has_sinks=True),
    "many_sequences": Case(
        ((0, 5), (1, 20), (0, 0), (2, 9)) * 9 + ((6, 40),), "packed", is_causal=True, has_sinks=True
    ),
    "latent": Case(((3, 200),), heads=70, entries=150, spread=20, **LATENT),
    "tiles": Case(((19, 200), (0, 3), (3, 0), (9, 70)), "packed", heads=12, has_sinks=True, **TILES),
    "padded": Case(((4, 99), (4, 20)), "padded", block_size=7, entries=20, is_causal=True, scale=-0.2),
}
SLOW_CASES = {
    "fp16": Case(features=128, value_features=128, heads=32, block_size=64, entries=4, dtype=F16, spread=10),
    "odd_features": Case(features=44, value_features=21),
    "unequal": Case(features=192, value_features=128, block_size=1, entries=70),
    "wide": Case(features=256, value_features=256, heads=2),
    "latent_fp16": Case(((4, 300),), heads=128, entries=200, dtype=F16, has_sinks=True, spread=8, **LATENT),
    "shared_512": Case(heads=16, entries=100, **LATENT | {"features": 512}),
    "fp32": Case(dtype=F32, features=130, value_features=70, heads=66, key_heads=1),
    "long_lists": Case(((2, 2300),), heads=16, key_heads=1, entries=2048, block_size=1),
    "tiles_unequal": Case(features=192, value_features=128, heads=2, **TILES | {"block_size": 128}),
    "tiles_runs": Case(((150, 700),), features=128, value_features=128, heads=40, scale=-0.1, **TILES),
    "tiles_odd": Case(((40, 2100),), features=44, value_features=136, spread=10, **TILES | {"entries": 32}),
    "many": Case(((150, 150),) * 2, heads=16, key_heads=1, entries=4, is_causal=True),
}


def cases(quick=(), **more):
    """Those of `more` are slow, unless `quick` names them."""
    marks = {name: () if name in (*CASES, *quick) else pytest.mark.slow for name in (*CASES, *SLOW_CASES, *more)}
    every = CASES | SLOW_CASES | more
    return pytest.mark.parametrize("case", [pytest.param(every[name], id=name, marks=marks[name]) for name in every])


def plans(g, outputs, case, is_thorough):
    """The generic kernels are slow to emulate on large heads."""
    names = []
    for name, results in g.run_every_plan(*outputs, engine="" if is_thorough or case.features < 256 else "hopper"):
        names.append(name)
        yield name, results
    assert case.dtype == F32 or not g.device.is_gpu or "hopper_gathered" in names[0]


@cases(
    quick=["paged"],
    paged=Case(((2, 99), (2, 31)), "paged", block_size=1, entries=140, is_causal=True),
    separate_512=Case(features=576, value_features=512),
    narrow_values=Case(features=576, value_features=8),
    values_384=Case(features=64, value_features=300),
)
def test_forward(device, rng, slow, case):
    problem, g = Problem(case, rng), device.graph()
    inputs, options = problem.declare(g)
    o, stats = g.sparse_attention(*inputs, generate_stats=True, **options)
    for plan, results in plans(g, [g.output(o, case.dtype), stats], case, slow):
        assert_close(results[0], problem.of_queries("o"), case.dtype, plan)
        assert_close(results[1], problem.of_queries("stats"), F32, plan)


@cases(
    tiles_long=Case(((1060, 64),), heads=1, key_heads=1, **TILES | {"is_causal": False}),
    tiles_many_heads=Case(((3, 200), (3, 10)), "padded", heads=130, key_heads=1, **TILES),
)
def test_backward(device, rng, slow, case):
    problem, g = Problem(case, rng), device.graph()
    inputs, options = problem.declare(g)
    saved = [
        g.input(problem.of_queries(name).astype(t)) for name, t in (("o", F32), ("d_o", case.dtype), ("stats", F32))
    ]
    d_q, d_k, d_v, d_sinks = g.sparse_attention_backward(*inputs, *saved, **options)
    expected = {d_q: problem.of_queries("d_q"), d_k: problem.of_keys("d_k", 0), d_v: problem.of_keys("d_v", 0)}
    expected |= {d_sinks: sum(sequence["d_sinks"] for sequence in problem.sequences)}
    expected.pop(None, None)
    outputs = [g.output(tensor, F32 if tensor is d_sinks else case.dtype) for tensor in expected]
    for plan, results in plans(g, outputs, case, slow):
        for tensor, result in zip(outputs, results, strict=True):
            assert_close(result, expected[tensor], case.dtype, f"{plan}: {tensor.get_name()}")


@pytest.mark.slow
@pytest.mark.devices("emulated", "cuda")
def test_whole_tiles_have_a_repeatable_backward_pass_on_tensor_cores(device, rng):
    problem, g = Problem(Case(((70, 200),), **TILES), rng), device.graph()
    inputs, options = problem.declare(g)
    o, stats = g.sparse_attention(*inputs, generate_stats=True, **options)
    gradients = g.sparse_attention_backward(
        *inputs, o, g.input(problem.of_queries("d_o").astype(BF16)), stats, **options
    )
    outputs = [g.output(tensor, BF16) for tensor in (o, *gradients[:3])]
    g.deselect_numeric_notes([treadle.numerical_note.NONDETERMINISTIC])
    first, second = g.run(*outputs), g.run(*outputs)
    assert "by_keys_ordered" in g.explain()
    assert all(map(np.array_equal, first, second))


def test_row_maxima_and_lists_that_all_heads_share(device, rng):
    q, k = draw(rng, (1, 4, 3, 64), BF16), draw(rng, (1, 2, 90, 64), BF16)
    indices = np.argsort(rng.random((1, 1, 3, 90)))[..., :70]  # int64.
    g = device.graph()
    largest, total = treadle.tensor(), treadle.tensor()
    keys = g.input(k.astype(BF16))
    o, _ = g.sparse_attention(
        g.input(q.astype(BF16)), keys, keys, g.input(indices), score_max=largest, score_sum_exp=total
    )
    scores = np.take_along_axis(ref.products(q, k, 1), indices, 3)
    results = g.run(g.output(o, BF16), largest, total, engine="hopper_gathered")
    assert_close(results[1], scores.max(3, keepdims=True), F32)
    assert_close(results[2], np.exp(scores - scores.max(3, keepdims=True)).sum(3, keepdims=True), F32)


@pytest.mark.parametrize("queries, keys, entries", [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_empty_problems_give_zeros(device, queries, keys, entries):
    g = device.graph(io_data_type=treadle.data_type.BFLOAT16)
    q, k = g.input(np.ones((2, 2, queries, 8), BF16)), g.input(np.ones((2, 1, keys, 8), BF16))
    indices = g.input(np.zeros((2, 1, queries, entries), np.int32))
    o, stats = g.sparse_attention(q, k, k, indices, generate_stats=True)
    gradients = g.sparse_attention_backward(q, k, k, indices, g.output(o), q, stats)[:3]
    for result in g.run(o, *gradients):
        assert not result.astype(float).any()


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "change, message",
    [
        ({"k": (2, 3, 9, 8)}, "must divide"),
        ({"k": (1, 2, 9, 8)}, "one for each sequence"),
        ({"indices": (2, 4, 5, 3)}, "must broadcast"),
        ({"block_size": 0}, "block_size is 0"),
        ({"block_size": 1 << 28}, "the most is"),
        ({"value_features": 9}, "9 features"),
    ],
)
def test_bad_arguments_are_named(device, change, message):
    given = {"q": (2, 4, 5, 8), "k": (2, 2, 9, 8), "indices": (2, 2, 5, 3)} | change
    g = device.graph()
    for name in ("q", "k", "indices"):
        given[name] = g.input(np.zeros(given[name], np.int32 if name == "indices" else F32))
    with pytest.raises(Exception, match=message):
        g.run(g.output(g.sparse_attention(**given)[0], F32))
