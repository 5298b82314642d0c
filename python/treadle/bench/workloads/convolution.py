"""Convolutions in bf16 on channels-last tensors, and causal_conv1d."""

from typing import Any

import torch
from torch.nn import functional

from ..frame import Case, Sizes, compiled, eager, graphs, randn, workload
from .matmul import gradients

PASSES = ("forward", "dgrad", "wgrad")


def channels_last(*shape: int) -> Any:
    return randn(*shape).contiguous(memory_format=torch.channels_last)


@workload(
    standard=[
        {"n": 128, "c": 256, "k": 256, "hw": 14, "r": 3, "fused": 1},
        {"n": 128, "c": 64, "k": 256, "hw": 56, "r": 1, "fused": 1},
        {"n": 8, "c": 512, "k": 512, "hw": 64, "r": 3, "fused": 1},
        {"n": 128, "c": 3, "k": 64, "hw": 224, "r": 7, "stride": 2, "fused": 1},
        *({"n": 128, "c": 144, "k": 144, "hw": 56, "r": 3, "groups": 144, "which": which} for which in PASSES),
        *({"n": 128, "c": 192, "k": 192, "hw": 28, "r": 7, "groups": 192, "which": which} for which in PASSES),
    ]
)
def convolution(
    n: int, c: int, k: int, hw: int, r: int, stride: int = 1, groups: int = 1, which: str = "forward", fused: int = 0
) -> Case:
    """k filters of r x r on n images of hw x hw. `fused` adds a bias and ReLU to the forward pass."""
    if which not in PASSES or (fused and which != "forward"):
        raise ValueError(f"which must be one of {PASSES}, and only the first can be fused")
    torch.backends.cudnn.benchmark = True
    side = (hw + 2 * (r // 2) - r) // stride + 1
    x, w, dy = channels_last(n, c, hw, hw), channels_last(k, c // groups, r, r), channels_last(n, k, side, side)
    bias = channels_last(1, k, 1, 1)
    settings: dict[str, Any] = {"padding": [r // 2] * 2, "stride": [stride] * 2, "dilation": [1, 1]}

    def body(api: Any, g: Any, bind: Any) -> dict[Any, Any]:
        if which == "dgrad":
            return {g.conv_dgrad(bind(dy), bind(w), **settings): torch.empty_like(x)}
        if which == "wgrad":
            return {g.conv_wgrad(bind(x), bind(dy), **settings): torch.empty_like(w)}
        y = g.conv_fprop(bind(x), bind(w), **settings)
        return {g.relu(g.bias(y, bind(bias))) if fused else y: torch.empty_like(dy)}

    def plain(x: Any, w: Any, dy: Any) -> Any:
        if which == "dgrad":
            return torch.nn.grad.conv2d_input(x.shape, w, dy, groups=groups, **settings)
        if which == "wgrad":
            return torch.nn.grad.conv2d_weight(x, w.shape, dy, groups=groups, **settings)
        y = functional.conv2d(x, w, groups=groups, **settings)
        return (y + bias).relu_() if fused else y

    return Case(
        graphs(body) | {"torch": eager(plain, x, w, dy)},
        reference=lambda: plain(x.float(), w.float(), dy.float()),
        tolerance=1e-2,
        flops=2 * dy.numel() * w[0].numel(),
        bytes=x.nbytes + w.nbytes + dy.nbytes,
    )


def resnet50_layers() -> list[Sizes]:
    """Each distinct layer once, with how often it occurs. The stride is on the 3 x 3 convolution."""
    layers, channels, side = [(3, 64, 224, 7, 2)], 64, 56
    for width, blocks, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        layers += [
            (channels, 4 * width, side, 1, stride),
            (channels, width, side, 1, 1),
            (width, width, side, 3, stride),
        ]
        channels, side = 4 * width, side // stride
        layers += [(width, channels, side, 1, 1)] * blocks
        layers += [(channels, width, side, 1, 1), (width, width, side, 3, 1)] * (blocks - 1)
    names = ("c", "k", "hw", "r", "stride")
    return [dict(zip(names, layer, strict=True), count=layers.count(layer)) for layer in dict.fromkeys(layers)]


@workload(standard=[layer | {"which": which} for which in PASSES for layer in resnet50_layers()], is_suite=True)
def resnet50(c: int, k: int, hw: int, r: int, stride: int, which: str, count: int = 1, n: int = 128) -> Case:
    """The total counts each layer as often as the network has it."""
    case = convolution(n, c, k, hw, r, stride, which=which)
    case.count = count
    return case


@workload(
    standard=[
        {"batch": 8, "d": 4096, "length": 2048, "transposed": transposed, "backward": backward}
        for backward in (0, 1)
        for transposed in (0, 1)
    ]
)
def causal_conv1d(batch: int, d: int, length: int, taps: int = 4, transposed: int = 0, backward: int = 0) -> Case:
    """With a bias and SiLU. `transposed` makes the channels contiguous."""
    x, dy = (randn(batch, length, d).mT if transposed else randn(batch, d, length) for _ in range(2))
    inputs = x, randn(d, taps), randn(d)

    def body(api: Any, g: Any, bind: Any) -> dict[Any, Any]:
        tensors = *map(bind, inputs), api.pointwise_mode.SWISH_FWD
        outputs = g.causal_conv1d_backward(bind(dy), *tensors) if backward else [g.causal_conv1d(*tensors)]
        return dict(zip(outputs, map(torch.empty_like, inputs), strict=False))

    def plain(x: Any, w: Any, bias: Any) -> Any:
        return functional.silu(functional.conv1d(x, w[:, None], bias, padding=taps - 1, groups=d)[..., :length])

    exact = tuple(tensor.float() for tensor in inputs)
    peer = gradients(torch.compile(plain, dynamic=False), inputs, dy) if backward else compiled(plain, *inputs)
    return Case(
        {"treadle": graphs(body)["treadle"], "torch.compile": peer},
        reference=gradients(plain, exact, dy)() if backward else lambda: plain(*exact),
        tolerance=2e-2,
        bytes=(3 if backward else 2) * x.nbytes,
    )
