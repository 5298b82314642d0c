"""How work is timed."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REST_SECONDS = 0.2
BUDGET_MICROSECONDS = 40e3


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def device_microseconds(run: Callable[[], Any]) -> tuple[float, list[Any]]:
    """The median time, and the results of the last timed run.

    On a GPU the runs are replays of a CUDA graph, with the L2 cache flushed before each.
    """
    run()
    for result in as_list(run()):  # So that what is checked cannot come from an earlier run or provider.
        result.detach().fill_(float("nan") if result.is_floating_point() else 1)
    median_of, results = _replays(run) if DEVICE == "cuda" else _calls(run)
    count = int(min(max(BUDGET_MICROSECONDS / median_of(3), 7), 100))
    return median_of(count), results


@functools.cache
def _larger_than_l2() -> Any:
    return torch.ones(64 << 20, device="cuda")


def _replays(run: Callable[[], Any]) -> tuple[Callable[[int], float], list[Any]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = as_list(run())
    synchronize()
    time.sleep(REST_SECONDS)  # Every provider starts from the same power state.

    def median_of(count: int) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            _larger_than_l2().sum()  # Reading leaves no dirty lines for the timed kernel to write back.
            start.record()
            graph.replay()
            end.record()
        synchronize()
        return 1e3 * float(statistics.median(start.elapsed_time(end) for start, end in events))

    return median_of, results


def _calls(run: Callable[[], Any]) -> tuple[Callable[[int], float], list[Any]]:
    results: list[Any] = []

    def once() -> float:
        start = time.perf_counter()
        results[:] = as_list(run())
        return 1e6 * (time.perf_counter() - start)

    return lambda count: statistics.median(once() for _ in range(count)), results
