"""Linear attention a token at a time: on the CPU, and with the kernel for any GPU and type."""

import numpy as np
import pytest
from number_formats import BF16, E4M3, F16, F32, F64
from recurrence_problem import STATES, Problem

import treadle

ENGINE = "generic_linear_attention"
GATES = {"use_qk_l2norm": True, "use_beta_sigmoid": True, "safe_gate": True}
MAMBA_TENSORS = (*STATES, "D", "z", "dt_bias")
LENGTHS = [19, 0, 1, 8]
FAMILY = ["gdn", "kda", "mamba2"]
BOTH_PASSES = [*FAMILY, *(f"{op}_bwd" for op in FAMILY)]


def with_every_option(op, lengths=LENGTHS, **settings):
    options = {"given": MAMBA_TENSORS, "dt_min": 0.02, "dt_max": 0.3} if op.startswith("mamba2") else GATES
    return Problem(op, lengths, **options, **settings)


@pytest.mark.parametrize("op", FAMILY)
def test_packed_sequences_with_empty_ones_and_unused_tokens(device, op):
    Problem(op, LENGTHS, heads=(2, 2, 4), sizes=(24, 40), unused=(2, 3)).check(device, ENGINE)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("op", BOTH_PASSES)
def test_every_option_on_the_cpu(device, op):
    with_every_option(op, heads=(2, 2, 4), unused=(1, 2)).check(device)


def test_gradients_of_packed_sequences(device):
    Problem("kda_bwd", LENGTHS, unused=(2, 3)).check(device, ENGINE)


@pytest.mark.slow
@pytest.mark.devices("emulated", "cuda")
@pytest.mark.parametrize("op", BOTH_PASSES)
def test_every_option_on_a_gpu(device, op):
    with_every_option(op, heads=(2, 2, 4), unused=(1, 2)).check(device, ENGINE)


@pytest.mark.slow
@pytest.mark.parametrize("op", BOTH_PASSES)
def test_a_batch_without_offsets_or_states(device, op):
    problem = Problem(op, [11] * 3, given=())
    problem.is_batched = True
    problem.check(device, ENGINE)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["gdn", "kda_bwd"])
def test_query_heads_that_share_keys_and_values(device, op):
    options = GATES | {"allow_neg_eigval": True, "scale": 0.7}
    Problem(op, LENGTHS, heads=(6, 2, 3), **options).check(device, ENGINE)


@pytest.mark.slow
@pytest.mark.parametrize("op", BOTH_PASSES)
def test_double_precision(device, op):
    with_every_option(op, dtype=F64).check(device, ENGINE)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "sizes"), [(F16, (1, 7)), (BF16, (130, 33)), (E4M3, (64, 16)), (F32, (512, 9))])
def test_types_and_head_sizes(device, dtype, sizes):
    Problem("kda", [9, 3], sizes=sizes, dtype=dtype).check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn", "kda", "kda_bwd"])
def test_decay_of_any_strength(device, op):
    problem = Problem(op, [40])
    problem.inputs["g"].T[..., [3, 9, 10, 30]] = -90, -1e30, -np.inf, -3000
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn_bwd", "kda_bwd"])
def test_small_gradients_of_a_strong_decay_are_not_lost_among_large_terms(device, op):
    problem = Problem(op, [30], given=())
    problem.inputs["g"] -= 12
    problem.check(device, ENGINE)


@pytest.mark.devices("cpu", "cuda")
def test_errors_in_the_gradient_of_the_decay_do_not_grow_along_a_sequence(device):
    problem = Problem("mamba2_bwd", [5000], sizes=(8, 8))
    problem.inputs["A"] -= 4
    problem.check(device, ENGINE)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@pytest.mark.parametrize("op", ["gdn", "kda_bwd"])
def test_without_a_token_states_pass_through(device, op, lengths):
    Problem(op, lengths, unused=(0, 2)).check(device)


def test_any_strides_and_wide_offsets(device):
    problem = Problem("kda", LENGTHS)
    problem.inputs = {name: np.asfortranarray(array) for name, array in problem.inputs.items()}
    problem.offsets = np.repeat(problem.offsets.astype(np.int64), 2)[::2]
    problem.check(device, ENGINE)


@pytest.mark.parametrize("sizes", [(128, 128), (20, 40)])
@pytest.mark.parametrize("op", FAMILY)
def test_a_decode_step_is_one_kernel_that_updates_its_states_in_place(device, op, sizes):
    options = {"given": (*STATES, "D", "dt_bias")} if op == "mamba2" else GATES
    problem = Problem(op, [1] * 3, heads=(1, 1, 2), sizes=sizes, dtype=BF16, **options)
    problem.is_batched = True
    g = device.graph()
    outputs = problem.add_to(g)
    g.output(outputs["final_state"], in_place_of=problem.tensors["initial_state"])
    problem.compare(dict(zip(outputs, g.run(*outputs.values(), engine=ENGINE), strict=True)))
    assert not device.is_gpu or (g.get_workspace_size() == 0 and g.explain().count("\nkernel ") == 1)


def test_a_decode_step_may_hold_a_longer_sequence(device):
    with_every_option("kda", [1, 0, 13, 1], heads=(1, 1, 2), sizes=(20, 40), dtype=BF16).check(device, ENGINE)


@pytest.mark.parametrize("lengths", [[1] * 4, [70, 3, 0, 20]])
def test_states_in_a_pool_are_updated_where_their_indices_say(device, rng, lengths):
    problem = Problem("gdn", lengths, heads=(1, 1, 2), sizes=(128, 128), dtype=BF16, use_qk_l2norm=True)
    pool = rng.standard_normal((5, 2, 128, 128), F32)
    indices = np.array([3, -1, 0, 2**32 + 1])
    problem.inputs["initial_state"] = pool[[3, 0, 0, 0]] * np.reshape(F32.type([1, 0, 1, 0]), (4, 1, 1, 1))
    expected = problem.run(device, ENGINE)

    problem.inputs |= {"initial_state": pool, "state_indices": indices}
    g = device.graph()
    outputs = problem.add_to(g)
    g.output(outputs["final_state"], in_place_of=problem.tensors["initial_state"])
    for plan, (o, updated) in g.run_every_plan(*outputs.values()):
        np.testing.assert_array_equal(updated[[1, 2, 4]], pool[[1, 2, 4]], err_msg=plan)
        for found, wanted in [
            (o.astype(F32), expected["o"].astype(F32)),
            (updated[[3, 0]], expected["final_state"][::2]),
        ]:
            np.testing.assert_allclose(found, wanted, atol=2**-6 * np.abs(wanted).max(), err_msg=plan)


def test_offsets_beyond_the_tokens_are_clamped(device):
    problem = Problem("gdn", [5, 7])
    expected = problem.run(device)
    problem.offsets = np.array([-4, 5, 2**32 + 7])
    for name, result in problem.run(device).items():
        np.testing.assert_array_equal(result, expected[name])


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.zeros((28, 2, 23), F32)}, r"K .* must have dims \[28, 2, 24\]"),
        ({"v": np.zeros((28, 3, 20), F32)}, "2 heads, which must divide the largest count, 3"),
        ({"q": np.zeros((28, 48), F32)}, r"Q .* must be \[batch, tokens, heads, size\]"),
        ({"v": np.zeros((28, 2, 513), F32)}, "head size of 513"),
        ({"g": np.zeros((28, 2), np.int32)}, "G .* has type INT32"),
        ({"initial_state": np.zeros((3, 2, 20, 24), F32)}, r"INITIAL_STATE .* must have dims \[4, 2, 20, 24\]"),
        ({"a_log": np.zeros(2, F32)}, "safe_gate, a_log and dt_bias go together"),
    ],
)
def test_bad_inputs_are_refused_by_name(device, change, message):
    problem = Problem("gdn", LENGTHS)
    problem.inputs |= change
    with pytest.raises((treadle.cudnnGraphNotSupportedError, RuntimeError, ValueError), match=message):
        problem.run(device)
