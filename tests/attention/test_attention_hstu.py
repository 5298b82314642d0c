"""hstu_attention and its gradients against float64."""

import dataclasses

import numpy as np
import pytest
from attention_graphs import check_backward, check_forward
from attention_problem import FP16, FP32, Data, Problem
from attention_score_mods import ARROW, SOFT_CAP

slow = pytest.mark.slow
both_passes = pytest.mark.parametrize("check", [check_forward, check_backward])


@both_passes
@pytest.mark.parametrize("band", [{}, {"right": 0, "bottom_right": True}, {"left": 70, "right": 9}], ids=str)
@pytest.mark.parametrize("size", [pytest.param(64, marks=slow), 128])
def test_packed_sequences(device, check, size, band):
    lengths = {"queries": [0, 300, 5, 130], "keys": [1, 400, 0, 129], "ragged": True, "cumulative": True}
    check(device, Problem(**lengths, **band, size=size, hstu=True, deterministic=True))


@both_passes
def test_fp32_with_a_bias_that_masks(device, check, rng):
    problem = Problem([70, 3], [130, 0], k_heads=1, dtype=FP32, right=9, bias="qk", hstu=True)
    data = Data(problem, rng)
    data.bias[..., ::3] = -np.inf
    data.q[..., :2, :] = data.bias[..., :2, :] = 0  # SiLU is 0 there, but its slope is not.
    check(device, problem, "generic", data)


@slow
@both_passes
@pytest.mark.parametrize(
    "options",
    [
        {"bias": "hqk", "score_mod": SOFT_CAP, "dropout": "mask", "dtype": FP16},
        {"score_mod": ARROW, "scale": 0.3},
        {"scale": -0.2, "size": 32, "heads": 4, "k_heads": 2},
        {"bounds": 3, "size": 128},
        {"size": 192, "v_size": 128},
        {"size": 256, "right": 0},
    ],
    ids=lambda options: "-".join(options),
)
def test_with_other_options(device, check, options):
    if check is check_backward and options.get("score_mod") is ARROW:
        options = options | {"score_mod": dataclasses.replace(ARROW, bprop=None)}
    check(device, Problem(140, 200, hstu=True, **options))


@slow
def test_paged_decode(device):
    check_forward(device, Problem([1, 2, 1], [45, 4500, 0], heads=8, k_heads=2, page=16, hstu=True))
