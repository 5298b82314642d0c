"""The original's PyTorch operations."""

from treadle.torch import moe_grouped_matmul

from .sdpa import scaled_dot_product_attention

__all__ = ["moe_grouped_matmul", "scaled_dot_product_attention"]
