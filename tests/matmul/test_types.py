"""Products of every type, and the accuracy that each promises."""

import numpy as np
import pytest
from products import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    FP16,
    HOPPER,
    INT4,
    assert_equal,
    assert_rounded,
    column_major,
    exact,
    in_order,
    normal,
    on_gpu,
    product,
    relative_error,
    runs,
    skip_unless_slow_on_emulator,
    small_integers,
    without_emulator,
)

import treadle
from treadle import data_type, numerical_note


def multiply(device, a, b, dtype=np.float32, compute=data_type.FLOAT):
    g = device.graph(compute_data_type=compute)
    return g, g.output(g.matmul(g.input(a), g.input(b)), dtype)


@pytest.mark.parametrize("b_order", ["row", "column"])
@pytest.mark.parametrize(
    "a_type, b_type, compute",
    [
        (FP16, FP16, data_type.FLOAT),
        (E4M3, E5M2, data_type.FLOAT),
        (np.float32, np.float32, data_type.FLOAT),
        (np.float32, BF16, data_type.FLOAT),
        (FP16, BF16, data_type.FLOAT),
        (BF16, np.int8, data_type.FLOAT),
        (FP16, INT4, data_type.FLOAT),
        (E2M1, E2M1, data_type.FLOAT),
        (np.int8, np.int8, data_type.INT32),
        (np.int8, INT4, data_type.INT32),
        (np.uint8, np.int8, data_type.INT32),
    ],
)
def test_types_that_tensor_cores_take(device, slow, rng, a_type, b_type, compute, b_order):
    if a_type != E4M3 or b_order == "column":
        skip_unless_slow_on_emulator(device, slow)
    a, b = small_integers(rng, (1, 136, 304), a_type), in_order(small_integers(rng, (1, 304, 272), b_type), b_order)
    g, c = multiply(device, a, b, np.float32 if compute == data_type.FLOAT else np.int32, compute)
    every_plan = slow and b_order == "column" and a_type in (E4M3, np.float32, np.int8)
    for name, result in runs(device, slow, g, c) if every_plan else [next(g.run_every_plan(c, engine=HOPPER))]:
        assert_equal(result, product(a, b), name)


@pytest.mark.parametrize(
    "dtype, compute, noise",
    [
        (np.float64, data_type.DOUBLE, 1e-14),
        (np.complex64, data_type.COMPLEX_FP32, 1e-6),
        (np.complex64, data_type.FLOAT, 1e-6),
        (np.complex128, data_type.COMPLEX_FP64, 1e-14),
    ],
)
def test_wide_and_complex_types(device, slow, rng, dtype, compute, noise):
    skip_unless_slow_on_emulator(device, slow)
    a, b = normal(rng, (2, 67, 45), dtype), column_major(normal(rng, (2, 45, 70), dtype))
    if np.iscomplexobj(a):
        a += 1j * normal(rng, a.shape, dtype)
        b += 1j * normal(rng, b.shape, dtype)
    g, c = multiply(device, a, b, dtype, compute)
    assert relative_error(g.run(c), product(a, b)) < noise


@without_emulator
@pytest.mark.parametrize(
    "dtype, sums, compute",
    [
        (np.uint8, np.int32, data_type.INT32),
        (np.int32, np.int32, data_type.INT32),
        (np.int64, np.int64, data_type.INT64),
    ],
)
def test_integer_sums_wrap(device, rng, dtype, sums, compute):
    limits = np.iinfo(dtype)
    a, b = (rng.integers(limits.min, limits.max, shape, dtype) for shape in ((1, 9, 300), (1, 300, 11)))
    g, c = multiply(device, a, b, sums, compute)
    np.testing.assert_array_equal(
        g.run(c, engine=HOPPER if dtype == np.uint8 else None), a.astype(sums) @ b.astype(sums)
    )


def chained_fp32(a, b):
    """What a loop of fused multiply-adds gives."""
    sums = np.zeros((a.shape[-2], b.shape[-1]), np.float32)
    for k in range(a.shape[-1]):
        sums = (sums + np.outer(exact(a[0, :, k]), exact(b[0, k]))).astype(np.float32)
    return sums[None]


@pytest.mark.parametrize("k, mean", [(96, 0), (2048, 0), (2048, 3)])
def test_fp32_is_as_accurate_as_fused_multiply_adds(device, slow, rng, k, mean):
    a, b = mean + normal(rng, (1, 40, k), np.float32), column_major(mean + normal(rng, (1, k, 48), np.float32))
    g, c = multiply(device, a, b)
    allowed = 1.25 * relative_error(chained_fp32(a, b), product(a, b))
    for name, result in runs(device, slow, g, c):
        assert relative_error(result, product(a, b)) < allowed, name


def test_fp32_keeps_its_range_infinities_and_nan(device, slow, rng):
    a, b = normal(rng, (1, 40, 96), np.float32), column_major(normal(rng, (1, 96, 48), np.float32, 0.01))
    a[0, 1, 5], a[0, 2, 7], a[0, 3, 9], a[0, 4, 0] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    a[0, 5] *= 1e-36
    b[0, :, 2] = 1
    b[0, 5, 3] = 0
    b[0, 1:, 4] *= 1e30
    with np.errstate(invalid="ignore"):
        expected, magnitude = product(a, b), product(np.abs(a), np.abs(b))
    finite = np.isfinite(expected)
    g, c = multiply(device, a, b)
    for name, result in runs(device, slow, g, c):
        np.testing.assert_array_equal(result[~finite], expected[~finite], name)
        assert np.all(np.abs(result[finite] - expected[finite]) <= 5e-7 * magnitude[finite] + 1e-43), name


@on_gpu
def test_tf32_only_on_request(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    a, b = normal(rng, (1, 136, 200), np.float32), normal(rng, (1, 200, 264), np.float32)
    g, c = multiply(device, a, b)
    g.create_execution_plans()
    assert not any("tf32" in g.get_plan_name_at_index(i) for i in range(g.get_execution_plan_count()))
    g.select_numeric_notes([numerical_note.DOWN_CONVERT_INPUTS])
    for name, result in g.run_every_plan(c, engine="tf32"):
        assert 1e-4 < relative_error(result, product(a, b)) < 3.5e-4, name  # Truncated inputs would give 8e-4.


@on_gpu
def test_a_plan_without_tensor_cores_exists(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    a, b = normal(rng, (1, 70, 50), np.float32), normal(rng, (1, 50, 90), np.float32)
    g, c = multiply(device, a, b)
    g.create_execution_plans([treadle.heur_mode.A, treadle.heur_mode.FALLBACK])
    g.deselect_numeric_notes([numerical_note.TENSOR_CORE])
    assert_rounded(g.run(c, engine="generic_matmul"), product(a, b), noise=1e-6)


def test_a_long_fp8_sum_is_exact(device, slow):
    a, b = np.ones((1, 8, 65536), E4M3), column_major(np.ones((1, 65536, 16), E5M2))
    g, c = multiply(device, a, b)
    for name, result in runs(device, slow, g, c):
        assert_equal(result, np.full((1, 8, 16), 65536), name)


def test_a_cast_ahead_of_the_product_costs_no_step(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    a, b = normal(rng, (1, 72, 128)), column_major(small_integers(rng, (1, 128, 80), np.int8, 127))
    g = device.graph()
    weights = g.identity(g.input(b)).set_data_type(data_type.BFLOAT16)
    c = g.output(g.matmul(g.identity(g.input(a)), weights), BF16)
    assert_rounded(g.run(c), product(a, b))
    assert "step 2" not in g.explain()
