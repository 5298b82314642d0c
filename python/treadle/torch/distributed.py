"""Importing this lets attention take DTensors that are sharded by batch or by head, with no communication."""

import functools
import math
from typing import Any

from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from . import attention_op
from .graph_op import GraphOp

_TOKENS = ("query", "key", "value", "output", "gradient")
_ROWS = ("lse", "d_lse")
_BROADCAST = ("bias", "key_intervals")
_BATCH_AXES = dict.fromkeys((*_TOKENS, *_ROWS, *_BROADCAST, "seq_len_q", "seq_len_kv"), 0)
_DENSE_HEAD_AXES = dict.fromkeys((*_TOKENS, *_ROWS, *_BROADCAST), 1) | {"sinks": 0}
_PACKED_HEAD_AXES = _DENSE_HEAD_AXES | dict.fromkeys(_ROWS, 0)


def _axes_to_shard(given: dict[str, Any]) -> list[dict[str, int]]:
    """Each way of sharding, as the axis of every tensor that takes part."""
    first = next(iter(given.values()))
    ways = [_BATCH_AXES] if first.ndim == 4 and "page_table" not in given else []
    # Unless the heads divide evenly, a query head may land on another rank than its key head.
    placements = zip(*(spec.placements for spec in given.values()), strict=True)
    may_take_heads = (any(each not in (Replicate(), Shard(0)) for each in along) for along in placements)
    ranks = math.prod(size for size, takes in zip(first.mesh.shape, may_take_heads, strict=True) if takes)
    heads = [spec.shape[1] for name, spec in given.items() if name in _TOKENS]
    if ranks > 1 and heads[0] > 1 and all(count % ranks == 0 or count == 1 for count in heads):
        ways.append(_DENSE_HEAD_AXES if first.ndim == 4 else _PACKED_HEAD_AXES)
    return ways


def _strategies(op: GraphOp, results: list[str], *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """`results` names each result, or in the backward op the argument whose gradient it is."""
    named = dict(zip((each.name for each in op.op._schema.arguments), arguments, strict=True))
    given = {name: spec for name, spec in named.items() if hasattr(spec, "placements")}
    first = next(iter(given))

    def placement(name: str, axes: dict[str, int]) -> Any:
        if name not in axes:
            return Replicate()
        is_broadcast = name in given and given[name].shape[axes[name]] == 1 < given[first].shape[axes[first]]
        return Replicate() if is_broadcast else Shard(axes[name])

    found = []
    for axes in [{}, *_axes_to_shard(given)]:
        outputs = [placement(name, axes) for name in results]
        if axes and "wanted" in named:  # Each rank adds to the gradient of what all of them read.
            pairs = zip(outputs, named["wanted"], strict=True)
            outputs = [
                (each if each.is_shard() else Partial()) if is_wanted else Replicate() for each, is_wanted in pairs
            ]
        found.append((outputs, [placement(name, axes) if name in given else None for name in named]))
    return found


for _op, _results in (
    (attention_op.forward, ["output", "lse"]),
    (attention_op.backward, ["query", "key", "value", "bias", "sinks"]),
    (attention_op.folded, ["gradient", "output"]),
):
    register_sharding(_op.op)(functools.partial(_strategies, _op, _results))
