"""Which rungs of a ladder are asked for, and their counters. It leaves PyTorch out, which is slow under a profiler."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

import treadle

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
        "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
        *map(STALL.format, ["long_scoreboard", "barrier"]),
    ],
}
DEFAULT_SIZES = {"gemm": {"m": 4096, "n": 4096, "k": 4096}, "reduce": {"n": 1 << 28}}
TYPES = {"gemm": ["fp32", "fp16"], "reduce": ["fp32"]}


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

    def rungs(self) -> dict[str, tuple[str, str]]:
        """The direct call and the algorithm of each, by name."""
        call = "reduce_sum" if self.ladder == "reduce" else "hgemm" if self.dtype == "fp16" else "sgemm"
        rungs = {name: (call, name) for name in treadle.algorithms(call) if name != "fastest"}
        if call == "sgemm" and "tf32_mma" in treadle.algorithms("tf32_gemm"):
            rungs |= {"tf32_mma": ("tf32_gemm", "tf32_mma"), "tf32_production": ("tf32_gemm", "production")}
        if self.rung not in ("all", *rungs):
            raise ValueError(f"there is no rung '{self.rung}' in {self.dtype} here; there are all, {', '.join(rungs)}")
        return {name: rung for name, rung in rungs.items() if self.rung in ("all", name)}


def profile(request: Request) -> int:
    """Runs this module under Nsight Compute, for the counters that the walkthroughs name."""
    if shutil.which("ncu") is None:
        raise RuntimeError("--profile needs Nsight Compute's `ncu` on the PATH; it comes with the CUDA toolkit")
    request.rungs()  # A bad name is explained here, and not by the profiler.
    counters = ["gpu__time_duration.sum", "smsp__inst_executed.sum", *COUNTERS[request.ladder]]
    options = ["--clock-control", "none", "--metrics", ",".join(counters)]
    return subprocess.run(["ncu", *options, sys.executable, "-m", __name__, *request.words()]).returncode


def run_once(request: Request) -> None:
    sizes, dtype = request.sizes, np.float16 if request.dtype == "fp16" else np.float32
    shapes: list[Any] = [(sizes["m"], sizes["k"]), (sizes["k"], sizes["n"])] if "k" in sizes else [sizes["n"]]
    arrays = [np.ones(shape, dtype) for shape in shapes]
    for name, (call, algorithm) in request.rungs().items():
        getattr(treadle, call)(*arrays, algorithm=algorithm)
        print(f"ran {name}")


if __name__ == "__main__":
    run_once(Request.parse(sys.argv[1], sys.argv[2:]))
