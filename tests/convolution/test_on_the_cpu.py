"""The CPU's convolution, on layers that cross the edges of its blocks of 256 rows, pixels and filters."""

import numpy as np
import pytest
from convolution_layers import PASSES, Layer, random_layer
from products import BF16, assert_equal, exact, small_integers
from references import Convolution

pytestmark = pytest.mark.devices("cpu")
each_pass = pytest.mark.parametrize("which", PASSES)


def check(device, rng, layer, which, dtype=BF16, sums=np.float32, engine="cpu_convolution"):
    g = device.graph(compute_data_type=sums)
    if engine != "cpu_convolution":
        g.deselect_engines(["cpu_convolution"])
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


@pytest.mark.parametrize("engine", ["cpu_convolution", "cpu_matmul"])
@pytest.mark.parametrize("seed", range(12))
def test_random_layers_whole_and_decomposed(device, seed, engine):
    rng = np.random.default_rng(seed)
    layer = random_layer(rng, rng.choice([1, 3, 20]), rng.choice([1, 5, 40]), rng.choice([2, 9]))
    check(device, rng, layer, PASSES[seed % 3], engine=engine)
