"""The direct calls from C, and the ladders from the command line."""

import json
import os
import re
from pathlib import Path

import pytest
from programs import LINK, ROOT, compile_program, environment_for, python, run

import treadle

needs_torch = pytest.mark.skipif(not treadle.datatypes.is_torch_available(), reason="needs PyTorch")


@pytest.mark.parametrize("library", ["shared", "static"])
def test_a_c_program_builds_against_either_library(device, library, build_dir, tmp_path):
    flags = LINK if library == "shared" else [build_dir / "src/libtreadle_static.a", "-lstdc++", "-lm"]
    output = run(compile_program(ROOT / "examples/c/sgemm.c", tmp_path, *flags), **environment_for(device))
    assert output.count(": 0 of") == (6 if device.is_gpu else 2)


def test_each_bad_argument_is_named(tmp_path):
    expected = [
        "sgemm: n is -3",
        "tf32_gemm: lda is 3, but the rows of a have k = 4 elements",
        "hgemm: b is null",
        "which is no multiple of 2",
        "may span at most",
        "cannot overwrite an input",
        "no algorithm 'quick' on CPU; it has production, fastest",
        "gemv: y is null",
        "reduce_sum: n is -1",
        "no call 'dgemm'",
        "'devices' is null",
        "accepted",
    ]
    messages = run(compile_program(Path(__file__).with_name("errors.c"), tmp_path, *LINK)).splitlines()
    for message, words in zip(messages, expected, strict=True):
        assert words in message


@needs_torch
@pytest.mark.devices("emulated", "cuda")
@pytest.mark.parametrize(
    "words, call",
    [
        (["gemm", "all", "m=40,n=24,k=16", "fp32"], "tf32_gemm"),
        pytest.param(["gemm", "all", "m=40,n=24,k=16", "fp16"], "hgemm", marks=pytest.mark.slow),
        (["reduce", "all", "n=3000"], "reduce_sum"),
    ],
)
def test_the_table_has_every_rung(device, words, call, tmp_path):
    output = python("-m", "treadle", "bench", *words, "--json", tmp_path / "rows.json")
    rungs = set(treadle.algorithms(call)) - {"fastest"}
    assert rungs < set(re.findall(r"^\| (\w+) +\| +[\d.]+ \|", output, re.MULTILINE))
    assert all(row["error"] < 2e-3 for row in json.loads((tmp_path / "rows.json").read_text())["rows"])


@needs_torch
@pytest.mark.slow
def test_a_plot_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    python("-m", "treadle", "bench", "reduce", "production", "n=100", "--plot", tmp_path / "rates.svg")
    assert "production" in (tmp_path / "rates.svg").read_text()


@needs_torch
@pytest.mark.slow
def test_the_profiler_is_asked_for_the_counters_of_the_walkthrough(tmp_path):
    profiler = tmp_path / "ncu"
    profiler.write_text('#!/bin/sh\necho "$4"\nshift 4\nexec "$@"\n')
    profiler.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    for ladder, sizes, page in [("gemm", "m=8,n=8,k=8", "gemm_ladder"), ("reduce", "n=8", "reduction_ladder")]:
        output = python("-m", "treadle", "bench", ladder, "production", sizes, "--profile", PATH=path)
        counters = re.findall(r"`(\w+__\w+|stalled_\w+)`", (ROOT / f"docs/{page}.md").read_text())
        assert "ran production" in output and counters and all(counter in output for counter in counters)


@needs_torch
@pytest.mark.parametrize(
    "words, message",
    [
        (["gemm", "all", "m=0"], "'m=0' must give one of m, n, k a positive whole number"),
        pytest.param(["reduce", "quick", "n=8"], "no rung 'quick'", marks=pytest.mark.slow),
    ],
)
def test_a_bad_request_is_explained(words, message):
    output = python("-m", "treadle", "bench", *words, status=1)
    assert message in output and "Traceback" not in output
