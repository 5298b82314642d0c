"""Row steps and reductions on random shapes, axes, layouts and alignments, large enough to fill blocks and clusters."""

import numpy as np
import pytest
from map_checks import BF16, assert_rounded, exact, normal

from treadle import reduction_mode

SEEDS = {"emulated": 60, "cuda": 160}
SHARES = 20


def random_input(rng, shape, order, dtype):
    """Half of them are windows on larger arrays."""
    padding = rng.choice([0, 1, 8], len(shape)) * (rng.random() < 0.5) * (np.array(shape) > 8)
    return normal(rng, np.add(shape, padding).tolist(), dtype, order)[tuple(slice(extent) for extent in shape)]


def random_axes(rng, rank):
    return tuple(np.flatnonzero(rng.random(rank) < 0.5).tolist()) or (int(rng.integers(rank)),)


def check(device, seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 5))
    extents = np.exp(rng.dirichlet(np.ones(rank)) * rng.uniform(6, 13))
    shape = [
        int(np.ceil(extent / step) * step) for extent, step in zip(extents, rng.choice([1, 1, 4, 8], rank), strict=True)
    ]
    order, dtype = rng.permutation(rank).tolist(), [BF16, np.float32, np.float16][seed % 3]
    x, w = (
        random_input(rng, shape, order, dtype),
        normal(rng, [extent if rng.random() < 0.5 else 1 for extent in shape]),
    )
    row_axes = random_axes(rng, rank)
    other_axes = tuple(sorted({*range(rank)} - {*row_axes})) or row_axes
    sum_axes = other_axes if rng.random() < 0.6 else random_axes(rng, rank)

    g = device.graph()

    def reduce(tensor, mode, axes):
        return g.reduction(tensor, mode).set_dim([1 if axis in axes else extent for axis, extent in enumerate(shape)])

    source = g.input(x, offset=int(rng.choice([0, 0, 0, 1])))
    y = g.mul(g.sub(source, reduce(source, reduction_mode.MAX, row_axes)), g.input(w))
    outputs = [g.output(y, like=normal(rng, shape, dtype, order))]
    if rng.random() < 0.7:
        outputs.append(g.output(reduce(source, reduction_mode.ADD, sum_axes), np.float32))
    results = g.run(*outputs) if len(outputs) > 1 else [g.run(*outputs)]

    assert_rounded(results[0], (exact(x) - exact(x).max(row_axes, keepdims=True)) * w)
    for total in results[1:]:
        assert_rounded(total, exact(x).sum(sum_axes, keepdims=True), scale=np.sqrt(x.size / total.size))


@pytest.mark.slow
@pytest.mark.devices("emulated", "cuda")
@pytest.mark.parametrize("share", range(SHARES))
def test_random_layouts(device, share):
    for seed in range(share, SEEDS[device.name], SHARES):
        check(device, seed)
