"""Products of block-scaled factors, and block-scaled results."""

import numpy as np
import pytest
from products import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    HOPPER,
    INT4,
    SMALL,
    assert_equal,
    assert_rounded,
    column_major,
    exact,
    in_order,
    normal,
    product,
    runs,
    skip_unless_slow_on_emulator,
    small_integers,
)

from treadle import data_type
from treadle import moe_grouped_matmul_mode as Mode


def scales_for(rng, data, block, dtype):
    """Powers of two, so that sums stay exact."""
    counts = [-(-extent // size) for extent, size in zip(data.shape[1:], block, strict=True)]
    return (2.0 ** rng.integers(-2, 3, (len(data), *counts))).astype(dtype)


def dequantized(data, scales, block):
    stretched = exact(scales).repeat(block[0], 1).repeat(block[1], 2)
    return exact(data) * stretched[:, : data.shape[1], : data.shape[2]]


def scaled_input(graph, data, scales, block):
    return graph.block_scale_dequantize(graph.input(data), graph.input(scales), block_size=list(block))


@pytest.mark.parametrize(
    "dtype, scale_type, a_block, b_block, order",
    [
        (E4M3, np.float32, (1, 128), (128, 128), "column"),
        (E4M3, np.float32, (1, 128), (128, 128), "row"),
        (E5M2, np.float32, (1, 128), (128, 1), "column"),
        (E4M3, E8M0, (1, 32), (32, 1), "column"),
        (E2M1, E4M3, (1, 16), (16, 1), "column"),
        (E4M3, BF16, (3, 5), (7, 2), "row"),
    ],
)
def test_both_factors_scaled(device, slow, rng, dtype, scale_type, a_block, b_block, order):
    if (b_block, order) != ((128, 128), "column"):
        skip_unless_slow_on_emulator(device, slow)
    a, b = small_integers(rng, (2, 200, 416), dtype), in_order(small_integers(rng, (2, 416, 328), dtype), order)
    a_scales, b_scales = scales_for(rng, a, a_block, scale_type), column_major(scales_for(rng, b, b_block, scale_type))
    g = device.graph()
    c = g.output(g.matmul(scaled_input(g, a, a_scales, a_block), scaled_input(g, b, b_scales, b_block)), np.float32)
    every_plan = b_block == (128, 128) and order == "column"
    for name, result in runs(device, slow, g, c) if every_plan else [("", g.run(c, engine=HOPPER))]:
        assert_equal(result, product(dequantized(a, a_scales, a_block), dequantized(b, b_scales, b_block)), name)
    assert not device.is_gpu or "step 2" not in g.explain()


def test_a_typed_dequantised_tensor_is_rounded(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    x, weights = normal(rng, (1, 300, 256)), column_major(small_integers(rng, (1, 256, 72), INT4, 7))
    scales = normal(rng, (1, 4, 72))
    g = device.graph()
    c = g.matmul(g.input(x), scaled_input(g, weights, scales, (64, 1)).set_data_type(data_type.BFLOAT16))
    expected = product(x, dequantized(weights, scales, (64, 1)).astype(BF16))
    assert_rounded(next(g.run_every_plan(g.output(c, np.float32), engine=HOPPER))[1], expected)


def every_value(rng, shape, dtype):
    bits = 4 if dtype in (INT4, E2M1) else 8
    values = rng.integers(0, 1 << bits, shape, np.uint8).view(dtype)
    return column_major(np.where(np.abs(exact(values)) <= 448, values, np.zeros_like(values)))


@pytest.mark.parametrize(
    "dtype, token_type, block, scale_type",
    [
        (INT4, BF16, 128, BF16),
        (INT4, FP16, 32, FP16),
        (np.int8, BF16, None, None),
        (np.int8, FP16, 64, np.float32),
        (E4M3, BF16, 32, E8M0),
        (E5M2, FP16, None, None),
        (E2M1, BF16, 16, E4M3),
        (E2M1, FP16, None, None),
    ],
)
def test_few_tokens_stream_narrow_weights(device, slow, rng, dtype, token_type, block, scale_type):
    if block != 128:
        skip_unless_slow_on_emulator(device, slow)
    x, weights = normal(rng, (2, 19, 1184), token_type), every_value(rng, (2, 1184, 75), dtype)
    bias = normal(rng, (1, 1, 75), np.float32)
    g = device.graph()
    if block is None:
        w, expected = g.input(weights), product(x, weights)
    else:
        scales = scales_for(rng, weights, (block, 1), scale_type)
        w = scaled_input(g, weights, scales, (block, 1)).set_data_type(token_type)
        expected = product(x, dequantized(weights, scales, (block, 1)))
    c = g.output(g.bias(g.matmul(g.input(x), w), g.input(bias)), np.float32)
    for name, result in runs(device, slow, g, c, engine=SMALL):
        assert_rounded(result, expected + bias, label=name)


def test_two_streamed_products_with_scales(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    x, g = normal(rng, (1, 5, 384)), device.graph()
    tokens, products, expected = g.input(x), [], []
    for _ in range(2):
        weights = every_value(rng, (1, 384, 50), INT4)
        scales = scales_for(rng, weights, (128, 1), BF16)
        products.append(g.matmul(tokens, scaled_input(g, weights, scales, (128, 1)).set_data_type(BF16)))
        expected.append(product(x, dequantized(weights, scales, (128, 1))))
    for name, result in g.run_every_plan(g.output(g.sub(*products), np.float32), engine=SMALL):
        assert_rounded(result, expected[0] - expected[1], label=name)


@pytest.mark.parametrize("weights_on_the_left", [False, True])
def test_two_streamed_products_share_a_kernel(device, slow, rng, weights_on_the_left):
    skip_unless_slow_on_emulator(device, slow)
    x, weights = small_integers(rng, (1, 5, 96)), [every_value(rng, (1, 96, 50), INT4) for _ in range(2)]
    g = device.graph()
    tokens = g.input(x.swapaxes(1, 2) if weights_on_the_left else x)
    products = [
        g.matmul(g.input(w.swapaxes(1, 2)), tokens) if weights_on_the_left else g.matmul(tokens, g.input(w))
        for w in weights
    ]
    expected = product(x, weights[0]) - product(x, weights[1])
    for name, result in g.run_every_plan(g.output(g.sub(*products), np.float32), engine=SMALL):
        assert_equal(result, expected.swapaxes(1, 2) if weights_on_the_left else expected, name)


@pytest.mark.parametrize("gathers", [False, True])
def test_scaled_experts(device, slow, rng, gathers):
    skip_unless_slow_on_emulator(device, slow)
    tokens, weights = small_integers(rng, (1, 230, 256), E4M3), column_major(small_integers(rng, (3, 256, 264), E4M3))
    token_scales, weight_scales = (
        scales_for(rng, tokens, (1, 128), np.float32),
        scales_for(rng, weights, (128, 128), np.float32),
    )
    index = rng.permutation(230) if gathers else np.arange(230)
    g = device.graph()
    out = g.moe_grouped_matmul(
        scaled_input(g, tokens, token_scales, (1, 128)),
        scaled_input(g, weights, weight_scales, (128, 128)),
        g.input(np.array([0, 141, 141], np.int32).reshape(3, 1, 1)),
        **({"token_index": g.input(index.astype(np.int32).reshape(1, -1, 1)), "mode": Mode.GATHER} if gathers else {}),
    )
    rows, matrices = (
        dequantized(tokens, token_scales, (1, 128))[0, index],
        dequantized(weights, weight_scales, (128, 128)),
    )
    expected = np.vstack([rows[:141] @ matrices[0], rows[141:] @ matrices[2]])
    assert_equal(g.run(g.output(out, np.float32), engine=HOPPER)[0], expected)
    assert not device.is_gpu or "e4m3" in g.explain()


def test_gated_scaled_products_stay_in_fp8(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    blocks = (1, 128), (128, 128), (128, 128)
    data = small_integers(rng, (1, 70, 256), E4M3), *column_major(small_integers(rng, (2, 1, 256, 128), E4M3))
    scaled = [
        (values, scales_for(rng, values, block, np.float32), block) for values, block in zip(data, blocks, strict=True)
    ]
    g = device.graph()
    x, gate, value = (scaled_input(g, *parts) for parts in scaled)
    result = g.run(g.output(g.sub(g.matmul(x, gate), g.matmul(x, value)), np.float32), engine=HOPPER)
    x, gate, value = (dequantized(*parts) for parts in scaled)
    assert_equal(result, x @ gate - x @ value)
    assert not device.is_gpu or g.explain().count("matmul e4m3") == 2


def test_scales_of_rows_and_columns_move_behind_the_product(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    a, b = normal(rng, (1, 70, 160), E4M3), column_major(normal(rng, (1, 160, 96), E4M3))
    a_scales, b_scale = normal(rng, (1, 70, 1), np.float32), normal(rng, (1, 1, 1), np.float32)
    g = device.graph()
    c = g.matmul(g.mul(g.input(a), g.input(a_scales)), g.mul(g.input(b_scale), g.input(b)))
    assert_rounded(g.run(g.output(c, BF16), engine=HOPPER), product(a, b) * a_scales * b_scale, noise=1e-3)
    assert "step 2" not in g.explain() and "e4m3" in g.explain()


@pytest.mark.parametrize("dtype, largest, size, axis", [(E4M3, 448, 32, 2), (E4M3, 448, 32, 1), (E2M1, 6, 16, 2)])
def test_the_result_is_quantised_in_the_epilogue(device, slow, rng, dtype, largest, size, axis):
    skip_unless_slow_on_emulator(device, slow)
    a, b = small_integers(rng, (2, 96, 40)), column_major(small_integers(rng, (2, 40, 160)))
    g = device.graph()
    y, scales = g.block_scale_quantize(g.matmul(g.input(a), g.input(b)), size, axis=axis, transpose=axis == 1)
    y, scales = g.run(g.output(y, dtype), g.output(scales, E8M0), engine=HOPPER)

    values = product(a, b)
    amax = np.abs(values.swapaxes(axis, 2).reshape(2, values.shape[3 - axis], -1, size)).max(-1).swapaxes(axis, 2)
    expected_scales = 2.0 ** np.ceil(np.log2(amax / largest))
    assert_equal(scales, expected_scales)
    assert_equal(y, values / expected_scales.repeat(size, axis))
    assert not device.is_gpu or "step 2" not in g.explain()
