"""The original's Flex Attention, whose masks are intervals of keys. See docs/sparse_attention.md.

For PyTorch's function of that name, see treadle.torch.flex_attention.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from . import _attention_calls as calls
from .api_base import on_stream
from .torch.attention_op import fold_lse_gradient
from .torch.checks import require_axes, require_shape
from .torch.masked_attention import Packing, block_map_of_intervals, block_sparse_attention, unpack_intervals

__all__ = ["FlexAttentionBwd", "FlexAttentionFwd", "MaskPlan", "create_mask_plan", "flex_attn_func"]


@dataclass(frozen=True)
class MaskPlan:
    """It owns its tensors, and serves both passes."""

    key_intervals: Tensor
    block_map: Tensor
    packing: Packing | None
    query_tokens: tuple[int, ...]
    key_tokens: tuple[int, ...]

    def turned(self, *tensors: Tensor) -> Any:
        """Between the original's order of axes and treadle's, either way."""
        return tensors if self.packing else [tensor.transpose(1, 2) for tensor in tensors]

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        require_shape("q", q, (*self.query_tokens, *q.shape[-2:]))
        require_shape("k", k, (*self.key_tokens, *k.shape[-2:]))
        return self.turned(q, k, v)

    def problem(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> dict[str, Any]:
        names = ("query", "key", "value", "starts_q", "starts_kv", "longest_q", "longest_kv")
        problem = dict(zip(names, (*self.inputs(q, k, v), *(self.packing or ())), strict=False))
        return problem | {"block_map": self.block_map, "key_intervals": self.key_intervals, "scale": scale}


def create_mask_plan(
    mask_func: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    pack_gqa: bool | None = None,
    build_backward: bool | None = None,
) -> MaskPlan:
    """`mask_func` is int32 [1 or heads, an odd number of bounds, all queries]. The last two options have no effect."""
    require_axes("mask_func", mask_func, "heads", "bounds", "queries")
    require_shape("mask_func", mask_func, (*mask_func.shape[:2], q.shape[:-2].numel()))
    packing = None
    if cu_seqlens_q is None and cu_seqlens_k is None:
        require_axes("q", q, "batch", "tokens", "heads", "features")
        bounds, keys = mask_func.clone().unflatten(2, q.shape[:2]).permute(2, 0, 3, 1), k.shape[1]
    elif cu_seqlens_q is None or cu_seqlens_k is None or max_seqlen_q is None or max_seqlen_k is None:
        raise ValueError("packed tensors need all of cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k")
    else:
        packing = cu_seqlens_q.clone(), cu_seqlens_k.clone(), max_seqlen_q, max_seqlen_k
        bounds, keys = unpack_intervals(mask_func, cu_seqlens_q, max_seqlen_q), max_seqlen_k
    return MaskPlan(bounds, block_map_of_intervals(bounds, keys), packing, q.shape[:-2], k.shape[:-2])


def flex_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask_plan: MaskPlan,
    softmax_scale: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention over the plan's intervals, with autograd."""
    q, k, v = mask_plan.inputs(q, k, v)
    output, lse = block_sparse_attention(
        q,
        k,
        v,
        block_map=mask_plan.block_map,
        key_intervals=mask_plan.key_intervals,
        scale=softmax_scale,
        packing=mask_plan.packing,
        deterministic=deterministic,
        return_lse=True,
    )
    (output,) = mask_plan.turned(output)
    return (output, lse) if return_lse else output


class FlexAttentionFwd(calls.Compiled):
    def __init__(self, *samples: Any, **options: Any) -> None:
        """`execute` takes tensors of any sizes, so the samples are not needed."""

    def execute(
        self,
        q_tensor: Tensor,
        k_tensor: Tensor,
        v_tensor: Tensor,
        o_tensor: Tensor,
        mask_plan: MaskPlan,
        lse_tensor: Tensor | None = None,
        *,
        workspace: Tensor | None = None,
        softmax_scale: float | None = None,
        current_stream: Any = None,
    ) -> None:
        with on_stream(current_stream, q_tensor.device):
            output, lse = calls.forward(mask_plan.problem(q_tensor, k_tensor, v_tensor, softmax_scale))
            calls.deliver([*mask_plan.turned(output), lse], o_tensor=o_tensor, lse_tensor=lse_tensor)


class FlexAttentionBwd(calls.Compiled):
    def __init__(self, *samples: Any, deterministic: bool = False, **options: Any) -> None:
        self.deterministic = deterministic

    def execute(
        self,
        q_tensor: Tensor,
        k_tensor: Tensor,
        v_tensor: Tensor,
        o_tensor: Tensor,
        do_tensor: Tensor,
        lse_tensor: Tensor,
        dq_tensor: Tensor,
        dk_tensor: Tensor,
        dv_tensor: Tensor,
        mask_plan: MaskPlan,
        dlse_tensor: Tensor | None = None,
        *,
        workspace: Tensor | None = None,
        softmax_scale: float | None = None,
        current_stream: Any = None,
    ) -> None:
        problem = mask_plan.problem(q_tensor, k_tensor, v_tensor, softmax_scale) | {"deterministic": self.deterministic}
        gradient, output = mask_plan.turned(do_tensor, o_tensor)
        with on_stream(current_stream, q_tensor.device):
            if dlse_tensor is not None:
                gradient, output, _ = fold_lse_gradient(dlse_tensor, gradient, output, lse_tensor)
            found = mask_plan.turned(*calls.backward(gradient, output, lse_tensor, problem))
            calls.deliver(found, dq_tensor=dq_tensor, dk_tensor=dk_tensor, dv_tensor=dv_tensor)
