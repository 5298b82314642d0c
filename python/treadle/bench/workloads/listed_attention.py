"""Attention over lists of keys, the layers that make such lists, MLA decoding, and the gated attention block.

Only kept scores count as work. The last tokens of the last key head are checked: no earlier query sees those keys.
"""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

import treadle.torch as ours

from ..frame import Case, Provider, compiled, eager, optional, randn, workload
from ..timing import DEVICE
from .attention import band, plain, tokens_first
from .masked_attention import gradients_of, with_both_passes

CHECKED_TOKENS = 64
Function = Callable[..., Any]


def causal_case(
    inputs: Sequence[Any], functions: dict[str, Function], exact: Function, flops: float, backward: bool
) -> Case:
    """`exact` takes the last key head with its query heads, and of those the last queries only."""
    key_heads = inputs[1].shape[1]

    def last_group(tensor: Any) -> Any:
        return tensor[0, -(tensor.shape[1] // key_heads) :]

    def select(result: Any) -> Any:
        return last_group(result)[:, -CHECKED_TOKENS:]

    wide = [last_group(tensor).float() for tensor in inputs]
    if not backward:
        providers = {name: eager(function, *inputs) for name, function in functions.items()}
        return Case(providers, lambda: exact(*wide), 2e-2, flops, select=select)
    gradient = torch.randn_like(functions["treadle"](*inputs))
    providers = {name: functools.partial(gradients_of, f, inputs, gradient) for name, f in functions.items()}

    def reference() -> Any:
        return [each[:, -CHECKED_TOKENS:] for each in gradients_of(exact, wide, select(gradient).float())()]

    return Case(providers, reference, 3e-2, 2.5 * flops, select=select)


def over(kept: Any, q: Any, k: Any, v: Any) -> Any:
    """Attention of the last queries."""
    has_keys = kept.any(1, keepdim=True)
    return plain(q[:, -len(kept) :], k, v, lambda scores: scores.masked_fill(~kept & has_keys, -math.inf)) * has_keys


def in_blocks(indices: Any, keys: int, block: int) -> Any:
    is_listed = torch.zeros(len(indices), -(-keys // block) + 1, dtype=torch.bool, device=DEVICE)
    is_listed[torch.arange(len(indices), device=DEVICE)[:, None], indices.long()] = True  # -1 goes to the spare column.
    return is_listed.repeat_interleave(block, 1)[:, :keys] & ~band(len(indices), keys)


@workload(
    with_both_passes(
        [
            {"s": 8192, "h": 128, "d": 576, "dv": 512, "entries": 2048},
            {"s": 8192, "h": 64, "d": 512, "dv": 512, "entries": 512},
            {"s": 16384, "h": 64, "hk": 4, "d": 128, "entries": 16, "block": 64},
        ]
    )
)
def listed_attention(
    s: int, h: int, d: int, entries: int, hk: int = 1, dv: int = 0, block: int = 1, backward: bool = False
) -> Case:
    """Random causal lists. With `dv`, the values are the start of the keys."""
    inputs = [tokens_first(1, heads, s, d) for heads in ([h, hk] if dv else [h, hk, hk])]
    counts = (torch.arange(s, device=DEVICE, dtype=torch.int32) // block + 1).expand(1, hk, s)
    indices = ours.top_k(torch.rand(1, hk, s, -(-s // block), device=DEVICE), entries, counts)
    kept = in_blocks(indices[0, -1, -CHECKED_TOKENS:], s, block)
    options: dict[str, Any] = {"counts": counts, "block_size": block, "is_causal": True, "value_features": dv or None}
    functions: dict[str, Function] = {
        "treadle": lambda q, k, v=None: ours.sparse_attention(q, k, v, indices, **options)
    }
    if dv and block == 1 and not backward and DEVICE == "cuda" and (flash_mla := optional("flash_mla")):
        lists = indices[0].transpose(0, 1).contiguous()

        def peer(q: Any, k: Any) -> Any:
            packed = q[0].transpose(0, 1), k[0].transpose(0, 1)
            return flash_mla.flash_mla_sparse_fwd(*packed, lists, d**-0.5, dv)[0].transpose(0, 1)[None]

        functions["flash_mla"] = peer
    flops = 2 * (indices >= 0).sum().item() * block * (h // hk) * (d + (dv or d))
    return causal_case(
        inputs, functions, lambda q, k, v=None: over(kept, q, k, k[..., :dv] if dv else v), flops, backward
    )


@workload(with_both_passes([{"s": s, "h": 64, "hk": 4, "d": 128} for s in (8192, 32768, 65536)]))
def native_sparse_attention(
    s: int, h: int, hk: int, d: int, block: int = 64, count: int = 16, window: int = 0, backward: bool = False
) -> Case:
    """With a window, flash-linear-attention also needs flash-attn."""
    inputs = [*(tokens_first(1, heads, s, d) for heads in (h, hk, hk)), tokens_first(1, h, s, 3).sigmoid()]
    rows = min(s, CHECKED_TOKENS)
    # Rounding would decide near ties. So the first feature gives the checked queries, and only those, a clear choice.
    inputs[0][..., 0] = (torch.arange(s, device=DEVICE) >= s - rows) * 4
    favoured = 1 + torch.randperm(max(s // block - 3, 0), device=DEVICE)[: count - 3]
    inputs[1][..., 0] += torch.isin(torch.arange(s, device=DEVICE) // block, favoured) * 2
    query, blocks = torch.arange(s - rows, s, device=DEVICE)[:, None], torch.arange(s // block, device=DEVICE)

    def exact(q: Any, k: Any, v: Any, gates: Any) -> Any:
        means = [x.unflatten(1, (-1, block)).mean(2).bfloat16().float() for x in (k, v)]
        has_ended, own = (blocks + 1) * block <= query + 1, query // block
        importance = over(has_ended, q, means[0], torch.eye(len(blocks), device=DEVICE)).sum(0)
        importance = importance.masked_fill((blocks == 0) | (blocks >= own - 1), math.inf).masked_fill(blocks > own, -1)
        chosen = in_blocks(importance.topk(min(count, len(blocks))).indices, s, block)
        branches = [
            over(has_ended, q, *means),
            over(chosen, q, k, v),
            over(~band(rows, s, window), q, k, v) * (window > 0),
        ]
        return (torch.stack(branches, 3) * gates[:, -rows:, None]).sum(3)

    sizes: dict[str, Any] = {"block_size": block, "window_size": window}
    functions: dict[str, Function] = {
        "treadle": lambda *t: ours.native_sparse_attention(*t, block_count=count, **sizes)
    }
    if DEVICE == "cuda" and optional("fla"):
        parallel_nsa = importlib.import_module("fla.ops.nsa").parallel_nsa

        def peer(*tensors: Any) -> Any:
            *qkv, gates = (tensor.transpose(1, 2) for tensor in tensors)
            return parallel_nsa(*qkv, *gates.unbind(3), block_counts=count, **sizes).transpose(1, 2)

        functions["fla"] = peer
    keys = sum(min(token + 1, count * block) + min(token + 1, window) + (token + 1) // block for token in range(s))
    return causal_case(inputs, functions, exact, 4 * keys * h * d, backward)


@workload(
    [{"b": 128, "s": 4096, "h": 16}, {"b": 128, "s": 4096, "h": 128, "queries": 2}, {"b": 4, "s": 32768, "h": 128}]
)
def latent_decode(b: int, s: int, h: int, queries: int = 1, page: int = 64, d: int = 576, dv: int = 512) -> Case:
    pages = -(-s // page)
    q, cache = tokens_first(b, h, queries, d), randn(b * pages, 1, page, d)
    table = torch.randperm(b * pages, device=DEVICE, dtype=torch.int32).view(b, pages)
    lengths = torch.full((b,), s, device=DEVICE, dtype=torch.int32)
    last = cache[table[-1]].view(1, -1, d)[:, :s]
    return Case(
        {"treadle": lambda: lambda: ours.latent_attention(q, cache, lengths, table, value_features=dv)},
        lambda: over(~band(queries, s), q[-1], last, last[..., :dv]),
        2e-2,
        flops=2 * b * h * queries * s * (d + dv),
        bytes=2 * b * (s * d + h * queries * (d + dv)),
        select=lambda result: result[-1],
    )


@workload(
    [{"b": 1, "queries": 8192, "s": 8192}, {"b": 1, "queries": 4096, "s": 65536}, {"b": 64, "queries": 1, "s": 32768}]
)
def indexer(b: int, queries: int, s: int, h: int = 64, d: int = 128) -> Case:
    q, k, weights = tokens_first(b, h, queries, d), randn(b, 1, s, d), randn(b, h, queries)
    return Case(
        {"treadle": lambda: lambda: ours.indexer_scores(q, k, weights, causal_ratio=1, scale=1)},
        lambda: weights[-1, :, -1].float() @ (q[-1, :, -1].float() @ k[-1, 0].float().T).relu(),
        1e-3,
        flops=2 * b * h * d * (queries * s - queries * (queries - 1) // 2),
        bytes=q.nbytes + k.nbytes + 4 * b * queries * s,
        select=lambda scores: scores[-1, 0, -1],
    )


@workload(
    [
        {"rows": 8192, "columns": 32768, "k": 2048},
        {"rows": 64, "columns": 131072, "k": 2048},
        {"rows": 262144, "columns": 1024, "k": 16},
    ]
)
def top_k(rows: int, columns: int, k: int) -> Case:
    x = randn(rows, columns, dtype=torch.float32)
    providers = {"treadle": eager(ours.top_k, x, k), "torch": eager(lambda: x.topk(k, sorted=False).indices)}
    return Case(
        providers,
        lambda: x[-1].topk(k).values.flip(0),
        0,
        bytes=x.nbytes,
        select=lambda at: x[-1, at[-1]].sort().values,
    )


@workload(with_both_passes([{"s": 8192, "width": 4096, "h": 32, "hk": 2, "d": 256, "rotated": 64}]))
def gated_attention(s: int, width: int, h: int, hk: int, d: int, rotated: int, backward: bool = False) -> Case:
    cos, sin = (function(randn(1, s, rotated // 2).repeat(1, 1, 2)) for function in (torch.cos, torch.sin))
    inputs = [randn(1, s, width), randn(2 * (h + hk) * d, width) * width**-0.5, randn(width, h * d) * (h * d) ** -0.5]
    norm = torch.ones(d, device=DEVICE, dtype=torch.bfloat16)

    def prepared(x: Any) -> Any:
        low, high, rest = functional.rms_norm(x, (d,), norm.to(x.dtype), 1e-6).tensor_split([rotated // 2, rotated], 3)
        return torch.cat([torch.cat([low, high], 3) * cos + torch.cat([-high, low], 3) * sin, rest], 3)

    def in_torch(x: Any, w_qkvg: Any, w_o: Any) -> Any:
        q, gate, k, v = (x @ w_qkvg.T).unflatten(2, (-1, d)).transpose(1, 2).split([h, h, hk, hk], 1)
        k, v = (each.repeat_interleave(h // hk, 1) if x.dtype == torch.float32 else each for each in (prepared(k), v))
        mixed = functional.scaled_dot_product_attention(prepared(q), k, v, is_causal=True, enable_gqa=True)
        return (mixed * gate.sigmoid()).transpose(1, 2).flatten(2) @ w_o.T

    def in_treadle(x: Any, w_qkvg: Any, w_o: Any) -> Any:
        return ours.gated_attention(x, w_qkvg, norm, norm, cos, sin, w_o, h)

    flops, wide = 2 * s * (inputs[1].numel() + inputs[2].numel() + s * h * d), [each.float() for each in inputs]
    providers: dict[str, Provider]
    if not backward:
        providers = {"treadle": eager(in_treadle, *inputs), "torch.compile": compiled(in_torch, *inputs)}
        return Case(providers, lambda: in_torch(*wide), 2e-2, flops)
    gradient = torch.randn_like(inputs[0])
    functions: dict[str, Function] = {"treadle": in_treadle, "torch": in_torch}
    providers = {name: functools.partial(gradients_of, f, inputs, gradient) for name, f in functions.items()}
    return Case(providers, gradients_of(in_torch, wide, gradient.float()), 3e-2, 2 * flops)
