"""The gradients of the tensors that a score function has captured.

The kernels have no way to scatter them, so PyTorch runs the traced programs on a few rows of scores at a time.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .score_trace import DTYPES, lines_of

PARTIAL_BLOCK, FULL_BLOCK = 1, 2
SCORES_AT_A_TIME = 1 << 24

_RENAMED = {
    **{f"cmp_{name}": getattr(torch, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "cmp_neq": torch.ne,
    "min": torch.minimum,
    "max": torch.maximum,
    "mod": torch.fmod,
    "gelu": torch.nn.functional.gelu,
    "softplus": torch.nn.functional.softplus,
}


class Attention(NamedTuple):
    """A forward call, its results, and the gradient of its output."""

    gradient: Tensor
    output: Tensor
    lse: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    block_map: Tensor | None
    block_size: Sequence[int]
    score: str
    mask: str
    captured: Sequence[Any]
    integers: Sequence[int]
    reals: Sequence[float]


def captured_gradients(call: Attention, wanted: Sequence[int]) -> list[Tensor]:
    """In fp32, for the captured tensors at these positions."""
    leaves = [call.captured[index].float() for index in wanted]
    totals = [torch.zeros_like(leaf) for leaf in leaves]
    (batch, heads, queries, features), keys = call.query.shape, call.key.shape[2]
    if not call.score or batch * heads * keys == 0:
        return totals

    def times_keys(rows: Tensor, others: Tensor) -> Tensor:
        return (rows.float().reshape(batch, others.shape[1], -1, rows.shape[3]) @ others.mT).view(
            batch, heads, -1, keys
        )

    def modify(first: int, scores: Tensor, kept: Any, *tensors: Tensor) -> Tensor:
        replaced = dict(zip(wanted, tensors, strict=True))
        captured = [replaced.get(index, each) for index, each in enumerate(call.captured)]
        return _evaluate(call._replace(captured=captured), call.score, first, scores, kept).expand_as(scores)

    key, value, step = call.key.float(), call.value.float(), max(SCORES_AT_A_TIME // (batch * heads * keys), 1)
    for first in range(0, queries, step):
        query, output, d_output, lse = (
            each[:, :, first : first + step] for each in (call.query, call.output, call.gradient, call.lse[..., None])
        )
        scores = times_keys(query, key).mul_(features**-0.5 if call.scale is None else call.scale)
        kept = _kept(call, first, scores)
        modified, pull_back = torch.func.vjp(functools.partial(modify, first, scores, kept), *leaves)
        d_scores = times_keys(d_output, value).sub_((d_output.float() * output).sum(3, keepdim=True))
        is_weighed = kept & (modified > -torch.inf)
        for total, part in zip(
            totals, pull_back(d_scores.mul_((modified - lse).exp_()).where(is_weighed, 0)), strict=True
        ):
            total += part
    return totals


def _coordinate(axis: int, first_query: int, scores: Tensor) -> Tensor:
    start = first_query if axis == 2 else 0
    return torch.arange(start, start + scores.shape[axis], device=scores.device).view(-1, *[1] * (3 - axis))


def _kept(call: Attention, first_query: int, scores: Tensor) -> Any:
    if call.block_map is None:
        return True
    batch, head, query, key = (_coordinate(axis, first_query, scores) for axis in range(4))
    (batches, heads), (rows, columns) = call.block_map.shape[:2], call.block_size
    kind = call.block_map[batch % batches, head // (scores.shape[1] // heads), query // rows, key // columns]
    in_partial = _evaluate(call, call.mask, first_query, scores) if call.mask else True
    return (kind == FULL_BLOCK) | ((kind == PARTIAL_BLOCK) & in_partial)


def _element(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """An index out of range reads 0, as in the kernels."""
    if not indices or tensor.numel() == 0:
        return tensor.sum()
    pairs = list(zip(indices, tensor.shape, strict=True))
    is_inside = functools.reduce(torch.logical_and, [(index >= -extent) & (index < extent) for index, extent in pairs])
    return tensor[tuple(index.clamp(-extent, extent - 1) for index, extent in pairs)].masked_fill(~is_inside, 0)


def _evaluate(call: Attention, program: str, first_query: int, scores: Tensor, kept: Any = True) -> Tensor:
    values: list[Any] = []
    for kind, name, numbers in lines_of(program):
        if name == "score":
            value = scores
        elif name == "index":
            value = _coordinate(numbers[0], first_query, scores)
        elif name in ("integer", "real"):
            number = (call.integers if name == "integer" else call.reals)[numbers[0]]
            value = scores.new_full((1,), number, dtype=DTYPES[kind])
        elif name == "element":
            value = _element(call.captured[numbers[0]], [values[line] for line in numbers[1:]])
            if kept is not True and value.requires_grad:  # Or 0 times an infinite slope at a masked score is NaN.
                value = value.where(kept, value.detach())
        elif name == "cast":
            value = values[numbers[0]]
        else:
            function = _RENAMED[name] if name in _RENAMED else getattr(torch, name)
            value = function(*[values[line] for line in numbers])
        values.append(value.to(DTYPES[kind]))
    return values[-1]
