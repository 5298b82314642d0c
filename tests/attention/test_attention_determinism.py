"""In deterministic mode a sequence has the same bits alone and in any batch."""

from dataclasses import replace

import pytest
from attention_graphs import check_backward, check_forward
from attention_problem import E4M3, FP32, Data, Problem

slow = pytest.mark.slow
GROUPED = {"heads": 4, "k_heads": 1, "right": 0, "bottom_right": True, "deterministic": True}


def check_second_sequence(check, device, rng, together, engine="hopper"):
    queries, keys = together.queries[1], together.keys[1]
    alone = replace(together, queries=[queries], keys=[keys])
    data, part = Data(together, rng), Data(alone, rng)
    part.q, part.d_o = (array[1:2, :, :queries] for array in (data.q, data.d_o))
    part.k, part.v = (array[1:2, :, :keys] for array in (data.k, data.v))
    among_others = check(device, together, engine, data)
    for name, result in check(device, alone, engine, part).items():
        assert among_others[name][1:2, :, : result.shape[2]].tobytes() == result.tobytes(), name


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (197, 197, {"right": None}),
        (20, 300, {"left": 100}),
        (1, 2500, {}),
        pytest.param(3, 700, {"heads": 6, "page": 16}, marks=slow),
        pytest.param(2, 400, {"size": 128, "kv_dtype": E4M3}, marks=slow),
        pytest.param(140, 140, {"size": 256, "heads": 1}, marks=slow),
    ],
)
def test_outputs(device, rng, queries, keys, options):
    problem = Problem([9, queries, 600], [9, keys, 700], ragged=True, **GROUPED | options)
    check_second_sequence(check_forward, device, rng, problem)


@slow
@pytest.mark.parametrize(
    ("engine", "options"), [("gathered", {"size": 320}), ("generic", {"dtype": FP32}), ("portable", {})]
)
def test_outputs_of_the_other_engines(device, rng, monkeypatch, engine, options):
    if engine == "portable":
        monkeypatch.setenv("TREADLE_ARCH", "80")
    problem = Problem([9, 2, 300], [9, 1100, 400], **GROUPED | options)
    check_second_sequence(check_forward, device, rng, problem, engine)


@pytest.mark.parametrize("left", [None, 40])
def test_gradients(device, rng, left):
    problem = Problem([9, 520, 700], [9, 520, 700], left=left, ragged=True, **GROUPED)
    check_second_sequence(check_backward, device, rng, problem)
