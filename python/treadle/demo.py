"""`python -m treadle demo`: two graphs, built, run, checked against float64 and timed. It needs only NumPy."""

import math
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import treadle

RANDOM = np.random.default_rng(0)
CHECKED_ROWS = 16


@dataclass
class Problem:
    title: str
    inputs: dict[treadle.tensor, Any]
    output: treadle.tensor
    flops: float
    reference: Callable[[Any], Any]
    """The given rows of the output, in float64."""


def normal(dtype: Any, *shape: int, scale: float = 1.0) -> Any:
    return (RANDOM.standard_normal(shape, np.float32) * scale).astype(dtype)


def attention(graph: treadle.pygraph, dtype: Any, is_large: bool) -> Problem:
    shape = (1, 16, 8192, 128) if is_large else (1, 4, 1024, 64)
    batch, heads, length, size = shape
    q, k, v = (normal(dtype, *shape) for _ in range(3))
    inputs = {graph.tensor(shape, name=name): array for name, array in zip("qkv", (q, k, v), strict=True)}
    query, key, value = inputs
    output, _ = graph.sdpa(
        query, key, value, attn_scale=size**-0.5, use_causal_mask=True, generate_stats=False, name="attention"
    )
    output.set_dim(shape)

    def reference(rows: Any) -> Any:
        scores = q[:, :, rows].astype(float) @ k.astype(float).swapaxes(2, 3) * size**-0.5
        weights = np.exp(scores) * (np.arange(length) <= rows[:, None])
        return weights @ v.astype(float) / weights.sum(3, keepdims=True)

    flops = 2 * batch * heads * length * (length + 1) * size
    return Problem(f"Causal attention, {batch} x {heads} heads x {length} x {size}", inputs, output, flops, reference)


def fused_matmul(graph: treadle.pygraph, dtype: Any, is_large: bool) -> Problem:
    m, n, k = (8192, 4096, 4096) if is_large else (1024, 1024, 512)
    x, w, b = normal(dtype, 1, m, k), normal(dtype, 1, k, n, scale=k**-0.5), normal(dtype, 1, 1, n)
    inputs = {graph.tensor(array.shape, name=name): array for name, array in zip("xwb", (x, w, b), strict=True)}
    activations, weights, bias = inputs
    product = graph.matmul(activations, weights, name="matmul")
    output = graph.gelu_approx_tanh(graph.bias(product, bias, name="bias"), name="gelu")

    def reference(rows: Any) -> Any:
        z = x[:, rows].astype(float) @ w.astype(float) + b
        return z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))

    return Problem(f"Matmul + bias + GELU, {m} x {n} x {k}", inputs, output, 2 * m * n * k, reference)


def seconds_per_run(run: Callable[[], None], handle: int, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        run()
    treadle.synchronize(handle)
    return (time.perf_counter() - start) / count


def demonstrate(declare: Callable[[treadle.pygraph, Any, bool], Problem], handle: int) -> bool:
    is_gpu = treadle.get_device(handle) != "cpu"
    dtype, tolerance = (np.float16, 4e-3) if is_gpu else (np.float32, 2e-5)
    graph = treadle.pygraph("demo", dtype, np.float32, np.float32, handle)
    problem = declare(graph, dtype, is_gpu)
    problem.output.set_output(True)
    print(f"\n{problem.title}, {np.dtype(dtype)}", flush=True)

    start = time.perf_counter()
    graph.build([treadle.heur_mode.A])
    print(f"  built in {1e3 * (time.perf_counter() - start):.1f} ms")
    print(textwrap.indent(graph.explain().rstrip(), "  | "))

    result = np.full(problem.output.get_dim(), np.nan, dtype)
    memory = {}
    for tensor, array in (problem.inputs | {problem.output: result}).items():
        memory[tensor] = treadle.DeviceMemory(handle, array.nbytes)
        memory[tensor].write(array)
    workspace = treadle.DeviceMemory(handle, graph.get_workspace_size())
    pack = {tensor: buffer.address for tensor, buffer in memory.items()}

    def run() -> None:
        graph.execute(pack, workspace.address)

    seconds_per_run(run, handle, 2)
    seconds = seconds_per_run(run, handle, 20 if is_gpu else 3)
    memory[problem.output].read(result)

    rows = np.linspace(0, result.shape[-2] - 1, CHECKED_ROWS).astype(int)
    expected = problem.reference(rows)
    error = (np.abs(result[..., rows, :] - expected).max(-1) / np.abs(expected).max(-1)).max()
    is_right = bool(error <= tolerance and np.isfinite(result).all())
    print(f"  relative error {error:.1e} against float64 on {CHECKED_ROWS} rows: {'ok' if is_right else 'WRONG'}")
    rate = f"{problem.flops / seconds / 1e12:.0f} TFLOP/s" if is_gpu else f"{problem.flops / seconds / 1e9:.0f} GFLOP/s"
    print(f"  {1e3 * seconds:.3f} ms, {rate}")
    return is_right


def run_demo(device: str | None) -> int:
    handle = treadle.create_handle(device)
    print(f"treadle {treadle.__version__} on {treadle.get_device(handle)}")
    verdicts = [demonstrate(declare, handle) for declare in (attention, fused_matmul)]
    return 0 if all(verdicts) else 1
