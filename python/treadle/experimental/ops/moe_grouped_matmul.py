"""The module in which the original has this function."""

from treadle.torch import moe_grouped_matmul

__all__ = ["moe_grouped_matmul"]
