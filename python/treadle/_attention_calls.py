"""What the original's block-sparse, Flex and HSTU entry points share: explicit calls of one PyTorch op's two passes."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .api_base import TupleDict
from .torch import masked_attention

_DEFAULTS = dict.fromkeys(inspect.signature(masked_attention.forward.allocate).parameters) | {
    "longest_q": 0,
    "longest_kv": 0,
    "query_block_size": 128,
    "key_block_size": 128,
    "bottom_right": True,
    "deterministic": False,
}


def forward(named: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """From the op's arguments by name, the result and the log-sum-exp."""
    with torch.no_grad():
        output, lse = masked_attention.forward(*(_DEFAULTS | named).values())
    return output, lse


def backward(gradient: Tensor, output: Tensor, lse: Tensor, named: dict[str, Any]) -> Sequence[Tensor]:
    with torch.no_grad():
        arguments = (_DEFAULTS | named).values()
        found: Sequence[Tensor] = masked_attention.backward(gradient, output, lse, *arguments, [True] * 3 + [False])
    return found[:3]


def deliver(results: Sequence[Tensor], **targets: Tensor | None) -> TupleDict:
    """Each result under its name, and in the caller's tensor where there is one."""
    delivered = TupleDict()
    for result, (name, target) in zip(results, targets.items(), strict=True):
        if target is not None and target.shape != result.shape:
            raise ValueError(f"{name} has the shape {tuple(target.shape)}, but must have {tuple(result.shape)}")
        delivered[name] = result if target is None else target.detach().copy_(result)
    return delivered


class Compiled:
    """The original's life cycle. Here any `execute` builds what it needs, and keeps it."""

    workspace_size = 0

    def check_support(self) -> bool:
        return True

    def compile(self) -> None:
        pass
