"""top_k."""

import numpy as np
import pytest
import sparse_references as ref
from sparse_batches import BF16, F32

SLOW_SIZES = [(3000, 100, BF16), (1000, 40, F32), (2048, 1, BF16), (30001, 100, F32), (40000, 35000, F32)]


@pytest.mark.parametrize(
    "columns, k, dtype",
    [
        (300, 16, F32),
        (5, 8, F32),
        (0, 2, F32),
        (7, 0, F32),
        (9000, 2048, F32),
        *(pytest.param(*sizes, marks=pytest.mark.slow) for sizes in SLOW_SIZES),
    ],
)
def test_the_largest_are_chosen_and_the_first_among_equals(device, rng, columns, k, dtype):
    values = rng.standard_normal((2, 4, columns))
    values[0, 1] = np.round(values[0, 1])  # Ties, and both zeros.
    values[0, 2] = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 1.0], columns, p=[0.01, 0.01, 0.02, 0.9, 0.06])
    values[0, 3] = np.where(np.arange(columns) % 97 == 1, values[0, 3], -np.inf)
    values[1, 0] = 1 + rng.integers(0, 900, columns) * 2.0**-23  # Only the last digits differ.
    values[1, 1] = -np.abs(values[1, 1])
    values = values.astype(dtype)
    counts = np.array([[columns + 5] * 4, [columns, columns // 2, k + 1, -3]], np.int32)[..., None]

    g = device.graph()
    indices, chosen = g.run(*g.top_k(g.input(values), k, g.input(counts), generate_values=True))
    expected = ref.top_k(values.astype(float), k, counts)
    np.testing.assert_array_equal(indices, expected)
    padded = np.concatenate([values.astype(float), np.full((2, 4, 1), -np.inf)], 2)
    np.testing.assert_array_equal(chosen.astype(float), np.take_along_axis(padded, expected, 2))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 200])
def test_long_rows_that_mislead_a_sample(device, rng, rows):
    values = rng.standard_normal((rows, 1 << 15)).astype(F32)
    is_early = np.arange(values.shape[1]) % 32 < 16
    values[0] += 9 * is_early
    values[1] -= 9 * is_early
    g = device.graph()
    np.testing.assert_array_equal(g.run(g.top_k(g.input(values), 999)[0]), np.sort(np.argsort(-values)[:, :999]))


def test_rows_may_be_strided_and_indices_wide(device, rng):
    values = rng.standard_normal((40, 3)).astype(F32).T
    g = device.graph()
    indices, _ = g.top_k(g.input(values), 5)
    np.testing.assert_array_equal(g.run(g.output(indices, np.int64)), np.sort(np.argsort(-values)[:, :5]))
