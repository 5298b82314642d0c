"""Casts and functions at the edges of each type, which random values do not reach."""

import numpy as np
import pytest
import references as ref
from number_formats import (
    ALL_TYPES,
    BF16,
    BOOL,
    C64,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    I4,
    I8,
    I32,
    I64,
    U8,
    rounded,
    widen,
)

import treadle

SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e30, -1e30, 100, -100], F32)


def every_value(dtype):
    count = 16 if dtype in (E2M1, I4) else 1 << 8 * dtype.itemsize
    return np.arange(count, dtype=f"u{dtype.itemsize}").view(dtype)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_code_of_the_narrow_types_widens_exactly(device):
    arrays = [every_value(dtype) for dtype in (F16, BF16, E4M3, E5M2, E8M0, E2M1, I8, U8, I4)]
    g = device.graph()
    results = g.run(*(g.output(g.identity(g.input(array)), F32) for array in arrays))
    for array, result in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(result, array.astype(F32), err_msg=str(array.dtype))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_casts_round_to_nearest_even_and_saturate(device):
    # bf16 has every tie of the 8-bit and 4-bit types, and its neighbours in fp32 lie just off them.
    ties = np.concatenate([every_value(BF16).astype(F32), np.array([2049, 2051, 257, 259, 65520, 2.0**-25], F32)])
    x = np.concatenate([ties, np.nextafter(ties, F32.type(np.inf)), np.nextafter(ties, F32.type(-np.inf))])
    g = device.graph()
    source = g.input(x)
    results = g.run(*(g.output(g.identity(source), dtype) for dtype in ALL_TYPES))
    for dtype, result in zip(ALL_TYPES, results, strict=True):
        checked = ~np.isnan(x) if dtype == E2M1 else np.ones(x.shape, bool)
        np.testing.assert_array_equal(widen(result)[checked], rounded(x, dtype)[checked], err_msg=str(dtype))


def test_a_virtual_tensor_is_a_rounding_point(device):
    x = np.array([1.00390625, 1.01171875, 500, -0.3], F32)
    g = device.graph()
    outputs = [g.output(g.neg(g.identity(g.input(x)).set_data_type(dtype)), F32) for dtype in (BF16, E4M3, I8, BOOL)]
    assert np.array(g.run(*outputs)).tolist() == [
        [-1, -1.015625, -500, 0.30078125],
        [-1, -1, -448, 0.3125],
        [-1, -1, -127, 0],
        [-1] * 4,
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_functions_at_zero_infinity_and_nan(device):
    names = ["exp", "log", "sqrt", "rsqrt", "reciprocal", "tanh", "sigmoid", "erf", "softplus", "elu", "abs", "floor"]
    expected = {name: ref.POINTWISE[name](widen(SPECIAL)) for name in names}
    expected |= {"rsqrt": 1 / np.sqrt(widen(SPECIAL)), "relu": np.maximum(SPECIAL, 0)}
    g = device.graph()
    x = g.input(SPECIAL)
    results = g.run(*(g.output(getattr(g, name)(x), F32) for name in expected))
    for (name, exact), result in zip(expected.items(), results, strict=True):
        np.testing.assert_allclose(result, exact.astype(F32), rtol=1e-6, atol=1e-37, err_msg=name)


def test_activations_of_large_values_stay_finite(device):
    x = np.array([-1e30, -1e10, -200, 200, 1e10, 1e30], F32)
    g = device.graph()
    source, loss = g.input(x), g.input(np.ones_like(x))
    names = ["gelu", "gelu_approx_tanh", "swish", "softplus"]
    values = [g.output(getattr(g, name)(source), F32) for name in names]
    slopes = [g.output(getattr(g, f"{name}_backward")(loss, source), F32) for name in names]
    np.testing.assert_allclose(g.run(*values, *slopes), [np.maximum(x, 0)] * 4 + [x > 0] * 4, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
def test_integer_division_truncates_and_never_traps(device, dtype):
    least = np.iinfo(dtype).min
    a, b = np.array([7, -7, 7, 5, least], dtype), np.array([2, 2, -2, 0, -1], dtype)
    g = device.graph(compute_data_type=dtype)
    quotient, remainder = g.run(*(g.output(op(g.input(a), g.input(b)), dtype) for op in (g.div, g.mod)))
    assert quotient.tolist() == [3, -3, -3, 0, least]
    assert remainder.tolist() == [1, -1, 1, 0, 0]


def test_reductions_pass_nan_on(device):
    x = np.ones((3, 700), F32)
    x[1, 333] = np.nan
    g = device.graph()
    source = g.input(x)
    modes = [treadle.reduction_mode.MIN, treadle.reduction_mode.MAX, treadle.reduction_mode.AMAX]
    for result in g.run(*(g.output(g.reduction(source, mode), F32, dim=[3, 1]) for mode in modes)):
        np.testing.assert_array_equal(result.ravel(), [1, np.nan, 1])


def test_a_function_without_a_complex_form_is_refused_by_name(device):
    g = device.graph()
    y = g.output(g.relu(g.input(np.ones(3, C64)), name="clip"), C64)
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match=r"pointwise 'clip'.*not defined for complex"):
        g.run(y)
