"""What the attention ops refuse, and what their plans cost."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from attention_graphs import check_backward, check_forward
from attention_problem import BF16, FP16, Problem
from attention_score_mods import SOFT_CAP

import treadle
from treadle import data_type

SHAPE = [2, 4, 64, 32]
LENGTHS = {"seq_len_q": ([2, 1, 1, 1], data_type.INT32), "seq_len_kv": ([2, 1, 1, 1], data_type.INT32)}


def hopper_graph():
    return treadle.pygraph("graph", data_type.BFLOAT16, data_type.FLOAT, data_type.FLOAT, sm_version=90)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"k": ([2, 3, 64, 32],)}, {}, "'k'.* has 3 heads, which must divide the 4"),
        ({"k": ([2, 4, 64, 16],)}, {}, "'k'.* has 16 on axis 3; it must have 32"),
        ({"v": ([2, 4, 60, 32],)}, {}, "'v'.* room for 60 keys.* over 64"),
        ({"v": ([1, 4, 64, 32],)}, {}, "'v'.* has 1 on axis 0; it must have 2"),
        ({"q": ([4, 64, 32],)}, {}, "'q'"),
        ({"q": (SHAPE, data_type.INT32)}, {}, "'q'.*INT32"),
        ({"bias": ([1, 4, 64, 63],)}, {}, "'bias'"),
        ({"bias": ([1, 1, 64, 64], data_type.BOOLEAN)}, {}, "'bias'.* is BOOLEAN"),
        (LENGTHS, {}, "padding mask is off"),
        ({}, {"use_padding_mask": True}, "needs seq_len_q and seq_len_kv"),
        (LENGTHS | {"seq_len_q": ([3, 1, 1, 1], data_type.INT32)}, {"use_padding_mask": True}, r"dims \[2, 1, 1, 1\]"),
        ({"paged_attention_k_table": ([2, 1, 1, 1], data_type.INT32)}, {}, "page table needs"),
        ({}, {"diagonal_band_left_bound": 0}, "left_bound is 0"),
        ({}, {"diagonal_band_right_bound": -1}, "right_bound is -1"),
        ({}, {"use_causal_mask": True, "diagonal_band_right_bound": 3}, "cannot both be given"),
        ({}, {"generate_stats": None}, "generate_stats must be given"),
        ({"score_max": ([2, 4, 64, 1], data_type.HALF)}, {}, "'score_max'.*HALF"),
    ],
)
def test_an_invalid_graph_names_the_node_and_the_rule(tensors, options, message):
    g = hopper_graph()
    described = dict.fromkeys("qkv", (SHAPE,)) | tensors
    arguments = {
        name: g.tensor(dim, data_type=types[0] if types else data_type.BFLOAT16, name=name)
        for name, (dim, *types) in described.items()
    }
    with pytest.raises(Exception, match=f"sdpa 'layer'.*{message}"):
        g.sdpa(**arguments, **{"generate_stats": False, "name": "layer"} | options)[0].set_output(True)
        g.validate()


@pytest.mark.parametrize(("queries", "keys"), [(8192, 3), (1, 16384)])
def test_tensor_cores_rank_first_when_memory_is_the_cost(queries, keys):
    g = hopper_graph()
    q, k, v = (g.tensor([16, 32, tokens, 128]) for tokens in (queries, keys, keys))
    g.sdpa(q, k, v, generate_stats=False, use_causal_mask_bottom_right=True)[0].set_output(True)
    g.create_execution_plans()
    assert "hopper" in g.get_plan_name_at_index(0)


def test_decoding_from_an_fp8_cache_copies_none_of_it():
    g = hopper_graph()
    k, v = (g.tensor([64, 8, 32768, 128], data_type=data_type.FP8_E4M3) for _ in range(2))
    g.sdpa(g.tensor([64, 32, 1, 128]), k, v, generate_stats=False)[0].set_output(True)
    g.create_execution_plans()
    assert g.get_workspace_size_plan_at_index(0) < 2**24


def test_the_deterministic_workspace_is_linear_in_the_tokens():
    g = hopper_graph()
    lengths, heads, size = [32768, 100, 7], 8, 128
    offsets = g.tensor([4, 1, 1, 1], data_type=data_type.INT64)
    counts = g.tensor([3, 1, 1, 1], data_type=data_type.INT32)
    dim, stride = [3, heads, max(lengths), size], [0, size, heads * size, 1]
    inputs = [g.tensor(dim, stride).set_ragged_offset(offsets) for _ in range(5)]
    stats = g.tensor([*dim[:3], 1], data_type=data_type.FLOAT)
    padding = {"use_padding_mask": True, "seq_len_q": counts, "seq_len_kv": counts, "max_total_seq_len_q": sum(lengths)}
    for gradient in g.sdpa_backward(*inputs, stats, use_deterministic_algorithm=True, **padding):
        gradient.set_output(True).set_dim(dim).set_stride(stride).set_ragged_offset(offsets)
    g.create_execution_plans()
    assert g.get_workspace_size_plan_at_index(0) < 1.1 * 4 * sum(lengths) * heads * size


@pytest.mark.parametrize("is_repeatable", [False, True])
def test_a_summed_bias_gradient_needs_room_for_every_score_only_to_be_repeatable(is_repeatable):
    g = hopper_graph()
    tensors = [g.tensor([32, 2, 4096, 64]) for _ in range(5)] + [g.tensor([32, 2, 4096, 1], data_type=data_type.FLOAT)]
    bias, d_bias = (g.tensor([1, 1, 4096, 4096]) for _ in range(2))
    for gradient in (*g.sdpa_backward(*tensors, bias=bias, dBias=d_bias), d_bias):
        gradient.set_output(True)
    g.deselect_numeric_notes([treadle.numerical_note.NONDETERMINISTIC] * is_repeatable)
    g.create_execution_plans()
    sums, linear = 4 * 4096 * 4096, 1.1 * 4 * 32 * 2 * 4096 * 64
    assert 0 < g.get_workspace_size_plan_at_index(0) - sums * (64 if is_repeatable else 1) < linear


def random_problem(rng, backward):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    batch, is_padded, k_heads = int(rng.integers(1, 4)), pick(False, True), pick(1, 2)
    queries, keys = (rng.integers(0 if is_padded else 1, most, batch).tolist() for most in (pick(4, 400), 600))
    return Problem(
        queries if is_padded else queries[0],
        keys if is_padded else keys[0],
        batch=batch,
        heads=k_heads * pick(1, 3, 4),
        k_heads=k_heads,
        size=pick(40, 64, 128),
        dtype=pick(BF16, FP16),
        left=pick(None, int(rng.integers(1, 300))),
        right=pick(None, 0, int(rng.integers(200))),
        bottom_right=pick(False, True),
        order=pick("bshd", "bhsd"),
        ragged=is_padded and pick(False, True),
        cumulative=pick(False, True),
        page=pick(None, 8, 24, 128) if is_padded and not backward else None,
        bias=pick(None, None, "hqk", "bk"),
        alibi=pick(False, False, True),
        sink=pick(False, True),
        dropout=pick(None, None, 0.1, "mask"),
        block_mask=not backward and pick(False, False, True),
        score_mod=pick(None, None, SOFT_CAP),
        deterministic=pick(False, True),
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_random_combinations(device, check, seed):
    check(device, random_problem(np.random.default_rng(seed), check is check_backward))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_random_sparse_combinations(device, check, seed):
    rng = np.random.default_rng([seed, 1])
    dense = random_problem(rng, check is check_backward)
    changes = {
        "blocks": tuple(int(side) for side in rng.choice([64, 128, 256], 2)) if seed % 4 else None,
        "map_shape": (rng.choice([1, dense.batch]), rng.choice([1, dense.k_heads, dense.heads])),
        "mask_mod": rng.random() < 0.5,
        "bounds": rng.choice([0, 1, 3]),
        "block_mask": False,
    }
    if seed % 3 == 0:
        changes |= {"hstu": True, "alibi": False, "sink": False, "dropout": dense.dropout and "mask"}
    check(device, dataclasses.replace(dense, **changes))


def test_statistics_may_be_rounded_to_bf16(device, rng):
    q = rng.standard_normal((1, 2, 20, 64)).astype(ml_dtypes.bfloat16)
    g = device.graph()
    o, stats = g.sdpa(*[g.input(q)] * 3, generate_stats=True, attn_scale=0.125)
    _, stats = g.run(g.output(o, q.dtype), g.output(stats, q.dtype))
    scores = q.astype(float) @ q.astype(float).swapaxes(2, 3) / 8
    np.testing.assert_allclose(stats.astype(float), np.log(np.exp(scores).sum(3, keepdims=True)), rtol=2**-8)


@pytest.mark.parametrize("port", ["dO", "dK"])
@pytest.mark.parametrize("type_", [data_type.INT64, data_type.DOUBLE, data_type.INT8])
def test_a_gradient_of_a_type_that_no_kernel_takes_is_refused(port, type_):
    g = treadle.pygraph("", data_type.BFLOAT16, data_type.FLOAT, data_type.FLOAT, treadle.create_handle("cpu"))
    inputs = [g.tensor([1, 1, 8, 8]) for _ in range(4)]
    gradients = [gradient.set_output(True) for gradient in g.hstu_attention_backward(*inputs)]
    {"dO": inputs[3], "dK": gradients[1]}[port].set_data_type(type_)
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match=f"{port}.*{type_.name}"):
        g.build([treadle.heur_mode.A])
