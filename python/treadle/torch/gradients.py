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
    are wanted. It has one result for each name in `of`, allocated by `like`.

    `declare(graph, wanted)` finds its operands in `graph.named`, and writes the results in `wanted`, by name.

    Args:
        saves: From a name to the position of a forward result.
        added: An argument that is added to the result last. It takes `gradient` as it is, and is not kept.
        fold: Makes the second result differentiable too. From (its gradient, `gradient`, *saved) it gives the
            (gradient, *saved) that have the effect of both. The first of the saved must be the first result.
        second: Does that another way: the op takes the second result's gradient, or None, under this name.
        shown: So many results are for the caller, if that is more than the differentiable ones.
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
        shown: int = 0,
    ) -> None:
        saves = saves or {}
        parameters = inspect.signature(forward.allocate).parameters
        names = list(parameters)
        self._saved_count, self._fold, self._takes_second = len(saves), fold, second is not None
        self._differentiable = 2 if fold or second else 1
        self._positions = [names.index(name) for name in of]
        self._added = names.index(added) if added else None
        # Every op has its tensors ahead of its other arguments.
        self._tensor_count = count = sum(each.annotation in (Tensor, Tensor | None) for each in parameters.values())
        self._saved = [count + 1 + index for index in saves.values()]  # Among the tensors, None and the results.
        self._saved += [count if at == self._added else at for at in range(count)]

        def allocate(gradient: Tensor, *rest: Any) -> Any:
            *arguments, wanted = rest[len(saves) + self._takes_second :]
            pairs = zip(self._positions, wanted, strict=True)
            results = tuple(like(arguments[at]) if is_wanted else gradient.new_empty(0) for at, is_wanted in pairs)
            return results if len(results) > 1 else results[0]  # vmap refuses a tuple of one.

        def declare_wanted(graph: OpGraph, *operands: Any) -> None:
            triples = zip(of, graph.results, operands[-1], strict=True)
            declare(graph, {name: result for name, result, is_wanted in triples if is_wanted})

        types: dict[str, Any] = {"gradient": Tensor} | dict.fromkeys(saves, Tensor | None)
        types |= {second: Tensor | None} if second else {}
        types |= {name: parameter.annotation for name, parameter in parameters.items()}
        annotate(allocate, types | {"wanted": list[bool]}, len(of))
        super().__init__(f"{forward.name}_backward", allocate, declare_wanted)
        forward.differentiate(self._save, self._backward, self._differentiable, shown)

    def _save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> None:
        results = output if isinstance(output, tuple) else (output,)
        tensors = (*arguments[: self._tensor_count], None, *results)
        ctx.save_for_backward(*[tensors[at] for at in self._saved])
        ctx.settings = arguments[self._tensor_count :]
        if self._takes_second:
            ctx.first_shape, ctx.first_dtype = results[0].shape, results[0].dtype

    def _backward(self, ctx: Any, gradient: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, saved = ctx.needs_input_grad, ctx.saved_tensors
        if self._differentiable > 1 and (self._takes_second or others[0] is not None):
            gradient, *saved = self._with_second(ctx, gradient, others[0], saved)
        found: list[Tensor | None] = [None] * len(needed)
        if gradient is not None:
            self._find(found, needed, (gradient, *saved, *ctx.settings))
        return tuple(found)

    def _with_second(self, ctx: Any, gradient: Tensor | None, second: Any, saved: Sequence[Any]) -> Sequence[Any]:
        results, arguments = saved[: self._saved_count], saved[self._saved_count :]
        if self._fold:
            gradient = saved[0].new_zeros(()).expand_as(saved[0]) if gradient is None else gradient
            return *self._fold(second, gradient, *results), *arguments
        if gradient is None and second is not None:
            gradient = second.new_zeros((), dtype=ctx.first_dtype).expand(ctx.first_shape)
        return gradient, *results, second, *arguments

    def _find(self, found: list[Tensor | None], needed: Sequence[bool], arguments: Sequence[Any]) -> None:
        """`arguments` are this op's, but for the last."""
        wanted = [needed[position] for position in self._positions]
        if any(wanted):
            gradients = self(*arguments, wanted)
            for position, each in zip(self._positions, gradients if len(wanted) > 1 else [gradients], strict=True):
                if needed[position]:
                    found[position] = each
        if self._added is not None and needed[self._added]:
            found[self._added] = arguments[0]
