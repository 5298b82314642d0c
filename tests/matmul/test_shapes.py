"""Plain products: sizes around the tiles, layouts, batches and per-batch extents."""

import numpy as np
import pytest
from products import (
    BF16,
    FP16,
    GENERIC,
    HOPPER,
    as_if_large,
    assert_equal,
    assert_rounded,
    column_major,
    in_order,
    normal,
    on_gpu,
    product,
    runs,
    skip_unless_slow_on_emulator,
    small_integers,
    without_emulator,
)

import treadle


def multiply(device, a, b, dtype=BF16, **output):
    g = device.graph()
    return g, g.output(g.matmul(g.input(a), g.input(b)), dtype, **output)


@pytest.mark.parametrize(
    "m, n, k", [(1, 1, 1), (1, 200, 72), (130, 1, 65), (127, 129, 63), (64, 64, 64), (513, 776, 136), (9, 70, 4100)]
)
def test_sizes_around_the_tiles(device, slow, rng, m, n, k):
    a, b = small_integers(rng, (1, m, k)), column_major(small_integers(rng, (1, k, n)))
    g, c = multiply(device, a, b)
    for name, result in runs(device, slow, g, c):
        assert_equal(result, product(a, b), name)


@pytest.mark.parametrize("c_order", ["row", "column"])
@pytest.mark.parametrize("b_order", ["row", "column"])
@pytest.mark.parametrize("a_order", ["row", "column"])
def test_every_operand_order(device, slow, rng, a_order, b_order, c_order):
    if (a_order, b_order, c_order) != ("column", "row", "row"):
        skip_unless_slow_on_emulator(device, slow)
    a, b = in_order(normal(rng, (2, 264, 136)), a_order), in_order(normal(rng, (2, 136, 328)), b_order)
    g, c = multiply(device, a, b, like=in_order(np.empty((2, 264, 328), BF16), c_order))
    for name, result in runs(device, slow, g, c):
        assert_rounded(result, product(a, b), label=name)


@pytest.mark.parametrize(
    "a_batch, b_batch",
    [((), ()), ((3,), (1,)), ((1,), (3,)), ((2, 1), (1, 3)), ((2, 3), ()), ((2, 1, 2, 1, 2), (1, 2, 2, 3, 1))],
)
def test_batches_broadcast(device, rng, a_batch, b_batch):
    a, b = small_integers(rng, (*a_batch, 20, 24)), column_major(small_integers(rng, (*b_batch, 24, 40)))
    for narrowed in (as_if_large, lambda g: g):
        g, c = multiply(device, a, b)
        assert_equal(narrowed(g).run(c), product(a, b))


def test_heads_that_lie_between_the_rows(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    q, k = (small_integers(rng, (2, 72, 3, 32)).transpose(0, 2, 1, 3) for _ in range(2))
    g, c = multiply(device, q, k.swapaxes(2, 3), like=np.empty((2, 72, 3, 72), BF16).transpose(0, 2, 1, 3))
    assert_equal(as_if_large(g).run(c, engine=HOPPER), product(q, k.swapaxes(2, 3)))


@pytest.mark.parametrize("offset", [0, 1, 3])
def test_gaps_steps_and_odd_addresses_stay_on_tensor_cores(device, rng, offset):
    a = small_integers(rng, (1, 70, 300))[:, :, :270:3]
    b = column_major(small_integers(rng, (1, 104, 50)))[:, :90]
    g = device.graph()
    c = g.matmul(g.input(a, offset=offset), g.input(b, offset=offset))
    g.output(c, like=np.empty((1, 70, 56), BF16)[:, :, :50], offset=offset)
    for name, result in runs(device, False, g, c) if device.name == "emulated" else g.run_every_plan(c, engine=HOPPER):
        assert_equal(result, product(a, b), name)


def test_a_factor_with_stride_zero(device, rng):
    a = np.broadcast_to(small_integers(rng, (1, 1, 48)), (1, 33, 48))
    b = np.broadcast_to(small_integers(rng, (1, 1, 40)), (1, 48, 40))
    g, c = multiply(device, a, column_major(b) if device.name == "emulated" else b)
    assert_equal(g.run(c), product(a, b))


def test_an_empty_sum_is_zero_and_still_has_its_epilogue(device, rng):
    bias = normal(rng, (1, 1, 7), np.float32)
    g = device.graph()
    c = g.bias(g.matmul(g.input(np.empty((2, 5, 0), BF16)), g.input(np.empty((2, 0, 7), BF16))), g.input(bias))
    assert_equal(g.run(g.output(c, np.float32)), np.broadcast_to(bias, (2, 5, 7)))


@pytest.mark.parametrize("batch, m, n", [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_an_empty_result(device, batch, m, n):
    g, c = multiply(device, np.ones((batch, m, 8), BF16), np.ones((batch, 8, n), BF16))
    assert g.run(c).shape == (batch, m, n)


@without_emulator
def test_per_batch_extents(device, rng):
    a, b = small_integers(rng, (3, 40, 72), FP16), small_integers(rng, (3, 72, 24), FP16)
    m, n, k = (np.array(extents, np.int32).reshape(3, 1, 1) for extents in ([40, 7, 0], [3, 24, 9], [72, 5, 0]))
    expected = np.full((3, 40, 24), -2.5)
    for i, (rows, columns, depth) in enumerate(zip(m.flat, n.flat, k.flat, strict=True)):
        expected[i, :rows, :columns] = product(a[i, :rows, :depth], b[i, :depth, :columns])
        a[i, rows:] = a[i, :, depth:] = b[i, depth:] = b[i, :, columns:] = np.nan
    g = device.graph()
    extents = {"m_override": g.input(m), "n_override": g.input(n), "k_override": g.input(k)}
    c = g.matmul(g.input(a), g.input(b), padding=-2.5, **extents)
    assert_equal(g.run(g.output(c, FP16)), expected)


@on_gpu
def test_a_long_sum_is_split_and_repeatable(device, rng):
    a, b = normal(rng, (1, 24, 16384)), column_major(normal(rng, (1, 16384, 40)))
    g, c = multiply(device, a, b)
    first = as_if_large(g).run(c, engine="split")
    assert_rounded(first, product(a, b), noise=3e-5)
    assert_equal(g.run(c), first)


@on_gpu
def test_the_generic_kernel_on_several_tiles(device, rng):
    a, b = small_integers(rng, (2, 150, 37)), small_integers(rng, (1, 37, 200))
    g, c = multiply(device, a, b)
    for name, result in g.run_every_plan(c, engine=GENERIC):
        assert_equal(result, product(a, b), name)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("seed", range(6))
def test_random_sizes_over_many_waves(device, seed):
    rng = np.random.default_rng(seed)
    m, n, k = (int(size) * 8 ** (seed % 2) for size in rng.integers(1, 3000 // 8 ** (seed % 2), 3))
    a, b = small_integers(rng, (1, m, k)), column_major(small_integers(rng, (1, k, n)))
    g, c = multiply(device, a, b)
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(BF16).view(np.int16)
    for name, result in g.run_every_plan(c):
        assert np.array_equal(result.view(np.int16), expected), name


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "a_dims, b_dims, message",
    [
        ((1, 4, 8), (1, 9, 4), r"'left'.* has 8 columns but .*'right'.* has 9 rows"),
        ((2, 4, 8), (3, 8, 4), r"batch dims of .*'left'.*'right'.* must be equal or 1"),
        ((8,), (8, 4), "'left'"),
    ],
)
def test_sizes_that_do_not_fit_are_named(device, a_dims, b_dims, message):
    g = device.graph()
    c = g.matmul(g.input(np.ones(a_dims, BF16), "left"), g.input(np.ones(b_dims, BF16), "right"), name="projection")
    with pytest.raises((RuntimeError, treadle.cudnnGraphNotSupportedError), match=f"projection.*{message}"):
        g.run(g.output(c, BF16))


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("b_order", ["row", "column"])
def test_a_thousand_sizes_need_at_most_twelve_kernels(rng, b_order):
    before, types = treadle.cache_info(), treadle.data_type
    for m, n, k in np.exp(rng.uniform(0, np.log(16384), (1000, 3))).astype(int).tolist():
        g = treadle.pygraph("", types.BFLOAT16, types.FLOAT, types.FLOAT, sm_version=90)
        b = g.tensor([1, k, n], [k * n, n, 1] if b_order == "row" else [k * n, 1, k])
        g.gelu_approx_tanh(g.bias(g.matmul(g.tensor([1, m, k]), b), g.tensor([1, 1, n]))).set_output(True)
        g.build([treadle.heur_mode.A])
    assert sum(treadle.cache_info()[count] - before[count] for count in ("compiled", "read_from_disk")) <= 12
