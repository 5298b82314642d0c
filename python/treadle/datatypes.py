"""Between treadle's data types and those of PyTorch and NumPy. The private names are the original's."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

from ._compiled_module import array_type_names, data_type

_NAMES = dict(array_type_names())


def is_torch_available() -> bool:
    return importlib.util.find_spec("torch") is not None


def _is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def _torch_types() -> dict[data_type, Any]:
    torch = importlib.import_module("torch") if is_torch_available() else None
    return {type_: getattr(torch, name) for type_, name in _NAMES.items() if hasattr(torch, name)}


def _cudnn_to_torch_data_type(type_: data_type) -> Any:
    """None if PyTorch has no such type."""
    return _torch_types().get(type_)


def _torch_to_cudnn_data_type(torch_type: object) -> data_type | None:
    return next((type_ for type_, other in _torch_types().items() if other is torch_type), None)


def _library_type(type_: object) -> data_type:
    found = type_ if isinstance(type_, data_type) else _torch_to_cudnn_data_type(type_)
    if found is None:
        raise TypeError(f"{type_!r} is not a data type of treadle")
    return found


def to_numpy(type_: data_type) -> Any:
    """The NumPy type, or None. bfloat16 and the 8-bit floats come from ml_dtypes."""
    import numpy

    name = _NAMES.get(type_, "")
    library = importlib.import_module("ml_dtypes") if name.startswith(("bfloat", "float8")) else numpy
    return numpy.dtype(name) if name == "bool" or hasattr(library, name) else None
