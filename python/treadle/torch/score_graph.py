"""Turns a program of score_trace.py into the nodes of a graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

import treadle

from .op_graph import OpGraph
from .score_trace import BOOL, INT32, INT64, REAL, lines_of

TYPES = (treadle.data_type.BOOLEAN, treadle.data_type.INT32, treadle.data_type.INT64, treadle.data_type.FLOAT)
COMPARISONS = ("cmp_eq", "cmp_neq", "cmp_lt", "cmp_le", "cmp_gt", "cmp_ge")
KEEP_NATURALS = ("add", "mul", "min", "max", "div", "mod", "identity")


class Value(NamedTuple):
    tensor: treadle.tensor
    kind: int
    is_natural: bool = False
    """It cannot be negative, so division and indexing need no correction."""
    number: float | None = None
    axis: int | None = None
    """It is the coordinate along this axis of the scores."""


class ScoreGraph:
    def __init__(self, graph: OpGraph, dims: Sequence[int], captured: Sequence[Any]) -> None:
        self.graph, self.dims, self.captured = graph, dims, captured

    def run(self, program: str, score: treadle.tensor) -> Value:
        values: list[Value] = []
        for kind, name, numbers in lines_of(program):
            if name == "score":
                values.append(Value(score, REAL))
            elif name == "index":
                values.append(self.coordinate(numbers[0]))
            elif name in ("integer", "real"):
                values.append(self.number(getattr(self.graph.named, f"{name}s")[numbers[0]]))
            elif name == "element":
                values.append(self._element(kind, self.captured[numbers[0]], [values[at] for at in numbers[1:]]))
            else:
                values.append(self._operation(name, kind, *(values[at] for at in numbers)))
        return values[-1]

    def coordinate(self, axis: int) -> Value:
        """It spans only its own axis, and so does whatever is computed from it alone."""
        index = self.graph.gen_index(self.graph.tensor_scalar(0), axis, TYPES[INT32]).set_data_type(TYPES[INT32])
        dims = [extent if other == axis else 1 for other, extent in enumerate(self.dims)]
        return Value(index.set_dim(dims), INT32, True, axis=axis)

    def number(self, number: float, is_compiled: bool = False) -> Value:
        """Most are launch arguments, so that another window or cap compiles nothing."""
        is_compiled = is_compiled or number in (0, 1, float("-inf"))
        when = treadle.scalar_type.COMPILE_TIME_CONST if is_compiled else treadle.scalar_type.RUNTIME_PARAM
        kind = REAL if isinstance(number, float) else INT32 if abs(number) < 2**31 else INT64
        return Value(self.graph.tensor_scalar(number, when), kind, number >= 0, number)

    def apply(self, name: str, *operands: Value, kind: int = BOOL) -> Value:
        """In the widest of `kind` and the operands' types."""
        kind = max(kind, *(each.kind for each in operands))
        result = BOOL if name in COMPARISONS or name.startswith("logical") else kind
        tensor = getattr(self.graph, name)(*(each.tensor for each in operands), compute_data_type=TYPES[kind or INT32])
        is_natural = name == "abs" or (name in KEEP_NATURALS and all(each.is_natural for each in operands))
        return Value(tensor.set_data_type(TYPES[result]), result, is_natural or result == BOOL)

    def choose(self, condition: Value, first: Value, second: Value) -> Value:
        kind = max(first.kind, second.kind)
        tensor = self.graph.binary_select(first.tensor, second.tensor, condition.tensor, TYPES[kind])
        return Value(tensor.set_data_type(TYPES[kind]), kind, first.is_natural and second.is_natural)

    def gather(self, operand: treadle.tensor, indices: Sequence[Value], kind: int) -> Value:
        return Value(self.graph.gather(operand, [index.tensor for index in indices]), kind)

    def _operation(self, name: str, kind: int, first: Value, *others: Value) -> Value:
        if name == "where":
            return self.choose(first, *others)
        if name == "cast":
            return self._cast(first, kind)
        if name in ("floor_divide", "remainder"):
            return self.divide(first, others[0])[name == "remainder"]
        if name == "pow":
            is_square = others[0].number == 2
            return self._cast(
                self.apply("mul", first, first) if is_square else self.apply(name, first, *others, kind=REAL), kind
            )
        if name in ("floor", "ceil") and kind != REAL:
            return first
        return self.apply(name, first, *others, kind=kind)

    def _cast(self, value: Value, kind: int) -> Value:
        if value.kind == kind:
            return value
        if kind == BOOL:
            return self.apply("cmp_neq", value, self.number(0))
        cast = self.graph.identity(value.tensor, TYPES[kind]).set_data_type(TYPES[kind])
        return Value(cast, kind, value.is_natural, axis=None if kind == REAL else value.axis)

    def divide(self, dividend: Value, divisor: Value) -> tuple[Value, Value]:
        """As Python does it. A GPU divides by a constant many times faster than by a variable."""
        if divisor.number is not None:
            divisor = self.number(divisor.number, is_compiled=divisor.kind != REAL)
        quotient = self.apply("div", dividend, divisor)
        if quotient.kind == REAL:
            quotient = self.apply("floor", quotient)
            return quotient, self.apply("sub", dividend, self.apply("mul", quotient, divisor))
        rest = self.apply("mod", dividend, divisor)
        if rest.is_natural:
            return quotient, rest
        zero = self.number(0)
        is_over = self.choose(
            self.apply("cmp_lt", divisor, zero), self.apply("cmp_gt", rest, zero), self.apply("cmp_lt", rest, zero)
        )
        rest = self.choose(is_over, self.apply("add", rest, divisor), rest)
        return self.apply("sub", quotient, is_over), rest._replace(is_natural=divisor.is_natural)

    def _element(self, kind: int, operand: treadle.tensor, indices: Sequence[Value]) -> Value:
        shape = self.graph.tensor_of(operand).shape
        if all(map(self._stays_inside, indices, shape)):
            return Value(self.graph.view(operand, lambda tensor: self._strided(tensor, indices)), kind)
        wrapped = [
            index
            if index.is_natural
            else self.choose(
                self.apply("cmp_lt", index, self.number(0)), self.apply("add", index, self.number(extent)), index
            )
            for index, extent in zip(indices, shape, strict=True)
        ]
        return self.gather(operand, wrapped, kind)

    def _stays_inside(self, index: Value, extent: int) -> bool:
        if index.axis is not None:
            return self.dims[index.axis] <= extent
        return index.number is not None and 0 <= index.number < extent

    def _strided(self, tensor: Tensor, indices: Sequence[Value]) -> Tensor:
        """Plain coordinates make a view, which the kernels load in vectors."""
        dims, strides, offset = [1] * 4, [0] * 4, tensor.storage_offset()
        for index, stride in zip(indices, tensor.stride(), strict=True):
            if index.axis is None:
                offset += int(index.number or 0) * stride
            else:
                dims[index.axis] = self.dims[index.axis]
                strides[index.axis] += stride
        return tensor.as_strided(dims, strides, offset)
