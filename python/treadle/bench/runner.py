"""Measures the chosen cases, checks their results and reports."""

import argparse
import ast
import contextlib
import importlib
import inspect
import json
import os
import pkgutil
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import treadle

from . import workloads
from .frame import COPY, WORKLOADS, Case, Sizes, Workload
from .summary import plot_ratios, summary
from .timing import DEVICE, as_list, device_microseconds, synchronize

os.environ.setdefault("TREADLE_COMPILE_AHEAD", "0")  # Each case has one size.

Row = dict[str, Any]
Job = tuple[str, Callable[[Workload, Sizes, str], Iterator[Row]], Workload, Sizes]

HOST_LENGTHS = (128, 200, 264, 392, 520, 648)
HOST_CALLS = 300
COLUMNS = {
    "us": ("us", ".2f"),
    "tflops": ("TFLOP/s", ".4g"),
    "gbps": ("GB/s", ".0f"),
    "time_over_treadle": ("time / treadle's", ".2f"),
    "first_build_ms": ("first build ms", ".2f"),
    "new_shape_ms": ("new shape ms", ".3f"),
    "execute_us": ("execute us", ".2f"),
    "error": ("error", ".1e"),
}


def verdict(case: Case, results: list[Any], expected: list[Any]) -> Row:
    errors = []
    for result, exact in zip(results, expected, strict=True):
        difference = case.select(result).reshape(exact.shape).float() - exact.float()
        errors.append(difference.abs().max() / exact.float().abs().max().clamp(min=1e-30))
    error = torch.stack(errors).max().nan_to_num(nan=torch.finfo().max).item()
    return {"error": error} | ({} if error <= case.tolerance else {"failure": "WRONG RESULT"})


@contextlib.contextmanager
def noting_failure(row: Row) -> Iterator[None]:
    """That a provider refuses a case is a result too."""
    try:
        yield
    except Exception as error:
        row["failure"] = " ".join(f"{type(error).__name__}: {error}".split())[:160]


def make_case(workload: Workload, sizes: Sizes) -> Case:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    return workload.make(**sizes)


def device_rows(workload: Workload, sizes: Sizes, providers: str) -> Iterator[Row]:
    case = make_case(workload, sizes)
    expected = as_list(case.reference())
    ours = None
    for name in sorted(case.providers, key=lambda name: name != "treadle"):
        if not re.search(providers, name):
            continue
        row: Row = {"provider": name, "count": case.count}
        with noting_failure(row):
            run = case.providers[name]()  # It keeps the buffers alive until the results are checked.
            microseconds, results = device_microseconds(run)
            ours = microseconds if name == "treadle" else ours
            rates = {"tflops": case.flops / microseconds / 1e6, "gbps": case.bytes / microseconds / 1e3}
            figures = {"us": microseconds, **rates, "time_over_treadle": ours and microseconds / ours}
            row |= {key: value for key, value in figures.items() if value}
            if name != COPY:
                row |= verdict(case, results, expected)
        yield row


def host_rows(workload: Workload, _: Sizes, providers: str) -> Iterator[Row]:
    """A new shape is declared, built and run once. A call's cost is that of launching it, not of the work."""
    assert workload.host_sizes is not None
    cases = [make_case(workload, workload.host_sizes(length)) for length in HOST_LENGTHS]
    for name in ("treadle", "cudnn"):
        if name not in cases[0].providers or not re.search(providers, name):
            continue
        row: Row = {"provider": name}
        with noting_failure(row):
            builds = []
            for case in cases:
                synchronize()
                start = time.perf_counter()
                run = case.providers[name]()
                results = as_list(run())
                synchronize()
                builds.append(1e3 * (time.perf_counter() - start))
            row |= {"first_build_ms": builds[0], "new_shape_ms": statistics.median(builds[1:])}
            if DEVICE == "cuda":  # The CPU does the work during the call.
                start = time.perf_counter()
                for _call in range(HOST_CALLS):
                    run()
                row["execute_us"] = 1e6 * (time.perf_counter() - start) / HOST_CALLS
            row |= verdict(cases[-1], results, as_list(cases[-1].reference()))
        yield row


def parse_sizes(workload: Workload, settings: list[str]) -> Sizes:
    sizes: Sizes = {}
    for name, _, text in (setting.partition("=") for setting in settings):
        try:
            sizes[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            sizes[name] = text
    try:
        inspect.signature(workload.make).bind(**sizes)
    except TypeError as error:
        raise ValueError(f"{error}; the workload is {described(workload)}") from None
    return sizes


def described(workload: Workload) -> str:
    parameters = inspect.signature(workload.make).parameters.values()
    words = (f"{p.name}=" if p.default is p.empty else f"[{p.name}={p.default}]" for p in parameters)
    return " ".join([workload.make.__name__, *words])


def list_jobs(chosen: str | None, settings: list[str]) -> Iterator[Job]:
    if chosen not in (None, "host", *WORKLOADS):
        raise ValueError(f"there is no workload '{chosen}'; there are host, gemm, reduce, {', '.join(WORKLOADS)}")
    for name, workload in WORKLOADS.items():
        if chosen in (None, "host") and workload.host_sizes:
            yield f"host costs of {name}", host_rows, workload, {}
    for name, workload in WORKLOADS.items():
        if chosen == name or (chosen is None and not workload.is_suite):
            for sizes in [parse_sizes(workload, settings)] if settings else workload.standard:
                label = " ".join([name, *(f"{key}={value}".replace(" ", "") for key, value in sizes.items())])
                yield label, device_rows, workload, sizes


def table(rows: list[Row]) -> str:
    keys = [key for key in COLUMNS if any(key in row for row in rows)]
    widths = {key: max(len(COLUMNS[key][0]), 9) + 2 for key in keys}
    lines = [" " * 18 + "".join(COLUMNS[key][0].rjust(widths[key]) for key in keys)]
    for row in rows:
        cells = ((format(row[key], COLUMNS[key][1]) if key in row else "").rjust(widths[key]) for key in keys)
        lines.append(f"  {row['provider']:16}{''.join(cells)}  {row.get('failure', '')}".rstrip())
    return "\n".join(lines)


def own_stream() -> Any:
    """The default stream cannot be captured."""
    return torch.cuda.stream(torch.cuda.Stream()) if DEVICE == "cuda" else contextlib.nullcontext()


def run_benchmarks(arguments: argparse.Namespace) -> int:
    """Fails if treadle refused a case or got it wrong."""
    for module in pkgutil.iter_modules(workloads.__path__):
        importlib.import_module(f"{workloads.__name__}.{module.name}")
    if arguments.list:
        print("\n".join(map(described, WORKLOADS.values())))
        print("gemm [all | rung] [m=,n=,k=] [fp32 | fp16]\nreduce [all | rung] [n=]")
        return 0

    jobs = [job for job in list_jobs(arguments.workload, arguments.sizes) if re.search(arguments.only, job[0])]
    if not jobs:
        raise ValueError(f"no case matches '{arguments.only}'")
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"treadle {treadle.__version__}, PyTorch {torch.__version__}, {device}")
    rows: list[Row] = []
    with own_stream():
        for number, (label, measure, workload, sizes) in enumerate(jobs, 1):
            print(f"\n[{number}/{len(jobs)}] {label}", flush=True)
            if "torch._dynamo" in sys.modules:
                torch.compiler.reset()  # Or it stops compiling a function after a few shapes.
            measured = [{"case": label} | row for row in measure(workload, sizes, arguments.providers)]
            print(table(measured), flush=True)
            rows += measured
            if arguments.json:
                Path(arguments.json).write_text(json.dumps({"device": device, "rows": rows}, indent=1))
    if len(jobs) > 1 and (together := summary(rows)):
        print(f"\nTogether\n{together}")
    if arguments.plot is not None:
        path = arguments.plot or f"{arguments.workload or 'bench'}.png"
        plot_ratios(rows, device, path)
        print(f"\nThe plot is in {path}")
    return int(any("failure" in row for row in rows if row["provider"] == "treadle"))
