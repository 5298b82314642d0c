"""Depthwise layers and causal_conv1d."""

import numpy as np
import pytest
import references
from convolution_layers import PASSES, Layer, laid_out, random_layer
from products import BF16, E4M3, assert_equal, assert_rounded, exact, normal, skip_unless_slow_on_emulator

import treadle

each_pass = pytest.mark.parametrize("which", PASSES)
ENGINE = "depthwise_convolution"
SILU, IDENTITY = treadle.pointwise_mode.SWISH_FWD, treadle.pointwise_mode.IDENTITY


def depthwise(image, window, **settings):
    return Layer(image, image[1], window, groups=image[1], **settings)


QUICK_LAYERS = [
    depthwise((2, 72, 9, 13), (3, 3), padding=1, stride=2),
    depthwise((3, 5, 7, 40), (2, 3), padding=1, flipped=True, layout="nchw"),
]


@each_pass
@pytest.mark.parametrize(
    "layer",
    [
        *QUICK_LAYERS,
        depthwise((2, 128, 14, 14), (7, 7), padding=3),
        depthwise((3, 136, 19, 35), (2, 3), padding=(0, 3), stride=(2, 1), dilation=2, flipped=True),
        depthwise((2, 6, 12, 32), (5, 5), padding=2, stride=2, layout="nchw"),
        depthwise((1, 3, 9, 11), (3, 3), padding=(0, 2), post_padding=(3, 1), stride=3, dilation=2, layout="gaps"),
        depthwise((2, 8, 4, 5, 6), (3, 2, 3), padding=1, stride=(2, 1, 1)),
        depthwise((2, 4, 160), (31,), padding=15, layout="nchw"),
        depthwise((2, 16, 100), (3,), padding=20, dilation=20, stride=2),
    ],
    ids=str,
)
def test_geometry(device, slow, rng, layer, which):
    if layer not in QUICK_LAYERS:
        skip_unless_slow_on_emulator(device, slow)
    layer.check(device, slow, rng, which, ENGINE)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_layers(device, slow, seed):
    rng = np.random.default_rng(seed)
    layer = random_layer(rng, 1, 1, rng.choice([2, 5, 12, 64, 72]))
    layer.check(device, slow, rng, PASSES[seed % 3], "", [BF16, BF16, np.float32, E4M3, np.int8][seed % 5])


def causal_inputs(rng, dims, taps, layout, dtype):
    x, dy = (laid_out(normal(rng, dims, dtype), layout) for _ in range(2))
    return x, dy, normal(rng, (dims[1], taps), dtype, 0.5), normal(rng, dims[1:2], dtype)


@pytest.mark.parametrize(
    ("dims", "taps", "layout", "dtype", "activation", "has_bias"),
    [
        ((2, 5, 1160), 4, "nchw", BF16, SILU, True),
        ((2, 72, 77), 4, "nhwc", BF16, SILU, True),
        ((3, 4, 2), 3, "nchw", np.float32, IDENTITY, False),
        ((1, 6, 101), 8, "gaps", np.float16, SILU, False),
        ((2, 3, 300), 256, "nchw", BF16, SILU, True),
    ],
)
def test_causal_conv1d_and_its_gradients(device, slow, rng, dims, taps, layout, dtype, activation, has_bias):
    if taps != 4:
        skip_unless_slow_on_emulator(device, slow)
    x, dy, w, bias = causal_inputs(rng, dims, taps, layout, dtype)
    g = device.graph(io_data_type=dtype)
    tensors = g.input(x), g.input(w), g.input(bias) if has_bias else None, activation
    outputs = [g.causal_conv1d(*tensors), *g.causal_conv1d_backward(g.input(dy), *tensors)[: 2 + has_bias]]
    arrays = exact(x), exact(w), exact(bias) * has_bias, activation == SILU
    expected = [references.causal_conv1d(*arrays), *references.causal_conv1d(*arrays, exact(dy))]
    for result, wanted in zip(g.run(*outputs), expected, strict=False):
        assert_rounded(result, wanted)
    assert not device.is_gpu or ("causal_conv1d_backward_" in g.explain()) == (taps <= 8), g.explain()


def test_nothing_later_reaches_a_causal_output(device, rng):
    x, _, w, bias = causal_inputs(rng, (2, 5, 64), 4, "nchw", BF16)
    results = []
    for later in (0, np.nan):
        x[..., 21:] = later
        g = device.graph(io_data_type=BF16)
        results.append(g.run(g.causal_conv1d(g.input(x), g.input(w), g.input(bias), SILU), engine=ENGINE)[..., :21])
    assert_equal(*results)
    assert np.isfinite(exact(results[1])).all()


@pytest.mark.parametrize(
    ("dims", "activation", "message"),
    [
        ([[2, 8, 16], [7, 4], [8]], SILU, "taps for each of the 8 channels"),
        ([[2, 8, 16], [8, 4], [4]], SILU, "BIAS"),
        ([[8, 16], [8, 4], [8]], SILU, "X"),
        ([[2, 8, 16], [8, 4], [8]], treadle.pointwise_mode.RELU_FWD, "IDENTITY or SWISH_FWD"),
    ],
)
def test_an_invalid_causal_conv1d_is_named(dims, activation, message):
    g = treadle.pygraph(io_data_type=np.float32, handle=treadle.create_handle("cpu"))
    with pytest.raises(Exception, match=f"causal_conv1d 'n'.*{message}"):
        g.causal_conv1d(*map(g.tensor, dims), activation, name="n").set_output(True)
        g.validate()
