"""Odd things that programs written for the original do."""

import numpy as np
import pytest

import treadle

SHAPE = (2, 3, 5, 8)


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


@pytest.fixture
def qkv(rng):
    return rng.standard_normal((3, *SHAPE), np.float32) / 2


def test_behavior_notes_need_a_built_plan(device):
    graph = device.graph()
    y = graph.output(graph.neg(graph.input(np.ones(4, np.float32))))
    graph.create_execution_plans()
    with pytest.raises(RuntimeError, match="no plan is built"):
        graph.get_behavior_notes()
    with pytest.raises(RuntimeError, match="no plan 99"):
        graph.build_plan_at_index(99)
    graph.run(y)
    assert graph.get_behavior_notes() == graph.get_behavior_notes_for_plan_at_index(0)


def test_a_dropout_scale_for_each_score(device, rng, qkv):
    q, k, v = qkv
    mask, scale = rng.random((2, *SHAPE[:3], 5), np.float32)
    graph = device.graph(io_data_type=np.float32)
    o, _ = graph.sdpa(*map(graph.input, qkv), generate_stats=False, dropout=(graph.input(mask), graph.input(scale)))
    np.testing.assert_allclose(graph.run(o), (softmax(q @ k.swapaxes(2, 3)) * mask * scale) @ v, atol=1e-5)


def test_the_bias_gradient_sums_over_its_own_axes(device, rng, qkv):
    q, k, v = qkv
    bias, d_o = rng.standard_normal((2, 1, 5, 5), np.float32), rng.standard_normal(SHAPE, np.float32)
    scores = q @ k.swapaxes(2, 3) + bias
    o, stats = softmax(scores) @ v, np.log(np.exp(scores).sum(3, keepdims=True))
    graph = device.graph(io_data_type=np.float32)
    d_bias = graph.output(graph.tensor([1, 3, 5, 5]))
    for gradient in graph.sdpa_backward(*map(graph.input, (*qkv, o, d_o, stats)), bias=graph.input(bias), dBias=d_bias):
        graph.output(gradient)
    d_scores = softmax(scores) * (d_o @ v.swapaxes(2, 3) - (d_o * o).sum(3, keepdims=True))
    np.testing.assert_allclose(graph.run(d_bias), d_scores.sum(0, keepdims=True), atol=1e-5)


def test_a_ragged_override_with_the_three_strides_of_its_buffer(rng):
    graph = treadle.pygraph("", np.float32, np.float32, np.float32, treadle.create_handle("cpu"))
    offsets, lengths = graph.tensor([2, 1, 1, 1], data_type=np.int32), graph.tensor([1, 1, 1, 1], data_type=np.int32)
    x = graph.tensor([1, 3, 4, 8], [96, 8, 24, 1], ragged_offset=offsets, uid=1)
    o, _ = graph.sdpa(x, x, x, generate_stats=False, use_padding_mask=True, seq_len_q=lengths, seq_len_kv=lengths)
    o.set_output(True).set_stride([96, 8, 24, 1]).set_ragged_offset(offsets).set_uid(2)
    graph.build([treadle.heur_mode.A])

    packed, result = rng.standard_normal((5, 3, 8), np.float32), np.empty((5, 3, 8), np.float32)
    pack = {x: packed, o: result, offsets: np.int32([0, 120]), lengths: np.int32([5])}
    graph.execute(pack, np.empty(1 << 16), None, [1, 2], [[1, 3, 5, 8]] * 2, [[24, 8, 1]] * 2)
    heads = packed.swapaxes(0, 1)
    np.testing.assert_allclose(result.swapaxes(0, 1), softmax(heads @ heads.swapaxes(1, 2)) @ heads, atol=1e-5)


def test_identity_with_two_inputs(device):
    graph = device.graph()
    x = graph.input(np.float32([1, 2]))
    node = treadle._compiled_module.Node("pointwise", "", None)  # Only C++ has a spelling for it.
    for port in ("IN_0", "IN_1"):
        node.tensor(port, x)
    node.enum("mode", treadle.pointwise_mode.IDENTITY, treadle.pointwise_mode)
    assert graph.run(*graph._add_node(node, [("OUT_0", 0)])).tolist() == [1, 2]


def test_an_untyped_epsilon_is_a_float_and_other_scalars_must_match_their_type():
    handle = treadle.create_handle("cpu")
    g = treadle.pygraph("", np.float16, np.float32, np.float32, handle)
    x, scale = g.tensor([1, 4]), g.tensor([1, 4])
    epsilon, factor = (g.tensor([1, 1], is_pass_by_value=True, name=name) for name in ("epsilon", "factor"))
    y = g.mul(g.rmsnorm(treadle.norm_forward_phase.INFERENCE, x, scale, epsilon=epsilon)[0], factor).set_output(True)
    g.build([treadle.heur_mode.A])
    ones, result = np.ones(4, np.float16), np.zeros(4, np.float16)
    pack = {x: ones, scale: ones, epsilon: np.full(1, 3, np.float32), y: result}
    g.execute(pack | {factor: np.full(1, 6, np.float16)}, 0, handle)
    assert result.tolist() == [3] * 4
    with pytest.raises(ValueError, match="'factor' is passed by value as one HALF, but its array has 4 bytes"):
        g.execute(pack | {factor: np.full(1, 6, np.float32)}, 0, handle)
