"""The original's PyTorch operations."""

from .causal_conv1d import causal_conv1d

__all__ = ["causal_conv1d"]
