"""The backward op of a GraphOp, and the autograd rule that calls it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .graph_op import GraphOp, annotate
from .op_graph import OpGraph


def contiguous_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


class Gradients(GraphOp):
    """Makes `forward` differentiable in its first result, by the op <name>_backward.

    That op takes `gradient`, the forward results that `saves` names, the forward arguments, and which of the gradients
    are wanted. It has one result for each name in `of`, allocated by `like`, and empty if it is not wanted.

    `declare(graph, wanted)` finds its operands in `graph.named`, and writes the results in `wanted`, by name.

    Args:
        saves: From a name to the position of a forward result.
        added: An argument that is added to the result last. It takes `gradient` as it is, and is not kept.
        fold: Makes the second result differentiable too. From (its gradient, `gradient`, *saved) it gives the
            (gradient, *saved) that have the effect of both. The first of the saved must be the first result.
        second: Does that another way: the op takes the second result's gradient, or None, under this name.
    """

    def __init__(
        self,
        forward: GraphOp,
        declare: Callable[[OpGraph, dict[str, Tensor]], None],
        of: Sequence[str],
        *,
        saves: Mapping[str, int] | None = None,
        like: Callable[[Tensor], Tensor] = contiguous_like,
        added: str | None = None,
        fold: Callable[..., Sequence[Tensor]] | None = None,
        second: str | None = None,
    ) -> None:
        saves = saves or {}
        parameters = inspect.signature(forward.allocate).parameters
        names = list(parameters)
        self._saved_results, self._fold = list(saves.values()), fold
        self._takes_second = second is not None
        self._positions = [names.index(name) for name in of]
        self._added = names.index(added) if added else None
        # Every op has its tensors ahead of its other arguments.
        self._tensor_count = sum(each.annotation in (Tensor, Tensor | None) for each in parameters.values())

        def allocate(gradient: Tensor, *rest: Any) -> Any:
            *arguments, wanted = rest[len(saves) + self._takes_second :]
            pairs = zip(self._positions, wanted, strict=True)
            return tuple(like(arguments[at]) if is_wanted else gradient.new_empty(0) for at, is_wanted in pairs)

        def declare_wanted(graph: OpGraph, *operands: Any) -> None:
            triples = zip(of, graph.results, operands[-1], strict=True)
            declare(graph, {name: result for name, result, is_wanted in triples if is_wanted})

        types: dict[str, Any] = dict.fromkeys(("gradient", *saves), Tensor)
        types |= {second: Tensor | None} if second else {}
        types |= {name: parameter.annotation for name, parameter in parameters.items()}
        annotate(allocate, types | {"wanted": list[bool]}, len(of))
        super().__init__(f"{forward.name}_backward", allocate, declare_wanted)
        forward.differentiate(self._save, self._backward)

    def _save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> None:
        results = output if isinstance(output, tuple) else (output,)
        tensors = list(arguments[: self._tensor_count])
        if self._added is not None:
            tensors[self._added] = None
        ctx.save_for_backward(*[results[index] for index in self._saved_results], *tensors)
        ctx.mark_non_differentiable(*results[2 if self._fold or self._takes_second else 1 :])
        ctx.set_materialize_grads(False)  # Or autograd fills a gradient for each saved result with zeros.
        ctx.settings = arguments[self._tensor_count :]
        if self._takes_second:
            ctx.first_shape, ctx.first_dtype = results[0].shape, results[0].dtype

    def _backward(self, ctx: Any, gradient: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, saved, count = ctx.needs_input_grad, ctx.saved_tensors, len(self._saved_results)
        results, found = saved[:count], [None] * len(needed)
        if self._fold and others[0] is not None:
            gradient = saved[0].new_zeros(()).expand_as(saved[0]) if gradient is None else gradient
            gradient, *results = self._fold(others[0], gradient, *results)
        if self._takes_second:
            results = [*results, others[0]]
            if gradient is None and others[0] is not None:
                gradient = others[0].new_zeros((), dtype=ctx.first_dtype).expand(ctx.first_shape)
        if gradient is None:
            return tuple(found)
        wanted = [needed[position] for position in self._positions]
        if any(wanted):
            gradients = self(gradient, *results, *saved[count:], *ctx.settings, wanted)
            for position, each in zip(self._positions, gradients, strict=True):
                found[position] = each if needed[position] else None
        if self._added is not None and needed[self._added]:
            found[self._added] = gradient
        return tuple(found)
