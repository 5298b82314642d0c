"""Masks that let the kernels skip work, made once for all the layers.

Transformers carries a mask as a tensor of four axes or None, so each kind is one of those:

- None: causal, with the last query on the last key, or no mask at all in an attention that is not causal.
- int32 [1, 1, 0, window], which has no rows: the same within a sliding window.
- int32 [batch, 1, queries, 3]: key intervals, for padding and packing.
- A floating-point bias, for everything else.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .structure import Structure, structure_of

BOUNDS = 3


def _intervals(structure: Structure, queries: Tensor, first: Any, past: Any) -> tuple[Tensor, Tensor]:
    """Narrows the keys [first, past) for each query."""
    first, past = torch.zeros_like(queries) + first, torch.zeros_like(queries) + past
    if structure.is_causal:
        past = past.minimum(queries + 1)
    if structure.window is not None:
        first = first.maximum(queries + 1 - structure.window)
    if (documents := structure.documents) is not None:
        first = first.maximum(torch.searchsorted(documents, documents))
        past = past.minimum(torch.searchsorted(documents, documents, right=True))
    return first, past


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    *,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    use_vmap: bool = False,
    **_: object,
) -> Tensor | None:
    structure = None if use_vmap else structure_of(mask_function, device)  # It marks a model's own functions.
    first, past = kv_offset, kv_offset + kv_length
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    is_padded = padding is not None
    if padding is not None and structure is not None:
        if torch.compiler.is_compiling() or (padding.is_cuda and torch.cuda.is_current_stream_capturing()):
            structure = None  # Only the host could tell whether the padding has holes.
        elif is_padded := not (is_kept := padding[:, first:past].bool()).all():
            first = first + is_kept.int().argmax(1, keepdim=True)
            past = first + is_kept.sum(1, keepdim=True)
            runs = is_kept[:, 0] + (is_kept[:, 1:] > is_kept[:, :-1]).sum(1)
            structure = structure if runs.max() <= 1 else None

    if structure is not None and not is_padded and structure.documents is None:
        if not structure.is_causal and allow_is_bidirectional_skip:
            return None
        ends_together = not isinstance(q_offset, Tensor) and q_offset + q_length == past
        if structure.is_causal and allow_is_causal_skip and ends_together:
            window = structure.window
            return None if window is None else torch.empty(1, 1, 0, window, dtype=torch.int32, device=device)

    # One row of bias is no larger than its intervals, and some models cut a mask to the number of keys.
    if structure is not None and q_length > 1 and kv_length > BOUNDS:
        first, past = _intervals(structure, torch.arange(q_length, device=device)[None] + q_offset, first, past)
        first, past = torch.broadcast_tensors(first.minimum(past), past)
        bounds = torch.stack([torch.full_like(first, kv_offset), first, past], 2) - kv_offset
        return bounds.clamp(0, kv_length).int()[:, None].expand(batch_size, -1, -1, -1)

    is_seen = masking_utils.sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    return is_seen.to(dtype).log()
