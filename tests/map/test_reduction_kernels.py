"""Each path of the reduction kernel: runs along a reduced or a kept axis, alone or split over blocks."""

import numpy as np
import pytest
from map_checks import BF16, assert_rounded, exact, normal, sweep

from treadle import reduction_mode


def reduce(g, tensor, shape, axes, mode=reduction_mode.ADD, dtype=np.float32):
    dim = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
    return g.output(g.reduction(tensor, mode), dtype, dim=dim)


@pytest.mark.parametrize(
    "shape, axes",
    [
        ([70, 24], (1,)),  # Several teams in a warp.
        ([3, 2056], (1,)),  # A team of several warps.
        ([2, 70000], (1,)),  # Split.
        ([2, 30001], (1,)),  # Stretches of single elements.
        ([5, 264], (0,)),
        ([3000, 24], (0,)),
        ([9, 5, 49], (0, 2)),
        sweep([100, 35], (0,)),
        sweep([4001, 3], (0,)),
        sweep([7, 196, 12], (1,)),
        sweep([40, 3, 196], (0, 2)),
        sweep([3, 4, 5, 6, 8], (1, 3)),
        sweep([1, 1 << 22], (1,)),
        sweep([20000, 512], (0,)),
    ],
)
def test_sums(device, rng, shape, axes):
    x = normal(rng, shape, BF16)
    g = device.graph()
    y = g.run(reduce(g, g.input(x), shape, axes), engine="reduc")
    assert_rounded(y, exact(x).sum(axes, keepdims=True), scale=np.sqrt(x.size / y.size))


@pytest.mark.parametrize(
    "shape, axes",
    [([16400, 35], (0,)), ([480, 24, 49], (0, 2)), sweep([3, 260000, 13], (1,)), sweep([300, 640, 49], (0, 2))],
)
def test_an_odd_fastest_axis_is_read_together_with_the_next(device, rng, shape, axes):
    x, w = normal(rng, shape, BF16), normal(rng, [1 if axis in axes else extent for axis, extent in enumerate(shape)])
    g = device.graph()
    y = g.run(reduce(g, g.mul(g.input(x), g.input(w)), shape, axes), engine="reduc")
    assert_rounded(y, (exact(x) * w).sum(axes, keepdims=True), scale=4 * np.sqrt(x.size / y.size))


def test_points_past_the_end_count_for_nothing(device, rng):
    x = -np.abs(normal(rng, [5, 1003])) - 1
    x[3, -1] = np.nan
    g = device.graph()
    y = g.run(reduce(g, g.input(x), x.shape, (1,), reduction_mode.MAX))
    np.testing.assert_array_equal(y, x.max(1, keepdims=True))


def test_no_elements_give_the_identity(device):
    g = device.graph()
    x = g.input(np.zeros([6, 0], np.float32))
    np.testing.assert_array_equal(g.run(reduce(g, x, [6, 0], (1,), reduction_mode.MUL)), np.ones([6, 1]))


def test_a_split_reduction_stores_its_body_runs_its_tail_and_repeats(device, rng):
    x, bias = normal(rng, [2500, 40]), normal(rng, [1, 40])
    g = device.graph()
    shifted = g.output(g.add(g.input(x), g.input(bias)), like=x)
    norm = reduce(g, shifted, x.shape, (0,), reduction_mode.NORM2, BF16)
    first = g.run(shifted, norm, engine="reduc")
    assert_rounded(first[0], exact(x) + bias)
    assert_rounded(first[1], np.linalg.norm(exact(x) + bias, axis=0, keepdims=True))
    np.testing.assert_array_equal(g.run(norm), first[1])


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_more_points_than_32_bits_can_count(device, rng, axes):
    a, b = normal(rng, [70001, 1], mean=1), normal(rng, [1, 66000], mean=1)
    g = device.graph()
    y = g.run(reduce(g, g.mul(g.input(a), g.input(b)), [a.size, b.size], axes))
    expected = (exact(a).sum() if 0 in axes else exact(a)) * (exact(b).sum() if 1 in axes else exact(b))
    np.testing.assert_allclose(y, np.broadcast_to(expected, y.shape), rtol=1e-5)
