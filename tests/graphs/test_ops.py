"""What the random graphs leave out: inferred layouts, buffers in place, tiled scales, empty inputs and refusals."""

import numpy as np
import pytest
import references as ref
from number_formats import BF16, E2M1, E4M3, E8M0, F16, F32, I8, I64, epsilon, rounded, widen

import treadle

TILED = treadle.tensor_reordering.F8_128x4
TRAINING = treadle.norm_forward_phase.TRAINING
UNIT = {"padding": [0, 0], "stride": [1, 1], "dilation": [1, 1]}


def declare(g, *dim, stride=None):
    return g.tensor(dim, stride, F32, name="x" + "_".join(map(str, dim)))


@pytest.mark.parametrize(
    ("make", "dim", "stride"),
    [
        (lambda g: g.conv_fprop(declare(g, 2, 3, 6, 5), declare(g, 4, 3, 3, 3), **UNIT), [2, 4, 4, 3], [48, 1, 12, 4]),
        (
            lambda g: g.reduction(declare(g, 2, 3, 4), treadle.reduction_mode.ADD).set_dim([2, 3, 1]),
            [2, 3, 1],
            [3, 1, 3],
        ),
        (lambda g: g.transpose(declare(g, 2, 3, 4), [2, 0, 1]), [4, 2, 3], [1, 12, 4]),
        (lambda g: g.slice(declare(g, 4, 16), [slice(1, 3), slice(4, 13, 2)]), [2, 5], [16, 2]),
        (lambda g: g.concatenate([declare(g, 2, 3, stride=[1, 2]), declare(g, 2, 4)], 1), [2, 7], [1, 2]),
        (lambda g: g.add(declare(g, 1, 3), declare(g, 2, 3, stride=[1, 4])), [2, 3], [1, 4]),
        (
            lambda g: g.layernorm(TRAINING, declare(g, 2, 3, 4), declare(g, 1, 1, 4), None, 1e-5)[1],
            [2, 3, 1],
            [3, 1, 1],
        ),
        (lambda g: g.block_scale_quantize(declare(g, 2, 64, 8), 32, 1, transpose=True)[1], [2, 2, 8], [2, 1, 4]),
    ],
)
def test_inferred_dims_and_strides_are_the_originals(make, dim, stride):
    g = treadle.pygraph(io_data_type=F32, intermediate_data_type=F32, compute_data_type=F32)
    y = make(g).set_output(True)
    g.validate()
    assert (y.get_dim(), y.get_stride()) == (dim, stride)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda g: g.conv_fprop(declare(g, 1, 5, 6, 6), declare(g, 4, 3, 3, 3), name="n", **UNIT),
            RuntimeError,
            "x1_5_6_6.*multiple",
        ),
        (
            lambda g: g.conv_fprop(declare(g, 1, 3, 2, 6), declare(g, 4, 3, 3, 3), name="n", **UNIT),
            RuntimeError,
            "axis 2.*does not fit",
        ),
        (
            lambda g: g.conv_fprop(declare(g, 1, 3, 6, 6), declare(g, 4, 3, 3, 3), name="n"),
            ValueError,
            "pre_padding is required",
        ),
        (
            lambda g: g.conv_dgrad(declare(g, 1, 4, 4, 4), declare(g, 4, 3, 3, 3), name="n", **UNIT),
            ValueError,
            "DX.*set_dim",
        ),
        (
            lambda g: g.reduction(declare(g, 4, 6), treadle.reduction_mode.ADD, name="n").set_dim([2, 6]),
            RuntimeError,
            r"\[2, 6\].*x4_6",
        ),
        (lambda g: g.reshape(declare(g, 4, 6), name="n").set_dim([5, 5]), RuntimeError, "25 elements.*has 24"),
        (lambda g: g.transpose(declare(g, 4, 6), [0, 0], name="n"), RuntimeError, r"\[0, 0\].*each axis"),
        (
            lambda g: g.concatenate([declare(g, 4, 6), declare(g, 3, 6)], 1, name="n"),
            RuntimeError,
            "x3_6.*every axis but 1",
        ),
        (lambda g: g.softmax(declare(g, 4, 6), 2, name="n"), RuntimeError, "axis is 2.*2 axes"),
        (
            lambda g: g.rmsnorm(TRAINING, declare(g, 4, 6), declare(g, 1, 5), epsilon=0.1, name="n")[0],
            RuntimeError,
            "x1_5.*broadcast",
        ),
        (
            lambda g: g.rope(declare(g, 1, 1, 4, 6), declare(g, 3, 1, 1, 6), name="n"),
            RuntimeError,
            "x3_1_1_6.*4 or more",
        ),
        (
            lambda g: g.block_scale_dequantize(declare(g, 4, 64), declare(g, 4, 1), [1, 32], name="n"),
            RuntimeError,
            r"x4_1.*\[4, 2\]",
        ),
        (lambda g: g.neg(declare(g, 4, 6), name="n").set_stride([1, 1]), RuntimeError, "overlap"),
    ],
)
def test_an_invalid_node_is_named_with_its_tensor_and_the_rule(make, error, message):
    g = treadle.pygraph(io_data_type=F32, intermediate_data_type=F32, compute_data_type=F32)
    make(g).set_output(True)
    with pytest.raises(error, match=f"'n': .*{message}"):
        g.validate()


def test_running_statistics_update_in_place(device, rng):
    x = rng.standard_normal((3, 35, 4, 5), F32) + 3
    gain, bias, old_mean, old_variance = (rng.random((1, 35, 1, 1), F32) for _ in range(4))
    g = device.graph()
    old = g.input(old_mean), g.input(old_variance)
    y, _, _, *new = g.batchnorm(g.input(x), g.input(gain), g.input(bias), *old, 2.0**-10, 0.25)
    y, mean, variance = g.run(
        g.output(y, F32), *(g.output(n, F32, in_place_of=o) for n, o in zip(new, old, strict=True))
    )
    np.testing.assert_allclose(y, ref.norm(widen(x), gain, bias, [0, 2, 3], 2.0**-10)[0], atol=1e-5)
    np.testing.assert_allclose(mean, 0.75 * old_mean + 0.25 * widen(x).mean((0, 2, 3), keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(
        variance, 0.75 * old_variance + 0.25 * widen(x).var((0, 2, 3), ddof=1, keepdims=True), rtol=1e-5
    )


def test_batch_norm_over_several_gpus_says_what_it_lacks(device):
    g = device.graph()
    x, channel = g.input(np.ones((2, 3, 2), F32)), g.input(np.ones((1, 3, 1), F32))
    y = g.batchnorm(x, channel, channel, None, None, 1e-5, None, [declare(g, 2, 12, 1), declare(g, 2, 12, 1)])[0]
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match=r"peer_stats.*cuDNN engine"):
        g.run(g.output(y, F32))


def test_a_norm_gradient_can_compute_its_own_statistics(device, rng):
    dy, x, gain = (rng.standard_normal(shape, F32) for shape in ((2, 3, 20), (2, 3, 20), (1, 3, 1)))
    g = device.graph()
    gradients = g.instancenorm_backward(g.input(dy), g.input(x), g.input(gain), epsilon=0.125)
    exact = ref.norm_backward(widen(dy), widen(x), gain, *ref.norm(widen(x), 1, 0, [2], 0.125)[1:], [2])
    for result, expected in zip(g.run(*(g.output(t, F32) for t in gradients)), exact, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_concatenation_leaves_the_input_that_is_in_place(device, rng):
    whole, extra = rng.standard_normal((3, 7), F32), rng.standard_normal((3, 2), F32)
    g = device.graph()
    present = g.input(whole, dim=[3, 5])
    y = g.output(g.concatenate([present, g.neg(g.input(extra))], 1, in_place_index=0), F32, in_place_of=present)
    np.testing.assert_array_equal(g.run(y), np.concatenate([whole[:, :5], -extra], 1))
    assert g.explain().count("\nstep ") == 1


def test_softmax_with_a_sink_and_a_masked_row(device, rng):
    x, sink = rng.standard_normal((3, 50), F32) - 200, np.array([[-199], [-np.inf], [1]], F32)
    x[1:] = -np.inf
    g = device.graph()
    stats = g.output(g.tensor([3, 1]), F32)
    weights, stats = g.run(g.output(g.softmax(g.input(x), sink=g.input(sink), stats=stats), F32), stats)
    logits = np.append(widen(x[0]), sink[0])
    np.testing.assert_allclose(weights, [ref.softmax(logits, 0)[:-1], [0] * 50, [0] * 50], rtol=1e-5)
    np.testing.assert_allclose(stats.ravel(), [np.logaddexp.reduce(logits), -np.inf, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "size", "columns"), [(E4M3, E8M0, 32, 192), (E2M1, E4M3, 16, 90)], ids=str
)
def test_quantization_writes_tiled_scales_and_clears_their_padding(device, rng, dtype, scale_dtype, size, columns):
    x = rng.standard_normal((2, 130, columns)).astype(BF16)
    exact, scales = ref.block_quantize(widen(x), 2, size, dtype, scale_dtype)
    g = device.graph()
    y, scale = g.block_scale_quantize(g.input(x), size)
    y, memory = g.run(g.output(y, dtype), g.output(scale.set_reordering_type(TILED), scale_dtype, elements=2 * 256 * 8))
    expected = np.zeros((2, 256 * 8), np.uint8)
    expected[:, ref.tile_offsets(130, 6)] = scales.astype(scale_dtype).view(np.uint8)
    np.testing.assert_array_equal(memory.view(np.uint8), expected.ravel())
    np.testing.assert_array_equal(widen(y), rounded(exact, dtype))


def test_dequantization_reads_the_tiled_scales_of_a_second_operand(device, rng):
    x, scales = rng.standard_normal((1, 160, 140)).astype(E4M3), 2.0 ** rng.integers(-4, 4, (140, 5))
    memory = np.full(256 * 8, np.nan).astype(E8M0)
    memory[ref.tile_offsets(140, 5)] = scales
    g = device.graph()
    scale = g.input(memory, dim=[1, 8, 256], stride=[2048, 1, 8], reordering_type=TILED)
    y = g.run(g.output(g.block_scale_dequantize(g.input(x), scale, [32, 1]), F32))
    np.testing.assert_array_equal(y, widen(x) * np.repeat(scales.T, 32, 0))


def test_an_empty_batch_gives_a_zero_weight_gradient(device):
    x, w, dy = np.ones((0, 3, 8, 8), F32), np.ones((4, 3, 3, 3), F32), np.ones((0, 4, 6, 6), F32)
    g = device.graph()
    y = g.output(g.conv_fprop(g.input(x), g.input(w), **UNIT), F32)
    y, dw = g.run(y, g.output(g.conv_wgrad(g.input(x), g.input(dy), **UNIT), like=w))
    assert y.shape == dy.shape
    np.testing.assert_array_equal(dw, np.zeros_like(w))


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_convolution_and_relu_in_plain_nchw(device, rng, dtype):
    x, w = rng.standard_normal((2, 3, 32, 32)).astype(dtype), rng.standard_normal((32, 3, 5, 5)).astype(dtype)
    g = device.graph()
    exact = np.maximum(ref.Convolution(x.shape, w.shape, [0, 0], [0, 0], [1, 1], [1, 1]).forward(widen(x), widen(w)), 0)
    y = g.run(g.output(g.relu(g.conv_fprop(g.input(x), g.input(w), **UNIT)), dtype, like=np.empty(exact.shape)))
    np.testing.assert_allclose(y, exact, rtol=epsilon(dtype), atol=3e-5)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(("batch", "length"), [(5, 9000), (1, 34000)], ids=["by_samples", "by_planes"])
@pytest.mark.slow
def test_a_large_convolution_is_done_in_pieces(device, rng, batch, length):
    x, w = rng.integers(-1, 2, (batch, 2, length)).astype(F32), rng.integers(-1, 2, (2, 2, 2500)).astype(F32)
    conv = ref.Convolution(x.shape, w.shape, [3], [3], [2], [1])
    settings = {"padding": [3], "stride": [2], "dilation": [1]}
    dy = rng.integers(-1, 2, conv.result).astype(F32)
    g = device.graph()
    g.deselect_engines(["cpu_convolution"])
    y, dx, dw = g.run(
        g.output(g.conv_fprop(g.input(x), g.input(w), **settings), F32),
        g.output(g.conv_dgrad(g.input(dy), g.input(w), **settings), like=x),
        g.output(g.conv_wgrad(g.input(x), g.input(dy), **settings), like=w),
    )
    np.testing.assert_array_equal(y, conv.forward(x, w))
    np.testing.assert_array_equal(dx, conv.data_gradient(dy, w))
    np.testing.assert_array_equal(dw, conv.weight_gradient(x, dy))
    assert g.explain().count("matmul fp32") >= 6


@pytest.mark.parametrize("deselected", [[], ["cpu_convolution"]], ids=["whole", "decomposed"])
def test_the_workspace_of_a_huge_convolution_is_less_than_its_input(deselected):
    g = treadle.pygraph(io_data_type=F32, handle=treadle.create_handle("cpu")).deselect_engines(deselected)
    g.conv_fprop(
        declare(g, 1, 128, 128, 363, 363), declare(g, 128, 128, 3, 3, 3), [1] * 3, [1] * 3, [1] * 3
    ).set_output(True)
    g.create_execution_plans()
    assert g.get_workspace_size() < 128 * 128 * 363 * 363 * F32.itemsize


def test_doubling_by_the_originals_fractions(device, rng):
    x = rng.standard_normal((1, 2, 3, 4), F32)
    g = device.graph()
    y, _ = g.resample(g.input(x), treadle.resample_mode.BILINEAR, [2, 2], [(1, 2)] * 2, [(1, 2)] * 2, [1, 1])
    np.testing.assert_allclose(g.run(g.output(y, F32)), ref.interpolate(widen(x), [6, 8], True), atol=1e-6)


@pytest.mark.parametrize("mode", ["NEAREST", "BILINEAR"])
@pytest.mark.parametrize("length, new_length", [(32767, 32768), (32768, 32769), (70001, 50000)])  # Around 2^30 pairs.
def test_interpolating_a_long_signal(device, rng, mode, length, new_length):
    x = rng.standard_normal((1, 1, length), F32)
    g = device.graph()
    y, _ = g.resample(g.input(x), treadle.resample_mode[mode], [1], [1])
    expected = ref.interpolate(widen(x), [new_length], mode == "BILINEAR")
    np.testing.assert_allclose(g.run(g.output(y.set_dim([1, 1, new_length]), F32)), expected, atol=1e-5)


def test_max_pooling_points_at_a_nan(device):
    g = device.graph()
    x = g.input(np.array([[[1, 5, 5, 2, np.nan, 9]]], F32))
    y, index = g.resample(x, treadle.resample_mode.MAXPOOL, [3], [3], generate_index=True)
    y, index = g.run(g.output(y, F32), g.output(index, I8))
    np.testing.assert_array_equal(y.ravel(), [5, np.nan])
    assert index.ravel().tolist() == [1, 1]


def test_the_reference_generator_is_philox():
    # The known-answer vector for a zero key and counter, from the authors' Random123.
    assert ref.philox([0, 0], [0, 0, 0, 0]) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_normal_numbers_have_the_right_moments(device):
    g = device.graph()
    state = [g.input(np.array([word], I64)) for word in (5, 0)]
    y = widen(g.run(g.output(g.rng(*state, treadle.rng_distribution.NORMAL, [40000]), F32)))
    # Five standard errors.
    assert np.all(np.abs([y.mean(), y.var() - 1, (y**4).mean() - 3]) < 5 * np.sqrt(np.array([1, 2, 96]) / y.size))
