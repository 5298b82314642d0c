"""The original's experimental PyTorch operations."""

from .moe_grouped_matmul import moe_grouped_matmul
from .norm import layer_norm, rms_norm
from .sdpa import scaled_dot_product_attention

__all__ = ["layer_norm", "moe_grouped_matmul", "rms_norm", "scaled_dot_product_attention"]
