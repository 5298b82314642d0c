"""The module in which the original has this function."""

from treadle.torch import causal_conv1d

__all__ = ["causal_conv1d"]
