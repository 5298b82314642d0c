"""Checks of arguments, for the functions that allocate results: there they cost only a shape's first call."""

from collections.abc import Sequence

from torch import Tensor


def require_shape(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but must have {tuple(shape)}")


def require_axes(name: str, tensor: Tensor, *meanings: str) -> None:
    if tensor.dim() != len(meanings):
        raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but must be [{', '.join(meanings)}]")


def require_floating(**tensors: Tensor) -> None:
    """The graphs compute in floating point, which would round integers and drop imaginary parts."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise ValueError(f"{name} is of {tensor.dtype}, but must be of a floating-point type")
