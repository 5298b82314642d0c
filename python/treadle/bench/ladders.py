"""`bench gemm` and `bench reduce`: the rungs of a ladder beside cuBLAS or PyTorch, through the direct calls."""

import argparse
import contextlib
import importlib
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import treadle

from .frame import Case, Provider, randn
from .runner import Row, noting_failure, own_stream, verdict
from .timing import DEVICE, device_microseconds, synchronize

BUSY = "avg.pct_of_peak_sustained_elapsed"
STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
COUNTERS = {
    "gemm": [
        f"sm__pipe_fma_cycles_active.{BUSY}",
        f"sm__pipe_tensor_cycles_active.{BUSY}",
        f"l1tex__throughput.{BUSY}",
        "smsp__inst_executed_op_global_ld.sum",
        "smsp__inst_executed_op_shared_ld.sum",
        *map(STALL.format, ["lg_throttle", "mio_throttle", "long_scoreboard", "barrier"]),
    ],
    "reduce": [
        f"dram__throughput.{BUSY}",
        "smsp__thread_inst_executed_per_inst_executed.ratio",
        "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
        *map(STALL.format, ["long_scoreboard", "barrier"]),
    ],
}
DEFAULT_SIZES = {"gemm": {"m": 4096, "n": 4096, "k": 4096}, "reduce": {"n": 1 << 28}}
TYPES = {"gemm": ["fp32", "fp16"], "reduce": ["fp32"]}
TOLERANCES = {"fp32": 2e-5, "tf32": 2e-3, "fp16": 2e-4}
"""fp16 products are exact, but the tensor cores truncate as they add."""


@dataclass
class Request:
    ladder: str
    rung: str
    sizes: dict[str, int]
    dtype: str

    @staticmethod
    def parse(ladder: str, words: list[str]) -> "Request":
        request = Request(ladder, "all", dict(DEFAULT_SIZES[ladder]), "fp32")
        for word in filter(None, ",".join(words).split(",")):
            name, has_value, value = word.partition("=")
            if has_value and name in request.sizes and value.isdecimal() and 0 < int(value) < 1 << 63:
                request.sizes[name] = int(value)
            elif has_value:
                raise ValueError(f"'{word}' must give one of {', '.join(request.sizes)} a positive whole number")
            elif word in TYPES[ladder]:
                request.dtype = word
            elif request.rung == "all":
                request.rung = word
            else:
                raise ValueError(f"'{word}' is not a size, or one of the types {', '.join(TYPES[ladder])}")
        return request

    def words(self) -> list[str]:
        return [self.ladder, self.rung, ",".join(f"{name}={size}" for name, size in self.sizes.items()), self.dtype]


def argument(tensor: Any) -> Any:
    """Where PyTorch has no GPU, treadle may still have one, which NumPy arrays reach."""
    return tensor if DEVICE == "cuda" else tensor.numpy()


def gemm_case(m: int, n: int, k: int, dtype: str) -> Case:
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

    call = "hgemm" if dtype == "fp16" else "sgemm"
    providers = {name: ours(call, name) for name in treadle.algorithms(call) if name != "fastest"}
    providers["cublas" if DEVICE == "cuda" else "torch"] = theirs(False)
    if call == "sgemm" and "tf32_mma" in treadle.algorithms("tf32_gemm"):
        providers |= {"tf32_mma": ours("tf32_gemm", "tf32_mma"), "tf32_production": ours("tf32_gemm", "production")}
        providers |= {"tf32_cublas": theirs(True)} if DEVICE == "cuda" else {}
    return Case(providers, lambda: a.double() @ b.double(), TOLERANCES[dtype], flops=2 * m * n * k)


def reduce_case(n: int) -> Case:
    x = torch.rand(n, device=DEVICE)

    def ours(algorithm: str) -> Provider:
        return lambda: lambda: torch.as_tensor(treadle.reduce_sum(argument(x), algorithm=algorithm))

    providers = {name: ours(name) for name in treadle.algorithms("reduce_sum") if name != "fastest"}
    providers["torch"] = lambda: x.sum
    return Case(providers, lambda: x.sum(dtype=torch.float64), TOLERANCES["fp32"], bytes=x.nbytes)


def is_peer(name: str) -> bool:
    return name.endswith(("cublas", "torch"))


def case_for(request: Request) -> Case:
    torch.manual_seed(0)
    is_gemm = request.ladder == "gemm"
    case = gemm_case(**request.sizes, dtype=request.dtype) if is_gemm else reduce_case(**request.sizes)
    rungs = [name for name in case.providers if not is_peer(name)]
    if request.rung not in ("all", *rungs):
        raise ValueError(
            f"there is no rung '{request.rung}' in {request.dtype} here; there are all, {', '.join(rungs)}"
        )
    case.providers = {n: p for n, p in case.providers.items() if request.rung in ("all", n) or is_peer(n)}
    return case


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


def profile(request: Request) -> int:
    """Runs this module again under Nsight Compute, for the counters that the walkthroughs name."""
    if shutil.which("ncu") is None:
        raise RuntimeError("--profile needs Nsight Compute's `ncu` on the PATH; it comes with the CUDA toolkit")
    counters = ["gpu__time_duration.sum", "smsp__inst_executed.sum", *COUNTERS[request.ladder]]
    options = ["--profile-from-start", "off", "--clock-control", "none", "--metrics", ",".join(counters)]
    return subprocess.run(["ncu", *options, sys.executable, "-m", __name__, *request.words()]).returncode


def run_for_profiler(request: Request) -> None:
    for name, provider in case_for(request).providers.items():
        if is_peer(name):
            continue
        run = provider()
        run()  # Compiling is not profiled.
        with torch.cuda.profiler.profile() if DEVICE == "cuda" else contextlib.nullcontext():
            run()
            synchronize()
        print(f"ran {name}")


def run_ladder(arguments: argparse.Namespace) -> int:
    """Fails if a rung was refused or wrong."""
    request = Request.parse(arguments.workload, arguments.sizes)
    if arguments.profile:
        return profile(request)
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


if __name__ == "__main__":
    run_for_profiler(Request.parse(sys.argv[1], sys.argv[2:]))
