"""Math functions, bit manipulation and conversions."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from raw_device import DTYPES

pytestmark = pytest.mark.devices("emulated", "cuda")

C_TYPES = {"float32": "float", "float64": "double", "uint16": "uint16_t", "uint32": "uint32_t", "int64": "int64_t"}


@pytest.fixture(autouse=True)
def quiet_special_values():
    with np.errstate(all="ignore"):
        yield


def apply(gpu, function, inputs, result_count, result_dtype=None):
    """Runs `function` of arithmetic.cu on up to three rows of inputs."""
    count = len(inputs[0])
    rows = np.zeros((3, count + -count % 32), inputs[0].dtype)
    rows[: len(inputs), :count] = inputs
    results = gpu.poisoned((result_count, rows.shape[1]), result_dtype or rows.dtype)
    kernel = f"Elementwise<{C_TYPES[rows.dtype.name]}, {C_TYPES[results.dtype.name]}, {function}>"
    gpu.launch("arithmetic.cu", kernel, [gpu.upload(rows), results], threads=32, blocks=rows.shape[1] // 32)
    return results.numpy()[:, :count]


def assert_same_floats(actual, expected):
    """Any NaN matches any other, but the sign of zero counts."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_library(gpu, dtype):
    inputs = np.random.default_rng(0).uniform([[-3], [0.1], [0]], 3, (3, 256)).astype(dtype)
    x, y, z = inputs.astype(np.float64)
    expected = [np.exp(x), np.expm1(x), np.log(y), np.log1p(y), np.sqrt(y), y**-0.5, np.sin(x), np.cos(x), np.tan(x)]
    expected += [np.tanh(x), [*map(math.erf, x)], np.floor(x), np.ceil(x), np.rint(x), abs(x), y**x, np.fmod(x, y)]
    expected += [y * y + z]
    assert_allclose(apply(gpu, "Library", inputs, len(expected)), expected, rtol=4 * np.finfo(dtype).eps)


def test_approximations_and_their_flush_to_zero(gpu):
    x = np.array([*np.linspace(-20, 20, 101), -130, -np.inf], np.float32)
    y = np.array([*np.geomspace(2, 1e9, 101), 1e-40, np.inf], np.float32)
    results = apply(gpu, "Approximations", [x, y], 5)
    x[-2], y[-2] = -np.inf, 0
    assert_allclose(results[:4], [np.exp2(x), np.log2(y), 1 / y, y**-0.5], rtol=2**-21)
    assert_allclose(results[4], np.tanh(x), rtol=2**-11)


def test_extremes_of_nan_and_zero(gpu):
    x, y = np.array([[1, np.nan, 3, np.nan, 0.0, -0.0], [2, 2, np.nan, np.nan, -0.0, 0.0]], np.float32)
    nan = np.nan
    expected = [
        [1, 2, 3, nan, -0.0, -0.0],
        [2, 2, 3, nan, 0, 0],
        [1, nan, nan, nan, -0.0, -0.0],
        [2, nan, nan, nan, 0, 0],
    ]
    assert_same_floats(apply(gpu, "Extremes", [x, y], 4), expected)


def test_bit_manipulation(gpu):
    def reference(x, y, z):
        source = (y << 32 | x).to_bytes(8, "little")
        picked = [255 * (source[n & 7] >> 7) if n & 8 else source[n & 7] for n in (z >> 4 * i & 15 for i in range(4))]
        return (
            x * y >> 32,
            (x << 32 | y) * z >> 64,
            int.from_bytes(picked, "little"),
            32 - x.bit_length(),
            x.bit_count(),
            x & y ^ z,
        )

    inputs = np.random.default_rng(0).integers(0, 2**32, (3, 66), np.uint32)
    inputs[0] = inputs[0].astype(np.uint64) >> np.arange(66, dtype=np.uint64) // 2
    assert_array_equal(apply(gpu, "Bits", inputs, 6).T, [reference(*column) for column in inputs.T.tolist()])


def test_conversions_to_integers_saturate_and_tf32_rounds_away(gpu):
    x = np.array([0.5, 1.5, -2.5, 3e9, -3e9, np.inf, np.nan], np.float32)
    y = np.array([0x3F800FFF, 0x3F801000, 0xBF801000, 0x3F803000, 0x1000, 0x7F800000, 0x7F7FF000], np.uint32)
    int32s, int64s, tf32s = apply(gpu, "ToIntegers", [x, y.view(np.float32)], 3, np.int64).tolist()
    assert int32s == [0, 2, -2, 2**31 - 1, -(2**31), 2**31 - 1, 0]
    assert int64s == [0, 2, -2, 3 * 10**9, -3 * 10**9, 2**63 - 1, -(2**63)]
    assert tf32s == [0x3F800000, 0x3F802000, 0xBF802000, 0x3F804000, 0x2000, 0x7F800000, 0x7F800000]


@pytest.mark.parametrize("name", ["Float16", "BFloat16", "Float8E4M3", "Float8E5M2"])
def test_pack_rounds_every_tie_to_even(gpu, name):
    dtype = np.dtype(DTYPES[name])
    values = every_value(dtype).astype(np.float32)
    ties = values[:-1] / 2 + values[1:] / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), values * 1.003])
    limit = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
    packed = apply(gpu, f"Pack<{name}>", [x, x[::-1]], 1, np.uint32)[0].astype(f"u{2 * dtype.itemsize}")
    assert_same_floats(packed.view(dtype).reshape(-1, 2).T, np.clip([x, x[::-1]], -limit, limit).astype(dtype))


@pytest.mark.parametrize("name", ["Float16", "BFloat16"])
def test_every_16_bit_float_widens(gpu, name):
    codes = every_value(np.uint16)
    assert_same_floats(apply(gpu, f"Widen<{name}>", [codes], 1, np.float32)[0], codes.view(DTYPES[name]))


@pytest.mark.parametrize("name", ["Float8E4M3", "Float8E5M2"])
def test_every_fp8_pair_widens(gpu, name):
    codes = every_value(np.uint16)
    assert_same_floats(
        apply(gpu, f"Unpack<{name}>", [codes], 1, np.uint32)[0].view(np.float16), codes.view(DTYPES[name])
    )


@pytest.mark.parametrize("name", ["Float16", "BFloat16"])
def test_packed_arithmetic(gpu, name):
    inputs = np.random.default_rng(0).standard_normal((3, 512)).astype(DTYPES[name])
    x, y, z = inputs.astype(np.float64)
    results = apply(gpu, f"Packed<{name}>", inputs.view(np.uint32), 4).view(inputs.dtype)
    assert_same_floats(results, np.array([x + y, x * y, np.maximum(x, y), x * y + z]).astype(inputs.dtype))
