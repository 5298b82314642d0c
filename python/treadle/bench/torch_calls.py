"""python -m treadle.bench.torch_calls: the host time of an eager call, beside the PyTorch code that it replaces.

The tensors are so small that a GPU keeps up with the launches. On the CPU the time includes the work.
"""

import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import treadle.torch as ours
from treadle.torch.graph_op import GraphOp

from .frame import randn
from .timing import DEVICE, synchronize

CALLS, ROUNDS = 100, 9
TOKENS, WIDTH = (16, 64) if DEVICE == "cuda" else (1, 8)


def plain_rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def plain_mlp(x: Any, w_gate: Any, w_up: Any, w_down: Any) -> Any:
    return functional.linear(functional.silu(functional.linear(x, w_gate)) * functional.linear(x, w_up), w_down)


def plain_causal(x: Any, weight: Any) -> Any:
    return functional.conv1d(x, weight[:, None], padding=weight.shape[1] - 1, groups=len(weight))[..., : x.shape[2]]


def cases(requires_grad: bool) -> dict[str, tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]]:
    """Our function, PyTorch's, and the arguments of both."""

    def leaf(*shape: int) -> Any:
        return randn(*shape).requires_grad_(requires_grad)

    x, rows, matrix, vector = leaf(1, 1, TOKENS, WIDTH), leaf(TOKENS, WIDTH), leaf(WIDTH, WIDTH), leaf(WIDTH)
    image, window = (
        each.contiguous(memory_format=torch.channels_last)
        for each in (leaf(1, WIDTH, TOKENS, 2), leaf(WIDTH, WIDTH, 1, 1))
    )
    table, targets = randn(TOKENS, WIDTH // 2), torch.zeros(TOKENS, dtype=torch.int64, device=DEVICE)
    starts, packed = torch.tensor([0, TOKENS], dtype=torch.int32, device=DEVICE), leaf(TOKENS, 1, WIDTH)
    theirs: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {
        "scaled_dot_product_attention": (functional.scaled_dot_product_attention, (x, x, x, None, 0.0, True)),
        "linear": (functional.linear, (x, matrix, vector)),
        "gated_mlp": (plain_mlp, (x, matrix, matrix, matrix)),
        "rms_norm": (functional.rms_norm, (x, (WIDTH,), vector)),
        "layer_norm": (functional.layer_norm, (x, (WIDTH,), vector, vector)),
        "rope": (plain_rope, (x, table, table)),
        "softmax_cross_entropy": (functional.cross_entropy, (rows, targets)),
        "conv2d": (functional.conv2d, (image, window, vector)),
        "causal_conv1d": (plain_causal, (leaf(1, WIDTH, TOKENS), leaf(WIDTH, 4))),
    }
    if DEVICE == "cuda" and torch.__version__ >= "2.10":
        varlen_attn = importlib.import_module("torch.nn.attention.varlen").varlen_attn
        theirs["varlen_attention"] = (varlen_attn, (packed, packed, packed, starts, starts, TOKENS, TOKENS))
    found = {name: (getattr(ours, name), *case) for name, case in theirs.items()}
    grouped, plain_grouped = (functools.partial(each, offs=starts) for each in (ours.grouped_mm, torch._grouped_mm))
    found["grouped_mm"] = (grouped, plain_grouped, (rows, leaf(2, WIDTH, WIDTH)))
    return found


def microseconds(run: Callable[[], object]) -> float:
    rounds = []
    for _ in range(ROUNDS):
        synchronize()
        start = time.perf_counter()
        for _call in range(CALLS):
            run()
        rounds.append(time.perf_counter() - start)
    return 1e6 * min(rounds) / CALLS


def both_passes(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], object]:
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    gradient = torch.ones_like(function(*arguments))
    return lambda: torch.autograd.grad(function(*arguments), leaves, gradient)


def as_new(run: Callable[[], object]) -> Callable[[], object]:
    """It plans again, as for a shape that it has not met."""
    caches = [op.graphs for op in GraphOp.registered.values()]

    def run_as_new() -> object:
        for cache in caches:
            cache.clear()
        return run()

    return run_as_new


def main() -> None:
    columns = "".join(f"{title:>16}" for title in ("inference", "training", "with backward"))
    print(f"{'us on the host: treadle, PyTorch':32}{columns}{'new shape':>12}")
    inference, training = cases(requires_grad=False), cases(requires_grad=True)
    for name, (*functions, arguments) in training.items():
        runs: list[Callable[[], object]] = [
            functools.partial(function, *given) for given in (inference[name][2], arguments) for function in functions
        ]
        runs += [both_passes(function, arguments) for function in functions]
        times = "".join(f"{microseconds(run):8.1f}" for run in runs)
        print(f"{name:32}{times}{microseconds(as_new(runs[0])):12.0f}")


if __name__ == "__main__":
    main()
