"""PyTorch functions that run on treadle, with autograd, autocast and torch.compile. See docs/pytorch.md."""

from .attention import merge_attention, paged_attention, scaled_dot_product_attention, varlen_attention
from .convolution import causal_conv1d, conv1d, conv2d, conv3d
from .dense import fp8_linear, gated_mlp, linear
from .experts import grouped_mm, moe_grouped_matmul, moe_mlp
from .explain import graphs_of
from .flex import flex_attention
from .gated_block import gated_attention
from .linear_attention import gated_delta_net, kimi_delta_attention, mamba2
from .loss import softmax_cross_entropy
from .masked_attention import block_map_of_intervals, block_map_of_lists, block_sparse_attention, hstu_attention
from .norms import layer_norm, rms_norm
from .rotary import rope
from .router import routed_moe_mlp
from .sparse import (
    deepseek_sparse_attention,
    indexer_scores,
    indexer_top_k,
    key_importance,
    latent_attention,
    native_sparse_attention,
    sparse_attention,
    top_k,
)

__all__ = [
    "block_map_of_intervals",
    "block_map_of_lists",
    "block_sparse_attention",
    "causal_conv1d",
    "conv1d",
    "conv2d",
    "conv3d",
    "deepseek_sparse_attention",
    "flex_attention",
    "fp8_linear",
    "gated_attention",
    "gated_delta_net",
    "gated_mlp",
    "graphs_of",
    "grouped_mm",
    "hstu_attention",
    "indexer_scores",
    "indexer_top_k",
    "key_importance",
    "kimi_delta_attention",
    "latent_attention",
    "layer_norm",
    "linear",
    "mamba2",
    "merge_attention",
    "moe_grouped_matmul",
    "moe_mlp",
    "native_sparse_attention",
    "paged_attention",
    "rms_norm",
    "rope",
    "routed_moe_mlp",
    "scaled_dot_product_attention",
    "softmax_cross_entropy",
    "sparse_attention",
    "top_k",
    "varlen_attention",
]
