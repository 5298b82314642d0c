"""The attention function that Transformers calls."""

import math
from typing import Any

import torch
from torch import Tensor

from treadle.torch import scaled_dot_product_attention, varlen_attention


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The result is [batch, tokens, heads, features]. masks.py has the kinds of mask."""
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scaling, "soft_cap": softcap, "sinks": s_aux}
    bias, is_band = position_bias, False
    if attention_mask is None:
        options["is_causal"], is_band = getattr(module, "is_causal", True) if is_causal is None else is_causal, True
    elif attention_mask.dtype == torch.int32 and attention_mask.shape[2] == 0:
        options["is_causal"], options["left_bound"], is_band = True, attention_mask.shape[3], True
    elif attention_mask.dtype == torch.int32:
        options["key_intervals"] = attention_mask
    elif bias is None:
        bias = attention_mask
    else:
        bias = (
            bias.masked_fill(~attention_mask, -math.inf)
            if attention_mask.dtype == torch.bool
            else bias + attention_mask
        )

    if is_band and bias is None and others.get("cu_seq_lens_q") is not None:
        tokens = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
        lengths = [others[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
        return varlen_attention(*tokens, *lengths, **options).unflatten(0, (query.shape[0], -1)), None
    output = scaled_dot_product_attention(query, key, value, bias, enable_gqa=True, bottom_right=is_band, **options)
    return output.transpose(1, 2).contiguous(), None
