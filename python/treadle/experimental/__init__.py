"""The original's names for the PyTorch functions of treadle.torch."""

from . import ops

__all__ = ["ops"]
