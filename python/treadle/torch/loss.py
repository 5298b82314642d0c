"""The loss of a language model."""

from typing import Any

import torch
from torch import Tensor

import treadle

from .checks import require_floating, require_shape
from .gradients import Gradients
from .graph_op import GraphOp
from .op_graph import OpGraph, as_rows

INT64 = treadle.data_type.INT64


def softmax_cross_entropy(
    logits: Tensor, targets: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The cross entropy of logits [..., classes] and integer targets [...], in fp32 and with no copy of the logits.

    The keywords are those of torch.nn.functional.cross_entropy. A target that names no class gives NaN.
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction is '{reduction}', but must be 'none', 'sum' or 'mean'")
    losses: Tensor = forward(logits, targets, ignore_index)[0]
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (targets != ignore_index).sum()


def _allocate(logits: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each row's loss and log-sum-exp."""
    require_floating(logits=logits)
    if logits.dim() == 0 or targets.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"logits needs an axis of classes, and targets is of {targets.dtype} but must be int32 or int64"
        )
    require_shape("targets", targets, logits.shape[:-1])
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return logits.new_empty(targets.shape, dtype=dtype), logits.new_empty(targets.shape, dtype=dtype)


def _as_column(tensor: Tensor) -> Tensor:
    return as_rows(tensor, 0)


def _is_target(graph: OpGraph, logits: treadle.tensor, targets: treadle.tensor) -> treadle.tensor:
    """Comparing in 32 bits takes half the instructions. Targets that this would cut are dealt with by row."""
    narrow = treadle.data_type.INT32
    classes = graph.gen_index(logits, 2, narrow).set_data_type(narrow)
    return graph.cmp_eq(classes, graph.identity(targets, narrow).set_data_type(narrow), narrow)


def _nan_unless_a_class(graph: OpGraph, value: treadle.tensor, targets: treadle.tensor) -> treadle.tensor:
    count = graph.tensor_scalar(graph.arguments["logits"].shape[-1])
    is_class = graph.logical_and(
        graph.cmp_ge(targets, graph.tensor_scalar(0), INT64), graph.cmp_lt(targets, count, INT64)
    )
    return graph.binary_select(value, graph.tensor_scalar(torch.nan), is_class)


def _zero_if_ignored(graph: OpGraph, value: treadle.tensor, targets: treadle.tensor) -> treadle.tensor:
    is_ignored = graph.cmp_eq(targets, graph.tensor_scalar(graph.named.ignore_index), INT64)
    return graph.binary_select(graph.tensor_scalar(0.0), value, is_ignored)


def _declare(graph: OpGraph, *_: Any) -> None:
    logits, targets, (loss, lse) = graph.rows(graph.named.logits), graph.rows(graph.named.targets, 0), graph.results

    def of_row(value: treadle.tensor, mode: treadle.reduction_mode = treadle.reduction_mode.ADD) -> treadle.tensor:
        return graph.reduction(value, mode).set_dim([1, loss.numel(), 1])

    largest = of_row(logits, treadle.reduction_mode.MAX)
    shifted = graph.sub(logits, largest)
    spread = graph.log(of_row(graph.exp(shifted)))
    chosen = of_row(graph.binary_select(shifted, graph.tensor_scalar(0.0), _is_target(graph, logits, targets)))
    value = _nan_unless_a_class(graph, graph.sub(spread, chosen), targets)
    graph.write(_zero_if_ignored(graph, value, targets), loss, _as_column)
    graph.write(graph.add(largest, spread), lse, _as_column)


def _declare_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    logits = graph.rows(given.logits)
    targets, lse, gradient = (graph.rows(each, 0) for each in (given.targets, given.lse, given.gradient))
    excess = graph.sub(graph.exp(graph.sub(logits, lse)), _is_target(graph, logits, targets))
    value = graph.mul(excess, _nan_unless_a_class(graph, gradient, targets))
    graph.write(_zero_if_ignored(graph, value, targets), wanted["logits"], as_rows)


forward = GraphOp("softmax_cross_entropy", _allocate, _declare)
Gradients(forward, _declare_gradients, ["logits"], saves={"lse": 1})
