"""Runs a program of score_trace.py on a whole tensor of scores, under autograd."""

from typing import Any

import torch
from torch import Tensor

from .score_trace import DTYPES, Trace, lines_of

_RENAMED = {
    **{f"cmp_{name}": getattr(torch, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "cmp_neq": torch.ne,
    "min": torch.minimum,
    "max": torch.maximum,
    "mod": torch.fmod,
    "gelu": torch.nn.functional.gelu,
    "softplus": torch.nn.functional.softplus,
}


def evaluate(program: str, trace: Trace, scores: Tensor) -> Tensor:
    values: list[Any] = []
    for kind, name, numbers in lines_of(program):
        if name == "score":
            value = scores
        elif name == "index":
            value = torch.arange(scores.shape[numbers[0]], device=scores.device).view(-1, *[1] * (3 - numbers[0]))
        elif name in ("integer", "real"):
            number = (trace.integers if name == "integer" else trace.reals)[numbers[0]]
            value = scores.new_full((1,), number, dtype=DTYPES[kind])
        elif name == "element":
            value = trace.tensors[numbers[0]][tuple(values[line] for line in numbers[1:])]
        elif name == "cast":
            value = values[numbers[0]]
        else:
            function = _RENAMED[name] if name in _RENAMED else getattr(torch, name)
            value = function(*[values[line] for line in numbers])
        values.append(value.to(DTYPES[kind]))
    return values[-1]
