"""Attention, with the original's signature."""

from torch import Tensor

from treadle.torch import attention

# The original's private names, which programs read and clear.
_fprop_cache = attention.forward.graphs
_bprop_cache = attention.backward.graphs


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    diagonal_alignment: int = 0,
    left_bound: int = -1,
    right_bound: int = -1,
    seq_len_q: Tensor | None = None,
    seq_len_kv: Tensor | None = None,
    cumulative_seq_len_q: Tensor | None = None,
    cumulative_seq_len_kv: Tensor | None = None,
) -> Tensor:
    """treadle.torch.scaled_dot_product_attention, where -1 is no bound and an alignment of 1 is bottom right."""
    if cumulative_seq_len_q is not None or cumulative_seq_len_kv is not None:
        raise NotImplementedError("packed sequences need a pygraph, with ragged offsets on its tensors")
    return attention.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        left_bound=left_bound if left_bound >= 0 else None,
        right_bound=right_bound if right_bound >= 0 else None,
        bottom_right=bool(int(diagonal_alignment)),
        seq_len_q=seq_len_q,
        seq_len_kv=seq_len_kv,
    )
