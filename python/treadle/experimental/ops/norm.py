"""Norms, with the original's signatures."""

from torch import Tensor

from treadle.torch import layer_norm, norms

__all__ = ["layer_norm", "rms_norm"]


def rms_norm(input: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Over the last axis."""
    return norms.rms_norm(input, input.shape[-1:], weight, eps, bias=bias)
