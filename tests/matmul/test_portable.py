"""The mma.sync kernel, on a GPU that stands in for an earlier one. With TREADLE_ARCH set, all the other tests of this
folder run on it too."""

import numpy as np
import pytest
from products import (
    BF16,
    E4M3,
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
    sigmoid,
    small_integers,
)

import treadle

PORTABLE = "portable_matmul"
pytestmark = on_gpu


@pytest.fixture(autouse=True, params=[80, pytest.param(89, marks=pytest.mark.slow)])
def earlier_gpu(request, monkeypatch):
    """The two sizes of shared memory."""
    monkeypatch.setenv("TREADLE_ARCH", str(request.param))


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("m, n, k", [(264, 136, 328), (127, 129, 63), (8, 72, 8)])
def test_every_tile_on_sizes_around_it(device, rng, m, n, k, order):
    a, b = (in_order(small_integers(rng, shape), order) for shape in [(2, m, k), (1, k, n)])
    g = device.graph()
    c = g.output(g.matmul(g.input(a), g.input(b)), BF16)
    for name, result in g.run_every_plan(c, engine=PORTABLE):
        assert_equal(result, product(a, b), name)


def test_a_gate_a_residual_and_an_amax_share_the_kernel(device, slow, rng):
    x, residual = normal(rng, (1, 200, 136)), normal(rng, (1, 200, 150))
    gate, value = (column_major(normal(rng, (1, 136, 150), scale=0.2)) for _ in range(2))
    g = device.graph()
    common = g.input(x)
    gated = g.mul(g.swish(g.matmul(common, g.input(gate))), g.matmul(common, g.input(value)))
    y = g.output(g.add(gated, g.input(residual)), np.float32)
    amax = g.output(g.reduction(y, mode=treadle.reduction_mode.AMAX), np.float32, dim=[1, 1, 1])
    expected = product(x, gate) * sigmoid(product(x, gate)) * product(x, value) + exact(residual)
    for name, (result, largest) in runs(device, slow, g, y, amax, engine=PORTABLE):
        assert_rounded(result, expected, label=name)
        assert largest.item() == np.abs(result).max()
    assert "step 2" not in g.explain()


def test_a_long_sum_is_split_and_repeatable(device, rng):
    a, b = normal(rng, (1, 70, 8200)), normal(rng, (1, 8200, 40))
    g = device.graph()
    c = g.output(g.matmul(g.input(a), g.input(b)), BF16)
    first = g.run(c, engine="split")
    assert_rounded(first, product(a, b), noise=3e-5)
    assert_equal(g.run(c), first)


@pytest.mark.parametrize("dtype, bound", [(np.float32, 3e-7), (E4M3, 1e-7)])
def test_types_that_are_repacked(device, slow, rng, dtype, bound):
    a, b = normal(rng, (1, 70, 200), dtype), normal(rng, (1, 200, 90), dtype)
    g = device.graph()
    c = g.output(g.matmul(g.input(a), g.input(b)), np.float32)
    for name, result in runs(device, slow, g, c, engine=PORTABLE):
        assert relative_error(result, product(a, b)) < bound, name


def test_groups_of_rows(device, slow, rng):
    bounds = np.array([0, 140, 140, 149], np.int32)
    tokens, weights = small_integers(rng, (1, 149, 72)), small_integers(rng, (3, 72, 136))
    g = device.graph()
    out = g.moe_grouped_matmul(g.input(tokens), g.input(weights), g.input(bounds.reshape(-1, 1, 1)))
    expected = np.vstack([product(tokens[0, bounds[i] : bounds[i + 1]], weights[i]) for i in range(3)])
    for name, result in runs(device, slow, g, g.output(out, BF16), engine=PORTABLE):
        assert_equal(result[0], expected, name)
