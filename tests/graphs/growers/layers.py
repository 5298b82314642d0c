"""Growers for attention and the mixtures of experts, whose kernels round their inner values to the inputs' type."""

import numpy as np
import references as ref
from number_formats import BF16, E4M3, E8M0, F16, F32, I32, U8, epsilon
from random_graph import require

import treadle

from .registry import grows, method

DESCALE = 0.5


def rounding_of(dtype):
    return epsilon(dtype) + 1e-6


def descales(r, count, value=DESCALE):
    return [r.graph.input(np.full((1, 1, 1, 1), value, F32)) for _ in range(count)]


def block_descales(r, value, axis):
    """All alike, so their order in memory does not matter."""
    dims = [
        *value.shape[:2],
        *(-(-n // 128) * (4 if at == axis else 128) for at, n in enumerate(value.shape) if at > 1),
    ]
    return r.graph.input(np.full(dims, DESCALE).astype(E8M0), reordering_type=treadle.tensor_reordering.F8_128x4)


def attention_inputs(r, op):
    """Q, K, V, the factor from stored to real values, and the settings."""
    q = r.pick([4], least=1)
    q = r.fresh(q.shape, E4M3) if "fp8" in op else q
    require(q.dtype in (F32, F16, BF16) or "fp8" in op)
    batch, heads, queries, depth = q.shape
    shared, keys = r.choice([1, heads]), r.extent(1)
    require(np.abs(q.exact).max() < 8 and batch * heads * queries * keys < 200000)
    k, v = (r.fresh((batch, shared, keys, n), q.dtype) for n in (depth, r.choice([depth, 8])))
    return q, k, v, DESCALE if "fp8" in op else 1, {"attn_scale": 1 / depth, "use_causal_mask": r.chance(0.5)}


@grows("sdpa", "sdpa_fp8", "sdpa_mxfp8")
def attention(r, op):
    q, k, v, factor, settings = attention_inputs(r, op)
    scale, causal = settings.values()
    scales, modify = [], r.chance(0.3) and op == "sdpa"
    if op == "sdpa_fp8":
        scales = [*descales(r, 3), *descales(r, 1, 1 / 256), *descales(r, 1, 256), *descales(r, 1, 1)]
    elif op == "sdpa_mxfp8":
        scales = [block_descales(r, *operand) for operand in ((q, 3), (k, 3), (v, 2))]
    elif modify:
        settings["score_mod"] = lambda graph, score: graph.neg(score)

    def reference(*x):
        return ref.attention(*(factor * part for part in x), -scale if modify else scale, causal)

    def build(*x, **compute):
        output = getattr(r.graph, op)(*x, *scales, generate_stats=False, **settings, **compute)[0]
        return output.set_dim([*q.shape[:3], v.shape[3]])

    floor = rounding_of(q.dtype) * reference(q.exact, k.exact, np.abs(v.exact)) + 1e-5
    r.add(op, [q, k, v], reference, build, floor=floor, dtypes=[r.choice([BF16 if "fp8" in op else q.dtype, F32])])


@grows("hstu_attention", "hstu_attention_backward")
def hstu(r, op):
    q, k, v, _, _ = attention_inputs(r, op)
    require(not q.slack.any())
    scale, causal = 1 / q.shape[3], r.chance(0.5)
    settings = {"attn_scale": scale, "output_scale": 0.25, "diagonal_band_right_bound": 0 if causal else None}
    is_forward = op == "hstu_attention"
    shape = (*q.shape[:3], v.shape[3])
    do = r.fresh(shape, q.dtype, r.rng.standard_normal(shape) / 8)
    inputs, chosen = ([q, k, v], slice(1)) if is_forward else ([q, k, v, do], slice(1, 4))

    def results(q, k, v, do=do.exact, size=lambda x: x):
        return [0.25 * result for result in ref.hstu(q, k, v, do, scale, causal, size)[chosen]]

    def build(*x, **compute):
        outputs = getattr(r.graph, op)(*x, **settings, **compute)
        if is_forward:
            return outputs.set_dim(shape)
        return [output.set_dim(value.shape) for output, value in zip(outputs, inputs, strict=False)]

    floors = [2 * rounding_of(q.dtype) * size + 1e-5 for size in results(q.exact, k.exact, v.exact, size=np.abs)]
    r.add(op, inputs, results, build, floor=floors, dtypes=[r.choice([q.dtype, F32])] * 3)


@grows("block_map_of_lists")
def block_map_of_lists(r, op):
    rows, width = r.shape(3), r.extent()
    require(np.prod(rows) * width < 20000)
    indices = r.rng.integers(-1, width + 2, (*rows, r.extent()))
    counts = r.rng.integers(-1, indices.shape[3] + 2, (*rows, 1))
    inputs = [r.fresh(values.shape, I32, values) for values in (indices, counts)]
    r.add(op, inputs, ref.listed_blocks(width), method(r, op, key_blocks=width), compute=None, error=0, dtypes=[U8])


@grows("block_map_of_intervals")
def block_map_of_intervals(r, op):
    keys, shape = r.extent() * 3, (r.choice([1, 2]), r.choice([1, 3]), r.extent(), r.choice([1, 3, 5]))
    bounds = np.sort(r.rng.integers(0, keys + 1, (*shape[:2], 1, shape[3])) + r.rng.integers(0, 2, shape), 3)
    build = method(r, op, keys=keys, query_block_size=64, key_block_size=128)
    r.add(
        op, [r.fresh(shape, I32, bounds)], ref.covered_blocks(keys, 64, 128), build, compute=None, error=0, dtypes=[U8]
    )


@grows("sdpa_backward", "sdpa_fp8_backward", "sdpa_mxfp8_backward")
def attention_backward(r, op):
    q, k, v, factor, settings = attention_inputs(r, op)
    require(not q.slack.any())
    scale, causal = settings.values()
    real = [factor * value.exact for value in (q, k, v)]
    wide = BF16 if op == "sdpa_mxfp8_backward" else q.dtype
    o = r.fresh((*q.shape[:3], v.shape[3]), wide, ref.attention(*real, scale, causal))
    do = r.fresh(o.shape, wide, r.rng.standard_normal(o.shape) / 8)
    scores = ref.attention_scores(*real[:2], scale, causal)
    stats = r.graph.input(np.logaddexp.reduce(scores, 3, keepdims=True).astype(F32))
    if op == "sdpa_fp8_backward":
        rest = [
            *descales(r, 3),
            *descales(r, 2, 1),
            *descales(r, 2, 1 / 256),
            *descales(r, 1, 256),
            *descales(r, 3, 1),
            *descales(r, 1, 256),
        ]
        arguments = [value.tensor for value in (q, k, v, o, do)] + [stats, *rest]
    elif op == "sdpa_mxfp8_backward":
        narrow = r.fresh(do.shape, E4M3, do.exact / DESCALE)
        rest = [block_descales(r, *operand) for operand in ((q, 3), (q, 2), (k, 3), (k, 2), (v, 3), (do, 3), (do, 2))]
        arguments = [value.tensor for value in (q, q, k, k, v, o, do, narrow, narrow)] + [stats, *rest]
    else:
        arguments = [value.tensor for value in (q, k, v, o, do)] + [stats]

    def build(*_, **compute):
        gradients = getattr(r.graph, op)(*arguments, **settings, **compute)
        return [gradient.set_dim(value.shape) for gradient, value in zip(gradients, (q, k, v), strict=False)]

    weights = ref.softmax(scores, 3)
    sizes = ref.attention_backward(weights, *map(np.abs, real), -np.abs(o.exact), np.abs(do.exact), scale)
    r.add(
        op,
        [q, k, v],
        lambda *x: ref.attention_backward(weights, *(factor * part for part in x), o.exact, do.exact, scale),
        build,
        floor=[2 * rounding_of(q.dtype) * size + 1e-5 for size in sizes],
        dtypes=[r.choice([BF16 if "fp8" in op else q.dtype, F32])] * 3,
    )


def indices(r, values, shape):
    return r.graph.input(np.asarray(values, I32).reshape(shape))


@grows("moe_grouped_matmul", "moe_grouped_matmul_bwd")
def grouped_matmul(r, op):
    picked = r.pick([3], least=1)
    token = picked if picked.shape[0] == 1 else r.operand((1, *picked.shape[1:]))
    (_, rows, depth), experts, columns = token.shape, r.choice([1, 3, 5]), r.extent(1)
    starts = np.sort([0, *r.rng.integers(0, rows + 1, experts - 1)])
    owners = np.eye(experts)[np.searchsorted(starts, np.arange(rows), "right") - 1]
    settings = {"first_token_offset": indices(r, starts, (-1, 1, 1))}
    if op == "moe_grouped_matmul_bwd":
        inputs = [r.fresh((1, rows, columns), token.dtype), token]
        reference = lambda dy, x: np.einsum("re,rk,rn->ekn", owners, x[0], dy[0])  # noqa: E731
    else:
        chosen = np.arange(rows)
        if r.chance(0.5):
            chosen = r.rng.integers(0, rows, rows)
            settings |= {"mode": treadle.moe_grouped_matmul_mode.GATHER, "token_index": indices(r, chosen, (1, -1, 1))}
        inputs = [token, r.fresh((experts, depth, columns), token.dtype)]
        reference = lambda x, w: np.einsum("re,rk,ekn->rn", owners, x[0, chosen], w, optimize=True)[None]  # noqa: E731
    r.add(op, inputs, reference, method(r, op, **settings), error=1024 if token.dtype.itemsize == 1 else 16)


@grows("moe_mlp", "moe_mlp_backward")
def expert_layer(r, op):
    x = r.pick([2], least=1)
    require(x.dtype in (F32, F16, BF16) and np.abs(x.exact).max() < 8)
    (tokens, width), experts, inner, top = x.shape, r.choice([2, 5]), r.choice([3, 8, 32]), r.choice([1, 2])
    ids = np.argsort(r.rng.random((tokens, experts)))[:, :top]
    up, down, shares, dy = (
        r.fresh(shape, x.dtype, r.rng.standard_normal(shape) / np.sqrt(shape[-1]))
        for shape in ((experts, 2 * inner, width), (experts, width, inner), ids.shape, x.shape)
    )
    ids_tensor, count = indices(r, ids, ids.shape), 1 if op == "moe_mlp" else 4

    def reference(x, up, down, shares, dy, bound=False):
        y, *gradients = ref.expert_layer(x, up, down, ids, shares, dy, bound)
        return [y] if op == "moe_mlp" else gradients

    def build(x, up, down, shares, dy, **compute):
        y, saved = r.graph.moe_mlp(x, up, down, ids_tensor, shares, is_training=count > 1, **compute)
        return y if count == 1 else r.graph.moe_mlp_backward(dy, x, up, down, ids_tensor, shares, saved, **compute)

    inputs = [x, up, down, shares, dy]
    sizes = reference(*(np.abs(value.exact) for value in inputs), bound=True)
    r.add(
        op,
        inputs,
        reference,
        build,
        floor=[3 * rounding_of(x.dtype) * size + 1e-6 for size in sizes],
        dtypes=[r.choice([x.dtype, F32])] * count,
    )
