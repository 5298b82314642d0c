"""How graphs are cut into steps, and what those may cost in memory."""

import re

import numpy as np
import pytest
import references as ref
from number_formats import BF16, F32, epsilon, rounded, widen

import treadle

INFERENCE = treadle.norm_forward_phase.INFERENCE


def steps_of(graph):
    """The names of the nodes in each step."""
    return [re.findall(r"'(.*?)'", line) for line in graph.explain().splitlines() if line.startswith("step")]


def check_intermediate_bytes(device, graph, expected):
    """A GPU engine may add scratch of its own, so only the CPU's workspace is just the intermediates."""
    assert graph.get_workspace_size() >= expected if device.is_gpu else graph.get_workspace_size() == expected


def test_a_matmul_takes_its_pointwise_tail_along(device, rng):
    a, b, bias = (rng.standard_normal(shape, F32) for shape in ((2, 9, 5), (1, 5, 7), (1, 1, 7)))
    g = device.graph()
    y = g.gelu(g.bias(g.matmul(g.input(a), g.input(b), name="mm"), g.input(bias), name="bias"), name="gelu")
    result = g.run(g.output(y, F32))
    np.testing.assert_allclose(result, ref.POINTWISE["gelu"](widen(a) @ b + bias), atol=1e-5)
    assert steps_of(g) == [["mm", "bias", "gelu"]]
    check_intermediate_bytes(device, g, 0)


def test_a_norm_after_a_matmul_stays_whole_and_reads_the_narrow_type(device, rng):
    a, b = rng.integers(-3, 4, (1, 64, 8)).astype(F32), rng.integers(-3, 4, (1, 8, 256)).astype(F32)
    gain = rng.standard_normal((1, 1, 256), F32)
    g = device.graph()
    hidden = g.matmul(g.input(a), g.input(b), name="mm").set_data_type(BF16)
    y = g.swish(g.rmsnorm(INFERENCE, hidden, g.input(gain), epsilon=0.25, name="norm")[0], name="silu")
    result = g.run(g.output(y, F32))
    np.testing.assert_allclose(
        result, ref.POINTWISE["swish"](ref.norm(widen(a) @ b, gain, 0, [2], 0.25, False)[0]), atol=1e-5
    )
    assert steps_of(g) == [["mm"], ["norm", "silu"]]
    check_intermediate_bytes(device, g, 64 * 256 * BF16.itemsize)


def test_views_cost_no_step(device, rng):
    x = rng.standard_normal((4, 6, 10), F32)
    g = device.graph()
    y = g.slice(g.transpose(g.neg(g.input(x)), [1, 0, 2]), [slice(1, None, 2), slice(None), slice(2, 8)])
    y = g.abs(g.reshape(y, reshape_mode=treadle.reshape_mode.LOGICAL).set_dim([3, 4, 2, 3]))
    np.testing.assert_array_equal(
        g.run(g.output(y, F32)), np.abs(x.transpose(1, 0, 2)[1::2, :, 2:8].reshape(3, 4, 2, 3))
    )
    assert len(steps_of(g)) == 1


def test_a_result_that_is_only_viewed_is_made_in_the_output(device, rng):
    a, b = rng.standard_normal((1, 6, 5), F32), rng.standard_normal((1, 5, 4), F32)
    g = device.graph()
    y = g.transpose(g.matmul(g.input(a), g.input(b)), [0, 2, 1])
    np.testing.assert_allclose(g.run(g.output(y, F32)), (widen(a) @ b).swapaxes(1, 2), atol=1e-5)
    assert len(steps_of(g)) == 1
    check_intermediate_bytes(device, g, 0)


def test_a_convolution_takes_its_pointwise_tail_along(device, rng):
    def channels_last(n, c, h, w):
        return rng.standard_normal((n, h, w, c), F32).transpose(0, 3, 1, 2)

    x, w, bias, residual = (channels_last(*shape) for shape in ((2, 8, 5, 6), (4, 8, 1, 1), (1, 4, 1, 1), (2, 4, 5, 6)))
    g = device.graph()
    y = g.output(g.bias(g.conv_fprop(g.input(x), g.input(w), [0, 0], [1, 1], [1, 1]), g.input(bias)), F32)
    results = g.run(y, g.output(g.relu(g.add(y, g.input(residual))), F32))
    exact = np.einsum("nchw,kc->nkhw", widen(x), w[..., 0, 0]) + bias
    np.testing.assert_allclose(results, [exact, np.maximum(exact + residual, 0)], atol=1e-5)
    assert len(steps_of(g)) == 1
    check_intermediate_bytes(device, g, 0)


def test_a_chain_reuses_its_workspace(device, rng):
    x, shift = rng.standard_normal((1, 16, 16), F32), np.roll(np.eye(16, dtype=F32), 1, 1)[None]
    g = device.graph()
    y, w = g.input(x), g.input(shift)
    for _ in range(12):
        y = g.matmul(y, w)
    np.testing.assert_allclose(g.run(g.output(y, F32)), np.roll(x, 12, 2), rtol=1e-6)
    check_intermediate_bytes(device, g, 2 * x.nbytes)


def test_an_output_that_overwrites_its_input_is_not_computed_twice(device, rng):
    x, residual, w = (rng.standard_normal((1, 8, 8), F32) for _ in range(3))
    g = device.graph()
    old = g.input(residual)
    total = g.output(g.add(g.input(x), old), F32, in_place_of=old)
    y = g.output(g.add(g.matmul(total, g.input(w)), total), F32)
    y, flipped = g.run(y, g.output(g.transpose(g.neg(total), [0, 2, 1]), like=x))
    np.testing.assert_allclose(y, (widen(x) + residual) @ w + x + residual, atol=1e-5)
    np.testing.assert_array_equal(flipped, -(x + residual).swapaxes(1, 2))


def test_more_operands_than_one_kernel_takes(device, rng):
    arrays = rng.integers(-9, 9, (70, 5, 3)).astype(F32)
    g = device.graph()
    terms = [g.input(array) for array in arrays]
    while len(terms) > 1:
        terms = [*terms[2:], g.add(terms[0], terms[1])]
    np.testing.assert_array_equal(g.run(g.output(terms[0], F32)), arrays.sum(0))


@pytest.mark.devices("cpu", "cuda")
def test_more_live_values_than_one_kernel_can_hand_on(device, rng):
    x = rng.integers(-9, 9, (1, 4, 4)).astype(F32)
    g = device.graph()
    values = [g.matmul(g.input(x), g.input(np.eye(4, dtype=F32)[None]))]
    for _ in range(40):
        values.append(g.add(values[-1], values[0]))
    y = g.concatenate([g.transpose(value, [0, 2, 1]) for value in values], 0)
    np.testing.assert_array_equal(g.run(g.output(y, F32)), np.arange(1, 42)[:, None, None] * x.swapaxes(1, 2))


@pytest.mark.devices("cpu", "cuda")
def test_ten_thousand_nodes(device):
    g = device.graph()
    y = one = g.input(np.ones((3, 2), F32))
    for _ in range(10000):
        y = g.add(y, one)
    np.testing.assert_array_equal(g.run(g.output(y, F32)), np.full((3, 2), 10001))


def test_a_transformer_block_is_one_graph(device, rng):
    batch, length, heads, depth, inner = 2, 40, 2, 64, 96
    width = heads * depth

    def weights(*shape):
        return (rng.standard_normal(shape) / np.sqrt(shape[1])).astype(BF16)

    x, gain = rng.standard_normal((batch, length, width)).astype(BF16), weights(1, 1, width)
    qkv, out, up, gate, down = (
        weights(1, *shape)
        for shape in ((width, 3 * width), (width, width), (width, inner), (width, inner), (inner, width))
    )
    angles = np.tile(np.arange(length, dtype=F32)[:, None, None, None] / np.arange(1, depth // 2 + 1, dtype=F32), 2)

    g = device.graph(io_data_type=BF16, intermediate_data_type=BF16)

    def reshape(tensor, *dim):
        return g.reshape(tensor, reshape_mode=treadle.reshape_mode.LOGICAL).set_dim(dim)

    def normalize(tensor):
        return g.rmsnorm(INFERENCE, tensor, g.input(gain), epsilon=2.0**-16)[0]

    stream = g.input(x)
    packed = g.transpose(
        reshape(g.matmul(normalize(stream), g.input(qkv)), batch, length, 3 * heads, depth), [0, 2, 1, 3]
    )
    q, k, v = (g.slice(packed, [slice(None), slice(part * heads, (part + 1) * heads)]) for part in range(3))
    q, k = (g.rope(tensor, g.input(angles)) for tensor in (q, k))
    mixed, _ = g.sdpa(q, k, v, generate_stats=False, attn_scale=0.125, use_causal_mask=True)
    stream = g.add(stream, g.matmul(reshape(g.transpose(mixed, [0, 2, 1, 3]), *x.shape), g.input(out)))
    hidden = normalize(stream)
    hidden = g.mul(g.swish(g.matmul(hidden, g.input(gate))), g.matmul(hidden, g.input(up)))
    result = g.run(g.output(g.add(stream, g.matmul(hidden, g.input(down)))))

    def block(keep):
        def normal(values):
            return keep(ref.norm(values, widen(gain), 0, [2], 2.0**-16, False)[0])

        q, k, v = np.split(keep(normal(widen(x)) @ widen(qkv)).reshape(batch, length, -1, depth).swapaxes(1, 2), 3, 1)
        mixed = keep(ref.attention(keep(ref.rope(q, angles, 1)), keep(ref.rope(k, angles, 1)), v, 0.125, True))
        stream = keep(widen(x) + keep(mixed.swapaxes(1, 2).reshape(x.shape) @ widen(out)))
        hidden = keep(
            keep(ref.POINTWISE["swish"](keep(normal(stream) @ widen(gate)))) * keep(normal(stream) @ widen(up))
        )
        return keep(stream + keep(hidden @ widen(down)))

    exact, plain = block(lambda values: values), block(lambda values: rounded(values, BF16))
    assert np.abs(widen(result) - exact).max() <= 2 * np.abs(plain - exact).max() + epsilon(BF16)


@pytest.mark.devices("cpu")
def test_many_nodes_that_clear_their_sums_do_not_copy_each_other(device, rng):
    """There are more of them than one step can clear."""
    arrays = [rng.standard_normal(shape).astype(np.float32) for shape in [(2, 2, 9, 8)] * 4 + [(1, 1, 9, 9)]]
    g, gradients = device.graph(), []
    for _ in range(40):
        q, k, v, d_o, bias = map(g.input, arrays)
        o, stats = g.sdpa(q, k, v, bias=bias, generate_stats=True)
        d_bias = g.tensor([1, 1, 9, 9], data_type=treadle.data_type.FLOAT)
        g.sdpa_backward(q, k, v, o, d_o, stats, bias=bias, dBias=d_bias)
        gradients.append(g.output(d_bias, np.float32))
    first, *others = g.run(*gradients)
    assert first.any() and all(np.array_equal(first, other) for other in others)
