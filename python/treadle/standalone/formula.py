"""Arithmetic on graph tensors, so that a declaration reads like its formula."""

import math
from collections.abc import Sequence
from typing import Any

import treadle

FLOAT, INT32 = treadle.data_type.FLOAT, treadle.data_type.INT32


def row_major(tensor: treadle.tensor, dims: Sequence[int]) -> treadle.tensor:
    """Some ops give their results other layouts by default."""
    return tensor.set_dim(dims).set_stride([math.prod(dims[axis + 1 :]) or 1 for axis in range(len(dims))])


class Value:
    """A tensor of a graph, with its dims and the type that its arithmetic is done in."""

    def __init__(self, graph: treadle.pygraph, tensor: treadle.tensor, dims: Sequence[int], type_: Any = FLOAT) -> None:
        self.graph, self.tensor, self.dims, self.type = graph, tensor, list(dims), type_

    def apply(self, op: str, *others: "Value | float", **options: Any) -> "Value":
        """A pointwise op of this and the other values."""
        operands = [other.tensor if isinstance(other, Value) else self.graph.tensor_scalar(other) for other in others]
        dims = _broadcast_dims([value for value in (self, *others) if isinstance(value, Value)])
        result = getattr(self.graph, op)(self.tensor, *operands, compute_data_type=self.type, **options)
        return self._like(result, dims)

    def __add__(self, other: "Value | float") -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.apply("mul", other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        return self.apply("div", other)

    def __mod__(self, other: "Value | int") -> "Value":
        return self.apply("mod", other)

    def __ge__(self, other: "Value | float") -> "Value":
        return self.apply("cmp_ge", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self.apply("cmp_le", other)

    def where(self, condition: "Value", otherwise: float) -> "Value":
        return self.apply("binary_select", otherwise, condition)

    def cast(self, type_: treadle.data_type) -> "Value":
        result = self.apply("identity")
        result.tensor.set_data_type(type_)
        return result

    def reduce(self, mode: str, *axes: int) -> "Value":
        dims = [1 if axis in axes else extent for axis, extent in enumerate(self.dims)]
        total = self.graph.reduction(self.tensor, getattr(treadle.reduction_mode, mode), self.type)
        return self._like(row_major(total, dims), dims)

    def reshape(self, *dims: int) -> "Value":
        result = self.graph.reshape(self.tensor, reshape_mode=treadle.reshape_mode.LOGICAL)
        return Value(self.graph, row_major(result, dims), dims, self.type)

    def slice(self, axis: int, start: int, stop: int) -> "Value":
        result = self.graph.slice(self.tensor, [slice(None)] * axis + [slice(start, stop)])
        return Value(self.graph, result, [*self.dims[:axis], stop - start, *self.dims[axis + 1 :]], self.type)

    def join(self, other: "Value", axis: int) -> "Value":
        dims = [*self.dims[:axis], self.dims[axis] + other.dims[axis], *self.dims[axis + 1 :]]
        return self._like(self.graph.concatenate([self.tensor, other.tensor], axis), dims)

    def at(self, *indices: "Value") -> "Value":
        """Zero where an index is out of range."""
        dims = _broadcast_dims(indices)
        return Value(self.graph, self.graph.gather(self.tensor, [index.tensor for index in indices]), dims, self.type)

    def _like(self, tensor: treadle.tensor, dims: Sequence[int]) -> "Value":
        return Value(self.graph, tensor.set_data_type(self.type), dims, self.type)


def _broadcast_dims(values: Sequence[Value]) -> list[int]:
    return [next((n for n in extents if n != 1), 1) for extents in zip(*(v.dims for v in values), strict=True)]
