"""Inputs and comparisons for the tests of the map kernels."""

import ml_dtypes
import numpy as np
import pytest

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E8M0, E2M1 = ml_dtypes.float8_e8m0fnu, ml_dtypes.float4_e2m1fn


def sweep(*values):
    """Parameters that only a slow run takes."""
    return pytest.param(*values, marks=pytest.mark.slow)


def normal(rng, shape, dtype=np.float32, order=None, mean=0.0):
    """`order` lists the axes from the slowest to the fastest."""
    order = order or range(len(shape))
    stored = (rng.standard_normal([shape[axis] for axis in order], np.float32) + mean).astype(dtype)
    return stored.transpose(np.argsort(order))


def exact(*arrays):
    wide = [array.astype(np.float64) for array in arrays]
    return wide[0] if len(wide) == 1 else wide


def assert_rounded(actual, expected, scale=1.0):
    """Within one rounding to the result's type, and fp32 arithmetic on numbers about as large as `scale`."""
    assert actual.shape == expected.shape
    rounding = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(exact(actual), expected, rtol=rounding + 2e-6, atol=4e-6 * scale, equal_nan=False)
