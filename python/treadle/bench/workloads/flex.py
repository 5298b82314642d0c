"""Flex attention, beside PyTorch's compiled one. The last head is checked."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import flex_attention as theirs

import treadle.torch

from ..frame import Case, Provider, eager, randn, workload
from ..timing import DEVICE
from .attention import SOFT_CAP, plain
from .matmul import gradients

KINDS = ("softcap", "documents", "blocks")
BLOCK, DOCUMENT_LENGTH, BLOCK_DENSITY = 128, 1024, 1 / 8


def mask_of(kind: str, s: int) -> Callable[..., Any]:
    random, blocks = torch.Generator().manual_seed(1), -(-s // BLOCK)
    document = (torch.rand(s, generator=random) < 1 / DOCUMENT_LENGTH).cumsum(0).to(DEVICE)
    keep = ((torch.rand(blocks, blocks, generator=random) < BLOCK_DENSITY) | torch.eye(blocks).bool()).to(DEVICE)
    masks: dict[str, Callable[..., Any]] = {
        "softcap": lambda b, h, i, j: i >= j,
        "documents": lambda b, h, i, j: (i >= j) & (document[i] == document[j]),
        "blocks": lambda b, h, i, j: keep[i // BLOCK, j // BLOCK],
    }
    return masks[kind]


def cap(score: Any, *_: object) -> Any:
    return SOFT_CAP * torch.tanh(score / SOFT_CAP)


@workload(standard=[{"kind": kind, "s": 16384, "backward": backward} for backward in (0, 1) for kind in KINDS])
def flex_attention(kind: str, s: int, b: int = 1, h: int = 16, d: int = 128, backward: int = 0) -> Case:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}")
    inputs, d_o = tuple(randn(b, h, s, d) for _ in range(3)), randn(b, h, s, d)
    mask_mod, score_mod, index = mask_of(kind, s), cap if kind == "softcap" else None, torch.arange(s, device=DEVICE)
    is_kept = mask_mod(0, 0, index[:, None], index[None])
    block_mask = theirs.create_block_mask(mask_mod, None, None, s, s, DEVICE)

    def provider(function: Callable[..., Any]) -> Provider:
        def attend(*tensors: Any) -> Any:
            return function(*tensors, score_mod=score_mod, block_mask=block_mask)

        return gradients(attend, inputs, d_o) if backward else eager(attend, *inputs)

    def exact(*tensors: Any) -> Any:
        return plain(*tensors, lambda x: (cap(x) if score_mod else x).masked_fill(~is_kept, -torch.inf))  # type: ignore[call-arg]

    heads = tuple(tensor[0, -1].float() for tensor in inputs)
    providers = {"treadle": provider(treadle.torch.flex_attention)}
    if DEVICE == "cuda":
        providers["torch.flex"] = provider(torch.compile(theirs.flex_attention, dynamic=False))
    return Case(
        providers,
        reference=lambda: (gradients(exact, heads, d_o[0, -1]) if backward else eager(exact, *heads))()(),
        tolerance=2e-2,
        flops=(10 if backward else 4) * b * h * d * is_kept.sum().item(),
        select=lambda result: result[0, -1],
    )
