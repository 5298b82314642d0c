"""What the NSA and DSA entry points share: their tensors under a graph's four axes, and a little integer arithmetic."""

from typing import Any

import treadle
from treadle import tensor
from treadle.api_base import Declaration

INT32 = treadle.data_type.INT32


class SparseOperands:
    """`axes` spells an argument's axes with b, h, t and d, for batch, heads, tokens and features."""

    def __init__(self, declaration: Declaration) -> None:
        self.declaration, self.given = declaration, declaration.given
        self.g: Any = declaration.graph

    def bind(self, name: str, axes: str, output: tensor | None = None) -> Any:
        """An input, or with `output` a result. None if the argument is."""
        if not self.declaration.has(name):
            return None
        shape, stride, *_ = self.declaration.layout(name)
        if len(shape) < len(axes) or any(extent != 1 for extent in shape[len(axes) :]):
            raise ValueError(f"{name} has the shape {tuple(shape)}, but must have {len(axes)} axes")
        places = [axes.find(letter) for letter in "bhtd"]
        dims, strides = ([values[at] if at >= 0 else 1 for at in places] for values in (shape, stride))
        return self.declaration.bind(name, output or self.g.tensor([]), dims, strides)

    def scale(self, given: float | None) -> float:
        return self.declaration.layout("q").shape[-1] ** -0.5 if given is None else given

    def number(self, value: float) -> tensor:
        return self.declaration.graph.tensor_scalar(value, treadle.scalar_type.RUNTIME_PARAM)

    def integer(self, function: Any, *arguments: tensor | int) -> tensor:
        operands = (self.number(each) if isinstance(each, int) else each for each in arguments)
        result: tensor = function(*operands, compute_data_type=INT32)
        return result.set_data_type(INT32)

    def coordinate(self, extent: int, axis: int) -> tensor:
        dims = [extent if at == axis else 1 for at in range(4)]
        box = self.integer(self.g.identity, 0).set_dim(dims)
        return self.declaration.graph.gen_index(box, axis, compute_data_type=INT32).set_data_type(INT32)

    def ended(self, positions: tensor, size: int) -> tensor:
        """How many runs of `size` tokens end at each position or before."""
        return self.integer(self.g.div, self.integer(self.g.add, positions, 1), size)

    def reduce(self, x: tensor, mode: treadle.reduction_mode, rows: Any) -> tensor:
        """Along the last axis. `rows` has the other extents."""
        return self.declaration.graph.reduction(x, mode).set_dim([*rows[:3], 1])
