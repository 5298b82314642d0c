"""An attention problem with all its options, its data, and what NumPy makes of it."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

BF16, FP16, FP32 = ml_dtypes.bfloat16, np.float16, np.float32
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
HSTU_SCALE = 1 / 32


@dataclass
class ScoreMod:
    on_graph: Callable
    """(graph, score) -> tensor."""
    value: Callable
    """(scores, query indices, key indices) -> array, as is `slope`."""
    slope: Callable
    bprop: Callable | None = None


@dataclass
class Problem:
    queries: int | list[int] = 100
    """One length for all batch entries, or one for each, which turns the padding mask on."""
    keys: int | list[int] = 100
    batch: int = 2
    heads: int = 2
    k_heads: int | None = None
    v_heads: int | None = None
    size: int = 64
    v_size: int | None = None
    dtype: type = BF16
    kv_dtype: type | None = None
    out_dtype: type | None = None
    scale: float | None = None
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    order: str = "bshd"
    """The axes from the slowest to the fastest."""
    cumulative: bool = False
    ragged: bool = False
    page: int | None = None
    bias: str | None = None
    """The axes of "bhqk" that it spans."""
    alibi: bool = False
    sink: bool = False
    dropout: float | str | None = None
    """A probability, or "mask" for the caller's own."""
    block_mask: bool = False
    score_mod: ScoreMod | None = None
    max_and_sum: bool = False
    deterministic: bool = False
    blocks: tuple[int, int] | None = None
    """The sides of a block map's blocks."""
    map_shape: tuple[int, int] | None = None
    """Its batch entries and heads."""
    mask_mod: bool = False
    bounds: int = 0
    """Of each query's key intervals."""
    hstu: bool = False
    d_stats: bool = False

    def __post_init__(self):
        given = [lengths for lengths in (self.queries, self.keys) if isinstance(lengths, list)]
        self.is_padded = bool(given)
        self.batch = len(given[0]) if given else self.batch
        self.q_lengths, self.k_lengths = (np.broadcast_to(n, self.batch) for n in (self.queries, self.keys))
        self.max_q, self.max_k = (max(np.max(n), int(self.is_padded)) for n in (self.queries, self.keys))
        self.k_heads = self.k_heads or self.heads
        self.v_heads = self.v_heads or self.k_heads
        self.v_size = self.v_size or self.size
        self.kv_dtype = self.kv_dtype or self.dtype
        self.out_dtype = self.out_dtype or self.dtype
        self.scale = self.size**-0.5 if self.scale is None else self.scale
        self.score_shape = (self.batch, self.heads, self.max_q, self.max_k)


class Data:
    """Dense arrays [batch, heads, tokens, features] that a test may replace before it runs the problem."""

    def __init__(self, p, rng):
        def normal(dtype, *shape):
            return rng.standard_normal(shape, np.float32).astype(dtype)

        self.q = normal(p.dtype, p.batch, p.heads, p.max_q, p.size)
        self.k = normal(p.kv_dtype, p.batch, p.k_heads, p.max_k, p.size)
        self.v = normal(p.kv_dtype, p.batch, p.v_heads, p.max_k, p.v_size)
        self.d_o = normal(p.dtype, p.batch, p.heads, p.max_q, p.v_size)
        self.sink = normal(FP32, 1, p.heads, 1, 1) + 2
        if p.bias:
            self.bias = normal(
                p.dtype, *(n if axis in p.bias else 1 for axis, n in zip("bhqk", p.score_shape, strict=True))
            )
        if p.block_mask:
            self.blocks = rng.random((p.batch, p.heads, -(-p.max_q // 128), -(-p.max_k // 128))) < 0.5
        if p.blocks:
            counts = (-(-n // side) for n, side in zip(p.score_shape[2:], p.blocks, strict=True))
            self.block_map = rng.choice(np.uint8([0, 0, 1, 2]), (*(p.map_shape or p.score_shape[:2]), *counts))
        if p.mask_mod:
            self.query_shifts = rng.integers(0, 3, (p.batch, p.heads, p.max_q, 1), np.int32)
            self.key_colors = rng.integers(0, 3, (p.batch, 1, 1, p.max_k), np.int32)
        if p.bounds:  # They drift along the diagonal, so that there are blocks of each kind.
            offsets = np.sort(rng.integers(-300, 300, (p.batch, p.heads, 1, p.bounds)), 3)
            self.intervals = np.clip(offsets + np.arange(p.max_q)[:, None], 0, p.max_k).astype(np.int32)
        self.round_probabilities = self.round_gradients = lambda exact: exact
        self.d_stats = normal(FP32, *p.score_shape[:3], 1) if p.d_stats else 0
        self.kept = rng.random((p.batch, 1, p.max_q, p.max_k)) < 0.5 if p.dropout == "mask" else True


def visible(p, data):
    i, j = np.arange(p.max_q)[:, None], np.arange(p.max_k)
    queries, keys = p.q_lengths.reshape(-1, 1, 1, 1), p.k_lengths.reshape(-1, 1, 1, 1)
    diagonal = i + (keys - queries if p.bottom_right else 0)
    mask = (i < queries) & (j < keys)
    if p.right is not None:
        mask = mask & (j <= diagonal + p.right)
    if p.left is not None:
        mask = mask & (j > diagonal - p.left)
    kinds = data.block_map[:, :, i // p.blocks[0], j // p.blocks[1]] if p.blocks else np.ones((1, 1, 1, 1))
    kinds = np.repeat(kinds, p.heads // kinds.shape[1], 1)
    in_partial = kinds == 1
    if p.mask_mod:
        in_partial = in_partial & ((i + j + data.query_shifts) % 3 != data.key_colors)
    if p.bounds:
        edges = np.concatenate([np.zeros_like(data.intervals[..., :1]), data.intervals], 3)[..., None]
        in_partial = in_partial & ((edges[..., ::2, :] <= j) & (j < edges[..., 1::2, :])).any(3)
    mask = mask & (in_partial | (kinds == 2))
    return mask & data.blocks[:, :, i // 128, j // 128] if p.block_mask else mask


def alibi_slopes(heads):
    n = 2 ** int(np.log2(heads))
    return np.array([2 ** (-8 * (h + 1) / n) if h < n else 2 ** (-4 * (2 * (h - n) + 1) / n) for h in range(heads)])


def reference(p, data, dtype=np.float64, backward=False):
    """Every output. With a narrower `dtype`, that is where an unfused version would keep its matrices."""
    compute = np.float64 if dtype == np.float64 else np.float32

    def stored(x):
        return x.astype(dtype).astype(compute)

    def summed(x, heads):
        return x.reshape(p.batch, heads, p.heads // heads, *x.shape[2:]).sum(2)

    q, d_o = data.q.astype(compute), data.d_o.astype(compute)
    k, v = (np.repeat(x.astype(compute), p.heads // x.shape[1], 1) for x in (data.k, data.v))
    i, j = np.arange(p.max_q)[:, None], np.arange(p.max_k)
    products = q @ k.swapaxes(2, 3) * compute(p.scale)
    scores = p.score_mod.value(products, i, j) if p.score_mod else products
    scores = scores + (data.bias.astype(compute) if p.bias else 0)
    if p.alibi:
        scores = scores + (alibi_slopes(p.heads)[:, None, None] * (j - i)).astype(compute)
    scores = np.where(visible(p, data), scores, -np.inf)
    sink = np.where(p.sink & (i < p.q_lengths.reshape(-1, 1, 1, 1)), data.sink.astype(compute), -np.inf)

    largest = np.maximum(scores.max(3, keepdims=True, initial=-np.inf), sink)
    origin = np.where(np.isinf(largest), 0, largest)
    total = np.exp(scores - origin).sum(3, keepdims=True) + np.exp(sink - origin)
    divisor = np.where(total == 0, 1, total)
    probabilities = np.exp(scores - origin) / divisor
    weights = data.kept * compute(2 if p.dropout == "mask" else 1 / (1 - (p.dropout or 0)))
    if p.hstu:
        finite = np.maximum(scores, -80)
        gates = np.where(np.isinf(scores), 0, 1 / (1 + np.exp(-finite)))
        probabilities, weights = finite * gates, weights * compute(HSTU_SCALE)
    o = stored(stored(probabilities * weights) @ v)
    results = {"o": o, "stats": largest + np.log(divisor), "max": largest, "sum": total, "p": probabilities}
    if not backward:
        return results

    delta = (data.o.astype(compute) * d_o).sum(3, keepdims=True) - data.d_stats
    d_weights = d_o @ v.swapaxes(2, 3) * weights
    d_scores = (gates + probabilities * (1 - gates)) * d_weights if p.hstu else probabilities * (d_weights - delta)
    d_products = stored(d_scores * (p.score_mod.slope(products, i, j) if p.score_mod else 1)) * compute(p.scale)
    results["d_products"] = d_products
    d_products = data.round_gradients(d_products)
    results["d_q"] = stored(d_products @ k)
    results["d_k"] = stored(summed(d_products.swapaxes(2, 3) @ q, p.k_heads))
    results["d_v"] = stored(
        summed(stored(data.round_probabilities(probabilities * weights)).swapaxes(2, 3) @ d_o, p.v_heads)
    )
    results["d_sink"] = -(np.exp(sink - origin) / divisor * delta).sum((0, 2), keepdims=True)
    if p.bias:
        axes = tuple(number for number, axis in enumerate("bhqk") if axis not in p.bias)
        results["d_bias"] = stored(d_scores.sum(axes, keepdims=True))
    return results


def assert_matches(name, result, exact, plain):
    """No further from the exact result than twice the plain version is, plus a rounding step and fp32's noise."""
    step, smallest = (float(getattr(ml_dtypes.finfo(result.dtype), name)) for name in ("eps", "smallest_normal"))
    result, is_finite = result.astype(np.float64), np.isfinite(exact)
    np.testing.assert_array_equal(result[~is_finite], exact[~is_finite], err_msg=name)
    result, exact, plain = result[is_finite], exact[is_finite], plain[is_finite]
    noise = 1e-5 * max(np.abs(exact).max(initial=0), 1)
    allowed = 2 * np.abs(plain - exact).max(initial=0) + step * np.maximum(np.abs(exact), smallest) + noise
    wrong = ~(np.abs(result - exact) <= allowed)
    assert not wrong.any(), (
        f"{name}: {wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(is_finite)[wrong.argmax()]}: "
        f"{result[wrong][0]} for {exact[wrong][0]}, with {allowed[wrong][0]:.2g} allowed"
    )
