"""The kernel for small and thin products, whose tiles follow the sizes. Its narrow weights are in test_scales.py."""

import numpy as np
import pytest
from products import (
    BF16,
    FP16,
    SMALL,
    assert_equal,
    in_order,
    on_gpu,
    product,
    skip_unless_slow_on_emulator,
    small_integers,
)

pytestmark = on_gpu


def check_every_plan(g, c, expected):
    for name, result in g.run_every_plan(c, engine=SMALL):
        assert_equal(result, expected, name)


@pytest.mark.parametrize("a_order, b_order", [("row", "column"), ("column", "row")])
@pytest.mark.parametrize(
    "m, n, k", [(1, 1, 1), (1, 203, 1001), (131, 1, 77), (67, 70, 65), (1, 2, 9001), (3, 5, 4099), (200, 531, 7)]
)
def test_rows_that_start_anywhere(device, rng, m, n, k, a_order, b_order):
    a, b = in_order(small_integers(rng, (2, m, k)), a_order), in_order(small_integers(rng, (2, k, n)), b_order)
    g = device.graph()
    c = g.matmul(g.input(a, offset=3), g.input(b, offset=5))
    check_every_plan(g, g.output(c, BF16, offset=1), product(a, b))


def test_what_lies_between_the_rows_stays_out_of_the_sums(device, rng):
    a, b = np.full((1, 40, 64), np.nan, BF16), np.full((1, 64, 90), np.nan, BF16)
    a[:, :, 3:40], b[:, :37, 5:82] = small_integers(rng, (1, 40, 37)), small_integers(rng, (1, 37, 77))
    g = device.graph()
    left = g.input(a[:, :, 3:].reshape(-1), dim=[1, 40, 37], stride=[2440, 61, 1])
    right = g.input(b[:, :, 5:].reshape(-1), dim=[1, 37, 77], stride=[5440, 85, 1])
    check_every_plan(g, g.output(g.matmul(left, right), BF16), product(a[:, :, 3:40], b[:, :37, 5:82]))


@pytest.mark.parametrize("n", [264, 301])
def test_two_products_with_several_inputs_and_outputs(device, slow, rng, n):
    skip_unless_slow_on_emulator(device, slow)
    x, weights = small_integers(rng, (1, 37, 531), FP16), [small_integers(rng, (1, 531, n), FP16) for _ in range(2)]
    bias, residual = small_integers(rng, (1, 1, n), np.float32), small_integers(rng, (1, 37, n), FP16)
    g = device.graph()
    tokens = g.input(x)
    difference = g.bias(g.sub(*(g.matmul(tokens, g.input(w)) for w in weights)), g.input(bias))
    outputs = g.output(difference, np.float32), g.output(g.add(difference, g.input(residual, offset=1)), FP16)
    expected = product(x, weights[0]) - product(x, weights[1]) + bias
    for name, results in g.run_every_plan(*outputs, engine=SMALL):
        assert_equal(results[0], expected, name)
        assert_equal(results[1], expected + residual, name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_sizes_and_layouts(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(6):
        m, n, k = (int(size) * 8 ** int(rng.integers(2)) for size in np.exp(rng.uniform(0, [3.5, 5, 5.5])))
        m, n = rng.permutation([m, n]).tolist()
        a, b = (in_order(small_integers(rng, shape), rng.choice(["row", "column"])) for shape in ((1, m, k), (1, k, n)))
        g = device.graph()
        c = g.output(
            g.matmul(g.input(a), g.input(b)), like=in_order(np.empty((1, m, n), BF16), rng.choice(["row", "column"]))
        )
        check_every_plan(g, c, product(a, b))
