"""The graph of one call of a PyTorch op."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import treadle

ALIGNMENT = 16
"""Addresses that differ by a multiple of this share a graph."""


def as_rows(tensor: Tensor, axes: int = 1) -> Tensor:
    """The view [1, rows, columns], whose columns are the last `axes` axes."""
    split = tensor.dim() - axes
    return tensor.view(1, math.prod(tensor.shape[:split]), math.prod(tensor.shape[split:]))


class OpGraph(treadle.pygraph):
    """A graph whose buffers are an op's arguments and results, or views of them.

    A view that is made here costs a call nothing, where one in the PyTorch function costs a microsecond or two.
    `arguments` (by name) and `results` are the PyTorch tensors, of which only the layouts may be read. `dtype` is
    that of the first argument, and `named` has the operands as attributes.
    """

    def __init__(self, name: str, arguments: dict[str, Any], returned: Any, **target: Any) -> None:
        self.dtype: torch.dtype = next(iter(arguments.values())).dtype
        compute_type = torch.float64 if self.dtype == torch.float64 else torch.float32
        super().__init__(name, None, compute_type, compute_type, **target)
        self.arguments = arguments
        self.returns_tuple = isinstance(returned, tuple)
        self.results: tuple[Tensor, ...] = returned if self.returns_tuple else () if returned is None else (returned,)
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}  # From id(a PyTorch tensor) to its place in `tensors`.
        self._places: list[tuple[int, int]] = []  # For each uid, a place in `tensors` and a distance in bytes.
        self.operands = [self._operand(name, value) for name, value in arguments.items()]
        self.named = SimpleNamespace(**dict(zip(arguments, self.operands, strict=True)))
        self.results = tuple(map(self._enter, self.results))

    def view(self, operand: treadle.tensor, function: Callable[[Tensor], Tensor]) -> treadle.tensor:
        """An input that is `function` of an argument, which must give a view of it."""
        base = self.tensor_of(operand)
        return self._input(operand.get_name(), base, function(base))

    def rows(self, operand: treadle.tensor, axes: int = 1) -> treadle.tensor:
        """An argument in the form that `as_rows` gives. It is copied where its strides demand that."""
        tensor = self.tensor_of(operand)
        try:
            return self._input(operand.get_name(), tensor, as_rows(tensor, axes))
        except RuntimeError:
            copy = self.reshape(operand, reshape_mode=treadle.reshape_mode.LOGICAL)
            model = as_rows(torch.empty(tensor.shape, device="meta"), axes)
            return copy.set_dim(model.shape).set_stride(model.stride())

    def tensor_of(self, operand: treadle.tensor) -> Tensor:
        """The PyTorch tensor behind an operand."""
        return self.tensors[self._places[operand.get_uid()][0]]

    def write(
        self, output: treadle.tensor, target: Any, function: Callable[[Tensor], Tensor] = lambda whole: whole
    ) -> treadle.tensor:
        """Stores `output` in a view of one of `results`, or of an operand that the op mutates."""
        base = target if isinstance(target, Tensor) else self.tensor_of(target)
        view = function(base)
        output.set_output(True).set_uid(self._place(base, view)).set_data_type(view.dtype)
        output.set_alignment(math.gcd(view.data_ptr(), ALIGNMENT))
        return output.set_dim(view.shape or [1]).set_stride(view.stride() or [1])

    def wanted_results(self) -> list[bool]:
        used = {number for number, _ in self._places}
        return [each.shape != (0,) or self._numbers[id(each)] in used for each in self.results]

    def slots(self) -> list[tuple[int, int]]:
        return [self._places[uid] for uid in self._get_variant_pack_uids_sorted()]

    def forget_tensors(self) -> None:
        """A cached graph must not keep the memory of its first call."""
        self.arguments, self.results, self.tensors = {}, (), []
        self.operands, self.named, self._numbers = [], SimpleNamespace(), {}

    def _operand(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._operand(f"{name}[{index}]", each) for index, each in enumerate(value)]
        if not isinstance(value, Tensor):
            return value
        if self.tensors and value.device != self.tensors[0].device:
            first = next(iter(self.arguments))
            raise RuntimeError(f"'{name}' is on {value.device}, but '{first}' is on {self.tensors[0].device}")
        tensor = self._enter(value)
        return self._input(name, tensor, tensor)

    def _enter(self, tensor: Tensor) -> Tensor:
        """One tensor may be two arguments of this call, and two tensors in the next: each gets its own object."""
        alias = tensor.detach()
        self._numbers[id(alias)] = len(self.tensors)
        self.tensors.append(alias)
        return alias

    def _input(self, name: str, base: Tensor, view: Tensor) -> treadle.tensor:
        return self.tensor_like(view, name).set_is_pass_by_value(False).set_uid(self._place(base, view))

    def _place(self, base: Tensor, view: Tensor) -> int:
        offset = 0
        if view is not base and view.numel():
            if not torch._C._is_alias_of(view, base):
                raise ValueError(f"a tensor of the shape {tuple(base.shape)} was copied where a view of it is needed")
            offset = view.data_ptr() - base.data_ptr()
        self._places.append((self._numbers[id(base)], offset))
        return len(self._places) - 1
