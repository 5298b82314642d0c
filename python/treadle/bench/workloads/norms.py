"""Norms, forward and backward. The memory's bandwidth bounds them all."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..frame import Case, Provider, Run, compiled, eager, graphs, randn, workload

EPSILON = 1e-5
TOLERANCE = 1e-2


def scalar(value: float, rank: int = 4) -> Any:
    return torch.full((1,) * rank, value)


def gradients(function: Callable[..., Any], dy: Any, *inputs: Any) -> Run:
    """Runs only the backward pass."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)


def floats(*tensors: Any) -> list[Any]:
    return [tensor.float() for tensor in tensors]


@workload(
    standard=[
        {"kind": "rms", "rows": 16384, "width": 4096},
        {"kind": "add+rms", "rows": 16384, "width": 4096},
        {"kind": "rms+silu", "rows": 399360, "width": 128},
        {"kind": "layer", "rows": 16384, "width": 768},
        {"kind": "rms", "rows": 32, "width": 8192},
    ],
    host_sizes=lambda rows: {"kind": "rms", "rows": rows, "width": 1024},
)
def norm(kind: str, rows: int, width: int) -> Case:
    """`kind` is layer, rms, add+rms (which also writes the sum) or rms+silu."""
    x, residual, scale = randn(rows, width, 1, 1), randn(rows, width, 1, 1), randn(1, width, 1, 1)

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        phase, epsilon = api.norm_forward_phase.INFERENCE, bind(scalar(EPSILON))
        if kind == "layer":
            return {graph.layernorm(phase, bind(x), bind(scale), bind(scale), epsilon)[0]: torch.empty_like(x)}
        stream = graph.add(bind(x), bind(residual)) if kind == "add+rms" else bind(x)
        y = graph.rmsnorm(phase, stream, bind(scale), epsilon=epsilon)[0]
        outputs = {"rms": lambda: [y], "add+rms": lambda: [y, stream], "rms+silu": lambda: [graph.swish(y)]}[kind]()
        return {output: torch.empty_like(x) for output in outputs}

    def formula(x: Any, residual: Any, scale: Any) -> Any:
        if kind == "layer":
            return F.layer_norm(x, (width,), scale, scale, EPSILON)
        stream = x + residual if kind == "add+rms" else x
        y = F.rms_norm(stream, (width,), scale, EPSILON)
        return (y, stream) if kind == "add+rms" else F.silu(y) if kind == "rms+silu" else y

    flat = x.view(rows, width), residual.view(rows, width), scale.view(width)
    return Case(
        providers=graphs(body) | {"torch": eager(formula, *flat), "torch.compile": compiled(formula, *flat)},
        reference=lambda: formula(*floats(*flat)),
        tolerance=TOLERANCE,
        bytes=(4 if kind == "add+rms" else 2) * x.nbytes,
    )


@workload(standard=[{"rows": 16384, "width": 4096}, {"rows": 1024, "width": 12288}, {"rows": 8192, "width": 128}])
def rms_norm_backward(rows: int, width: int) -> Case:
    x, dy, scale = randn(rows, width, 1, 1), randn(rows, width, 1, 1), randn(1, width, 1, 1)
    inverse = (x.float().square().mean(1, keepdim=True) + EPSILON).rsqrt()

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        dx, dscale, _ = graph.rmsnorm_backward(bind(dy), bind(x), bind(scale), bind(inverse), has_dbias=False)
        return {dx: torch.empty_like(x), dscale: torch.empty_like(scale)}

    def formula(x: Any, scale: Any) -> Any:
        return F.rms_norm(x, (width,), scale, EPSILON)

    flat = dy.view(rows, width), x.view(rows, width), scale.view(width)
    peers: dict[str, Provider] = {
        "torch": lambda: gradients(formula, *flat),
        "torch.compile": lambda: gradients(torch.compile(formula, dynamic=False), *flat),
    }
    return Case(
        providers=graphs(body) | peers,
        reference=lambda: gradients(formula, *floats(*flat))(),
        tolerance=TOLERANCE,
        bytes=3 * x.nbytes,
    )


@workload(
    standard=[
        {"kind": kind, "layout": layout, "batch": 160, "channels": 256, "side": 56}
        for kind in ("batch", "instance")
        for layout in ("nchw", "nhwc")
    ]
)
def image_norm(kind: str, layout: str, batch: int, channels: int, side: int) -> Case:
    """A batch or instance norm in training. A batch norm counts two reads."""
    memory_format = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}[layout]
    x = randn(batch, channels, side, side).contiguous(memory_format=memory_format)
    scale, bias = (randn(1, channels, 1, 1, dtype=torch.float32) for _ in range(2))

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        inputs, epsilon = [bind(x), bind(scale), bind(bias)], bind(scalar(EPSILON))
        if kind == "batch":
            y, *statistics = graph.batchnorm(*inputs, bind(bias), bind(bias), epsilon, bind(scalar(0.1)))
        else:
            y, *statistics = graph.instancenorm(api.norm_forward_phase.TRAINING, *inputs, epsilon)
        shape = (1 if kind == "batch" else batch, channels, 1, 1)
        return {y: torch.empty_like(x)} | {tensor: scale.new_empty(shape) for tensor in statistics}

    def formula(x: Any) -> Any:
        operation = F.batch_norm if kind == "batch" else F.instance_norm
        return operation(x, None, None, scale.view(-1), bias.view(-1), True, eps=EPSILON)

    def only_y(provider: Callable[[], Run]) -> Run:
        run = provider()
        return lambda: run()[0]

    providers: dict[str, Callable[[], Run]] = {name: partial(only_y, make) for name, make in graphs(body).items()}
    return Case(
        providers=providers | {"torch": eager(formula, x)},
        reference=lambda: formula(x.float()),
        tolerance=TOLERANCE,
        bytes=(3 if kind == "batch" else 2) * x.nbytes,
    )
