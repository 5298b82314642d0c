"""Seeded random valid graphs: none may be refused, and none may differ from the float64 reference."""

import contextlib
import ctypes
import json
from pathlib import Path

import numpy as np
import pytest
from growers import GROWERS
from number_formats import ALL_TYPES, widen
from random_graph import RandomGraph, RejectedError
from references import POINTWISE

import treadle

SHARES = 32
# Each graph compiles kernels of its own, which the emulated device does slowly.
GRAPHS = {"cpu": 600, "emulated": SHARES, "cuda": 2000}
SLOW_GRAPHS = {"cpu": 10000, "emulated": 300, "cuda": 2000}
OPS = sorted(GROWERS)
OTHER_OPS = [op for op in OPS if op not in POINTWISE]


def grow(device, seed):
    """The seed decides one of the ops, so that a run of as many seeds as there are ops covers them all."""
    r = RandomGraph(device, seed)
    count = r.choice([1, 2, 3, 4, 6, 9])
    wanted = [r.choice(POINTWISE if r.chance(0.5) else OTHER_OPS) for _ in range(count)]
    wanted[r.choice(range(count))] = OPS[seed % len(OPS)]
    for op in wanted:
        for _ in range(60):
            with contextlib.suppress(RejectedError):
                GROWERS[op](r)
                break
    return r


def check(r, seed):
    outputs = r.outputs()
    results = r.graph.run(*(value.tensor for value in outputs))
    for value, result in zip(outputs, [results] if len(outputs) == 1 else results, strict=True):
        assert result.shape == value.shape, f"seed {seed}"
        wrong = ~(np.abs(widen(result) - value.exact) <= value.slack)
        assert not wrong.any(), (
            f"seed {seed}: '{value.tensor.get_name()}' ({value.dtype}, {value.shape}) is wrong at {wrong.sum()} "
            f"places, first {np.argwhere(wrong)[0]}: {widen(result)[wrong][0]}, "
            f"not {value.exact[wrong][0]} +- {value.slack[wrong][0]}\n{r.graph.explain()}"
        )


def library_ops():
    report = ctypes.c_char_p()
    ctypes.CDLL(str(Path(treadle.__file__).with_name("libtreadle.so"))).treadle_report(0, ctypes.byref(report))
    return {op["name"] for op in json.loads(report.value)["ops"]}


def seeds_for(device, slow):
    return range((SLOW_GRAPHS if slow else GRAPHS)[device.name])


@pytest.mark.parametrize("share", range(SHARES))
def test_random_graphs_match_the_reference(device, slow, share):
    for seed in seeds_for(device, slow)[share::SHARES]:
        check(grow(device, seed), seed)


@pytest.mark.devices("cpu", "cuda")
def test_the_first_random_graphs_cover_every_op_and_type(device):
    covered = set()
    for seed in range(GRAPHS["cpu"]):
        r = grow(device, seed)
        r.outputs()
        covered |= r.covered | {node["op"] for node in json.loads(repr(r.graph))["nodes"]}
    assert not {*OPS, *ALL_TYPES, *library_ops()} - covered
