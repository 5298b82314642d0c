"""python -m treadle.bench.torch_calls: the host time of an eager call, beside the PyTorch code that it replaces.

The tensors are so small that a GPU keeps up with the launches. On the CPU the time includes the work.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import treadle.torch as ours

from .frame import randn
from .timing import DEVICE, synchronize

CALLS, ROUNDS = 100, 9
TOKENS, WIDTH = (16, 64) if DEVICE == "cuda" else (1, 8)


def plain_rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def plain_mlp(x: Any, w_gate: Any, w_up: Any, w_down: Any) -> Any:
    return functional.linear(functional.silu(functional.linear(x, w_gate)) * functional.linear(x, w_up), w_down)


def cases(requires_grad: bool) -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    """For each of our functions, PyTorch's and the arguments of both."""
    shapes = ((1, 1, TOKENS, WIDTH), (WIDTH, WIDTH), (WIDTH,), (1, WIDTH, TOKENS, 1), (WIDTH, WIDTH, 1, 1))
    x, matrix, vector, image, window = (randn(*shape).requires_grad_(requires_grad) for shape in shapes)
    table = randn(TOKENS, WIDTH // 2)
    return {
        "scaled_dot_product_attention": (functional.scaled_dot_product_attention, (x, x, x, None, 0.0, True)),
        "linear": (functional.linear, (x, matrix, vector)),
        "gated_mlp": (plain_mlp, (x, matrix, matrix, matrix)),
        "rms_norm": (functional.rms_norm, (x, (WIDTH,), vector)),
        "layer_norm": (functional.layer_norm, (x, (WIDTH,), vector, vector)),
        "rope": (plain_rope, (x, table, table)),
        "conv2d": (functional.conv2d, (image, window, vector)),
    }


def microseconds(run: Callable[[], object]) -> float:
    rounds = []
    for _ in range(ROUNDS):
        synchronize()
        start = time.perf_counter()
        for _call in range(CALLS):
            run()
        rounds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(rounds) / CALLS


def both_passes(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], object]:
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    gradient = torch.ones_like(function(*arguments))
    return lambda: torch.autograd.grad(function(*arguments), leaves, gradient)


def main() -> None:
    print(f"{'us on the host: treadle, PyTorch':32}{'inference':>16}{'training':>16}{'with backward':>16}")
    inference, training = cases(requires_grad=False), cases(requires_grad=True)
    for name, (theirs, arguments) in training.items():
        functions = (getattr(ours, name), theirs)
        runs: list[Callable[[], object]] = [
            functools.partial(function, *given) for given in (inference[name][1], arguments) for function in functions
        ]
        runs += [both_passes(function, arguments) for function in functions]
        print(f"{name:32}" + "".join(f"{microseconds(run):8.1f}" for run in runs))


if __name__ == "__main__":
    main()
