"""sdpa_backward against float64, on each of its plans."""

import numpy as np
import pytest
from attention_graphs import check_backward, declare_backward, hoppers_plans
from attention_problem import BF16, FP16, FP32, Data, Problem
from attention_score_mods import ARROW, SOFT_CAP, WAVY

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "band", [{}, {"right": 0}, {"right": 0, "bottom_right": True}, {"left": 70, "right": 0}, {"left": 3}], ids=str
)
@pytest.mark.parametrize(("queries", "keys"), [(127, 129), (400, 257), (1, 1), (70, 390)])
def test_bands(device, queries, keys, band):
    check_backward(device, Problem(queries, keys, **band))


@pytest.mark.parametrize("variant", ["64x128_ordered", pytest.param("128x128_ordered", marks=slow)])
@hoppers_plans
def test_lower_ranked_plans(device, variant):
    check_backward(device, Problem([300, 5], [400, 129], heads=4, k_heads=2, left=150, right=0), variant)


@pytest.mark.parametrize(
    ("size", "variant"),
    [(64, "128x128"), pytest.param(64, "64x128", marks=slow), pytest.param(128, "64x128", marks=slow)],
)
@pytest.mark.parametrize("band", [{}, {"right": 0, "bottom_right": True}, {"left": 128, "right": 0}], ids=str)
@pytest.mark.parametrize("ragged", [False, True])
@hoppers_plans
def test_the_last_keys_finish_the_gradient_of_the_queries(device, ragged, band, size, variant):
    lengths = {"queries": [400, 0, 300, 70], "keys": [400, 9, 100, 0], "heads": 4, "k_heads": 2, "ragged": ragged}
    check_backward(device, Problem(**lengths, **band, size=size), f"{variant}_chained")


@pytest.mark.parametrize("size", [64, pytest.param(128, marks=slow)])
def test_a_narrow_window_over_grouped_heads(device, size):
    problem = Problem(700, 700, batch=1, heads=4, k_heads=1, size=size, left=40, right=0, deterministic=True)
    check_backward(device, problem)


@hoppers_plans
def test_the_first_of_two_launches_finishes_the_gradient_of_the_queries(device):
    problem = Problem(130, 300, batch=1, size=192, v_size=128, score_mod=SOFT_CAP, deterministic=True)
    check_backward(device, problem, "64x128_ordered")


@pytest.mark.parametrize("deterministic", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 1), pytest.param(2, 3, marks=slow)])
def test_grouped_heads(device, k_heads, v_heads, deterministic):
    heads = {"heads": 6, "k_heads": k_heads, "v_heads": v_heads}
    check_backward(device, Problem(150, 150, batch=1, **heads, size=128, right=0, deterministic=deterministic))


@pytest.mark.parametrize("size", [64, pytest.param(128, marks=slow), pytest.param(256, marks=slow)])
@pytest.mark.parametrize("ragged", [False, True])
def test_lengths_with_empty_sequences(device, ragged, size):
    lengths = {"queries": [0, 0, 300, 5, 130], "keys": [0, 1, 500, 0, 129]}
    check_backward(device, Problem(**lengths, size=size, right=0, bottom_right=True, ragged=ragged, sink=True))


@pytest.mark.parametrize(("queries", "keys"), [(100, 100), (1, 97), (192, 192)])
def test_unused_lanes_add_nothing_when_all_scores_are_very_negative(device, rng, queries, keys):
    problem = Problem(queries, keys)
    data = Data(problem, rng)
    data.q, data.k = (4 + 0.1 * data.q).astype(BF16), (-4 + 0.1 * data.k).astype(BF16)
    check_backward(device, problem, data=data)


@pytest.mark.parametrize("length", [64, 192, pytest.param(704, marks=slow)])
@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=slow)])
def test_very_negative_scores_under_a_mask_that_allows_everything(device, rng, dtype, length):
    problem = Problem(length, length, batch=1, dtype=dtype, bias="hqk")
    data = Data(problem, rng)
    data.q, data.k = (4 + 0.1 * data.q).astype(dtype), (-4 + 0.1 * data.k).astype(dtype)
    data.bias[...] = 0
    check_backward(device, problem, data=data)


def test_options_together(device):
    options = {
        "score_mod": SOFT_CAP,
        "bias": "hqk",
        "alibi": True,
        "dropout": 0.25,
        "sink": True,
        "deterministic": True,
    }
    check_backward(device, Problem([140, 33], [260, 70], heads=6, k_heads=3, left=100, right=0, dtype=FP16, **options))


@pytest.mark.parametrize("bias", ["hqk", "bk", pytest.param("q", marks=slow), pytest.param("bqk", marks=slow)])
@pytest.mark.parametrize("engine", ["hopper", pytest.param("generic", marks=slow)])
def test_a_summed_bias_gradient(device, engine, bias):
    check_backward(device, Problem([140, 9], [200, 130], right=80, bias=bias), engine)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"bias": "bhqk"},
        {"bias": "bk"},
        {"alibi": True, "right": 0},
        {"dropout": "mask"},
        {"dropout": 0.5},
        {"score_mod": ARROW},
        {"score_mod": SOFT_CAP},
        {"scale": -0.1},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("engine", ["hopper", "generic"])
def test_each_option(device, engine, options):
    check_backward(device, Problem(140, 200, heads=4, k_heads=2, size=128, deterministic=True, **options), engine)


@slow
@pytest.mark.parametrize(("size", "v_size"), [(8, 8), (72, 72), (128, 64), (192, 128), (160, 192), (256, 256), (50, 3)])
def test_head_sizes(device, size, v_size):
    check_backward(device, Problem(200, 300, size=size, v_size=v_size, right=0, bottom_right=True, dtype=FP16))


@pytest.mark.parametrize("order", ["bhsd", "sbhd", pytest.param("bhds", marks=slow)])
def test_layouts(device, order):
    check_backward(device, Problem(70, 150, order=order))


@pytest.mark.parametrize(("size", "v_size"), [(64, 64), (5, 131), (300, 20)])
def test_fp32_with_a_derived_gradient(device, size, v_size):
    lengths = {"queries": [70, 3], "keys": [130, 0], "heads": 4, "k_heads": 1, "v_heads": 2}
    problem = Problem(**lengths, size=size, v_size=v_size, dtype=FP32, right=9, sink=True, score_mod=WAVY)
    check_backward(device, problem, "generic")


@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_problems(device, empty):
    check_backward(device, Problem(**empty, dtype=FP32, score_mod=WAVY), "")


def test_a_nan_query_reaches_the_values_gradient_under_dropout(device, rng):
    p = Problem(70, 70, batch=1, heads=1, dropout=0.25)
    data = Data(p, rng)
    data.q[0, 0, 3] = np.nan
    data.o, data.stats = np.zeros_like(data.d_o), np.zeros((1, 1, 70, 1), np.float32)
    results = next(declare_backward(device, p, data).run_every_plan("hopper"))
    assert np.isnan(results["d_v"].astype(np.float32)).any()
