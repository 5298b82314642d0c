"""The original's entry points of linear attention."""

from .ops import gated_delta_net, kimi_delta_attention, mamba2

__all__ = ["gated_delta_net", "kimi_delta_attention", "mamba2"]
