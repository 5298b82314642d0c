"""Gated delta net, Kimi delta attention and Mamba-2, beside flash-linear-attention (`pip install fla-core`)."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import treadle.torch as ours

from ..frame import Case, Provider, optional, randn, workload
from ..timing import DEVICE
from .norms import gradients

SIZE = 128
TOLERANCE = 2e-2
REFERENCE_TOKENS = 1024
CHECKED_TOKENS = 512
"""The last of those. With these gates, a state has forgotten all that came before by then."""

PREFILLS = [
    {"kind": kind, "batch": batch, "tokens": tokens, "heads": heads, "key_heads": key_heads}
    for kind, batch, tokens, heads, key_heads in [
        ("gdn", 1, 32768, 32, 16),
        ("gdn", 8, 4096, 64, 16),
        ("kda", 1, 8192, 32, 32),
        ("kda", 8, 4096, 32, 32),
        ("mamba2", 4, 8192, 128, 8),
    ]
]


def inputs(kind: str, batch: int, tokens: int, heads: int, key_heads: int) -> list[Any]:
    """q, k, v, g and beta; for Mamba-2, whose decay rate is 1 / 16 here, C, B, x and the step."""
    if kind not in ("gdn", "kda", "mamba2"):
        raise ValueError(f"kind is '{kind}', but must be gdn, kda or mamba2")
    q, k = (randn(batch, tokens, key_heads, SIZE) for _ in "qk")
    beta = randn(batch, tokens, heads, dtype=torch.float32).sigmoid()
    if kind == "mamba2":
        return [q, k, randn(batch, tokens, heads, SIZE // 2), beta]
    g = F.logsigmoid(randn(batch, tokens, heads, *[SIZE] * (kind == "kda"), dtype=torch.float32)) / 16
    return [q, k, randn(batch, tokens, heads, SIZE), g, beta]


def with_treadle(kind: str, *tensors: Any, **options: Any) -> Any:
    if kind == "mamba2":
        c, b, x, step = tensors
        return ours.mamba2(x, step, step.new_full(x.shape[2:3], -1 / 16), b, c, dt_softplus=False, **options)[0]
    function = ours.gated_delta_net if kind == "gdn" else ours.kimi_delta_attention
    return function(*tensors, use_qk_l2norm_in_kernel=True, **options)[0]


def with_fla(form: str, kind: str, *tensors: Any, **options: Any) -> Any:
    """It has Mamba-2 only as simple gated linear attention, with keys for every head."""
    name = {"gdn": "gated_delta_rule", "kda": "kda", "mamba2": "simple_gla"}[kind]
    function = getattr(importlib.import_module(f"fla.ops.{name}"), f"{form}_{name}")
    if kind == "mamba2":
        c, b, x, step = tensors
        q, k = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (c, b))
        return function(q, k, (x * step[..., None]).to(x.dtype), g=-step / 16, scale=1.0, **options)[0]
    return function(*tensors[:3], g=tensors[3], beta=tensors[4], use_qk_l2norm_in_kernel=True, **options)[0]


def plain(kind: str, q: Any, k: Any, v: Any, *gates: Any, state: Any = None) -> Any:
    """For one head of keys."""
    if kind == "mamba2":
        gates = (-gates[0] / 16, gates[0])
    else:
        q, k = F.normalize(q, dim=-1) * SIZE**-0.5, F.normalize(k, dim=-1)
    decays = gates[0].exp().reshape(*v.shape[:3], 1, -1)
    state = v.new_zeros(len(v), *v.shape[2:], SIZE) if state is None else state
    outputs = []
    for query, key, value, decay, strength in zip(*(x.unbind(1) for x in (q, k, v, decays, gates[1])), strict=True):
        state = state * decay
        residual = value if kind == "mamba2" else value - (state @ key[..., None])[..., 0]
        state = state + (strength[..., None] * residual)[..., None] * key[..., None, :]
        outputs.append((state @ query[..., None])[..., 0])
    return torch.stack(outputs, 1)


def providers_of(form: str, provider: Callable[..., Any]) -> dict[str, Provider]:
    functions: dict[str, Any] = {"treadle": with_treadle}
    if DEVICE == "cuda" and optional("fla"):
        functions["fla"] = partial(with_fla, form)
    return {name: partial(provider, function) for name, function in functions.items()}


def checked_part(key_heads: int, tensor: Any) -> Any:
    """The reference takes a token at a time, so it has only the end of the last sequence, and the first key's heads."""
    return tensor[-1:, -REFERENCE_TOKENS:, : tensor.shape[2] // key_heads]


def case(providers: dict[str, Provider], reference: Callable[[], Any], key_heads: int, moved: Sequence[Any]) -> Case:
    size = sum(tensor.nbytes for tensor in moved)
    return Case(
        providers,
        lambda: [each[:, -CHECKED_TOKENS:] for each in reference()],
        TOLERANCE,
        bytes=size,
        select=lambda result: checked_part(key_heads, result)[:, -CHECKED_TOKENS:],
    )


@workload(standard=PREFILLS)
def linear_attention(kind: str, batch: int, tokens: int, heads: int, key_heads: int) -> Case:
    """`kind` is gdn, kda or mamba2."""
    tensors = inputs(kind, batch, tokens, heads, key_heads)
    providers = providers_of("chunk", lambda function: lambda: [function(kind, *tensors)])
    parts = [checked_part(key_heads, tensor).float() for tensor in tensors]
    return case(providers, lambda: [plain(kind, *parts)], key_heads, [*tensors, tensors[2]])


@workload(standard=PREFILLS)
def linear_attention_backward(kind: str, batch: int, tokens: int, heads: int, key_heads: int) -> Case:
    tensors = inputs(kind, batch, tokens, heads, key_heads)
    d_o = torch.randn_like(tensors[2])
    providers = providers_of("chunk", lambda function: gradients(partial(function, kind), d_o, *tensors))
    parts = [checked_part(key_heads, tensor).float() for tensor in (d_o, *tensors)]
    return case(providers, lambda: gradients(partial(plain, kind), *parts)(), key_heads, [*tensors, *tensors, d_o])


@workload(
    standard=[
        {"kind": kind, "batch": batch, "heads": heads, "key_heads": key_heads}
        for kind, heads, key_heads in [("gdn", 32, 16), ("kda", 32, 32), ("mamba2", 128, 8)]
        for batch in (1, 128)
    ]
)
def linear_attention_decode(kind: str, batch: int, heads: int, key_heads: int) -> Case:
    """The new states go to other memory, so that every run has the same inputs."""
    tensors = inputs(kind, batch, 1, heads, key_heads)
    state = randn(batch, heads, tensors[2].shape[3], SIZE, dtype=torch.float32)

    def provider(function: Callable[..., Any]) -> Any:
        start = state if function is with_treadle else state.mT.contiguous()
        return lambda: [function(kind, *tensors, initial_state=start, output_final_state=True)]

    parts = [checked_part(key_heads, tensor).float() for tensor in tensors]
    reference = partial(plain, kind, *parts, state=state[-1:, : heads // key_heads])
    return case(providers_of("fused_recurrent", provider), lambda: [reference()], key_heads, [state, state])
