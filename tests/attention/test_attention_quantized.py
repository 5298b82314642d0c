"""The fp8 and MXFP8 attention ops, against float64 attention on the values that their inputs stand for."""

import ml_dtypes
import numpy as np
import pytest
from attention_graphs import Tensors, options
from attention_problem import BF16, E4M3, E5M2, FP16, FP32, Data, Problem, assert_matches, reference

import treadle

SCALAR = (1, 1, 1, 1)
DESCALES = {"q": 0.5, "k": 0.25, "v": 0.125, "d_o": 2.0}
OUTPUT_SCALE = 4.0


def scalars(g, *values):
    return [g.input(np.full(SCALAR, value, FP32)) for value in values]


def quantize(data, dtype):
    """Returns the stored arrays, and leaves in `data` what they stand for."""
    stored = {name: (getattr(data, name).astype(FP32) / descale).astype(dtype) for name, descale in DESCALES.items()}
    for name, array in stored.items():
        setattr(data, name, array.astype(FP32) * DESCALES[name])
    return stored


def fp8_options(g, p, data):
    chosen = options(g, p, data)
    kept = ("attn_scale", "diagonal_alignment", "use_padding_mask", "seq_len_q", "seq_len_kv", "sink_token")
    return {name: chosen.get(name) for name in kept} | {"left_bound": p.left, "right_bound": p.right}


def check(p, data, results, scale=1.0, backward=False):
    exact, plain = reference(p, data, backward=backward), reference(p, data, BF16, backward)
    for name, result in results.items():
        if name.startswith("amax_"):
            np.testing.assert_allclose(result.item(), np.abs(exact[name[5:]]).max(), rtol=1e-2, err_msg=name)
        else:
            factor = 1 if name == "stats" else scale
            assert_matches(name, result, exact[name] * factor, plain[name] * factor)


def forward(device, p, data, stored):
    g = device.graph()
    tensors = Tensors(g, p)
    chosen = fp8_options(g, p, data)
    q = tensors.input(stored["q"], p.q_lengths)
    if p.page:
        k, chosen["paged_attention_k_table"] = tensors.paged_input(stored["k"], p.k_lengths)
        v, chosen["paged_attention_v_table"] = tensors.paged_input(stored["v"], p.k_lengths)
        chosen["paged_attention_max_seq_len_kv"] = p.max_k
    else:
        k, v = (tensors.input(stored[name], p.k_lengths) for name in "kv")
    scales = scalars(g, *(DESCALES[name] for name in "qkv"), 1 / 256, 256, OUTPUT_SCALE)
    o, stats, amax_s, amax_o = g.sdpa_fp8(q, k, v, *scales, generate_stats=True, **chosen)
    tensors.output("o", o, data.d_o.shape, p.out_dtype, p.q_lengths)
    tensors.output("stats", stats, (*p.score_shape[:3], 1), FP32, p.q_lengths)
    tensors.output("amax_p", amax_s, SCALAR, FP32)
    tensors.output("amax_o", amax_o, SCALAR, FP32)
    return next(tensors.run_every_plan("hopper"))


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (E4M3, {"queries": [150, 7], "keys": [300, 90], "ragged": True, "sink": True, "out_dtype": E4M3}),
        pytest.param(E5M2, {"size": 128, "right": 20, "keys": 400, "out_dtype": FP16}, marks=pytest.mark.slow),
        pytest.param(E4M3, {"queries": 1100, "keys": 2100, "batch": 1, "size": 128}, marks=pytest.mark.slow),
        pytest.param(E4M3, {"queries": 200, "keys": 200, "right": 0}, marks=pytest.mark.slow),
        pytest.param(E4M3, {"queries": [1, 1], "keys": [9000, 40], "page": 32}, marks=pytest.mark.slow),
    ],
)
def test_fp8_forward(device, rng, dtype, settings):
    p = Problem(k_heads=1, **settings)
    data = Data(p, rng)
    stored = quantize(data, dtype)
    results = forward(device, p, data, stored)
    stats = results.pop("stats")  # The tensor cores keep only 14 bits of an fp8 product's sum.
    np.testing.assert_allclose(stats, reference(p, data)["stats"], atol=2e-3)
    check(p, data, results, OUTPUT_SCALE)


@pytest.mark.slow
def test_a_long_fp8_sum_loses_nothing(device, rng):
    p = Problem(128, 131072, batch=1, heads=1, size=128, out_dtype=FP16)
    data = Data(p, rng)
    data.q[:], data.v[:] = 0, 1
    assert (forward(device, p, data, quantize(data, E4M3))["o"] == OUTPUT_SCALE).all()


@pytest.mark.parametrize("ragged", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_fp8_backward(device, rng, ragged):
    p = Problem([150, 7], [200, 90], k_heads=1, right=60, ragged=ragged, deterministic=True)
    data = Data(p, rng)
    stored = quantize(data, E4M3)
    exact = reference(p, data)
    o = (exact["o"] * 16).astype(E4M3)
    data.o = o.astype(FP32) / 16
    data.round_probabilities = lambda x: (x * 8).astype(E4M3).astype(x.dtype) / 8
    data.round_gradients = lambda x: (x * 64).astype(E4M3).astype(x.dtype) / 64

    g = device.graph()
    tensors = Tensors(g, p)
    q, o, d_o, stats = (
        tensors.input(x, p.q_lengths) for x in (stored["q"], o, stored["d_o"], exact["stats"].astype(FP32))
    )
    k, v = (tensors.input(stored[name], p.k_lengths) for name in "kv")
    descales = [*(DESCALES[name] for name in "qkv"), 1 / 16, DESCALES["d_o"], 1 / 4, 1 / 32]
    scales = scalars(g, *descales, 8, *[OUTPUT_SCALE / 2] * 3, 64)  # The scales of S and dP do not cancel: 2 is left.
    outputs = g.sdpa_fp8_backward(
        q, k, v, o, d_o, stats, *scales, use_deterministic_algorithm=True, **fp8_options(g, p, data)
    )
    for name, tensor, lengths in zip("qkv", outputs, (p.q_lengths, p.k_lengths, p.k_lengths), strict=False):
        tensors.output(f"d_{name}", tensor, stored[name].shape, E4M3, lengths)
    for name, tensor in zip(("d_q", "d_k", "d_v", "d_products"), outputs[3:], strict=True):
        tensors.output(f"amax_{name}", tensor, SCALAR, FP32)
    results = next(tensors.run_every_plan("hopper"))
    results |= {f"amax_d_{name}": results[f"amax_d_{name}"] / 2 for name in "qkv"}
    check(p, data, results, OUTPUT_SCALE, backward=True)


def block_scaled(g, rng, data, name, axis):
    """The fp8 tensor and its scales. `data` is left with what they stand for."""
    stored = getattr(data, name).astype(E4M3)
    rows, length = stored.shape[5 - axis], stored.shape[axis]
    padded = (*stored.shape[:2], -(-rows // 128) * 128, -(-length // 128) * 4)
    scales = 2.0 ** rng.integers(-2, 1, padded)
    factors = np.repeat(scales, 32, 3)[:, :, :rows, :length].swapaxes(3, axis)
    setattr(data, name, stored.astype(FP32) * factors.astype(FP32))
    tiles = scales.reshape(*padded[:2], -1, 4, 32, padded[3] // 4, 4).transpose(0, 1, 2, 5, 4, 3, 6)
    if axis == 2:  # All heads are one matrix, whose rows are the features.
        tiles = np.moveaxis(tiles, 2, 0)
    memory = tiles.astype(ml_dtypes.float8_e8m0fnu).reshape(scales.swapaxes(3, axis).shape)
    return g.input(stored), g.input(np.ascontiguousarray(memory), reordering_type=treadle.tensor_reordering.F8_128x4)


@pytest.mark.parametrize("v_size", [pytest.param(64, marks=pytest.mark.slow), 192])
def test_mxfp8_forward(device, rng, v_size):
    p = Problem(150, 200, k_heads=1, right=0, v_size=v_size)
    data = Data(p, rng)
    g = device.graph()
    tensors = Tensors(g, p)
    (q, q_scales), (k, k_scales), (v, v_scales) = (
        block_scaled(g, rng, data, *x) for x in (("q", 3), ("k", 3), ("v", 2))
    )
    o, stats, amax = g.sdpa_mxfp8(
        q, k, v, q_scales, k_scales, v_scales, p.scale, use_causal_mask=True, generate_stats=True
    )
    tensors.output("o", o, data.d_o.shape, BF16)
    tensors.output("stats", stats, (*p.score_shape[:3], 1), FP32)
    tensors.output("amax_o", amax, SCALAR, FP32)
    check(p, data, next(tensors.run_every_plan("hopper")))


@pytest.mark.slow
def test_mxfp8_backward(device, rng):
    p = Problem(150, 200, k_heads=1, right=0)
    data = Data(p, rng)
    g = device.graph()
    tensors = Tensors(g, p)
    (q, q_scales), (k, k_scales), (v, v_scales) = (block_scaled(g, rng, data, name, 3) for name in "qkv")
    (q_t, q_t_scales), (k_t, k_t_scales), (d_o_t, d_o_t_scales), (d_o, d_o_scales) = (
        block_scaled(g, rng, Data(p, rng), *unread) for unread in (("q", 2), ("k", 2), ("d_o", 2), ("d_o", 3))
    )
    exact = reference(p, data)
    data.o = exact["o"].astype(BF16)
    data.round_probabilities = lambda x: (x * 256).astype(E4M3).astype(x.dtype) / 256
    inputs = q, q_t, k, k_t, v, g.input(data.o), g.input(data.d_o), d_o, d_o_t, g.input(exact["stats"].astype(FP32))
    scales = q_scales, q_t_scales, k_scales, k_t_scales, v_scales, d_o_scales, d_o_t_scales
    outputs = g.sdpa_mxfp8_backward(*inputs, *scales, p.scale, use_causal_mask=True)
    for name, gradient, amax in zip("qkv", outputs, outputs[3:], strict=False):
        tensors.output(f"d_{name}", gradient, getattr(data, name).shape, BF16)
        tensors.output(f"amax_d_{name}", amax, SCALAR, FP32)
    check(p, data, next(tensors.run_every_plan("hopper")), backward=True)
