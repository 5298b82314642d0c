"""New arrays for the outputs and workspace of `Graph`: from PyTorch, or on the CPU from NumPy."""

import functools
import importlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

from . import _compiled_module as core
from . import datatypes

_DLPACK_HOST_DEVICES = (1, 3)


def is_on_host(array: Any) -> bool:
    return array.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES


def is_bool_array(buffer: Any, count: int) -> bool | None:
    """Whether a mask of `count` elements has a byte for each, or else a bit. None if the buffer does not tell."""
    if not hasattr(buffer, "shape"):
        return None
    if math.prod(buffer.shape) < count:
        return False
    return True if str(buffer.dtype).endswith("bool") else None


def wants_numpy(device: str, inputs: Iterable[object]) -> bool:
    return device == "cpu" and not any(map(datatypes._is_torch_tensor, inputs))


def empty(dim: Sequence[int], stride: Sequence[int], type_: core.data_type, device: str, as_numpy: bool) -> Any:
    library = importlib.import_module("numpy" if as_numpy else "torch")
    dtype = datatypes.to_numpy(type_) if as_numpy else datatypes._cudnn_to_torch_data_type(type_)
    if dtype is None:
        raise TypeError(f"{library.__name__} has no type for {type_}; pass a buffer for this output")
    if not as_numpy:
        return library.empty_strided(dim, stride, dtype=dtype, device=device)
    span = 0 if 0 in dim else 1 + sum((extent - 1) * step for extent, step in zip(dim, stride, strict=True))
    return library.ndarray(
        dim, dtype, library.empty(span * dtype.itemsize, "u1"), 0, [s * dtype.itemsize for s in stride]
    )


def current_device() -> str:
    handle = core.create_handle()
    device = core.get_device(handle)
    core.destroy_handle(handle)
    return device


@functools.cache
def shared_handle(device: str, stream: int = 0) -> int:
    """Its stream never changes, so threads can share it."""
    handle = core.create_handle(device)
    core.set_stream(handle, stream)
    return handle


def on_current_stream(device: str) -> int:
    """A handle for PyTorch's current stream."""
    if device == "cpu":
        return shared_handle(device)
    return shared_handle(device, importlib.import_module("torch").cuda.current_stream(device).cuda_stream)
