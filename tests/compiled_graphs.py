"""A graph for each kind of tuned kernel, at sizes that real models have.

Run as a program, it builds one for an H100, which need not be there, and prints `explain()` for the default plan or,
with --every-plan, for all of them.
"""

import argparse

import treadle
from treadle import data_type as types
from treadle import norm_forward_phase as phase

GRAPHS = {}


def case(**variants):
    """Registers a function of (graph, *arguments), which returns the outputs, once for each variant."""

    def register(function):
        GRAPHS.update({f"{function.__name__}_{name}": (function, values) for name, values in variants.items()})

    return register


def weights(g, k, n, dtype=None, count=1):
    return g.tensor([count, k, n], [k * n, 1, k], dtype)


@case(
    large=(8192, 8192, 8192, types.BFLOAT16),
    skinny=(8, 8192, 4096, types.BFLOAT16),
    fp8=(8192, 8192, 8192, types.FP8_E4M3),
    fp32=(4096, 4096, 4096, types.FLOAT),
)
def matmul(g, m, n, k, dtype):
    return [g.matmul(g.tensor([1, m, k], data_type=dtype), weights(g, k, n, dtype))]


@case(bias_gelu=(), swiglu=(True,))
def epilogue(g, is_gated=False):
    x = g.tensor([1, 4096, 4096])
    product = g.matmul(x, weights(g, 4096, 8192))
    if is_gated:
        return [g.mul(g.swish(product), g.matmul(x, weights(g, 4096, 8192)))]
    return [g.gelu(g.add(product, g.tensor([1, 1, 8192])))]


@case(fp8=())
def block_scaled_matmul(g):
    a, a_scales = g.tensor([1, 4096, 7168], data_type=types.FP8_E4M3), weights(g, 4096, 56, types.FLOAT)
    b, b_scales = weights(g, 7168, 4096, types.FP8_E4M3), weights(g, 56, 32, types.FLOAT)
    return [
        g.matmul(g.block_scale_dequantize(a, a_scales, [1, 128]), g.block_scale_dequantize(b, b_scales, [128, 128]))
    ]


@case(unaligned=())
def vector_product(g):
    return [g.matmul(g.tensor([1, 3, 4099]), weights(g, 4099, 8191))]


@case(uint8=())
def integer_matmul(g):
    a, b = g.tensor([1, 4096, 4096], data_type=types.UINT8), weights(g, 4096, 4096, types.INT8)
    return [g.matmul(a, b, compute_data_type=types.INT32).set_data_type(types.INT32)]


@case(int4=(types.INT4,), int8=(types.INT8,))
def narrow_weights(g, dtype):
    scaled = g.block_scale_dequantize(weights(g, 8192, 28672, dtype), weights(g, 64, 28672), [128, 1])
    return [g.matmul(g.tensor([1, 16, 8192]), scaled.set_data_type(types.BFLOAT16))]


@case(forward=())
def moe(g):
    choices = g.tensor([8192, 8], data_type=types.INT32), g.tensor([8192, 8], data_type=types.FLOAT)
    return g.moe_mlp(g.tensor([8192, 2048]), g.tensor([64, 2048, 2048]), g.tensor([64, 2048, 1024]), *choices)


def channels_last(g, n, c, h, w):
    return g.tensor([n, c, h, w], [c * h * w, 1, c * w, c])


def convolution_tensors(g, channels, filters, side, window, stride, groups=1):
    shapes = [(128, channels, side, side), (filters, channels // groups, window, window)]
    tensors = [channels_last(g, *dims) for dims in (*shapes, (128, filters, side // stride, side // stride))]
    return *tensors, {"padding": [window // 2] * 2, "stride": [stride] * 2, "dilation": [1, 1]}


@case(boxes=(256, 256, 14, 3, 1), halo=(64, 64, 56, 3, 1), patches=(3, 64, 224, 7, 2))
def convolution(g, *layer):
    x, w, _, settings = convolution_tensors(g, *layer)
    return [g.relu(g.bias(g.conv_fprop(x, w, **settings), g.tensor([1, layer[1], 1, 1])))]


@case(boxes=(256, 256, 28, 3, 2), folding=(3, 64, 224, 7, 2))
def convolution_data_gradient(g, *layer):
    x, w, dy, settings = convolution_tensors(g, *layer)
    return [g.conv_dgrad(dy, w, **settings).set_dim(x.get_dim())]


@case(boxes=(256, 256, 14, 3, 1))
def convolution_statistics(g, *layer):
    x, w, residual, settings = convolution_tensors(g, *layer)
    y = g.add(g.conv_fprop(x, w, **settings), residual)
    return [y, *(total.set_data_type(types.FLOAT) for total in g.genstats(y))]


@case(boxes=(256, 256, 14, 3, 1), patches=(3, 64, 224, 7, 2))
def convolution_weight_gradient(g, *layer):
    x, w, dy, settings = convolution_tensors(g, *layer)
    return [g.conv_wgrad(x, dy, **settings).set_dim(w.get_dim())]


@case(three=(256, 256, 56, 3, 1, 256), seven=(192, 192, 28, 7, 1, 192), strided=(96, 96, 112, 3, 2, 96))
def depthwise(g, *layer):
    x, w, dy, settings = convolution_tensors(g, *layer)
    gradients = (
        g.conv_dgrad(dy, w, **settings).set_dim(x.get_dim()),
        g.conv_wgrad(x, dy, **settings).set_dim(w.get_dim()),
    )
    return [g.relu(g.bias(g.conv_fprop(x, w, **settings), g.tensor([1, layer[1], 1, 1]))), *gradients]


@case(rows=([4096 * 2048, 2048, 1],), channels=([4096 * 2048, 1, 4096],))
def causal_conv1d(g, strides):
    x, dy = (g.tensor([8, 4096, 2048], strides) for _ in range(2))
    rest = g.tensor([4096, 4]), g.tensor([4096]), treadle.pointwise_mode.SWISH_FWD
    return [g.causal_conv1d(x, *rest), *g.causal_conv1d_backward(dy, x, *rest)]


def qkv(g, queries, size, dtype=None):
    return [
        g.tensor([4, heads, tokens, size], data_type=dtype) for heads, tokens in [(32, queries), (8, 4096), (8, 4096)]
    ]


@case(
    d64=(4096, 64, False),
    d128=(4096, 128, False),
    causal=(4096, 128, True),
    d256=(4096, 256, True),
    decode=(1, 128, False),
)
def attention(g, queries, size, is_causal):
    o, stats = g.sdpa(*qkv(g, queries, size), generate_stats=True, attn_scale=0.1, use_causal_mask=is_causal)
    return [o, stats.set_data_type(types.FLOAT)]


@case(d64=(64, False), causal=(128, True))
def attention_backward(g, size, is_causal):
    q, k, v = qkv(g, 4096, size)
    saved = g.tensor_like(q), g.tensor_like(q), g.tensor([4, 32, 4096, 1], data_type=types.FLOAT)
    return g.sdpa_backward(q, k, v, *saved, attn_scale=0.1, use_causal_mask=is_causal)


def sparse_options(g, block, mask):
    options = {"attn_scale": 0.1, "query_block_size": block, "key_block_size": block}
    if mask == "intervals":
        return options | {"key_intervals": g.tensor([4, 1, 4096, 3], data_type=types.INT32)}
    if mask == "documents":
        documents = [g.tensor(dims, data_type=types.INT32) for dims in ([4, 1, 4096, 1], [4, 1, 1, 4096])]
        options["mask_mod"] = lambda g, score: g.logical_and(
            g.cmp_ge(g.gen_index(score, 2), g.gen_index(score, 3)), g.cmp_eq(*documents)
        )
    return options | {"block_map": g.tensor([4, 32, 4096 // block, 4096 // block], data_type=types.UINT8)}


SPARSE = {"block64": (128, 64, None), "documents": (128, 128, "documents"), "intervals": (64, 128, "intervals")}


@case(**SPARSE, wide_values=(64, 64, None, 256))
def block_sparse(g, size, block, mask, value_size=None):
    q, k, _ = qkv(g, 4096, size)
    v = g.tensor([*k.get_dim()[:3], value_size or size])
    return g.sdpa(q, k, v, generate_stats=False, **sparse_options(g, block, mask))


@case(**SPARSE)
def block_sparse_backward(g, size, block, mask):
    q, k, v = qkv(g, 4096, size)
    saved = g.tensor_like(q), g.tensor_like(q), g.tensor([4, 32, 4096, 1], data_type=types.FLOAT)
    return g.sdpa_backward(q, k, v, *saved, **sparse_options(g, block, mask))


@case(d64=(64,), d128=(128,))
def hstu(g, size):
    return [g.hstu_attention(*qkv(g, 4096, size), 0.1, 0.01, diagonal_band_right_bound=0)]


@case(d64=(64,), d128=(128,))
def hstu_backward(g, size):
    q, k, v = qkv(g, 4096, size)
    return g.hstu_attention_backward(q, k, v, g.tensor_like(q), 0.1, 0.01, diagonal_band_right_bound=0)


@case(decode=(1,), verify=(32,), d256=(32, 256))
def fp8_cache(g, queries, size=128):
    _, k, v = qkv(g, queries, size, types.FP8_E4M3)
    return g.sdpa(g.tensor([4, 32, queries, size]), k, v, generate_stats=False)


@case(causal=())
def fp8_attention(g):
    scales = [g.tensor([1] * 4, data_type=types.FLOAT) for _ in range(6)]
    return g.sdpa_fp8(*qkv(g, 4096, 128, types.FP8_E4M3), *scales, generate_stats=False, use_causal_mask=True)[:1]


@case(**{op: (op,) for name in ("gdn", "kda", "mamba2") for op in (name, f"{name}_bwd")})
def linear(g, op):
    is_mamba = op.startswith("mamba2")
    tokens, heads, size = 32768, 32, 64 if is_mamba else 128
    q, k, v = g.tensor([tokens, 16, 128]), g.tensor([tokens, 16, 128]), g.tensor([tokens, heads, size])
    strength = g.tensor([tokens, heads], data_type=types.FLOAT)
    settings = {"dO": g.tensor_like(v)} if op.endswith("bwd") else {"output_final_state": True}
    settings["cu_seqlens"] = g.tensor([9], data_type=types.INT32)
    settings["initial_state"] = g.tensor([8, heads, size, 128], data_type=types.FLOAT)
    if is_mamba:
        return getattr(g, op)(v, strength, g.tensor([heads], data_type=types.FLOAT), k, q, **settings)
    gate = g.tensor([tokens, heads, 128][: 3 if op.startswith("kda") else 2], data_type=types.FLOAT)
    return getattr(g, op)(q, k, v, gate, strength, use_qk_l2norm=True, **settings)


def listed(g, queries, heads, key_heads, size, entries):
    q, k = g.tensor([4, heads, queries, size]), g.tensor([4, key_heads, 8192, size])
    values = {"value_features": 512} if size > 256 else {"v": g.tensor_like(k)}
    return {"q": q, "k": k, "indices": g.tensor([4, key_heads, queries, entries], data_type=types.INT32)} | values


@case(latent=(4096, 128, 1, 576, 2048, 1), blocks=(8192, 64, 4, 128, 16, 64))
def sparse_attention(g, *sizes):
    return g.sparse_attention(**listed(g, *sizes[:-1]), block_size=sizes[-1], is_causal=True, generate_stats=True)


@case(latent=(4096, 128, 1, 576, 2048, 1), blocks=(8192, 64, 4, 128, 16, 64), d64=(8192, 64, 1, 64, 16, 64))
def sparse_attention_backward(g, queries, heads, key_heads, size, entries, block_size):
    o, d_o = (g.tensor([4, heads, queries, min(size, 512)]) for _ in range(2))
    saved = {"o": o, "dO": d_o, "stats": g.tensor([4, heads, queries, 1], data_type=types.FLOAT)}
    inputs = listed(g, queries, heads, key_heads, size, entries)
    return g.sparse_attention_backward(**inputs, **saved, block_size=block_size, is_causal=True)


@case(decode=())
def latent_attention(g):
    cache, table = g.tensor([8192, 1, 64, 576]), g.tensor([64, 1, 128, 1], data_type=types.INT32)
    lengths = {name: g.tensor([64, 1, 1, 1], data_type=types.INT32) for name in ("seq_len_q", "seq_len_kv")}
    tables = {"paged_attention_k_table": table, "paged_attention_v_table": table}
    values = g.slice(cache, [slice(None)] * 3 + [slice(512)])
    q = g.tensor([64, 128, 1, 576])
    return g.sdpa(q, cache, values, generate_stats=False, use_padding_mask=True, **lengths, **tables)


@case(forward=(False,), backward=(True,))
def indexer(g, is_backward):
    inputs = g.tensor([1, 64, 8192, 128]), g.tensor([1, 1, 8192, 128]), g.tensor([1, 64, 8192, 1])
    if not is_backward:
        return g.indexer_top_k(*inputs, 2048, causal_ratio=1)
    d_scores, indices = (g.tensor([1, 1, 8192, 2048], data_type=each) for each in (types.FLOAT, types.INT32))
    return g.indexer_scores_backward(*inputs, d_scores, indices)


@case(kda=())
def linear_decode(g):
    q, k, v, gate = (g.tensor([64, 1, 32, 128]) for _ in range(4))
    state, a_log, bias = (g.tensor(dims, data_type=types.FLOAT) for dims in ([64, 32, 128, 128], [32], [32, 128]))
    options = dict.fromkeys(["output_final_state", "use_qk_l2norm", "use_beta_sigmoid", "safe_gate"], True)
    return g.kda(q, k, v, gate, g.tensor([64, 1, 32]), None, state, a_log, bias, **options)


@case(narrow=(128,), wide=(8192,))
def rms_norm(g, width):
    return g.rmsnorm(phase.TRAINING, g.tensor([16384, width]), g.tensor([1, width]), epsilon=1e-5)


@case(wide=(4096,))
def layer_norm_backward(g, width):
    statistics = [g.tensor([16384, 1], data_type=types.FLOAT) for _ in range(2)]
    return g.layernorm_backward(g.tensor([16384, width]), g.tensor([16384, width]), g.tensor([1, width]), *statistics)


@case(fp32=(types.FLOAT,), tf32=(types.FLOAT, True), fp16=(types.HALF,))
def gemm_ladder(g, dtype, rounds=False):
    g.select_engines(["ladder"]).select_numeric_notes([treadle.numerical_note.DOWN_CONVERT_INPUTS] * rounds)
    return [g.matmul(*(g.tensor([1, 4096, 4096], data_type=dtype) for _ in range(2))).set_data_type(types.FLOAT)]


@case(fp32=())
def sum_ladder(g):
    total = g.reduction(g.tensor([1, 1, 1 << 28], data_type=types.FLOAT), mode=treadle.reduction_mode.ADD)
    g.select_engines(["ladder"])
    return [total.set_dim([1, 1, 1]).set_data_type(types.FLOAT)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", choices=GRAPHS)
    parser.add_argument("--every-plan", action="store_true")
    parser.add_argument("--sm", type=int, default=90, help="another GPU's architecture")
    options = parser.parse_args()

    function, arguments = GRAPHS[options.graph]
    g = treadle.pygraph(options.graph, types.BFLOAT16, types.FLOAT, types.FLOAT, sm_version=options.sm)
    for output in filter(None, function(g, *arguments)):
        output.set_output(True)
    g.build([treadle.heur_mode.A])
    for index in range(g.get_execution_plan_count() if options.every_plan else 1):
        g.build_plan_at_index(index)
        print(g.explain())


if __name__ == "__main__":
    main()
