"""For each op, a function that adds a random valid node of it to a RandomGraph."""

from . import blocks, layers, movement, norms, pointwise, products, recurrences, sparse, windows  # noqa: F401
from .registry import GROWERS

__all__ = ["GROWERS"]
