"""Each path of the row kernel, reached through norms, softmax and block quantisation."""

import numpy as np
import pytest
import references
from map_checks import BF16, E2M1, E4M3, E8M0, assert_rounded, exact, normal, sweep

import treadle
from treadle import norm_forward_phase, reduction_mode

TRAINING, INFERENCE = norm_forward_phase.TRAINING, norm_forward_phase.INFERENCE
EPSILON = 1e-5
NCHW, NHWC = [0, 1, 2, 3], [0, 2, 3, 1]


def standardized(x, axes, centered=True):
    """Also returns the mean and the inverse deviation."""
    mean = exact(x).mean(axes, keepdims=True) * centered
    inverse = 1 / np.sqrt(((exact(x) - mean) ** 2).mean(axes, keepdims=True) + EPSILON)
    return (exact(x) - mean) * inverse, mean, inverse


def check_forward(g, outputs, x, scale, bias, axes, engine):
    y, mean, inverse = outputs
    results = g.run(g.output(y, like=x), g.output(mean, np.float32), g.output(inverse, np.float32), engine=engine)
    unit, mean, inverse = standardized(x, axes)
    for result, expected in zip(results, [unit * exact(scale) + exact(bias), mean, inverse], strict=True):
        assert_rounded(result, expected, scale=4)


def check_backward(g, operation, dy, x, scale, axes, engine):
    unit, mean, inverse = standardized(x, axes)
    statistics = [g.input(statistic.astype(np.float32)) for statistic in (mean, inverse)]
    dx, dscale, dbias = operation(g.input(dy), g.input(x), g.input(scale), *statistics)
    results = g.run(g.output(dx, like=x), g.output(dscale, np.float32), g.output(dbias, np.float32), engine=engine)

    dunit = exact(dy) * exact(scale)
    projection = unit * (dunit * unit).mean(axes, keepdims=True)
    assert_rounded(results[0], inverse * (dunit - dunit.mean(axes, keepdims=True) - projection), scale=8)
    shared = tuple(axis for axis, extent in enumerate(scale.shape) if extent == 1)
    for result, terms in zip(results[1:], [exact(dy) * unit, exact(dy)], strict=True):
        assert_rounded(result, terms.sum(shared, keepdims=True), scale=4 * np.sqrt(x.size / scale.size))


@pytest.mark.parametrize(
    "rows, width",
    [
        (37, 24),  # Several rows in a warp.
        (3, 776),  # Several warps on a row.
        (5, 33),  # No vectors.
        (9, 333),  # Vectors that start anywhere.
        (9, 4088),
        (7, 40008),  # A cluster, which walks down the rows.
        sweep(1, 64),
        sweep(9, 20008),
        sweep(2, 40011),
        sweep(3, 200000),
        *[sweep(1_200_000 // width + 1, width) for width in (40, 127, 128, 768, 1000, 1025, 4095, 5120, 16384)],
    ],
)
def test_layer_norm(device, rng, rows, width):
    x, scale, bias = normal(rng, [rows, width], BF16, mean=1), normal(rng, [1, width], BF16), normal(rng, [1, width])
    g = device.graph()
    outputs = g.layernorm(TRAINING, g.input(x), g.input(scale), g.input(bias), g.scalar(EPSILON, rank=2))
    check_forward(g, outputs, x, scale, bias, (1,), "rows")


@pytest.mark.parametrize(
    "rows, width",
    [
        (30, 24),  # So little that the sums across rows read it again.
        sweep(23, 776),
        (4700, 24),
        (145, 776),
        (345, 333),  # Each block keeps to rows that start alike.
        sweep(5, 30001),
        sweep(3400, 33),
        sweep(110, 1025),
        (23, 5120),  # Two rows are fetched ahead.
        sweep(13, 9000),
        *[sweep(2_400_000 // width + 1, width) for width in (128, 768, 1025, 4096, 12288, 40001)],
    ],
)
def test_layer_norm_backward(device, rng, rows, width):
    dy, x, scale = normal(rng, [rows, width], BF16), normal(rng, [rows, width], BF16), normal(rng, [1, width], BF16)
    g = device.graph()
    check_backward(g, g.layernorm_backward, dy, x, scale, (1,), "rows")


def test_adaptive_layer_norm_backward_sums_each_batch_alone(device, rng):
    dy, x, scale = normal(rng, [3, 200, 96]), normal(rng, [3, 200, 96]), normal(rng, [3, 1, 96])
    g = device.graph()
    check_backward(g, g.adalayernorm_backward, dy, x, scale, (2,), "rows")


IMAGES = [
    ([2, 24, 9, 11], NHWC),
    sweep([2, 24, 9, 11], NCHW),
    sweep([2, 35, 7, 7], NHWC),
    sweep([2, 40, 50, 50], NHWC),
    sweep([3, 5, 56, 56], NCHW),
]


@pytest.mark.parametrize("shape, order", IMAGES)
def test_instance_norm(device, rng, shape, order):
    x, scale, bias = normal(rng, shape, np.float16, order), *[normal(rng, [1, shape[1], 1, 1]) for _ in range(2)]
    g = device.graph()
    outputs = g.instancenorm(TRAINING, g.input(x), g.input(scale), g.input(bias), g.scalar(EPSILON, rank=4))
    check_forward(g, outputs, x, scale, bias, (2, 3), "rows")


@pytest.mark.parametrize("shape, order", IMAGES)
def test_instance_norm_backward(device, rng, shape, order):
    dy, x, scale = normal(rng, shape, BF16, order), normal(rng, shape, BF16, order), normal(rng, [1, shape[1], 1, 1])
    g = device.graph()
    check_backward(g, g.instancenorm_backward, dy, x, scale, (2, 3), "rows")


@pytest.mark.parametrize(
    "shape, order, engine",
    [
        ([9, 8, 100, 100], NHWC, "reduction_split"),
        sweep([6, 5, 8, 8], NCHW, "rows"),
        sweep([9, 2, 200, 200], NCHW, "reduction_split"),
    ],
)
def test_batch_norm(device, rng, shape, order, engine):
    x = normal(rng, shape, np.float32, order, mean=3)
    scale, bias, running = [normal(rng, [1, shape[1], 1, 1]) for _ in range(3)]
    g = device.graph()
    inputs = [g.input(array) for array in (x, scale, bias, running, running)]
    outputs = g.batchnorm(*inputs, g.scalar(EPSILON, rank=4), g.scalar(0.1, rank=4))
    check_forward(g, outputs[:3], x, scale, bias, (0, 2, 3), engine)


def test_what_surrounds_a_norm_runs_in_its_kernel(device, rng):
    x, residual, scale = normal(rng, [33, 136], BF16), normal(rng, [33, 136], BF16), normal(rng, [1, 136], BF16)
    g = device.graph()
    stream = g.output(g.add(g.input(x), g.input(residual)), np.float32)
    y = g.swish(g.rmsnorm(INFERENCE, stream, g.input(scale), epsilon=g.scalar(EPSILON, rank=2))[0])
    amax = g.output(g.reduction(y, reduction_mode.AMAX), np.float32, dim=[1, 1])
    results = g.run(stream, g.output(y, np.float32), amax, engine="rows")

    normed = standardized(exact(x) + exact(residual), (1,), centered=False)[0] * exact(scale)
    expected = normed / (1 + np.exp(-normed))
    assert_rounded(results[0], exact(x) + exact(residual))
    assert_rounded(results[1], expected)
    assert_rounded(results[2], np.abs(expected).max(keepdims=True))


def test_a_softmax_written_by_hand_is_one_row_kernel(device, rng):
    x = normal(rng, [11, 300]) * 30
    g = device.graph()
    scores = g.input(x)
    weights = g.exp(g.sub(scores, g.reduction(scores, reduction_mode.MAX).set_dim([11, 1])))
    y = g.div(weights, g.reduction(weights, reduction_mode.ADD).set_dim([11, 1]))
    expected = np.exp(exact(x) - x.max(1, keepdims=True))
    assert_rounded(g.run(g.output(y, like=x), engine="rows"), expected / expected.sum(1, keepdims=True))


def test_squares_that_overflow_the_input_type(device):
    x = np.full([2, 2048], 300, np.float16)
    g = device.graph()
    y, _ = g.rmsnorm(INFERENCE, g.input(x), g.input(np.ones([1, 2048], np.float16)), epsilon=g.scalar(EPSILON, rank=2))
    np.testing.assert_array_equal(g.run(g.output(y, like=x)), np.ones_like(x))


@pytest.mark.parametrize("width", [2048, sweep(1 << 19)])  # In registers, and with a running mean.
def test_variance_is_taken_about_the_mean(device, width):
    signs = np.resize(np.float32([-1, 1]), [2, width])
    g = device.graph()
    scale, bias = g.input(np.ones([1, width], np.float32)), g.input(np.zeros([1, width], np.float32))
    y = g.layernorm(INFERENCE, g.input(10000 + signs), scale, bias, g.scalar(EPSILON, rank=2))[0]
    np.testing.assert_allclose(g.run(g.output(y, like=signs)), signs, atol=1e-3)


def check_quantized(values, scales, x, size, axis, largest):
    """The scale is the least of its type that keeps the block in range, and the values are nearest to x / scale."""
    blocks = np.abs(x).reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
    needed = blocks.max(axis + 1) / largest
    smaller = (scales.view(np.uint8) - 1).view(scales.dtype)
    assert np.all(exact(scales) >= needed * (1 - 1e-5)) and np.all(exact(smaller) < needed * (1 + 1e-5))
    ideal = x / exact(scales).repeat(size, axis)
    assert np.all(np.abs(exact(values) - ideal) <= np.abs(exact(ideal.astype(values.dtype)) - ideal) + 1e-5 * largest)


@pytest.mark.parametrize(
    "size, axis, dtype, scale_dtype, largest",
    [(32, 1, E4M3, E8M0, 448), (32, 0, E4M3, E8M0, 448), (16, 1, E2M1, E4M3, 6), sweep(24, 1, E4M3, E8M0, 448)],
)
def test_block_quantization(device, rng, size, axis, dtype, scale_dtype, largest):
    x = normal(rng, [64, 96], BF16)
    g = device.graph()
    y, scales = g.block_scale_quantize(g.input(x), size, axis)
    check_quantized(
        *g.run(g.output(y, like=x, dtype=dtype), g.output(scales, scale_dtype)), exact(x), size, axis, largest
    )


def test_a_norm_quantizes_its_result(device, rng):
    x, scale = normal(rng, [7, 352], BF16), normal(rng, [1, 352], BF16)
    g = device.graph()
    normed, _ = g.rmsnorm(INFERENCE, g.input(x), g.input(scale), epsilon=g.scalar(EPSILON, rank=2))
    y, scales = g.block_scale_quantize(normed, 32, 1)
    results = g.run(g.output(y, E4M3), g.output(scales, E8M0), engine="rows")
    check_quantized(*results, standardized(x, (1,), centered=False)[0] * exact(scale), 32, 1, 448)


@pytest.mark.parametrize("size", [16, sweep(2), sweep(128)])
def test_a_norm_and_its_hadamard_transform_are_one_kernel(device, rng, size):
    x, scale = normal(rng, [7, 384], BF16), normal(rng, [1, 384], BF16)
    g = device.graph()
    normed, _ = g.rmsnorm(INFERENCE, g.input(x), g.input(scale), epsilon=g.scalar(EPSILON, rank=2))
    y = g.run(g.output(g.hadamard(normed, size, scale=0.25), BF16), engine="rows")
    expected = references.hadamard(standardized(x, (1,), centered=False)[0] * exact(scale), size) / 4
    assert_rounded(y, expected, size)
    assert not device.is_gpu or g.explain().count("\nstep ") == 1


@pytest.mark.parametrize("rotated, backward", [(32, False), sweep(128, True), sweep(16, True), sweep(128, False)])
@pytest.mark.parametrize("op", ["rope", sweep("rotary")])
def test_a_norm_and_its_rotation_are_one_kernel(device, rng, op, rotated, backward):
    x, scale = normal(rng, [2, 3, 9, 128], BF16, order=[0, 2, 1, 3]), normal(rng, [1, 1, 1, 128], BF16)
    angles, tables = normal(rng, [9, 1, 1, rotated]), [normal(rng, [2, 1, 9, rotated], BF16) for _ in range(2)]
    g = device.graph()
    normed, _ = g.rmsnorm(INFERENCE, g.input(x), g.input(scale), epsilon=g.scalar(EPSILON, rank=4))
    exact_normed = standardized(x, (3,), centered=False)[0] * exact(scale)
    if op == "rope":
        y = (g.rope_backward if backward else g.rope)(normed, g.input(angles), output_scale=0.5, rope_dim=rotated)
        expected = references.rope(exact_normed, exact(angles), 0.5, backward)
    else:
        y = g.rotary(normed, *map(g.input, tables), backward=backward)
        expected = references.rotary(exact_normed, *exact(*tables), backward)
    assert_rounded(g.run(g.output(y, like=x), engine="rows"), expected, 16)
    assert not device.is_gpu or g.explain().count("map over [2, 3, 9") == 1


@pytest.mark.slow
@pytest.mark.parametrize("order, offset", [([0, 1, 2], 0), ([2, 0, 1], 0), ([0, 1, 2], 1)])
def test_a_rotation_takes_any_layout(device, rng, order, offset):
    x, tables = normal(rng, [5, 3, 64], BF16), [normal(rng, [5, 1, 32]) for _ in range(2)]
    g = device.graph()
    y = g.rotary(g.input(x, offset=offset), *map(g.input, tables))
    expected = references.rotary(exact(x), *exact(*tables))
    assert_rounded(g.run(g.output(y, like=normal(rng, x.shape, BF16, order))), expected, 16)


@pytest.mark.parametrize("scale_dtype", [np.float32, sweep(E8M0), sweep(E4M3)])
def test_scales_of_vanishing_blocks_are_finite(device, scale_dtype):
    x = np.zeros([2, 128], np.float32)
    x[1, 5] = 1e-38
    g = device.graph()
    y, scales = g.block_scale_quantize(g.input(x), 128, 1)
    y, scales = exact(*g.run(g.output(y, E4M3), g.output(scales, scale_dtype)))
    assert np.isfinite(y).all() and np.isfinite(scales).all()
    np.testing.assert_array_equal((y * scales)[x == 0], 0)


@pytest.mark.devices("emulated", "cuda")
@pytest.mark.slow
def test_a_thousand_shapes_of_a_norm_need_a_dozen_kernels(device, rng):
    def kernels():
        return sum(treadle.cache_info()[count] for count in ("compiled", "read_from_disk"))

    before = kernels()
    for rows, width in np.exp(rng.uniform(0, [11, 12], [1000, 2])).astype(int).tolist():
        g = device.graph(io_data_type=treadle.data_type.HALF)
        x, scale = g.tensor([min(rows, 2**30 // width), width], [width, 1]), g.tensor([1, width], [width, 1])
        g.rmsnorm(INFERENCE, x, scale, epsilon=g.scalar(EPSILON, rank=2))[0].set_output(True)
        g.build([treadle.heur_mode.A])
    assert 0 < kernels() - before <= 12
