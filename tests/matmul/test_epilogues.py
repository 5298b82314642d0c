"""The work that is compiled into a product's kernel."""

import numpy as np
import pytest
from products import (
    BF16,
    E4M3,
    FP16,
    HOPPER,
    as_if_large,
    assert_equal,
    assert_rounded,
    column_major,
    exact,
    gelu,
    in_order,
    normal,
    product,
    runs,
    sigmoid,
    skip_unless_slow_on_emulator,
    small_integers,
)

from treadle import reduction_mode


def factors(rng, m, n, k=72, batch=1, make=normal):
    return make(rng, (batch, m, k)), column_major(make(rng, (batch, k, n)))


def assert_one_step(device, graph):
    assert not device.is_gpu or "step 2" not in graph.explain(), graph.explain()


@pytest.mark.parametrize("m, n", [(300, 392), (131, 77)])
def test_bias_gelu_and_residual(device, slow, rng, m, n):
    a, b = factors(rng, m, n, batch=2)
    bias, residual = normal(rng, (1, 1, n)), normal(rng, (2, m, n))
    g = device.graph()
    c = g.add(g.gelu_approx_tanh(g.bias(g.matmul(g.input(a), g.input(b)), g.input(bias))), g.input(residual))
    for name, result in runs(device, slow, g, g.output(c, BF16)):
        assert_rounded(result, gelu(product(a, b) + exact(bias)) + exact(residual), label=name)
    assert_one_step(device, g)


def test_the_result_may_overwrite_the_residual(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    a, b = factors(rng, 200, 264)
    residual = normal(rng, (1, 200, 264), np.float32)
    g = device.graph()
    before = g.input(residual)
    c = g.output(g.add(g.matmul(g.input(a), g.input(b)), before), like=residual, in_place_of=before)
    assert_rounded(as_if_large(g).run(c, engine=HOPPER), product(a, b) + residual)


@pytest.mark.parametrize("n", [208, 75])
def test_scales_of_every_shape_and_outputs_of_every_width(device, slow, rng, n):
    skip_unless_slow_on_emulator(device, slow)
    a, b = factors(rng, 150, n, k=16, batch=2, make=small_integers)
    shapes_and_types = [((1, 1, 1), np.float32), ((2, 150, 1), FP16), ((2, 1, n), np.float32), ((1, 1, n), E4M3)]
    terms = [small_integers(rng, shape, dtype) for shape, dtype in shapes_and_types]
    terms.append(small_integers(rng, (1, 150, n), np.int8))
    g = device.graph()
    c = g.mul(g.matmul(g.input(a), g.input(b)), g.scalar(0.5, rank=3))
    for term in terms:
        c = g.add(c, g.input(term))
    outputs = [g.output(g.identity(c), dtype) for dtype in (np.float32, BF16, E4M3)]
    for name, results in runs(device, slow, g, *outputs):
        for result in results:
            assert_equal(result, 0.5 * product(a, b) + sum(map(exact, terms)), name)
    assert_one_step(device, g)


def test_operands_with_no_fast_path_keep_the_product_on_tensor_cores(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    a, b = factors(rng, 90, 140, make=small_integers)
    crosswise, mask = column_major(small_integers(rng, (1, 90, 140))), rng.random((1, 90, 140)) < 0.5
    g = device.graph()
    c = g.matmul(g.input(a), g.input(b))
    c = g.binary_select(g.add(c, g.input(crosswise)), g.gen_index(c, 2), g.input(mask))
    wide, spaced = g.output(c, np.float64), g.output(g.neg(c), like=np.empty((1, 90, 280), FP16)[:, :, ::2])
    expected = np.where(mask, product(a, b) + exact(crosswise), np.arange(140))
    for name, results in runs(device, slow, g, wide, spaced, engine=HOPPER):
        assert_equal(results[0], expected, name)
        assert_equal(results[1], -expected, name)
    assert_one_step(device, g)


@pytest.mark.parametrize("shared, order", [("a", "column"), ("a", "row"), ("b", "column")])
def test_two_products_with_a_gate_share_a_kernel(device, slow, rng, shared, order):
    if (shared, order) != ("a", "column"):
        skip_unless_slow_on_emulator(device, slow)
    x = normal(rng, (1, 264, 80))
    gate, value = (in_order(normal(rng, (1, 80, 200), scale=0.2), order) for _ in range(2))
    g = device.graph()
    if shared == "a":
        common = g.input(x)
        products = [g.matmul(common, g.input(w)) for w in (gate, value)]
    else:
        common = g.input(x.swapaxes(1, 2))
        products = [g.matmul(g.input(w.swapaxes(1, 2)), common) for w in (gate, value)]
    expected = product(x, gate) * sigmoid(product(x, gate)) * product(x, value)
    for name, result in runs(device, slow, g, g.output(g.mul(g.swish(products[0]), products[1]), BF16)):
        assert_rounded(result, expected if shared == "a" else expected.swapaxes(1, 2), label=name)
    assert_one_step(device, g)


@pytest.mark.parametrize("order", ["row", "column"])
def test_amax_and_sums_along_each_axis(device, slow, rng, order):
    skip_unless_slow_on_emulator(device, slow)
    a, b = factors(rng, 137, 300, k=24, batch=2, make=small_integers)
    g = device.graph()
    c = g.output(
        g.add(g.matmul(g.input(a), g.input(b)), g.scalar(1, rank=3)),
        like=in_order(np.empty((2, 137, 300), np.float32), order),
    )
    reductions = [
        (reduction_mode.AMAX, [1, 1, 1]),
        (reduction_mode.ADD, [1, 1, 300]),
        (reduction_mode.MIN, [2, 137, 1]),
    ]
    outputs = [g.output(g.reduction(c, mode=mode), np.float32, dim=dim) for mode, dim in reductions]
    values = product(a, b) + 1
    expected = [
        values,
        np.abs(values).max(keepdims=True),
        values.sum((0, 1), keepdims=True),
        values.min(2, keepdims=True),
    ]
    for name, results in runs(device, slow, g, c, *outputs):
        for result, reference in zip(results, expected, strict=True):
            assert_equal(result, reference, name)
    assert_one_step(device, g)


@pytest.mark.slow
@pytest.mark.devices("emulated", "cuda")
@pytest.mark.parametrize("dtype", [E4M3, BF16, np.float32])
@pytest.mark.parametrize("n, offset", [(517, 0), (448, 1), (3, 2)])
def test_rows_of_the_result_start_anywhere(device, rng, dtype, n, offset):
    """Each block has several tiles, which are deep enough to store one while it sums the next."""
    a, b = factors(rng, 530 if device.name == "emulated" else 20000, n, k=264, make=small_integers)
    g = device.graph()
    c = g.output(g.mul(g.matmul(g.input(a), g.input(b)), g.scalar(0.25, rank=3)), dtype, offset=offset)
    expected = 0.25 * product(a, b)
    for name, result in g.run_every_plan(c, engine="128x"):
        assert_equal(result, expected, name)
