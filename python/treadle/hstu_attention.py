"""The original's HSTU attention, on packed [tokens, heads, features] tensors. See docs/hstu.md."""

from typing import Any

import torch
from torch import Tensor

from . import _attention_calls as calls
from .api_base import Parameters, TupleDict, on_stream
from .torch.checks import require_axes
from .torch.masked_attention import unpack_intervals

__all__ = ["HSTUBwdSm100", "HSTUFwdSm100", "hstu_attention_backward", "hstu_attention_forward"]


def hstu_attention_forward(
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    cu_seqlens_q_tensor: Tensor,
    cu_seqlens_k_tensor: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window_size: tuple[int, int] = (-1, -1),
    alpha: float = 1.0,
    scaling_seqlen: float | None = None,
    func_tensor: Tensor | None = None,
    paged_kv_tensor: Tensor | None = None,
    page_ids_tensor: Tensor | None = None,
    page_indptrs_tensor: Tensor | None = None,
    stream: Any = None,
) -> TupleDict:
    """silu(alpha q k^T) v / scaling_seqlen, within a window at the bottom right, or the intervals of `func_tensor`."""
    with on_stream(stream, q_tensor.device):
        packing = (cu_seqlens_q_tensor, cu_seqlens_k_tensor, max_seqlen_q, max_seqlen_k)
        problem = _problem(q_tensor, k_tensor, v_tensor, *packing, window_size, alpha, scaling_seqlen, func_tensor)
        if paged_kv_tensor is not None:
            if page_ids_tensor is None or page_indptrs_tensor is None:
                raise ValueError("paged_kv_tensor needs page_ids_tensor and page_indptrs_tensor")
            problem |= _paged(paged_kv_tensor, page_ids_tensor, page_indptrs_tensor, cu_seqlens_k_tensor, max_seqlen_k)
        return TupleDict(o_tensor=calls.forward(problem)[0])


def hstu_attention_backward(
    do_tensor: Tensor,
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    cu_seqlens_q_tensor: Tensor,
    cu_seqlens_k_tensor: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window_size: tuple[int, int] = (-1, -1),
    alpha: float = 1.0,
    scaling_seqlen: float | None = None,
    func_tensor: Tensor | None = None,
    deterministic: bool = False,
    stream: Any = None,
    dq_tensor: Tensor | None = None,
    dk_tensor: Tensor | None = None,
    dv_tensor: Tensor | None = None,
) -> TupleDict:
    """The gradients of hstu_attention_forward."""
    with on_stream(stream, q_tensor.device):
        packing = (cu_seqlens_q_tensor, cu_seqlens_k_tensor, max_seqlen_q, max_seqlen_k)
        problem = _problem(q_tensor, k_tensor, v_tensor, *packing, window_size, alpha, scaling_seqlen, func_tensor)
        unread = q_tensor.new_empty(0)
        found = calls.backward(do_tensor, unread, unread, problem | {"deterministic": deterministic})
        return calls.deliver(found, dq_tensor=dq_tensor, dk_tensor=dk_tensor, dv_tensor=dv_tensor)


def _problem(*arguments: Any) -> dict[str, Any]:
    q, k, v, starts_q, starts_kv, longest_q, longest_kv, (left, right), alpha, divisor, bounds = arguments
    divisor = longest_q if divisor is None else divisor
    if not divisor > 0:
        raise ValueError(f"scaling_seqlen is {divisor}, but must be positive")
    problem = {"query": q, "key": k, "value": v, "scale": alpha, "output_scale": 1 / divisor}
    problem |= {"starts_q": starts_q, "starts_kv": starts_kv, "longest_q": longest_q, "longest_kv": longest_kv}
    problem |= {"left_bound": left + 1 if left >= 0 else None, "right_bound": right if right >= 0 else None}
    return problem | {"key_intervals": None if bounds is None else unpack_intervals(bounds, starts_q, longest_q)}


def _paged(pool: Tensor, pages: Tensor, firsts: Tensor, starts: Tensor, longest: int) -> dict[str, Any]:
    require_axes("paged_kv_tensor", pool, "pages", "2", "page size", "heads", "features")
    entries = firsts[:-1, None] + torch.arange(-(-longest // pool.shape[2]), device=firsts.device)
    table = pages[entries.clamp(0, len(pages) - 1)].clamp(0, len(pool) - 1)[:, None, :, None]
    key, value = pool.transpose(2, 3).unbind(1)
    return {"key": key, "value": value, "page_table": table, "starts_kv": None, "seq_len_kv": starts.diff()}


_SETTINGS = "@cu_seqlens_q, @cu_seqlens_k, max_seqlen_q, max_seqlen_k, window_size=(-1, -1), alpha=1.0, scaling_seqlen?"


class _Pass(calls.Compiled):
    _init: Parameters
    _execute: Parameters

    def __init__(self, *arguments: Any, **named: Any) -> None:
        given = self._init.bind(*arguments, **named)
        names = ("max_seqlen_q", "max_seqlen_k", "window_size", "alpha", "scaling_seqlen", "deterministic")
        self._settings = {name: given[name] for name in names if name in given}

    def _keywords(self, arguments: Any, named: Any) -> dict[str, Any]:
        given = self._execute.bind(*arguments, **named)
        return self._settings | {name if name == "stream" else f"{name}_tensor": x for name, x in given.items()}


class HSTUFwdSm100(_Pass):
    _init = Parameters("HSTUFwdSm100", f"@q, @k, @v, @o, {_SETTINGS}, @func?, @paged_kv?, @page_ids?, @page_indptrs?")
    _execute = Parameters(
        "execute",
        "q*, k*, v*, o*, cu_seqlens_q*, cu_seqlens_k*, func*?, paged_kv*?, page_ids*?, page_indptrs*?, current_stream?",
    )

    def execute(self, *arguments: Any, **named: Any) -> None:
        keywords = self._keywords(arguments, named)
        target = keywords.pop("o_tensor")
        with on_stream(keywords["stream"], target.device):
            calls.deliver(list(hstu_attention_forward(**keywords)), o_tensor=target)


class HSTUBwdSm100(_Pass):
    _init = Parameters("HSTUBwdSm100", f"@do, @q, @k, @v, @dq, @dk, @dv, {_SETTINGS}, @func?, deterministic=False")
    _execute = Parameters(
        "execute", "do*, q*, k*, v*, dq*, dk*, dv*, cu_seqlens_q*, cu_seqlens_k*, func*?, current_stream?"
    )

    def execute(self, *arguments: Any, **named: Any) -> None:
        hstu_attention_backward(**self._keywords(arguments, named))
