"""The forms that an op's gradient rule takes where the registered one is slow, or is not understood."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import TransformType, get_interpreter_stack

Function = Callable[..., Any]


def _function_class(name: str, **members: Any) -> Any:
    members = {key: staticmethod(each) if callable(each) else each for key, each in members.items()}
    return type(f"treadle_{name}", (torch.autograd.Function,), members)


def recorded(name: str, run: Function, save: Function, backward: Function) -> Any:
    """For plain tensors."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(arguments)
        save(ctx, arguments, output)
        return output

    # Function.apply adds only the handling of torch.func, whose calls never come here.
    return super(torch.autograd.Function, _function_class(name, forward=forward, backward=backward)).apply


def is_transform_differentiating() -> bool:
    return any(each.key() in (TransformType.Grad, TransformType.Jvp) for each in get_interpreter_stack() or ())


@dataclasses.dataclass
class _Whole:
    """A list, of which torch.func would otherwise want a gradient for each item."""

    items: Any


def transformable(name: str, op: Function, save: Function, backward: Function) -> Function:
    """For torch.func and forward mode. With a registered rule, the first fails and the second silently gives zeros."""

    def opened(arguments: Any) -> list[Any]:
        return [each.items if isinstance(each, _Whole) else each for each in arguments]

    def refuse_tangents(*_: object) -> None:
        raise NotImplementedError(f"{op} has no forward-mode derivative")

    function = _function_class(
        name,
        forward=lambda *arguments: op(*opened(arguments)),
        setup_context=lambda ctx, inputs, output: save(ctx, opened(inputs), output),
        backward=backward,
        jvp=refuse_tangents,
        generate_vmap_rule=True,
    )
    return lambda *given: function.apply(*(_Whole(each) if isinstance(each, list | tuple) else each for each in given))
