"""The loss of a language model."""

from typing import Any

import torch
from torch import Tensor

import treadle

from .checks import require_floating, require_shape
from .epilogue import total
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
    loss: Tensor = forward(logits, targets, ignore_index, reduction)[0]
    return loss


def _allocate(logits: Tensor, targets: Tensor, ignore_index: int, reduction: str) -> tuple[Tensor, Tensor]:
    """The loss; and each row's log-sum-exp, followed for a mean by the number of targets that count."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction is '{reduction}', but must be 'none', 'sum' or 'mean'")
    require_floating(logits=logits)
    if logits.dim() == 0 or targets.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"logits needs an axis of classes, and targets is of {targets.dtype} but must be int32 or int64"
        )
    require_shape("targets", targets, logits.shape[:-1])
    dtype = torch.promote_types(logits.dtype, torch.float32)
    saved = logits.new_empty(2 * targets.numel() + int(reduction == "mean"), dtype=dtype)
    return saved.new_empty(targets.shape if reduction == "none" else ()), saved


# The log-sum-exp is kept as two terms, since a large logit would round the smaller one away.
def _largest(saved: Tensor) -> Tensor:
    return _as_column(saved[: len(saved) // 2])


def _spread(saved: Tensor) -> Tensor:
    return _as_column(saved[len(saved) // 2 : len(saved) // 2 * 2])


def _count(saved: Tensor) -> Tensor:
    return _as_column(saved[-1])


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
    given, (loss, saved) = graph.named, graph.results
    logits, targets = graph.rows(given.logits), graph.rows(given.targets, 0)

    def of_row(value: treadle.tensor, mode: treadle.reduction_mode = treadle.reduction_mode.ADD) -> treadle.tensor:
        return graph.reduction(value, mode).set_dim([1, len(saved) // 2, 1])

    largest = of_row(logits, treadle.reduction_mode.MAX)
    shifted = graph.sub(logits, largest)
    spread = graph.log(of_row(graph.exp(shifted)))
    chosen = of_row(graph.binary_select(shifted, graph.tensor_scalar(0.0), _is_target(graph, logits, targets)))
    value = _nan_unless_a_class(graph, graph.sub(spread, chosen), targets)
    value = _zero_if_ignored(graph, value, targets)
    graph.write(graph.identity(largest), saved, _largest)
    graph.write(graph.identity(spread), saved, _spread)
    if given.reduction != "none":
        value = total(graph, value).set_dim([1, 1, 1])
    if given.reduction == "mean":
        counted = total(graph, _zero_if_ignored(graph, graph.tensor_scalar(1.0), targets))
        value = graph.div(value, graph.write(counted, saved, _count))
    graph.write(value, loss, _as_column)


def _declare_gradients(graph: OpGraph, wanted: dict[str, Tensor]) -> None:
    given = graph.named
    logits = graph.rows(given.logits)
    targets, gradient = (graph.rows(each, 0) for each in (given.targets, given.gradient))
    largest, spread = graph.view(given.saved, _largest), graph.view(given.saved, _spread)
    if given.reduction == "mean":
        gradient = graph.div(gradient, graph.view(given.saved, _count))
    excess = graph.sub(graph.exp(graph.sub(graph.sub(logits, largest), spread)), _is_target(graph, logits, targets))
    value = graph.mul(excess, _nan_unless_a_class(graph, gradient, targets))
    graph.write(_zero_if_ignored(graph, value, targets), wanted["logits"], as_rows)


forward = GraphOp("softmax_cross_entropy", _allocate, _declare)
Gradients(forward, _declare_gradients, ["logits"], saves={"saved": 1})
