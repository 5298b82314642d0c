"""Grouped products, and the layer that is made of them."""

import numpy as np
import pytest
from products import (
    BF16,
    E4M3,
    HOPPER,
    assert_equal,
    column_major,
    exact,
    in_order,
    normal,
    plain_layer,
    product,
    relative_error,
    runs,
    skip_unless_slow_on_emulator,
    small_integers,
    without_emulator,
)

import treadle
from treadle import moe_grouped_matmul_mode as Mode

GROUP_SIZES = [[40, 24, 56], [0, 37, 0, 0, 8, 1, 0], [0, 0, 0], [300, 0, 129, 64], [3, 0, 5] * 14]


def offsets_of(sizes, dtype=np.int32, with_end=True):
    bounds = np.cumsum([0, *sizes], dtype=dtype)
    return bounds[: None if with_end else -1].reshape(-1, 1, 1)


def grouped_product(tokens, weights, sizes):
    """Rows in no group are NaN."""
    result = np.full((tokens.shape[1], weights.shape[2]), np.nan)
    bounds = np.cumsum([0, *sizes])
    for group in range(len(sizes)):
        rows = slice(bounds[group], bounds[group + 1])
        result[rows] = product(tokens[0, rows], weights[group % len(weights)])
    return result[None]


def index_input(graph, values):
    return graph.input(np.asarray(values, np.int32).reshape(1, -1, 1))


@pytest.mark.parametrize("sizes", GROUP_SIZES)
def test_rows_beyond_the_last_group_are_left_alone(device, slow, rng, sizes):
    tokens = small_integers(rng, (1, sum(sizes) + 136, 128))
    tokens[0, sum(sizes) :] = np.nan
    weights = column_major(small_integers(rng, (len(sizes), 128, 136)))
    g = device.graph()
    out = g.moe_grouped_matmul(g.input(tokens), g.input(weights), g.input(offsets_of(sizes)))
    for name, result in runs(device, slow, g, g.output(out, BF16)):
        assert_equal(result, grouped_product(tokens, weights, sizes), name)
        assert np.all(result[0, sum(sizes) :].view(np.uint16) == 0xFFFF), name


@pytest.mark.parametrize("offset", [0, 1])
def test_weights_as_a_pointer_for_each_expert(device, rng, offset):
    sizes = [40, 24, 56]
    tokens, weights = small_integers(rng, (1, 120, 128)), column_major(small_integers(rng, (3, 128, 136)))
    weights[1] = 0
    g = device.graph()
    stacked = g.stack_pointers(g.pointers_to([weights[0], None, weights[2]], offset))
    stacked.set_dim(weights.shape).set_stride([128 * 136, 1, 128]).set_data_type(BF16)
    out = g.moe_grouped_matmul(g.input(tokens), stacked, g.input(offsets_of(sizes)))
    assert_equal(g.run(g.output(out, BF16), engine=HOPPER), grouped_product(tokens, weights, sizes))


def test_tiled_scales_as_a_pointer_for_each_expert(device, rng):
    scales = small_integers(rng, (2, 256, 8), E4M3)
    tiles = scales.reshape(2, 2, 4, 32, 2, 4).transpose(0, 1, 4, 3, 2, 5).reshape(2, -1)
    g = device.graph()
    stacked = g.stack_pointers(g.pointers_to(tiles)).set_dim(scales.shape).set_stride([2048, 8, 1])
    stacked.set_data_type(E4M3).set_reordering_type(treadle.tensor_reordering.F8_128x4)
    assert_equal(g.run(g.output(g.identity(stacked), np.float32)), scales)


def test_column_major_tokens_in_groups_that_start_anywhere(device, slow, rng):
    sizes = [3, 0, 50, 11]
    tokens, weights = column_major(small_integers(rng, (1, 64, 128))), column_major(small_integers(rng, (4, 128, 136)))
    g = device.graph()
    out = g.moe_grouped_matmul(g.input(tokens), g.input(weights), g.input(offsets_of(sizes)))
    for name, result in runs(device, slow, g, g.output(out, BF16)):
        assert_equal(result, grouped_product(tokens, weights, sizes), name)


@pytest.mark.parametrize("dtype, order", [(BF16, "row"), (E4M3, "column"), (np.float32, "column")])
def test_groups_cycle_through_the_experts_and_have_an_epilogue(device, slow, rng, dtype, order):
    skip_unless_slow_on_emulator(device, slow)
    sizes = [70, 0, 131, 9, 17, 40]
    tokens, weights = small_integers(rng, (1, 267, 96), dtype), in_order(small_integers(rng, (3, 96, 80), dtype), order)
    scale = small_integers(rng, (1, 267, 1), np.float32)
    g = device.graph()
    out = g.moe_grouped_matmul(g.input(tokens), g.input(weights), g.input(offsets_of(sizes, np.int64, with_end=False)))
    out = g.output(g.relu(g.mul(out, g.input(scale))), np.float32)
    amax = g.output(g.reduction(out, mode=treadle.reduction_mode.AMAX), np.float32, dim=[1, 1, 1])
    expected = np.maximum(grouped_product(tokens, weights, sizes) * scale, 0)
    result, largest = g.run(out, amax, engine=HOPPER)
    assert_equal(result, expected)
    assert largest.item() == expected.max()


def test_gather_reads_zeros_for_an_index_out_of_range(device, slow, rng):
    skip_unless_slow_on_emulator(device, slow)
    sizes = [150, 0, 61]
    tokens, weights = small_integers(rng, (1, 50, 200)), column_major(small_integers(rng, (3, 200, 264)))
    index = rng.integers(0, 50, 211)
    routed = tokens[:, index]
    index[[3, 200]], routed[0, [3, 200]] = [-1, 50], 0
    g = device.graph()
    offsets = g.input(offsets_of(sizes, with_end=False))
    out = g.moe_grouped_matmul(g.input(tokens), g.input(weights), offsets, index_input(g, index), mode=Mode.GATHER)
    for name, result in runs(device, slow, g, g.output(out, BF16)):
        assert_equal(result, grouped_product(routed, weights, sizes), name)


@pytest.mark.slow
@pytest.mark.devices("emulated", "cuda")
def test_groups_of_odd_and_even_numbers_of_tiles(device, rng):
    """Enough of them that work is drawn from the counter."""
    sizes = [385, 256, 0, 129, 640, 70] * (1 if device.name == "emulated" else 20)
    tokens, weights = small_integers(rng, (1, 90, 264)), column_major(small_integers(rng, (6, 264, 584)))
    index = rng.integers(0, 90, sum(sizes))
    g = device.graph()
    inputs = g.input(tokens), g.input(weights), g.input(offsets_of(sizes)), index_input(g, index)
    out = g.output(g.moe_grouped_matmul(*inputs, mode=Mode.GATHER), BF16)
    expected = grouped_product(tokens[:, index], weights, sizes)
    for name, result in g.run_every_plan(out, engine="cluster"):
        assert_equal(result, expected, name)


@pytest.mark.slow
@pytest.mark.devices("emulated", "cuda")
def test_tokens_too_large_for_the_cache_are_gathered_in_slabs(device, rng):
    tokens, weights = small_integers(rng, (1, 4100, 1048)), column_major(small_integers(rng, (1, 1048, 8)))
    index = rng.integers(0, 4100, 4200)
    g = device.graph()
    inputs = (
        g.input(tokens, offset=1),
        g.input(weights),
        g.input(offsets_of([4200], with_end=False)),
        index_input(g, index),
    )
    out = g.output(g.moe_grouped_matmul(*inputs, mode=Mode.GATHER), BF16)
    assert_equal(next(g.run_every_plan(out, engine=HOPPER))[1], product(tokens[:, index], weights))


@pytest.mark.parametrize("mode", [Mode.SCATTER, Mode.COMBINE])
def test_scatter_and_combine(device, slow, rng, mode):
    skip_unless_slow_on_emulator(device, slow)
    sizes, count, top = [100, 0, 71], 60, 3
    tokens, weights = small_integers(rng, (1, count * top, 40)), column_major(small_integers(rng, (3, 40, 72)))
    slots, scores = rng.permutation(count * top), small_integers(rng, (1, count, top), np.float32)
    expected = np.empty((1, count * top, 72))
    expected[0, slots] = grouped_product(tokens, weights, sizes)[0]
    token_index = slots // top
    expected[0, slots[5]], token_index[5] = np.nan, count  # A row that names no slot is dropped.

    g = device.graph()
    inputs = [
        g.input(tokens),
        g.input(weights),
        g.input(offsets_of(sizes)),
        index_input(g, token_index),
        index_input(g, slots % top),
    ]
    if mode == Mode.SCATTER:
        residual = small_integers(rng, expected.shape)
        out = g.add(g.moe_grouped_matmul(*inputs, mode=mode, top_k=top), g.input(residual))
        expected += exact(residual)
    else:
        out = g.moe_grouped_matmul(*inputs, mode=mode, top_k=top, top_k_scores=g.input(scores))
        expected = np.nansum(expected.reshape(1, count, top, 72) * scores[..., None], axis=2)
    for name, result in runs(device, slow, g, g.output(out, BF16)):
        assert_equal(result, expected, name)


@pytest.mark.parametrize("sizes, experts", [*((sizes, len(sizes)) for sizes in GROUP_SIZES[:4]), ([9, 70, 0, 31], 2)])
def test_weight_gradient(device, slow, rng, sizes, experts):
    if experts != len(sizes):
        skip_unless_slow_on_emulator(device, slow)
    tokens, gradient = (small_integers(rng, (1, sum(sizes) + 136, width)) for width in (136, 72))
    tokens[0, sum(sizes) :] = gradient[0, sum(sizes) :] = np.nan
    bounds = offsets_of(sizes)
    expected = np.zeros((experts, 136, 72))
    for group, (begin, end) in enumerate(zip(bounds.flat[:-1], bounds.flat[1:], strict=True)):
        expected[group % experts] += product(tokens[0, begin:end].T, gradient[0, begin:end])
    g = device.graph()
    out = g.moe_grouped_matmul_bwd(g.input(gradient), g.input(tokens), g.input(bounds))
    for name, result in runs(device, slow, g, g.output(out, BF16, dim=expected.shape)):
        assert_equal(result, expected, name)
    assert out.get_stride() == [136 * 72, 1, 136]


def test_offsets_out_of_order_or_range_touch_nothing_outside(device, rng):
    tokens, weights = small_integers(rng, (1, 50, 128)), column_major(small_integers(rng, (3, 128, 136)))
    offsets = np.array([-7, 20, 2**31 - 1, -(2**31)], np.int32).reshape(4, 1, 1)
    g = device.graph()
    out = g.moe_grouped_matmul(g.input(tokens), g.input(weights), g.input(offsets))
    assert_equal(g.run(g.output(out, BF16)), grouped_product(tokens, weights, [20, 30, 0]))


@pytest.mark.devices("cuda")
def test_more_than_two_to_the_31_elements(device):
    torch = pytest.importorskip("torch")
    rows, experts = 524416, 8
    tokens = torch.randint(-2, 3, (1, rows, 4096), dtype=torch.bfloat16, device="cuda")
    weights = torch.randint(-2, 3, (experts, 128, 4096), dtype=torch.bfloat16, device="cuda").mT
    offsets = torch.arange(0, rows, rows // experts, dtype=torch.int32, device="cuda").view(-1, 1, 1)
    with treadle.Graph(handle=device.handle) as graph:
        out = graph.moe_grouped_matmul(tokens, weights, offsets).set_output(True)
    graph.set_io_tuples([tokens, weights, offsets], [out])
    result = graph(tokens, weights, offsets)
    torch.cuda.synchronize()
    assert torch.equal(result[0, -128:], (tokens[0, -128:].double() @ weights[-1].double()).bfloat16())


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "offsets, settings, message",
    [
        (5, {}, "has 5 offsets, but .* has 3 experts"),
        (3, {"mode": Mode.GATHER}, "GATHER needs the input TokenIndex"),
    ],
)
def test_an_invalid_grouped_product_is_named(device, offsets, settings, message):
    g = device.graph()
    inputs = np.ones((1, 8, 16), BF16), np.ones((3, 16, 8), BF16), np.zeros((offsets, 1, 1), np.int32)
    with pytest.raises(Exception, match=f"experts.*{message}"):
        g.run(g.output(g.moe_grouped_matmul(*map(g.input, inputs), name="experts", **settings), BF16))


@pytest.mark.parametrize(
    "dtype, tokens, top, experts, d, n, allowed",
    [(BF16, 150, 2, 5, 136, 72, 6e-3), (BF16, 1100, 4, 70, 64, 40, 6e-3), (np.float32, 33, 1, 4, 21, 19, 1e-6)],
)
def test_the_layer_and_its_gradients(device, slow, rng, dtype, tokens, top, experts, d, n, allowed):
    skip_unless_slow_on_emulator(device, slow)
    ids = rng.integers(1, experts, (tokens, top))  # Expert 0 gets nothing.
    ids[3, 0], ids[4] = -1, experts
    x, dy, weights = (
        normal(rng, (tokens, d), dtype),
        normal(rng, (tokens, d), dtype),
        rng.random((tokens, top), np.float32),
    )
    inputs = (
        x,
        normal(rng, (experts, 2 * n, d), dtype, d**-0.5),
        normal(rng, (experts, d, n), dtype, n**-0.5),
        ids,
        weights,
    )
    expected = plain_layer(*inputs, dy)

    g = device.graph()
    inference = g.run(g.output(g.moe_mlp(*map(g.input, inputs))[0], dtype))
    g = device.graph()
    y, saved = g.moe_mlp(*map(g.input, inputs), is_training=True)
    y, saved = g.run(g.output(y, dtype), g.output(saved))
    assert relative_error(inference, expected[0]) < allowed

    g = device.graph()
    gradients = g.moe_mlp_backward(g.input(dy), *map(g.input, inputs), g.input(saved))
    outputs = [g.output(tensor, like.dtype) for tensor, like in zip(gradients, (*inputs[:3], weights), strict=True)]
    results = g.run(*outputs)
    for name, result, reference in zip(
        ["y", "dx", "dw_up", "dw_down", "dweights"], [y, *results], expected, strict=True
    ):
        assert relative_error(result, reference) < allowed, name
    assert not results[1][0].any() and not results[2][0].any()
    for again, result in zip(g.run(*outputs), results, strict=True):
        assert_equal(again, result)


@without_emulator
def test_a_layer_with_no_tokens_has_zero_weight_gradients(device):
    x, ids = np.empty((0, 16), BF16), np.empty((0, 2), np.int32)
    inputs = x, x, np.ones((3, 16, 16), BF16), np.ones((3, 16, 8), BF16), ids, ids.astype(BF16), np.empty((0, 24), BF16)
    g = device.graph()
    dx, dw_up, dw_down, _ = g.run(*(g.output(tensor, BF16) for tensor in g.moe_mlp_backward(*map(g.input, inputs))))
    assert dx.shape == (0, 16) and not dw_up.any() and not dw_down.any()


@pytest.mark.parametrize("pitch", [64, 67])
def test_a_gather_of_one_row(device, slow, rng, pitch):
    x, w = small_integers(rng, (1, 5, pitch))[..., :64], column_major(small_integers(rng, (2, 64, 8)))
    g = device.graph()
    routing = g.input(offsets_of([1, 0])), g.input(np.int32([[[3]]]))
    out = g.output(g.moe_grouped_matmul(g.input(x), g.input(w), *routing, mode=Mode.GATHER), np.float32)
    for name, result in runs(device, slow, g, out):
        assert_equal(result, product(x[:, 3:4], w[:1]), name)
