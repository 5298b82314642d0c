"""Linear attention in chunks of 64 tokens, on Hopper's tensor cores."""

import numpy as np
import pytest
from number_formats import BF16, F16
from recurrence_problem import STATES, Problem

pytestmark = pytest.mark.devices("emulated", "cuda")

ENGINE = "hopper_linear_attention"
FAMILY = ["gdn", "kda", "mamba2"]
BOTH_PASSES = [*FAMILY, *(f"{op}_bwd" for op in FAMILY)]
LENGTHS = [330, 0, 1, 64, 65]  # More chunks than a pipeline has stages.
SMALL = {"heads": (1, 1, 1), "sizes": (40, 24), "dtype": F16}


def usual(op, lengths, **settings):
    """Tests that keep these settings share their kernels."""
    options = {"sizes": (128, 64)} if op.startswith("mamba2") else {"sizes": (128, 128), "use_qk_l2norm": True}
    return Problem(op, lengths, **({"heads": (1, 1, 2), "dtype": BF16} | options | settings))


def check_every_plan(device, problem):
    g = device.graph()
    outputs = problem.add_to(g)
    for _, results in g.run_every_plan(*outputs.values(), engine=ENGINE):
        problem.compare(dict(zip(outputs, results, strict=True)))


@pytest.mark.parametrize("op", BOTH_PASSES)
def test_packed_sequences_with_empty_ones_and_unused_tokens(device, op):
    check_every_plan(device, usual(op, LENGTHS, unused=(3, 70)))


@pytest.mark.slow
@pytest.mark.parametrize("op", BOTH_PASSES)
def test_small_heads_in_a_batch_without_states(device, op):
    problem = Problem(op, [100] * 2, given=(), **SMALL)
    problem.is_batched = True
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn", "kda", "gdn_bwd", "kda_bwd"])
def test_decay_of_any_strength(device, op):
    problem = usual(op, [150])
    problem.inputs["g"].T[..., [3, 9, 10, 70]] = -90, -1e30, -np.inf, -3000
    problem.inputs["g"][80:140] *= 200
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["kda", "kda_bwd"])
def test_the_strongest_decay_that_pieces_of_each_size_take_whole(device, op):
    problem = usual(op, [320])
    problem.inputs["g"][..., 3:70] = -np.repeat([1.25, 2.5, 5, 10, 20], 64)[:, None, None]
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn_bwd", "kda_bwd"])
def test_small_gradients_of_a_strong_decay_are_not_lost_among_large_terms(device, op):
    problem = usual(op, [130], given=())
    problem.inputs["g"] -= 5
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn_bwd", "kda_bwd"])
def test_strengths_of_zero_and_below_have_their_gradients(device, op):
    problem = usual(op, [100])
    problem.inputs["beta"][::3] = 0
    problem.inputs["beta"][1::9] = -0.1
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn", "gdn_bwd"])
def test_tokens_of_zeros_survive_normalisation(device, op):
    problem = usual(op, [70])
    for name in {"q", "k", "v", "dO"} & set(problem.inputs):
        problem.inputs[name][20:30] = 0
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn", "kda"])
def test_nearly_equal_keys_with_no_decay(device, op):
    problem = usual(op, [200])
    k = problem.inputs["k"]
    k[:] = k[100] + k / k.dtype.type(16)
    problem.inputs["g"][:] = 0
    problem.inputs["beta"] = 1 - problem.inputs["beta"] / 8
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn", "kda_bwd"])
def test_more_sequences_than_one_round_of_the_search_covers(device, op):
    Problem(op, [0, 41, 2, 0, 70, 1, 9] * 6, **SMALL).check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn", "gdn_bwd"])
def test_any_strides(device, op):
    problem = usual(op, [70, 30])
    problem.inputs = {name: np.asfortranarray(array) for name, array in problem.inputs.items()}
    problem.check(device, ENGINE)


def test_queries_keys_and_values_side_by_side_in_one_buffer(device):
    problem = usual("gdn", [70, 30])
    joined = np.concatenate([problem.inputs[name] for name in "qkv"], axis=1)
    problem.inputs |= dict(zip("qkv", np.split(joined, [1, 2], axis=1), strict=True))
    problem.check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn", "kda_bwd"])
def test_query_heads_that_share_keys_and_values(device, op):
    usual(op, [70], heads=(4, 2, 2)).check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn_bwd", pytest.param("mamba2_bwd", marks=pytest.mark.slow)])
def test_gradients_of_large_values_are_found_in_parts(device, op):
    usual(op, [70, 30], sizes=(96, 192), given=(*STATES, "D")).check(device, ENGINE)


@pytest.mark.slow
def test_values_of_three_slices(device):
    Problem("gdn", [130], heads=(1, 1, 1), sizes=(64, 136), dtype=F16).check(device, ENGINE)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["gdn_bwd", "kda_bwd", "mamba2", "mamba2_bwd"])
def test_every_option_with_many_heads_to_a_key(device, op):
    options = {"safe_gate": True, "use_beta_sigmoid": True}
    options = {"given": (*STATES, "D", "z", "dt_bias")} if op.startswith("mamba2") else options
    usual(op, [70, 20], heads=(1, 1, 6), unused=(0, 5), **options).check(device, ENGINE)


@pytest.mark.parametrize("op", ["gdn", "kda"])
def test_batch_invariant_results_do_not_depend_on_the_other_sequences(device, op):
    many = usual(op, [3, 500, 70], batch_invariant=True)
    one = usual(op, [3], batch_invariant=True)
    one.inputs = {name: array[: 1 if name in STATES else 3] for name, array in many.inputs.items()}
    together, alone = many.run(device), one.run(device)
    for name, result in alone.items():
        np.testing.assert_array_equal(result, together[name][: len(result)])


@pytest.mark.parametrize("op", ["gdn", "kda_bwd"])
def test_offsets_in_no_order_touch_nothing_outside_the_tensors(device, op):
    problem = usual(op, [50] * 4)
    problem.offsets[1:4] = 1 << 30, -7, 120
    assert problem.run(device, ENGINE)  # The harness and the emulated device watch every buffer.


@pytest.mark.slow
@pytest.mark.parametrize("op", BOTH_PASSES)
def test_long_sequences_with_many_heads(device, op):
    check_every_plan(device, usual(op, [1500, 777], heads=(2, 2, 4)))


@pytest.mark.parametrize(("op", "most"), [("gdn", 0.5), ("kda", 2), ("gdn_bwd", 3), ("kda_bwd", 4)])
def test_the_workspace_is_in_proportion_to_the_tokens_however_they_are_cut(device, op, most):
    """`most` is in KB for each token and head, with long sequences. Short ones may take 16 times that."""
    for lengths, factor in [([4096], 1), ([16] * 256, 16), ([1] * 4096, 16)]:
        g = device.graph()
        for output in usual(op, lengths, heads=(1, 1, 1), given=()).add_to(g).values():
            g.output(output)
        g.create_execution_plans()
        sizes = map(g.get_workspace_size_plan_at_index, range(g.get_execution_plan_count()))
        assert max(sizes) <= factor * most * 1024 * 4096
