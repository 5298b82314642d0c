"""The forms that an op's gradient rule takes where the registered one is slow, or is not understood."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._functorch import TransformType, get_interpreter_stack

Function = Callable[..., Any]


def _function_class(name: str, **members: Any) -> Any:
    members = {key: staticmethod(each) if callable(each) else each for key, each in members.items()}
    return type(f"treadle_{name}", (torch.autograd.Function,), members)


class Rule(NamedTuple):
    """See GraphOp.differentiate."""

    save: Function
    backward: Function
    differentiable: int = 1
    shown: int = 1

    def set_up(self, ctx: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, tuple):
            # As on the short way: a checkpoint may take one way and its recomputation the other.
            hidden = [None if each is None or each.shape == (0,) else each for each in output[self.shown :]]
            self.save(ctx, inputs, (*output[: self.shown], *hidden))
            self.mark(ctx, output)
        else:
            self.save(ctx, inputs, output)

    def mark(self, ctx: Any, results: tuple[Any, ...]) -> None:
        ctx.mark_non_differentiable(*[each for each in results[self.differentiable :] if each is not None])
        ctx.set_materialize_grads(False)  # Or autograd fills a gradient for each of them with zeros.


def recorded(name: str, rule: Rule) -> Any:
    """For plain tensors, after the launch. Each result that autograd sees costs time, so it gets only those shown."""
    save, backward, differentiable, shown = rule

    def forward(ctx: Any, *arguments: Any) -> Any:
        (output,) = arguments[-1]
        save(ctx, arguments[:-1], output)
        if type(output) is not tuple:
            return output
        output = output[:shown]
        if shown > differentiable:
            rule.mark(ctx, output)
        elif shown > 1:
            ctx.set_materialize_grads(False)
        return output

    function = _function_class(name, forward=forward, backward=lambda ctx, *given: (*backward(ctx, *given), None))
    return super(torch.autograd.Function, function).apply  # Function.apply adds only the handling of torch.func.


def is_transform_differentiating() -> bool:
    return any(each.key() in (TransformType.Grad, TransformType.Jvp) for each in get_interpreter_stack() or ())


@dataclasses.dataclass
class _Whole:
    """A list, of which torch.func would otherwise want a gradient for each item."""

    items: Any


def transformable(name: str, op: Function, rule: Rule) -> Function:
    """For torch.func and forward mode. With a registered rule, the first fails and the second silently gives zeros."""

    def opened(arguments: Any) -> list[Any]:
        return [each.items if isinstance(each, _Whole) else each for each in arguments]

    def refuse_tangents(*_: object) -> None:
        raise NotImplementedError(f"{op} has no forward-mode derivative")

    function = _function_class(
        name,
        forward=lambda *arguments: op(*opened(arguments)),
        setup_context=lambda ctx, inputs, output: rule.set_up(ctx, opened(inputs), output),
        backward=rule.backward,
        jvp=refuse_tangents,
        generate_vmap_rule=True,
    )
    return lambda *given: function.apply(*(_Whole(each) if isinstance(each, list | tuple) else each for each in given))
