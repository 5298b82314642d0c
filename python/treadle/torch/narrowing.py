"""Weights that are kept in a wider type than a product takes, as under autocast.

The op rounds them itself and keeps the copy for its backward pass, which writes their gradients in the wide type. A
cast outside the op would cost each gradient a rounding and another pass over memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import treadle

from .graph_op import autocast
from .op_graph import OpGraph


def autocast_but_for_wide_weights(input: Tensor, *weights: Tensor) -> Sequence[Any]:
    if not torch._C._is_any_autocast_enabled():
        return input, *weights
    input, *cast = autocast(input, *(None if each.dtype == torch.float32 else each for each in weights))
    return input, *(given if each is None else each for given, each in zip(weights, cast, strict=True))


def room_to_narrow(weight: Tensor, input: Tensor) -> Tensor:
    """Empty unless the weight is the wider."""
    is_wider = weight.element_size() > input.element_size()
    return torch.empty_like(weight, dtype=input.dtype) if is_wider else input.new_empty(0)


def narrowed(
    graph: OpGraph, weight: treadle.tensor, room: Tensor, view: Callable[[Tensor], Tensor] = lambda whole: whole
) -> treadle.tensor:
    """For the forward pass: that view of the weight, by way of `room` if there is any."""
    weight = graph.view(weight, view)
    return graph.write(graph.identity(weight), room, view) if room.numel() else weight


def as_narrowed(graph: OpGraph, weight: treadle.tensor, saved: treadle.tensor | None) -> treadle.tensor:
    """For the backward pass."""
    return saved if saved and graph.tensor_of(saved).numel() else weight
