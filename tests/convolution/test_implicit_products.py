"""Convolutions on the Hopper matmul's main loop."""

import numpy as np
import pytest
from convolution_layers import PASSES, Layer, laid_out, random_layer, runs
from products import BF16, E4M3, FP16, assert_equal, exact, normal, skip_unless_slow_on_emulator, small_integers
from references import Convolution

import treadle

each_pass = pytest.mark.parametrize("which", PASSES)
BOXES = {
    "forward": "hopper_convolution_boxes | 128x(16|32|48|64)_pingpong(?!.*halo)",
    "data_gradient": "hopper_convolution_boxes | 128x(80|96|112|128)_pingpong(?!.*halo)",
    "weight_gradient": "hopper_convolution_boxes | 128x192_cooperative_cluster",
}
PATCHES = {"forward": "hopper_convolution_patches", "weight_gradient": "hopper_convolution_patches | 64x192"}


@each_pass
@pytest.mark.parametrize(
    "layer",
    [
        Layer((3, 64, 9, 7), 72, (3, 3), padding=1),
        Layer((8, 128, 7, 7), 264, (3, 3), padding=1),
        Layer((2, 64, 13, 10), 64, (3, 3), padding=1, stride=2),
        Layer((2, 64, 9, 9), 128, (1, 1), stride=2),
        Layer((1, 72, 11, 12), 40, (2, 3), padding=(2, 0), post_padding=(1, 3), stride=(3, 2), dilation=(2, 4)),
        Layer((2, 64, 8, 9), 24, (3, 2), padding=(0, 1), stride=(2, 3), dilation=(3, 1), flipped=True),
        Layer((3, 96, 6, 6), 120, (3, 3), padding=1, groups=3),
        Layer((2, 64, 300), 64, (5,), padding=4, post_padding=0, dilation=2),
        Layer((2, 64, 4, 5, 6), 32, (2, 3, 2), padding=1, stride=(2, 1, 2)),
        Layer((3, 128, 3, 4, 5), 128, (2, 2, 2), padding=1, groups=2),
        Layer((3, 48, 3, 4, 5), 32, (2, 1, 2), groups=2),
        Layer((1, 64, 61, 61), 64, (2, 2), stride=8),
        Layer((1, 64, 1, 1), 64, (3, 3), padding=1),
    ],
    ids=str,
)
def test_geometry(device, slow, rng, layer, which):
    layer.check(device, slow, rng, which, BOXES[which])


@each_pass
@pytest.mark.parametrize(
    "layer",
    [
        Layer((6, 64, 8, 16), 64, (3, 3), padding=1),
        Layer((7, 200, 8, 16), 72, (3, 3), padding=1, flipped=True),
        Layer((1, 192, 8, 16), 264, (3, 3), padding=1),
        Layer((8, 128, 5, 12), 128, (2, 3), padding=(0, 1), post_padding=1, dilation=(2, 1)),
        Layer((8, 128, 48), 64, (3,), padding=1, groups=2),
    ],
    ids=str,
)
def test_taps_share_a_halo(device, slow, rng, layer, which):
    if which == "data_gradient" or (which == "weight_gradient" and layer.image[-1] != 16):
        skip_unless_slow_on_emulator(device, slow)
    layer.check(
        device, slow, rng, which, "_halo | " + ("64x64" if which == "weight_gradient" else "128x(16|32|48|64)_pingpong")
    )


def test_a_tile_of_half_a_box(device, slow, rng):
    Layer((3, 64, 9, 7), 72, (3, 3), padding=1).check(device, slow, rng, "forward", "boxes_64x")


def test_a_halo_takes_dilated_taps_and_strided_rows(device, slow, rng):
    layer = Layer((1, 64, 16, 32), 64, (2, 5), padding=(0, 4), stride=(2, 1), dilation=(1, 2))
    layer.check(device, slow, rng, "forward", "_halo | 128x64_pingpong")


@each_pass
@pytest.mark.parametrize("layout", ["nchw", "gaps"])
def test_other_layouts_are_copied_and_stay_on_tensor_cores(device, slow, rng, layout, which):
    Layer((3, 64, 6, 5), 70, (3, 2), padding=1, layout=layout).check(device, slow, rng, which, BOXES[which])


@each_pass
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_windows_of_one_pixel_are_a_matmul(device, slow, rng, layout, which):
    skip_unless_slow_on_emulator(device, slow)
    plan = "samples" if (layout, which) == ("nchw", "weight_gradient") else "hopper_convolution_matmul"
    Layer((3, 48, 8, 9), 80, (1, 1), groups=2, layout=layout).check(device, slow, rng, which, plan)


def test_small_nchw_samples_share_a_box(device, slow, rng):
    Layer((5, 64, 7, 7), 64, (1, 1), layout="nchw").check(device, slow, rng, "forward", BOXES["forward"])


@pytest.mark.parametrize("image", [(5, 72, 12, 14), (3, 200, 7, 7), (2, 16, 300)], ids=str)
def test_the_weight_gradient_of_one_pixel_windows_reads_nchw_as_it_lies(device, slow, rng, image):
    layer = Layer(image, 136, (1,) * (len(image) - 2), layout="nchw")
    layer.check(device, slow, rng, "weight_gradient", "samples | 64x(16|32|48|64)_pingpong")


@each_pass
@pytest.mark.parametrize("dtype", [FP16, E4M3, np.int8, np.float32], ids=lambda dtype: dtype.__name__)
def test_types(device, slow, rng, dtype, which):
    skip_unless_slow_on_emulator(device, slow)
    layer = Layer((3, 64, 7, 6), 80, (3, 2), padding=1, stride=(1, 2), groups=2)
    is_integer = dtype == np.int8 and which != "weight_gradient"
    layer.check(device, slow, rng, which, "boxes", dtype, np.int32 if is_integer else np.float32)


def test_fp32_keeps_its_accuracy(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    x, w = (laid_out(normal(rng, dims, np.float32), "nhwc") for dims in [(2, 64, 9, 9), (64, 64, 3, 3)])
    g = device.graph()
    y = g.run(g.output(g.conv_fprop(g.input(x), g.input(w), [1, 1], [1, 1], [1, 1]), np.float32), engine="boxes")
    expected = Convolution(x.shape, w.shape, *[[1, 1]] * 4).forward(exact(x), exact(w))
    assert np.linalg.norm(y - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("which", PATCHES)
@pytest.mark.parametrize(
    "layer",
    [
        Layer((3, 3, 40, 48), 64, (7, 7), padding=3, stride=2),
        Layer((2, 3, 19, 21), 24, (3, 5), padding=(1, 0), post_padding=(0, 4), dilation=(2, 1), flipped=True),
        Layer((2, 3, 32, 32), 32, (5, 5), layout="nchw"),
        Layer((5, 1, 700), 16, (10,), stride=5),
        Layer((1, 3, 5, 12, 16), 72, (3, 3, 3), padding=1, stride=(1, 2, 2)),
        Layer((2, 2, 9, 12), 16, (3, 3), padding=1),
        Layer((2, 4, 20, 18), 136, (4, 4), stride=2),
        Layer((2, 16, 9, 12), 16, (5, 5), padding=2),
    ],
    ids=str,
)
def test_few_channels(device, slow, rng, layer, which):
    if layer.image[1] % 2 == 0:
        skip_unless_slow_on_emulator(device, slow)
    layer.check(device, slow, rng, which, PATCHES[which])


def test_few_channels_under_windows_that_do_not_overlap(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    Layer((2, 3, 36, 72), 96, (4, 4), stride=4).check(device, slow, rng, "forward", PATCHES["forward"])


@pytest.mark.parametrize(
    "layer",
    [
        Layer((3, 3, 21, 270), 64, (7, 7), padding=3, stride=2),
        Layer((2, 3, 9, 200), 40, (3, 6), padding=(1, 0), post_padding=(0, 4), stride=(2, 3), dilation=2, flipped=True),
        Layer((2, 3, 12, 70), 24, (4, 8), stride=(4, 1), layout="nchw"),
        Layer((5, 1, 700), 16, (10,), stride=5),
        Layer((1, 8, 5, 6, 9), 8, (3, 2, 4), padding=1, stride=(1, 2, 2), layout="gaps"),
    ],
    ids=str,
)
def test_the_data_gradient_of_few_channels(device, slow, rng, layer):
    if layer.image[1] != 3:
        skip_unless_slow_on_emulator(device, slow)
    layer.check(device, slow, rng, "data_gradient", "folding")


@pytest.mark.parametrize("channels", [3, 24])
def test_an_infinity_reaches_only_the_windows_and_the_group_that_hold_it(device, slow, rng, channels):
    groups, plan = (1, PATCHES["forward"]) if channels == 3 else (2, BOXES["forward"])
    x, w = np.ones((1, groups * channels, 16, 16), BF16), np.ones((32, channels, 7, 7), BF16)
    x[0, -1, 8, 8] = np.inf
    g = device.graph()
    y = g.conv_fprop(g.input(laid_out(x, "nhwc")), g.input(laid_out(w, "nhwc")), [3, 3], [2, 2], [1, 1])
    expected = Convolution(x.shape, w.shape, [3, 3], [3, 3], [2, 2], [1, 1]).forward(exact(x), exact(w))
    for name, result in runs(device, slow, g, g.output(y, np.float32), plan=plan):
        assert_equal(result, expected, name)


@pytest.mark.parametrize(
    ("image", "stride", "plan"),
    [
        ((3, 3, 21, 27), 2, PATCHES["weight_gradient"]),
        ((3, 64, 23, 21), 1, BOXES["weight_gradient"]),
        ((2, 64, 15, 12), 2, BOXES["weight_gradient"]),
        ((1, 64, 7, 9, 5), 1, BOXES["weight_gradient"]),
    ],
    ids=str,
)
def test_an_infinity_at_the_far_edges_reaches_only_the_taps_that_meet_it(device, slow, image, stride, plan):
    rank = len(image) - 2
    shape, settings = (136, image[1], *[3] * rank), ([0] * rank, [stride] * rank, [1] * rank)
    reference = Convolution(image, shape, settings[0], *settings)
    x, dy = np.ones(image, BF16), np.ones(reference.result, BF16)
    for axis in range(rank):
        np.moveaxis(x[:, axis], 1 + axis, 0)[-1] = np.inf
    g = device.graph()
    dw = g.conv_wgrad(g.input(laid_out(x, "nhwc")), g.input(laid_out(dy, "nhwc")), *settings).set_dim(shape)
    expected = laid_out(reference.weight_gradient(exact(x), exact(dy)), "nhwc")
    for name, result in runs(device, slow, g, g.output(dw, np.float32, like=expected), plan=plan):
        assert_equal(result, expected, name)


@pytest.mark.parametrize(("which", "layout"), [("forward", "nhwc"), ("data_gradient", "nhwc"), ("forward", "nchw")])
def test_bias_residual_relu_and_statistics_are_fused(device, slow, rng, which, layout):
    if which != "forward":
        skip_unless_slow_on_emulator(device, slow)
    g = device.graph()
    y, expected = Layer((3, 64, 9, 11), 64, (3, 3), padding=1, stride=2, layout=layout).add(g, rng, which)
    bias, residual = small_integers(rng, (1, 64, 1, 1)), laid_out(small_integers(rng, expected.shape), layout)
    y = g.relu(g.add(g.bias(y, g.input(bias)), g.input(residual)))
    expected = np.maximum(expected + exact(bias) + exact(residual), 0)
    outputs = [g.output(y, np.float32, like=residual), *(g.output(total, np.float32) for total in g.genstats(y))]
    for name, (result, total, squares) in runs(device, slow, g, *outputs, plan="boxes | 128x64_cooperative(?!.*halo)"):
        assert_equal(result, expected, name)
        assert_equal(total, expected.sum((0, 2, 3), keepdims=True), name)
        assert_equal(squares, (expected**2).sum((0, 2, 3), keepdims=True), name)
    assert not device.is_gpu or g.explain().count("\nstep ") == 1, g.explain()


@pytest.mark.parametrize("dims", [[1, 1, 1, 1], [3, 1, 5, 6], [3, 64, 1, 1]], ids=str)
def test_a_bias_for_each_sample_and_reductions_over_other_axes(device, slow, rng, dims):
    skip_unless_slow_on_emulator(device, slow)
    g = device.graph()
    y, expected = Layer((3, 64, 5, 6), 64, (3, 3), padding=1, groups=2).add(g, rng, "forward")
    bias = small_integers(rng, (3, 64, 1, 1))
    largest = g.reduction(g.add(y, g.input(bias)), treadle.reduction_mode.MAX)
    result = g.run(g.output(largest, np.float32, dim=dims), engine="boxes")
    assert_equal(result, (expected + exact(bias)).max(tuple(np.flatnonzero(np.equal(dims, 1))), keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_layers(device, slow, seed):
    rng = np.random.default_rng(seed)
    layer = random_layer(rng, rng.choice([1, 3, 8, 20, 64, 72]), rng.choice([1, 8, 64, 100]), rng.choice([1, 1, 1, 2]))
    layer.check(device, slow, rng, PASSES[seed % 3], "")


@pytest.mark.devices("cuda")
@each_pass
@pytest.mark.parametrize(
    "layer",
    [
        Layer((32, 64, 56, 56), 64, (3, 3), padding=1),
        Layer((64, 128, 28, 28), 256, (3, 3), padding=1, stride=2),
        Layer((16, 3, 224, 224), 64, (7, 7), padding=3, stride=2),
    ],
    ids=str,
)
def test_many_waves(device, slow, rng, layer, which):
    layer.check(device, slow, rng, which, "_convolution")
