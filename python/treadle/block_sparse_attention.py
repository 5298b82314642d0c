"""The original's block-sparse attention. Its tuning arguments have no effect. See docs/sparse_attention.md."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import _attention_calls as calls
from .api_base import TupleDict
from .torch.checks import require_axes, require_shape
from .torch.masked_attention import block_map_of_lists

__all__ = ["BSA", "block_sparse_attention_backward", "block_sparse_attention_forward"]


def block_sparse_attention_forward(
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    q2k_block_index: Tensor,
    block_sparse_num: int | None = None,
    block_sizes: Tensor | None = None,
    q2k_block_nums: Tensor | None = None,
    *,
    sparse_block_size: int | None = None,
    allow_empty_block_nums: bool = False,
    softmax_scale: float | None = None,
    pack_gqa: bool | None = None,
    layout: str = "bhsd",
    kv_splits: int | str = 1,
    use_clc: bool | None = None,
) -> TupleDict:
    """Each block of queries attends to the blocks of keys that it lists, of which `block_sizes` may shorten each."""
    lists = (q2k_block_index, block_sparse_num, block_sizes, q2k_block_nums, sparse_block_size)
    output, lse = calls.forward(_problem(*_turned(layout, q_tensor, k_tensor, v_tensor), softmax_scale, *lists))
    return TupleDict(o_tensor=_turned(layout, output)[0].contiguous(), lse_tensor=lse)


def block_sparse_attention_backward(
    do_tensor: Tensor,
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    o_tensor: Tensor,
    lse_tensor: Tensor,
    q2k_block_index: Tensor,
    block_sparse_num: int | None = None,
    block_sizes: Tensor | None = None,
    q2k_block_nums: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    dq_tensor: Tensor | None = None,
    dk_tensor: Tensor | None = None,
    dv_tensor: Tensor | None = None,
    bucket_size_blocks: int | None = None,
    sparse_block_size: int | None = None,
    layout: str = "bhsd",
) -> TupleDict:
    """The gradients of block_sparse_attention_forward."""
    lists = (q2k_block_index, block_sparse_num, block_sizes, q2k_block_nums, sparse_block_size)
    problem = _problem(*_turned(layout, q_tensor, k_tensor, v_tensor), softmax_scale, *lists)
    gradient, output = _turned(layout, do_tensor, o_tensor)
    found = _turned(layout, *calls.backward(gradient, output, lse_tensor, problem))
    return calls.deliver(found, dq_tensor=dq_tensor, dk_tensor=dk_tensor, dv_tensor=dv_tensor)


BSA = SimpleNamespace(
    block_sparse_attention_forward=block_sparse_attention_forward,
    block_sparse_attention_backward=block_sparse_attention_backward,
)


def _turned(layout: str, *tensors: Tensor) -> Any:
    """Between the caller's layout and bhsd, either way."""
    if layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout is {layout!r}, but must be 'bhsd' or 'bshd'")
    for tensor in tensors:
        require_axes("a tensor", tensor, *layout)
    return [tensor.transpose(1, 2) if layout == "bshd" else tensor for tensor in tensors]


def _problem(*arguments: Any) -> dict[str, Any]:
    q, k, v, scale, indices, count, sizes, counts, side = arguments
    if side is None:  # The original's default.
        side = 128 if q.is_cuda and torch.cuda.get_device_capability(q.device)[0] in (10, 11) else 64
    if side <= 0:
        raise ValueError(f"sparse_block_size is {side}, but must be a positive multiple of 64")
    keys = k.shape[2]
    require_shape("q2k_block_index", indices, (*q.shape[:2], -(-q.shape[2] // side), indices.shape[-1]))
    block_map = block_map_of_lists(
        indices[..., :count] if counts is None else indices, counts, key_blocks=-(-keys // side)
    )
    problem = {"query": q, "key": k, "value": v, "scale": scale, "query_block_size": side, "key_block_size": side}
    if sizes is None:
        return problem | {"block_map": block_map}
    require_shape("block_sizes", sizes, (*q.shape[: sizes.dim() - 1], block_map.shape[3]))
    sizes = sizes.reshape(*(*sizes.shape[:-1], 1, 1)[:2], 1, -1)
    key_mask = (torch.arange(side, device=sizes.device) < sizes[..., None]).flatten(3)[..., :keys]
    return problem | {"block_map": block_map << (sizes >= side), "key_mask": key_mask}
