"""PyTorch functions that run on treadle, with autograd, autocast and torch.compile. See docs/pytorch.md."""

from .attention import scaled_dot_product_attention
from .experts import moe_grouped_matmul, moe_mlp

__all__ = ["moe_grouped_matmul", "moe_mlp", "scaled_dot_product_attention"]
