"""Records what a score_mod or mask_mod does, by calling it on symbols.

Each call of flex_attention traces again, since a closure may hold other tensors and numbers each time. A program is
text, so that it can be an op's argument and part of its key. It has a line for each value: its type, the name of an
operation, the position of any tensor or number, and the line numbers of its operands.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BOOL, INT32, INT64, REAL = range(4)
"""The types of values, in the order of promotion."""
DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32)
MAX_TENSORS = 12


def kind_of(dtype: torch.dtype) -> int:
    return (
        REAL if dtype.is_floating_point else BOOL if dtype == torch.bool else INT64 if dtype == torch.int64 else INT32
    )


class Trace:
    """What the functions of one call have captured."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.lines: list[str] = []

    def program(self, function: Callable[..., Any], takes_score: bool) -> str:
        self.lines = []
        score = [self.emit(REAL, "score")] if takes_score else []
        indices = [self.emit(INT32, f"index {axis}") for axis in range(4)]
        with _SymbolsInTuples() if torch.compiler.is_dynamo_compiling() else contextlib.nullcontext():
            result = self.symbol(function(*score, *indices))
        self.emit(REAL if takes_score else BOOL, f"cast {result.line}")
        return "\n".join(self.lines)

    def emit(self, kind: int, text: str) -> "Symbol":
        self.lines.append(f"{kind} {text}")
        return Symbol(self, len(self.lines) - 1, kind)

    def symbol(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            return value
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise TypeError(f"a tensor of the shape {tuple(value.shape)} must be indexed down to one element")
            only: Symbol = self.element(value, (0,) * value.dim())
            return only
        if isinstance(value, float):
            self.reals.append(value)
            return self.emit(REAL, f"real {len(self.reals) - 1}")
        if isinstance(value, int):
            self.integers.append(int(value))
            kind = BOOL if isinstance(value, bool) else INT32
            return self.emit(kind, f"integer {len(self.integers) - 1}")
        raise TypeError(f"a score function cannot compute with a {type(value).__name__}")

    def element(self, tensor: Tensor, indices: tuple[Any, ...]) -> Any:
        if len(indices) < tensor.dim():
            return Slice(self, tensor, indices)
        symbols = [self.symbol(index) for index in indices]
        if len(indices) > tensor.dim() or any(each.kind in (BOOL, REAL) for each in symbols):
            raise IndexError(f"a tensor of the shape {tuple(tensor.shape)} takes one integer for each axis")
        position = next((index for index, known in enumerate(self.tensors) if known is tensor), len(self.tensors))
        if position == len(self.tensors):
            self.tensors.append(tensor)
        if position == MAX_TENSORS:
            raise ValueError(f"a score_mod and a mask_mod may capture {MAX_TENSORS} tensors together")
        lines = " ".join([f"{each.line}" for each in symbols])
        return self.emit(kind_of(tensor.dtype), f"element {position} {lines}")


def lines_of(program: str) -> list[tuple[int, str, list[int]]]:
    """Each value's type, operation and operands."""
    lines = [line.split() for line in program.splitlines()]
    return [(int(words[0]), words[1], [int(word) for word in words[2:]]) for words in lines]


class Slice:
    """A tensor with some of its indices."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices

    def __getitem__(self, index: Any) -> Any:
        return self.trace.element(self.tensor, self.indices + (index if isinstance(index, tuple) else (index,)))


def _unary(name: str, kind: int | None = REAL) -> Callable[["Symbol"], "Symbol"]:
    return lambda self: self.trace.emit(self.kind if kind is None else kind, f"{name} {self.line}")


def _binary(name: str, kind: int | None = None) -> Callable[["Symbol", Any], "Symbol"]:
    def apply(self: "Symbol", other: Any) -> "Symbol":
        other = self.trace.symbol(other)
        return self.trace.emit(max(self.kind, other.kind) if kind is None else kind, f"{name} {self.line} {other.line}")

    return apply


def _reflected(method: Callable[["Symbol", Any], "Symbol"]) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: method(self.trace.symbol(other), self)


def _of_booleans(method: Callable[["Symbol", Any], "Symbol"]) -> Callable[["Symbol", Any], "Symbol"]:
    def apply(self: "Symbol", other: Any) -> "Symbol":
        other = self.trace.symbol(other)
        if self.kind != BOOL or other.kind != BOOL:
            raise NotImplementedError(
                "a score function has &, |, ^ and ~ for booleans only; put comparisons in brackets"
            )
        return method(self, other)

    return apply


class Symbol:
    """One element of a tensor. It has those methods of a Tensor that a score function may use."""

    shape = ()

    def __init__(self, trace: Trace, line: int, kind: int) -> None:
        self.trace, self.line, self.kind = trace, line, kind

    @classmethod
    def __torch_function__(cls, function: Any, types: object, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = function.__name__, keywords or {}
        if name == "__getitem__":
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            return _trace_of(indices).element(arguments[0], indices)
        if not hasattr(cls, name):
            raise NotImplementedError(f"a score function cannot use {name}; docs/pytorch.md lists what it can")
        first = _trace_of((*arguments, *keywords.values())).symbol(arguments[0])
        if name == "where" and function is torch.where:
            return first.choose(*arguments[1:], **keywords)
        return getattr(first, name)(*arguments[1:], **keywords)

    def __bool__(self) -> bool:
        raise TypeError("a score function cannot branch on a score or an index; use torch.where, & and |")

    __add__ = __radd__ = add = _binary("add")
    __sub__ = sub = _binary("sub")
    __mul__ = __rmul__ = mul = _binary("mul")
    __truediv__ = true_divide = _binary("div", REAL)
    __floordiv__ = floor_divide = _binary("floor_divide")
    __mod__ = remainder = _binary("remainder")
    __pow__ = pow = _binary("pow")
    __rsub__, __rtruediv__, __rfloordiv__, __rmod__, __rpow__ = map(
        _reflected, (sub, true_divide, floor_divide, remainder, pow)
    )
    fmod, minimum, maximum = map(_binary, ("mod", "min", "max"))
    min, max = minimum, maximum
    __eq__ = eq = _binary("cmp_eq", BOOL)  # type: ignore[assignment]
    __ne__ = ne = _binary("cmp_neq", BOOL)  # type: ignore[assignment]
    __lt__ = lt = _binary("cmp_lt", BOOL)
    __le__ = le = _binary("cmp_le", BOOL)
    __gt__ = gt = _binary("cmp_gt", BOOL)
    __ge__ = ge = _binary("cmp_ge", BOOL)
    logical_and, logical_or = _binary("logical_and", BOOL), _binary("logical_or", BOOL)
    __and__ = __rand__ = bitwise_and = _of_booleans(logical_and)
    __or__ = __ror__ = bitwise_or = _of_booleans(logical_or)
    __xor__ = __rxor__ = bitwise_xor = logical_xor = _of_booleans(ne)
    logical_not = _unary("logical_not", BOOL)
    __neg__ = neg = _unary("neg", None)
    __abs__ = abs = _unary("abs", None)
    floor, ceil = _unary("floor", None), _unary("ceil", None)
    exp, log, sqrt, rsqrt, reciprocal = map(_unary, ("exp", "log", "sqrt", "rsqrt", "reciprocal"))
    sin, cos, tan, tanh, sigmoid, erf = map(_unary, ("sin", "cos", "tan", "tanh", "sigmoid", "erf"))
    gelu, softplus = map(_unary, ("gelu", "softplus"))

    def __invert__(self) -> Any:
        return self.logical_not() if self.kind == BOOL else -1 - self

    def div(self, other: Any, rounding_mode: str | None = None) -> Any:
        other = self.trace.symbol(other)
        if rounding_mode == "trunc":
            return (self - self.fmod(other)) // other
        return self // other if rounding_mode else self / other

    def choose(self, input: Any, other: Any) -> "Symbol":
        input, other = self.trace.symbol(input), self.trace.symbol(other)
        return self.trace.emit(max(input.kind, other.kind), f"where {self.line} {input.line} {other.line}")

    def where(self, condition: Any, other: Any) -> "Symbol":
        return self.trace.symbol(condition).choose(self, other)

    def masked_fill(self, mask: Any, value: Any) -> "Symbol":
        return self.trace.symbol(mask).choose(value, self)

    def clamp(self, min: Any = None, max: Any = None) -> "Symbol":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    clip, clamp_min, clamp_max = clamp, maximum, minimum

    def relu(self, inplace: bool = False) -> "Symbol":
        return self.maximum(0)

    def silu(self, inplace: bool = False) -> Any:
        return self * self.sigmoid()

    def square(self) -> Any:
        return self * self

    def exp2(self) -> Any:
        return (self * math.log(2)).exp()

    def log2(self) -> Any:
        return self.log() * (1 / math.log(2))

    def log1p(self) -> Any:
        return (self + 1).log()

    def full_like(self, fill_value: Any, dtype: torch.dtype | None = None, **_: object) -> "Symbol":
        return self.trace.symbol(fill_value).to(dtype or self.dtype)

    def ones_like(self, size: object = (), **options: Any) -> "Symbol":
        return self.full_like(1, **options)

    def zeros_like(self, size: object = (), **options: Any) -> "Symbol":
        return self.full_like(0, **options)

    new_ones, new_zeros = ones_like, zeros_like

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.kind]

    @property
    def device(self) -> torch.device:
        return self.trace.device

    def to(self, *targets: Any, dtype: torch.dtype | None = None, **_: object) -> "Symbol":
        """Every floating-point type means fp32."""
        for target in targets:
            dtype = target if isinstance(target, torch.dtype) else target.dtype if hasattr(target, "dtype") else dtype
        return self if dtype is None else self.trace.emit(kind_of(dtype), f"cast {self.line}")

    type_as = to
    bool, int, long, float = (_unary("cast", kind) for kind in (BOOL, INT32, INT64, REAL))


class _SymbolsInTuples(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """torch.compile does not look for __torch_function__ inside a tuple of indices."""

    def __torch_function__(self, function: Any, types: object, arguments: Any = (), keywords: Any = None) -> Any:
        indices = arguments[1] if function is Tensor.__getitem__ else None
        if isinstance(indices, tuple) and any(isinstance(index, Symbol) for index in indices):
            return _trace_of(indices).element(arguments[0], indices)
        return function(*arguments, **(keywords or {}))


def _trace_of(values: tuple[Any, ...]) -> Trace:
    return next(value.trace for value in values if isinstance(value, Symbol))
