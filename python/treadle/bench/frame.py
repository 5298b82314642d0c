"""What a workload is made of."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import treadle

from .timing import DEVICE, device_microseconds

Run = Callable[[], Any]
"""Does the work once, and returns its result or a sequence of them."""
Provider = Callable[[], Run]
"""Builds or compiles, which is not timed."""
Body = Callable[[Any, Any, Callable[[Any], Any]], dict[Any, Any]]
"""body(api, graph, bind) declares a graph and returns {output: its buffer}. bind(buffer) declares an input."""
Sizes = dict[str, Any]

TUNED_PLANS = 5
COPY = "copy"
"""A provider that only moves as many bytes as the others must, so that its result is not checked."""


@dataclass
class Case:
    """A workload at one size."""

    providers: dict[str, Provider]
    reference: Run
    """The exact results, in the providers' order. Only the element counts of their shapes must agree."""
    tolerance: float
    """Of the largest error in a result, as a fraction of its largest magnitude."""
    flops: float = 0
    bytes: float = 0
    select: Callable[[Any], Any] = lambda result: result
    """The part of each result that the reference gives, where the whole would be too costly."""
    count: int = 1
    """How many times it goes into the total of a suite."""


@dataclass
class Workload:
    make: Callable[..., Case]
    standard: Sequence[Sizes]
    host_sizes: Callable[[int], Sizes] | None
    is_suite: bool = False


WORKLOADS: dict[str, Workload] = {}


def workload(
    standard: Sequence[Sizes], host_sizes: Callable[[int], Sizes] | None = None, is_suite: bool = False
) -> Callable[[Callable[..., Case]], Callable[..., Case]]:
    """Registers a function from sizes to a Case, under its own name.

    `standard` is the sizes that run by default. `host_sizes` turns a length into a small size, for the host costs.
    A suite has so many sizes that it runs only when it is named.
    """

    def register(make: Callable[..., Case]) -> Callable[..., Case]:
        WORKLOADS[make.__name__] = Workload(make, standard, host_sizes, is_suite)
        return make

    return register


def optional(name: str) -> Any:
    """The module, or None if it is not installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def randn(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(*shape, device=DEVICE).to(dtype)


def eager(function: Callable[..., Any], *arguments: Any) -> Provider:
    return lambda: lambda: function(*arguments)


def compiled(function: Callable[..., Any], *arguments: Any) -> Provider:
    return lambda: functools.partial(torch.compile(function, dynamic=False), *arguments)


def graphs(body: Body) -> dict[str, Provider]:
    """The same graph on treadle and, where it is installed, on the original: its default plan and its fastest."""
    providers: dict[str, Provider] = {"treadle": lambda: build(treadle, body)}
    if DEVICE == "cuda" and (original := optional("cudnn")) and original.pygraph is not treadle.pygraph:
        providers["cudnn"] = lambda: build(original, body)
        providers["cudnn.tuned"] = lambda: build(original, body, tuned=True)
    return providers


@functools.cache
def _handle(api: Any) -> Any:
    return api.create_handle(DEVICE) if api is treadle else api.create_handle()


def build(api: Any, body: Body, tuned: bool = False) -> Run:
    """The run returns the output buffers. Untyped tensors are bf16, and all arithmetic is fp32."""
    handle, fp32 = _handle(api), api.data_type.FLOAT
    if DEVICE == "cuda":
        api.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    graph = api.pygraph("bench", api.data_type.BFLOAT16, fp32, fp32, handle=handle)
    pack = {}

    def bind(buffer: Any) -> Any:
        is_by_value = buffer.device.type != DEVICE
        tensor = graph.tensor(buffer.shape, buffer.stride(), buffer.dtype, is_pass_by_value=is_by_value)
        pack[tensor] = buffer
        return tensor

    outputs = body(api, graph, bind)
    for tensor, buffer in outputs.items():
        if tensor.get_data_type() != api.data_type.FP4_E2M1:  # No buffer describes that, so the body does.
            tensor.set_output(True).set_dim(buffer.shape).set_stride(buffer.stride()).set_data_type(buffer.dtype)
    pack.update(outputs)
    results = list(outputs.values())

    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([api.heur_mode.A, api.heur_mode.FALLBACK])
    if api is treadle and torch.backends.cuda.matmul.allow_tf32:
        graph.select_numeric_notes([api.numerical_note.DOWN_CONVERT_INPUTS])
    graph.check_support()

    def runner(execute: Callable[..., None], workspace_size: int, *plan: int) -> Run:
        workspace = torch.empty(workspace_size, dtype=torch.uint8, device=DEVICE)

        def run() -> Any:
            execute(pack, workspace, *plan, handle=handle)
            return results

        return run

    if not tuned:
        graph.build_plans()
        return runner(graph.execute, graph.get_workspace_size())
    runs = {}
    indices = list(range(min(graph.get_execution_plan_count(), TUNED_PLANS)))
    if api is treadle:  # Not by autotune, whose winner would become the default plan of later runs.
        others = range(1, graph.get_execution_plan_count())
        indices = [0, *(index for index in others if "hopper" in graph.get_plan_name_at_index(index))]
    for index in indices:
        with contextlib.suppress(api.cudnnGraphNotSupportedError, RuntimeError):  # Some plans do not build.
            graph.build_plan_at_index(index)
            runs[index] = runner(graph.execute_plan_at_index, graph.get_workspace_size_plan_at_index(index), index)
    times = {index: device_microseconds(run)[0] for index, run in runs.items()}
    for index, microseconds in times.items() if api is treadle else ():
        print(f"    {microseconds:10.2f} us  {graph.get_plan_name_at_index(index)}")
    return runs[min(times, key=times.__getitem__)]
