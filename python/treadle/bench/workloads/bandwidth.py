"""Pointwise work, moves and every norm on 256 MB inputs, each beside a plain copy of as many bytes as it must move."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..frame import COPY, Body, Case, Provider, Run, Sizes, eager, graphs, randn, workload
from ..timing import DEVICE
from .norms import EPSILON, TOLERANCE, floats, gradients, scalar

Dims = tuple[int, ...]

INPUT_BYTES = 256 << 20
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def checking(count: int, body: Body) -> dict[str, Provider]:
    """The graph's providers, of whose results only the first `count` are checked."""

    def shortened(provider: Provider) -> Run:
        run = provider()
        return lambda: run()[:count]

    return {name: partial(shortened, provider) for name, provider in graphs(body).items()}


def norm(kind: str, x: Any, backward: bool) -> Case:
    """Layer, RMS and adaptive norms take [batch, tokens, width]. A batch norm counts two reads."""
    is_image = kind in ("instance", "batch")
    axes = {"instance": (2, 3), "batch": (0, 2, 3)}.get(kind, (2,))
    scale_dims = (1, x.shape[1], 1, 1) if is_image else (x.shape[0] if kind == "adaptive" else 1, 1, x.shape[2])
    scale, bias = (randn(*scale_dims, dtype=torch.float32 if is_image else x.dtype) for _ in range(2))
    dy = torch.randn_like(x)
    mean = x.float().mean(axes, keepdim=True) * (kind != "rms")
    inverse = ((x.float() - mean).square().mean(axes, keepdim=True) + EPSILON).rsqrt()
    name = {"adaptive": "adalayernorm"}.get(kind, f"{kind}norm")

    def forward_body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        node, phase = getattr(graph, name), api.norm_forward_phase.TRAINING
        inputs, epsilon = [bind(x), bind(scale), None if kind == "rms" else bind(bias)], scalar(EPSILON, x.ndim)
        if kind == "batch":
            y, *statistics = node(*inputs, bind(bias), bind(bias), bind(epsilon), bind(scalar(0.1)))
        else:
            y, *statistics = node(phase, *inputs, bind(epsilon))
        return {y: torch.empty_like(x)} | {tensor: torch.empty_like(mean) for tensor in statistics}

    def backward_body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        saved = [bind(inverse), False] if kind == "rms" else [bind(mean), bind(inverse)]
        dx, *others = getattr(graph, f"{name}_backward")(bind(dy), bind(x), bind(scale), *saved)
        return {dx: torch.empty_like(x)} | {tensor: torch.empty_like(scale) for tensor in others if tensor is not None}

    def formula(x: Any, scale: Any, bias: Any = None) -> Any:
        if kind == "adaptive":
            return torch.addcmul(bias, F.layer_norm(x, x.shape[2:], eps=EPSILON), scale)
        if kind == "rms":
            return F.rms_norm(x, x.shape[2:], scale.view(-1), EPSILON)
        if kind == "layer":
            return F.layer_norm(x, x.shape[2:], scale.view(-1), bias.view(-1), EPSILON)
        operation = F.batch_norm if kind == "batch" else F.instance_norm
        return operation(x, None, None, scale.view(-1), bias.view(-1), True, eps=EPSILON)

    inputs = [x, scale] if kind == "rms" else [x, scale, bias]
    moved = ((1 + backward) * (2 if kind == "batch" else 1) + 1) * x.nbytes
    if backward:
        providers = graphs(backward_body) | {"torch": lambda: gradients(formula, dy, *inputs)}
        return Case(providers, lambda: gradients(formula, *floats(dy, *inputs))(), TOLERANCE, bytes=moved)
    providers = checking(1, forward_body) | {"torch": eager(formula, *inputs)}
    return Case(providers, lambda: formula(*floats(*inputs)), TOLERANCE, bytes=moved)


def bias_relu(x: Any) -> Case:
    bias = randn(1, x.shape[1], 1, 1, dtype=x.dtype)

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        return {graph.relu(graph.add(bind(x), bind(bias))): torch.empty_like(x)}

    return Case(graphs(body), lambda: F.relu(x.float() + bias), TOLERANCE, bytes=2 * x.nbytes)


def swiglu_backward(gate: Any) -> Case:
    up, dy = torch.randn_like(gate), torch.randn_like(gate)

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        grad, gates = bind(dy), bind(gate)
        results = graph.swish_backward(graph.mul(grad, bind(up)), gates), graph.mul(grad, graph.swish(gates))
        return {result: torch.empty_like(gate) for result in results}

    def reference() -> Any:
        return gradients(lambda gate, up: F.silu(gate) * up, *floats(dy, gate, up))()

    return Case(graphs(body), reference, TOLERANCE, bytes=5 * gate.nbytes)


def adam(weight: Any) -> Case:
    grad, first, second = torch.randn_like(weight), torch.randn_like(weight), torch.rand_like(weight)

    def step(add: Any, mul: Any, rsqrt: Any, number: Any, weight: Any, grad: Any, first: Any, second: Any) -> list[Any]:
        first = add(mul(first, number(0.9)), mul(grad, number(0.1)))
        second = add(mul(second, number(0.99)), mul(mul(grad, grad), number(0.01)))
        return [add(weight, mul(mul(first, rsqrt(add(second, number(1e-8)))), number(-0.1))), first, second]

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        tensors = map(bind, (weight, grad, first, second))
        results = step(graph.add, graph.mul, graph.rsqrt, lambda value: bind(scalar(value, weight.ndim)), *tensors)
        return {result: torch.empty_like(weight) for result in results}

    def reference() -> Any:
        return step(torch.add, torch.mul, torch.rsqrt, float, *floats(weight, grad, first, second))

    return Case(graphs(body), reference, TOLERANCE, bytes=7 * weight.nbytes)


def rope(is_normed: bool, x: Any) -> Case:
    """Of [tokens, heads, channels], perhaps after an RMS norm of each head."""
    x, angles = x[None].transpose(1, 2), randn(x.shape[0], 1, 1, x.shape[2], dtype=torch.float32)
    scale = randn(1, 1, 1, x.shape[3], dtype=x.dtype)

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        source = bind(x)
        if is_normed:
            source, _ = graph.rmsnorm(
                api.norm_forward_phase.INFERENCE, source, bind(scale), epsilon=bind(scalar(EPSILON))
            )
        return {graph.rope(source, bind(angles)): torch.empty_like(x)}

    def reference() -> Any:
        source = F.rms_norm(x.float(), x.shape[3:], scale.float().view(-1), EPSILON) if is_normed else x.float()
        low, high = source.chunk(2, 3)
        return source * angles[:, 0, 0].cos() + torch.cat([-high, low], 3) * angles[:, 0, 0].sin()

    return Case(graphs(body), reference, TOLERANCE, bytes=2 * x.nbytes + angles.nbytes)


def transpose(x: Any) -> Case:
    """An image changes its layout; anything else has its last two axes swapped."""
    source = x if x.ndim == 4 else x.mT
    layout = torch.channels_last if source.is_contiguous() and x.ndim == 4 else torch.contiguous_format

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        return {graph.identity(bind(source)): torch.empty_like(source, memory_format=layout)}

    providers = graphs(body) | {"torch": lambda: lambda: source.contiguous(memory_format=layout)}
    return Case(providers, lambda: source, tolerance=0, bytes=2 * x.nbytes)


def concatenate(x: Any) -> Case:
    """Joins two halves along axis 1."""
    pieces = [piece.clone(memory_format=torch.preserve_format) for piece in x.chunk(2, 1)]

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        return {graph.concatenate([bind(piece) for piece in pieces], 1): torch.empty_like(x)}

    return Case(graphs(body) | {"torch": eager(torch.cat, pieces, 1)}, lambda: x, tolerance=0, bytes=2 * x.nbytes)


def quantize(bits: int, x: Any) -> Case:
    """To MXFP8 or NVFP4, along the last axis."""
    block, scale_type = (32, torch.float8_e8m0fnu) if bits == 8 else (16, torch.float8_e4m3fn)
    codes = x.new_empty(*x.shape[:-1], x.shape[-1] * bits // 8, dtype=torch.float8_e4m3fn if bits == 8 else torch.uint8)
    scales = x.new_empty(*x.shape[:-1], x.shape[-1] // block, dtype=scale_type)

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        y, scale = graph.block_scale_quantize(bind(x), block, x.ndim - 1)
        if bits == 4:
            y.set_output(True).set_data_type(api.data_type.FP4_E2M1)
        return {y: codes, scale: scales}

    def dequantized(codes: Any) -> Any:
        table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=DEVICE)
        values = codes if bits == 8 else table[torch.stack([codes & 15, codes >> 4], -1).int()]
        return values.float().view(-1, block) * scales.float().view(-1, 1)

    moved = x.nbytes + codes.nbytes + scales.nbytes
    return Case(checking(1, body), lambda: x, tolerance=0.07 if bits == 8 else 0.2, bytes=moved, select=dequantized)


MOVES: dict[str, Callable[[Any], Case]] = {
    "bias+relu": bias_relu,
    "swiglu_backward": swiglu_backward,
    "adam": adam,
    "rope": partial(rope, False),
    "rms+rope": partial(rope, True),
    "transpose": transpose,
    "concatenate": concatenate,
    "mxfp8": partial(quantize, 8),
    "nvfp4": partial(quantize, 4),
}


def filling(op: str, *inner: int, **options: Any) -> Sizes:
    """With as long a first axis as makes the input 256 MB."""
    outer = INPUT_BYTES // (math.prod(inner) * TYPES[options.get("dtype", "bf16")].itemsize)
    return {"op": op, "dims": (outer, *inner), **options}


def standard_sizes() -> list[Sizes]:
    sizes = [filling("swiglu_backward", 1, 4096), filling("adam", 1, 4096, dtype="fp32")]
    sizes += [filling(op, 1, 4096) for op in ("mxfp8", "nvfp4")]
    sizes += [filling(op, 32, 128) for op in ("rope", "rms+rope")]
    sizes += [filling("transpose", *inner) for inner in ((8192, 16384), (4099, 8191))]
    sizes += [filling("transpose", 4099, 4097, dtype="fp32")]
    sizes += [filling("concatenate", width, 1) for width in (4096, 1001)]
    images = (256, 56, 56), (2048, 7, 7), (35, 56, 56)
    for layout in ("nchw", "nhwc"):
        sizes += [
            filling(op, *inner, layout=layout) for op in ("bias+relu", "transpose", "concatenate") for inner in images
        ]
    for direction in ({}, {"backward": True}):
        for width in (128, 768, 1001, 4096, 4100, 16384, 50257):
            sizes += [filling(op, 1, width, **direction) for op in ("layer", "rms")]
        sizes += [filling("layer", 1, width, dtype="fp32", **direction) for width in (1001, 4096)]
        sizes += [filling("adaptive", 1024, 1152, **direction)]
        for layout in ("nchw", "nhwc"):
            sizes += [filling("batch", *inner, layout=layout, **direction) for inner in images]
            for inner in ((512, 28, 28), (256, 56, 56), (128, 112, 112), (64, 256, 256)):
                sizes += [filling("instance", *inner, layout=layout, **direction)]
    return sizes


@workload(standard=standard_sizes(), is_suite=True)
def bandwidth(op: str, dims: Dims, layout: str = "nchw", dtype: str = "bf16", backward: bool = False) -> Case:
    """`op` is a key of MOVES, or a norm: layer, rms, adaptive, instance or batch."""
    x = randn(*dims, dtype=TYPES[dtype])
    if layout == "nhwc":
        x = x.contiguous(memory_format=torch.channels_last)
    case = MOVES[op](x) if op in MOVES else norm(op, x, backward)

    def copy() -> Run:
        source = randn(int(case.bytes) // 8, dtype=torch.float32)
        return partial(torch.neg, source, out=torch.empty_like(source))

    case.providers[COPY] = copy
    return case
