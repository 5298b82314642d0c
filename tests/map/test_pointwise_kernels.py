"""Each path of the pointwise and transposing kernels, and the casts and functions that all kernels share."""

import ml_dtypes
import numpy as np
import pytest
from map_checks import BF16, E2M1, E4M3, E5M2, assert_rounded, exact, normal, sweep


@pytest.mark.parametrize("size", [1, 7, 8, 4097, 10007])
def test_a_vector_of_any_length(device, rng, size):
    a, b = normal(rng, [size], BF16), normal(rng, [size], BF16)
    g = device.graph()
    y = g.run(g.output(g.add(g.input(a), g.input(b)), BF16), engine="pointwise")
    assert_rounded(y, exact(a) + exact(b))


@pytest.mark.parametrize(
    "shape, other",
    [
        ([37, 72], [1, 72]),  # Vectors, and a bias that a thread's runs share.
        ([9, 2056], [1, 2056]),
        ([37, 77], [1, 77]),  # Runs straddle rows.
        ([3, 11, 49], [1, 11, 1]),
        ([300, 3], [1, 3]),  # Rows shorter than a run.
        sweep([5, 6, 64], [1, 6, 1]),
        sweep([5, 6, 9], [5, 1, 9]),
        sweep([2, 3] * 4, [2, 1] * 4),
    ],
)
def test_broadcasts(device, rng, shape, other):
    x, w = normal(rng, shape, BF16), normal(rng, other)
    g = device.graph()
    y = g.run(g.output(g.mul(g.input(x), g.input(w)), like=x), engine="pointwise")
    assert_rounded(y, exact(x) * exact(w))


@pytest.mark.parametrize("dtype", [BF16, sweep(np.float32), sweep(np.int8), sweep(np.float64)])
@pytest.mark.parametrize("widths", [(401, 195), sweep((1003, 1100))])
def test_rows_that_start_anywhere_move_in_vectors(device, rng, dtype, widths):
    pieces = [(normal(rng, [17, width]) * 30).astype(dtype) for width in widths]
    g = device.graph()
    y = g.concatenate([g.input(piece, offset=1) for piece in pieces], 1)
    np.testing.assert_array_equal(g.run(g.output(y, dtype, stride=[sum(widths) + 3, 1])), np.concatenate(pieces, 1))


@pytest.mark.parametrize("widths", [(18, 17), sweep((8, 8)), sweep((1, 0, 3)), sweep((5, 16, 3))])
def test_narrow_pieces_are_joined_in_one_pass(device, rng, widths):
    pieces = [normal(rng, [3, 50, width], BF16) for width in widths]
    g = device.graph()
    y = g.concatenate([g.input(piece) for piece in pieces], 2)
    expected = np.concatenate(pieces, 2)
    np.testing.assert_array_equal(g.run(g.output(y, like=expected)), expected)
    assert "step 2" not in g.explain() or 0 in widths


def test_gaps_between_misaligned_rows_stay_untouched(device, rng):
    x = normal(rng, [19, 90], np.float16)[:, :83]
    g = device.graph()
    y = g.output(g.neg(g.input(x, offset=1)), np.float16, dim=[19, 83], stride=[200, 2], offset=3)
    np.testing.assert_array_equal(g.run(y), -x)


@pytest.mark.parametrize(
    "shape, order, dtype",
    [
        ([2, 72, 136], [0, 2, 1], BF16),
        ([3, 67, 5, 13], [0, 2, 3, 1], np.float32),
        ([2, 35, 248], [0, 2, 1], BF16),  # Vectors that cross from one line to the next.
        sweep([2, 248, 35], [0, 2, 1], BF16),
        sweep([2, 3, 3000], [0, 2, 1], BF16),
        sweep([2, 3000, 3], [0, 2, 1], np.float32),
        sweep([2, 4000, 2], [0, 2, 1], np.float16),
        sweep([3, 36, 50], [0, 2, 1], BF16),
        sweep([3, 100, 126], [0, 2, 1], BF16),
        sweep([2, 196, 136], [0, 2, 1], BF16),
        sweep([2, 72, 301], [0, 2, 1], BF16),
        sweep([2, 67, 129], [0, 2, 1], np.float32),  # Tiles that overlap.
        sweep([3, 301, 1003], [0, 2, 1], np.float32),
        sweep([3, 301, 1003], [0, 2, 1], BF16),
        sweep([2, 136, 196], [0, 2, 1], BF16),
        sweep([130, 70], [1, 0], np.float64),
        sweep([128, 192], [1, 0], np.int8),
        sweep([20, 3, 24], [2, 1, 0], np.float16),
    ],
)
def test_operands_that_disagree_on_the_fastest_axis(device, rng, shape, order, dtype):
    a, b = normal(rng, shape, dtype, order), normal(rng, shape, dtype)
    g = device.graph()
    y = g.run(g.output(g.max(g.input(a), g.input(b)), like=b), engine="transpose")
    np.testing.assert_array_equal(y, np.maximum(a, b).astype(np.float32).astype(dtype))


def rounding_cases(dtype):
    """Each finite value of a type, the midpoints between them, and the fp32 values on either side of those."""
    codes = np.arange(1 << ml_dtypes.finfo(dtype).bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = np.unique(codes[np.isfinite(codes)].astype(np.float32))
    below, above = values[:-1], values[1:]
    middle = below / 2 + above / 2
    even = np.where(below.astype(dtype).view(f"u{np.dtype(dtype).itemsize}") % 2 == 0, below, above)
    inputs = [values, middle, np.nextafter(middle, below), np.nextafter(middle, above)]
    return np.concatenate(inputs), np.concatenate([values, even, below, above])


@pytest.mark.parametrize("dtype", [E4M3, E2M1, sweep(E5M2), sweep(BF16), sweep(np.float16)])
def test_casts_round_to_nearest_even(device, dtype):
    x, expected = rounding_cases(dtype)
    g = device.graph()
    np.testing.assert_array_equal(exact(g.run(g.output(g.identity(g.input(x)), dtype))), expected)


def test_narrow_casts_saturate(device):
    x = np.array([np.inf, -np.inf, 1e9, -1e9, 2.5, -3.5, 0.4, 200, 7.5], np.float32)
    g = device.graph()
    source = g.input(x)
    types = [E4M3, E5M2, E2M1, np.int8, np.uint8, ml_dtypes.int4]
    results = g.run(*[g.output(g.identity(source), dtype) for dtype in types])
    for dtype, result in zip(types, results, strict=True):
        is_float = dtype in (E4M3, E5M2, E2M1)
        limits = ml_dtypes.finfo(dtype) if is_float else ml_dtypes.iinfo(dtype)
        expected = np.clip(x if is_float else np.rint(x), float(limits.min), float(limits.max)).astype(dtype)
        np.testing.assert_array_equal(exact(result), exact(expected), err_msg=str(dtype))


def test_division_and_square_root_are_right_over_the_whole_range(device, rng):
    special = [0.0, -0.0, 1, -3, 6, 49, 1e-40, 1e-38, 3e38, np.inf, -np.inf, np.nan]
    values = np.array(special + list(np.exp(rng.uniform(-40, 40, 52))), np.float32)
    a, b = values[:, None], values[None, :]
    g = device.graph()
    top, bottom = g.input(a), g.input(b)
    quotient, root, sigmoid = g.run(
        *[g.output(y, np.float32) for y in (g.div(top, bottom), g.sqrt(top), g.sigmoid(top))]
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(quotient, a / b, rtol=2**-23, atol=2**-149)
        np.testing.assert_array_equal(quotient[:6, :6], (a / b)[:6, :6])
        np.testing.assert_allclose(root, np.sqrt(a), rtol=2**-23)
        np.testing.assert_allclose(sigmoid, 1 / (1 + np.exp(-exact(a))), rtol=1e-6)
