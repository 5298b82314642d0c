"""The CPU's convolutions, on layers that cross the edges of their blocks of rows, pixels, filters and channels."""

from dataclasses import replace

import numpy as np
import pytest
from convolution_layers import PASSES, Layer, random_layer
from products import BF16, assert_equal, exact, small_integers
from references import Convolution

pytestmark = pytest.mark.devices("cpu")
each_pass = pytest.mark.parametrize("which", PASSES)


def check(device, rng, layer, which, dtype=BF16, sums=np.float32, engine="cpu_convolution"):
    g = device.graph(compute_data_type=sums)
    g.deselect_engines([other for other in ("cpu_convolution", "cpu_depthwise") if other != engine])
    out, expected = layer.add(g, rng, which, dtype)
    assert_equal(g.run(g.output(out, sums, like=expected), engine=engine), expected, str(layer))


@each_pass
@pytest.mark.parametrize(
    "layer",
    [
        Layer((11, 70, 7, 7), 300, (3, 3), padding=1),
        Layer((2, 100, 19, 23), 200, (3, 3), padding=1, groups=100, layout="nchw"),
        Layer((3, 105, 9, 40), 399, (3, 5), padding=(1, 2), stride=(1, 2), groups=7, flipped=True, layout="gaps"),
        Layer((1, 3, 1500), 2, (600,), padding=700, stride=3, dilation=2),
        Layer((1, 2, 5, 5), 2, (2, 2), padding=1000, stride=500),
        Layer((2, 300, 5, 30), 6, (1, 1), layout="nchw"),
    ],
    ids=str,
)
def test_blocks(device, rng, layer, which):
    check(device, rng, layer, which)


def test_negative_padding_crops(device, rng):
    x, w = small_integers(rng, (2, 2, 12, 40), BF16), small_integers(rng, (3, 2, 3, 4), BF16)
    cropped = exact(x)[..., 2:, 5:-3]
    expected = Convolution(cropped.shape, w.shape, [0, 0], [1, 0], [1, 2], [1, 1]).forward(cropped, exact(w))
    g = device.graph()
    y = g.conv_fprop(g.input(x), g.input(w), [-2, -5], [1, -3], [1, 2], [1, 1])
    np.testing.assert_array_equal(g.run(g.output(y, np.float32), engine="cpu_convolution"), expected)


@each_pass
@pytest.mark.parametrize(
    ("dtype", "sums"), [(np.int8, np.int32), (np.int8, np.float32), (np.float64, np.float64), (np.int64, np.int64)]
)
def test_types(device, rng, which, dtype, sums):
    check(device, rng, Layer((2, 40, 9, 17), 6, (3, 3), padding=1, stride=(2, 1)), which, dtype, sums)
    check(device, rng, Layer((2, 20, 9, 17), 20, (3, 3), padding=1, groups=20), which, dtype, sums, "cpu_depthwise")


@each_pass
@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((3, 300, 19, 23), 300, (3, 3), padding=1, groups=300),
        Layer((1, 27, 9, 70), 27, (3, 5), padding=(1, 2), stride=(1, 2), groups=27, flipped=True, layout="gaps"),
        Layer((2, 8, 5, 5), 8, (2, 2), padding=1000, stride=500, groups=8),
        Layer((2, 9, 1, 1), 9, (1, 1), groups=9),
        Layer((1, 19, 140000), 19, (2,), stride=3, dilation=2, groups=19),
    ],
    ids=str,
)
def test_depthwise_blocks(device, rng, layer, dtype, which):
    check(device, rng, layer, which, dtype, engine="cpu_depthwise")


@pytest.mark.parametrize("seed", range(24))
def test_random_depthwise_layers_with_an_epilogue(device, seed):
    rng = np.random.default_rng(seed)
    layer = replace(random_layer(rng, 1, 1, rng.choice([8, 13, 260])), layout="nhwc")
    g = device.graph(compute_data_type=np.float32)
    out, expected = layer.add(g, rng, PASSES[seed % 3], np.float32)
    bias = small_integers(rng, expected.shape, np.float32)
    result = g.run(g.output(g.relu(g.add(out, g.input(bias))), np.float32, like=expected), engine="cpu_depthwise")
    assert_equal(result, np.maximum(expected + bias, 0), str(layer))


@pytest.mark.parametrize("engine", ["cpu_convolution", "cpu_matmul"])
@pytest.mark.parametrize("seed", range(12))
def test_random_layers_whole_and_decomposed(device, seed, engine):
    rng = np.random.default_rng(seed)
    layer = random_layer(rng, rng.choice([1, 3, 20]), rng.choice([1, 5, 40]), rng.choice([2, 9]))
    check(device, rng, layer, PASSES[seed % 3], engine=engine)
