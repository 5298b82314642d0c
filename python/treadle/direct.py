"""Products and sums in one call, with no graph. See docs/direct.md.

PyTorch tensors are used where they are, on the current stream. NumPy arrays are copied to `device` and back; that is
the current GPU by default, or the CPU where there is none.
"""

import importlib
from collections.abc import Callable
from typing import Any

from . import _arrays, datatypes
from . import _compiled_module as core
from ._compiled_module import query_devices
from .memory import DeviceMemory

__all__ = ["algorithms", "gemv", "hgemm", "query_devices", "reduce_sum", "sgemm", "tf32_gemm"]

Rows = tuple[int, int]
"""An address, and the elements from one row to the next."""


class _Call:
    """Gives the library row-major memory for arrays of one kind, copying those that are not that already."""

    def __init__(self, name: str, first: Any, device: str | None) -> None:
        self.name = name
        self.is_torch = datatypes._is_torch_tensor(first)
        self.library = importlib.import_module("torch" if self.is_torch else "numpy")
        if self.is_torch and device is not None:
            raise ValueError(f"{name}: tensors are used where they are; `device` is for NumPy arrays")
        self.device = str(first.device) if self.is_torch else device or _arrays.current_device()
        self.handle = (_arrays.on_current_stream if self.is_torch else _arrays.shared_handle)(self.device)
        self.copies: list[Any] = []

    def check(self, name: str, array: Any, dtype: str, *shape: int | None) -> tuple[int, ...]:
        """Returns the array's shape. None stands for any extent, and no shape at all for any rank."""
        kind = self.library.Tensor if self.is_torch else self.library.ndarray
        if not isinstance(array, kind) or array.dtype != getattr(self.library, dtype):
            found = f"{type(array).__name__} of {array.dtype}" if hasattr(array, "dtype") else type(array).__name__
            raise TypeError(f"{self.name}: {name} must be a {kind.__name__} of {dtype}, but is a {found}")
        if self.is_torch and str(array.device) != self.device:
            raise ValueError(f"{self.name}: {name} is on {array.device}, but the first argument is on {self.device}")
        if self.is_torch and array.requires_grad and self.library.is_grad_enabled():
            raise ValueError(f"{self.name} has no gradient, but {name} requires one; detach it")
        fits = len(shape) == array.ndim and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
        if shape and not fits:
            wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
            raise ValueError(f"{self.name}: {name} has the shape {list(array.shape)}, but must have [{wanted}]")
        return tuple(array.shape)

    def rows(self, array: Any) -> Rows:
        """Of a matrix, or of a vector as one row."""
        if not self.is_torch:
            memory = DeviceMemory(self.handle, array.nbytes)
            memory.write(self.library.ascontiguousarray(array))
            self.copies.append(memory)
            return memory.address, array.shape[-1]
        if array.ndim == 2 and array.stride(1) == 1 and array.stride(0) >= array.shape[1] and not array.is_neg():
            return array.data_ptr(), array.stride(0)
        self.copies.append(array.resolve_neg().contiguous())
        return self.copies[-1].data_ptr(), array.shape[-1]

    def compute(self, name: str, given: Any, shape: tuple[int, ...], beta: float, run: Callable[[Rows], None]) -> Any:
        """Runs into `given`, or into a new array."""
        if given is None:
            if beta != 0:
                raise ValueError(f"{self.name}: beta is {beta}, but there is no {name}")
            placement = {"device": self.device} if self.is_torch else {}
            given = self.library.empty(shape, dtype=self.library.float32, **placement)
        self.check(name, given, "float32", *shape)
        rows = self.rows(given)
        run(rows)
        if not self.is_torch:
            result = self.library.empty(shape, "float32")
            self.copies[-1].read(result)
            given[...] = result
        elif rows[0] != given.data_ptr():
            given.copy_(self.copies[-1])
        elif not given.is_inference():
            self.library.autograd.graph.increment_version(given)  # Autograd may have saved what it held.
        return given


def _gemm(name: str, dtype: str, doc: str) -> Callable[..., Any]:
    def gemm(
        a: Any,
        b: Any,
        c: Any = None,
        *,
        alpha: float = 1,
        beta: float = 0,
        algorithm: str = "fastest",
        device: str | None = None,
    ) -> Any:
        call = _Call(name, a, device)
        m, k = call.check("a", a, dtype, None, None)
        _, n = call.check("b", b, dtype, k, None)
        arguments = (call.handle, m, n, k, alpha, *call.rows(a), *call.rows(b), beta)
        return call.compute("c", c, (m, n), beta, lambda rows: getattr(core, name)(*arguments, *rows, algorithm))

    gemm.__name__ = gemm.__qualname__ = name
    gemm.__doc__ = f"alpha * a @ b + beta * c, in `c` or in a new float32 array. {doc}"
    return gemm


sgemm = _gemm("sgemm", "float32", "It has the accuracy of float32.")
tf32_gemm = _gemm("tf32_gemm", "float32", "It may round a and b to TF32.")
hgemm = _gemm("hgemm", "float16", "a and b are float16.")


def gemv(
    a: Any,
    x: Any,
    y: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    algorithm: str = "fastest",
    device: str | None = None,
) -> Any:
    """alpha * a @ x + beta * y, in `y` or in a new array. All are float32."""
    call = _Call("gemv", a, device)
    m, n = call.check("a", a, "float32", None, None)
    call.check("x", x, "float32", n)
    arguments = (call.handle, m, n, alpha, *call.rows(a), call.rows(x)[0], beta)
    return call.compute("y", y, (m,), beta, lambda rows: core.gemv(*arguments, rows[0], algorithm))


def reduce_sum(x: Any, *, algorithm: str = "fastest", device: str | None = None) -> Any:
    """The sum of all the elements of a float32 array: a NumPy scalar, or a tensor of no axes."""
    call = _Call("reduce_sum", x, device)
    call.check("x", x, "float32")
    flat = x.reshape(-1)
    arguments = (call.handle, len(flat), call.rows(flat)[0])
    return call.compute("sum", None, (1,), 0, lambda rows: core.reduce_sum(*arguments, rows[0], algorithm))[0]


def algorithms(call: str, device: str | None = None) -> list[str]:
    """The names that a call, such as "sgemm", takes on a device, from the simplest up."""
    return core.algorithms(_arrays.shared_handle(device or _arrays.current_device()), call)
