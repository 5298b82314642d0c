"""`bench gemm` and `bench reduce`: the rungs of a ladder beside cuBLAS or PyTorch, through the direct calls."""

import argparse
import importlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import treadle

from .frame import Case, Provider, randn
from .rungs import Request
from .runner import Row, noting_failure, own_stream, verdict
from .timing import DEVICE, device_microseconds

TOLERANCES = {"fp32": 2e-5, "tf32": 2e-3, "fp16": 2e-4}
"""fp16 products are exact, but the tensor cores truncate as they add."""


def argument(tensor: Any) -> Any:
    """Where PyTorch has no GPU, treadle may still have one, which NumPy arrays reach."""
    return tensor if DEVICE == "cuda" else tensor.numpy()


def gemm_case(rungs: dict[str, tuple[str, str]], m: int, n: int, k: int, dtype: str) -> Case:
    element = torch.float16 if dtype == "fp16" else torch.float32
    a, b, c = randn(m, k, dtype=element), randn(k, n, dtype=element), torch.empty(m, n, device=DEVICE)

    def ours(call: str, algorithm: str) -> Provider:
        def run() -> Any:
            getattr(treadle, call)(argument(a), argument(b), argument(c), algorithm=algorithm)
            return c

        return lambda: run

    def theirs(rounds: bool) -> Provider:
        def run() -> Any:
            torch.backends.cuda.matmul.allow_tf32 = rounds
            widens = dtype == "fp16" and DEVICE == "cuda"
            return torch.mm(a, b, out_dtype=torch.float32) if widens else a.float() @ b.float()

        return lambda: run

    providers = {name: ours(*rung) for name, rung in rungs.items() if rung[0] != "tf32_gemm"}
    providers["cublas" if DEVICE == "cuda" else "torch"] = theirs(False)
    if rounding := {name: ours(*rung) for name, rung in rungs.items() if name not in providers}:
        providers |= rounding | ({"tf32_cublas": theirs(True)} if DEVICE == "cuda" else {})
    return Case(providers, lambda: a.double() @ b.double(), TOLERANCES[dtype], flops=2 * m * n * k)


def reduce_case(rungs: dict[str, tuple[str, str]], n: int) -> Case:
    x = torch.rand(n, device=DEVICE)

    def ours(algorithm: str) -> Provider:
        return lambda: lambda: torch.as_tensor(treadle.reduce_sum(argument(x), algorithm=algorithm))

    providers = {name: ours(name) for name in rungs}
    providers["torch"] = lambda: x.sum
    return Case(providers, lambda: x.sum(dtype=torch.float64), TOLERANCES["fp32"], bytes=x.nbytes)


def is_peer(name: str) -> bool:
    return name.endswith(("cublas", "torch"))


def case_for(request: Request) -> Case:
    torch.manual_seed(0)
    if request.ladder == "gemm":
        return gemm_case(request.rungs(), **request.sizes, dtype=request.dtype)
    return reduce_case(request.rungs(), **request.sizes)


def measure(case: Case) -> list[Row]:
    expected = [case.reference()]
    rows: list[Row] = []
    for name, provider in case.providers.items():
        rows.append({"provider": name})
        judged = replace(case, tolerance=TOLERANCES["tf32"]) if name.startswith("tf32") else case
        with noting_failure(rows[-1]):
            microseconds, results = device_microseconds(provider())
            rate = (case.flops or case.bytes) / microseconds / 1e3
            rows[-1] |= {"us": microseconds, "rate": rate} | verdict(judged, results, expected)
    return rows


def table(rows: list[Row], unit: str) -> str:
    """In Markdown, as the walkthroughs have theirs."""
    peer = next(row for row in rows if is_peer(row["provider"]))
    lines = [["Rung", "us", unit, f"Of {peer['provider']}", "Error"], ["---", *["---:"] * 4]]
    for row in rows:
        share = f"{row['rate'] / peer['rate']:.2f}" if "rate" in row and "rate" in peer else ""
        figures = [f"{row['us']:.1f}", f"{row['rate']:,.1f}", share] if "rate" in row else [""] * 3
        lines.append([row["provider"], *figures, row.get("failure") or f"{row['error']:.1e}"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in aligned)


def plot(rows: list[Row], unit: str, title: str, path: str) -> None:
    rows = [row for row in rows if "rate" in row]
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(8, 1.5 + 0.35 * len(rows)), layout="tight")
    axes = figure.subplots()
    colours = ["tab:gray" if is_peer(row["provider"]) else "tab:blue" for row in rows]
    bars = axes.barh([row["provider"] for row in rows], [row["rate"] for row in rows], color=colours)
    axes.bar_label(bars, fmt="{:,.1f}", padding=3)
    axes.set(xlabel=unit, title=title, xmargin=0.15)
    axes.invert_yaxis()
    figure.savefig(path)


def run_ladder(arguments: argparse.Namespace) -> int:
    """Fails if a rung was refused or wrong."""
    request = Request.parse(arguments.workload, arguments.sizes)
    gpus = treadle.query_devices()
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{gpus[0].name}, with copies" if gpus else "CPU"
    title, unit = f"{' '.join(request.words())} on {device}", "GFLOP/s" if request.ladder == "gemm" else "GB/s"
    with own_stream():
        rows = measure(case_for(request))
    print(f"{title}\n\n{table(rows, unit)}")
    if arguments.json:
        Path(arguments.json).write_text(json.dumps({"device": device, "unit": unit, "rows": rows}, indent=1))
    if arguments.plot is not None:
        path = arguments.plot or f"{request.ladder}.png"
        plot(rows, unit, title, path)
        print(f"\nThe plot is in {path}")
    return int(any("failure" in row for row in rows if not is_peer(row["provider"])))
