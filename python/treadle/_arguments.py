"""The argument forms of the generated operations that are more than one value for one port or attribute."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from ._compiled_module import tensor


def bounds(slices: Sequence[slice]) -> list[int]:
    if not all(isinstance(item, slice) for item in slices):
        raise TypeError(f"slices must be slice objects, but are {slices}")
    return [bound for item in slices for bound in (item.start or 0, sys.maxsize if item.stop is None else item.stop)]


def steps(slices: Sequence[slice]) -> list[int]:
    return [1 if item.step is None else item.step for item in slices]


def fractions(values: Sequence[int | tuple[int, int]] | None) -> list[int] | None:
    if values is None:
        return None
    return [part for value in values for part in (value if isinstance(value, tuple) else (value, 1))]


def unpack(name: str, items: Any, forms: Sequence[Sequence[str]]) -> tuple[int | None, Any]:
    """Which of the forms a tuple has, going by where it has tensors."""
    if items is None:
        return None, items

    def fits(item: object, kind: str) -> bool:
        return kind == "tensor_or_number" or isinstance(item, tensor) == (kind == "tensor")

    for index, form in enumerate(forms):
        if isinstance(items, tuple | list) and len(items) == len(form) and all(map(fits, items, form)):
            return index, items
    expected = " or ".join(f"({', '.join(form)})" for form in forms)
    raise RuntimeError(f"{name} must be a tuple of {expected}, but is {items!r}")


def call_first_match(overloads: Sequence[Callable[..., Any]], /, *args: Any, **kwargs: Any) -> Any:
    """An overload that raises TypeError has added nothing to the graph."""
    reasons = []
    for function in overloads:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            reasons.append(str(error))
    raise TypeError("the arguments fit no form of this operation: " + "; ".join(reasons))
