"""treadle's command line."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator
from typing import Any

import treadle


def outline(value: Any, indent: str = "") -> Iterator[str]:
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in entries:
        label = f"{indent}{str(key).replace('_', ' ')}:"
        if isinstance(item, dict | list) and item:
            yield label
            yield from outline(item, indent + "  ")
        else:
            yield f"{label} {'none' if item in (None, [], {}) else item}"


def show(report: Any, as_json: bool) -> int:
    print(json.dumps(report, indent=2) if as_json else "\n".join(outline(report)))
    return 0


def info(arguments: argparse.Namespace) -> int:
    python = {"python": sys.version.split()[0], "package": treadle.__path__[0]}
    return show(treadle.environment() | python | {"cache": treadle.cache_info()}, arguments.json)


def cache(arguments: argparse.Namespace) -> int:
    if arguments.action == "clear":
        treadle.clear_cache()
    return show(treadle.cache_info(), arguments.json)


def demo(arguments: argparse.Namespace) -> int:
    from .demo import run_demo

    return run_demo(arguments.device)


def bench(arguments: argparse.Namespace) -> int:
    from .bench.rungs import COUNTERS, Request, profile

    if arguments.profile:
        if arguments.workload not in COUNTERS:
            raise ValueError("--profile is for the ladders, `bench gemm` and `bench reduce`")
        return profile(Request.parse(arguments.workload, arguments.sizes))
    if not treadle.datatypes.is_torch_available():
        raise RuntimeError("the benchmarks need PyTorch: pip install torch")
    from .bench.ladders import run_ladder
    from .bench.runner import run_benchmarks

    if arguments.plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise RuntimeError("--plot needs Matplotlib: pip install matplotlib")
    if arguments.workload in COUNTERS and not arguments.list:
        return run_ladder(arguments)
    return run_benchmarks(arguments)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m treadle", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")

    command = commands.add_parser("demo", help="run attention and a fused matmul, and check the results")
    command.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, or the CPU where there is none)")
    command.set_defaults(run=demo)

    command = commands.add_parser("info", help="show versions, devices and the CUDA libraries that were found")
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=info)

    command = commands.add_parser("cache", help="show or clear the kernel cache")
    command.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=cache)

    command = commands.add_parser("bench", help="time treadle beside the libraries that are installed")
    command.add_argument(
        "workload", nargs="?", help="a workload, 'host' for host costs, or a ladder: 'gemm' or 'reduce' (default: all)"
    )
    command.add_argument(
        "sizes", nargs="*", metavar="name=value", help="other sizes; for a ladder, a rung and a type too"
    )
    command.add_argument("--list", action="store_true", help="show the workloads and their parameters")
    command.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name matches")
    command.add_argument("--providers", default="", metavar="REGEX", help="run the providers whose name matches")
    command.add_argument("--json", metavar="FILE", help="also write the results there, after each case")
    command.add_argument("--plot", nargs="?", const="", metavar="FILE", help="draw the ratios, or a ladder's rates")
    command.add_argument("--profile", action="store_true", help="run a ladder's rung under Nsight Compute")
    command.set_defaults(run=bench)
    return parser


def main() -> int:
    arguments = make_parser().parse_args()
    try:
        status: int = arguments.run(arguments)
    except (RuntimeError, ValueError, OSError, treadle.cudnnGraphNotSupportedError) as error:
        print(f"treadle: {error}", file=sys.stderr)
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main())
