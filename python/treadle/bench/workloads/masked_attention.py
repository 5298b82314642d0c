"""Block-sparse, interval and HSTU attention. Only kept scores count as work, so rates compare with dense ones."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

import treadle
from treadle.torch import block_map_of_intervals

from ..frame import Body, Case, Provider, Run, Sizes, build, randn, workload
from ..timing import DEVICE
from .attention import DOCUMENTS, band, default_and_tuned, first_results, plain, tokens_first

Bind = Callable[[Any], Any]


def with_both_passes(rows: Sequence[Sizes]) -> list[Sizes]:
    return [row | direction for direction in ({}, {"backward": True}) for row in rows]


def gradients_of(function: Callable[..., Any], arguments: Sequence[Any], gradient: Any) -> Run:
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    output = function(*leaves)
    return lambda: torch.autograd.grad(output, leaves, gradient, retain_graph=True)


def ours(body: Body) -> dict[str, Provider]:
    return {name: provider for name, provider in default_and_tuned(body).items() if name.startswith("treadle")}


def case_of(
    inputs: Sequence[Any],
    options: Callable[[Any, Bind], dict[str, Any]],
    exact: Callable[..., Any],
    peers: dict[str, Callable[..., Any]],
    pairs: float,
    backward: bool,
    is_hstu: bool = False,
) -> Case:
    """`exact` is attention for the last key head of the first batch entry, and its query heads."""
    q, k, _ = inputs
    o, d_o, stats = torch.empty_like(q), torch.randn_like(q), randn(*q.shape[:3], 1, dtype=torch.float32)

    def forward(_: Any, g: Any, bind: Bind) -> dict[Any, Any]:
        if is_hstu:
            return {g.hstu_attention(*map(bind, inputs), **options(g, bind)): o}
        return dict(zip(g.sdpa(*map(bind, inputs), generate_stats=True, **options(g, bind)), (o, stats), strict=True))

    def gradients(_: Any, g: Any, bind: Bind) -> dict[Any, Any]:
        op, saved = (g.hstu_attention_backward, [d_o]) if is_hstu else (g.sdpa_backward, [o, d_o, stats])
        return dict(
            zip(op(*map(bind, (*inputs, *saved)), **options(g, bind)), map(torch.empty_like, inputs), strict=True)
        )

    def select(result: Any) -> Any:
        return result[0, -(result.shape[1] // k.shape[1]) :]

    providers: dict[str, Provider]
    if not backward:
        providers = first_results(ours(forward))
        providers |= {name: functools.partial(functools.partial, peer, *inputs) for name, peer in peers.items()}
        return Case(providers, lambda: exact(*map(select, inputs)), 1e-2, 4 * pairs * q.shape[3], select=select)
    build(treadle, forward)()
    providers = ours(gradients)
    providers |= {name: functools.partial(gradients_of, peer, inputs, d_o) for name, peer in peers.items()}

    def reference() -> Any:
        return gradients_of(exact, [select(tensor).float() for tensor in inputs], select(d_o).float())()

    return Case(providers, reference, 2e-2, 10 * pairs * q.shape[3], select=select)


def flex_peer(make_mask: Callable[[], flex.BlockMask], block: int = 128) -> dict[str, Callable[..., Any]]:
    """PyTorch compiles its backward pass only for GPUs."""
    if DEVICE != "cuda":
        return {}
    tiles = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), block)
    options = {"block_mask": make_mask(), "enable_gqa": True, "kernel_options": tiles if block < 128 else None}
    return {"torch.flex": functools.partial(torch.compile(flex.flex_attention, dynamic=False), **options)}


@workload(
    standard=with_both_passes(
        [{"h": 24, "s": 16384, "d": 128, "block": block, "kept": kept} for block in (128, 64) for kept in (0.1, 0.25)]
        + [{"h": 32, "hk": 8, "s": 8192, "d": 128, "block": 64, "kept": 0.25}, {"h": 24, "s": 16384, "d": 64}]
    )
)
def attention_block_sparse(
    h: int, s: int, d: int, b: int = 1, hk: int = 0, block: int = 128, kept: float = 0.25, backward: bool = False
) -> Case:
    """Each block of queries lists a random share `kept` of the blocks of keys, the same for heads that share keys."""
    hk, blocks = hk or h, -(-s // block)
    count = max(round(kept * blocks), 1)
    order = torch.rand(b, hk, blocks, blocks, device=DEVICE).argsort(3).int()
    is_kept = (order[0, -1].argsort(1) < count).repeat_interleave(block, 0).repeat_interleave(block, 1)[:s, :s]

    def options(g: Any, bind: Bind) -> dict[str, Any]:
        block_map = g.block_map_of_lists(bind(order[..., :count].contiguous()), key_blocks=blocks)
        return {"attn_scale": d**-0.5, "block_map": block_map, "query_block_size": block, "key_block_size": block}

    def make_mask() -> flex.BlockMask:
        lists = order.repeat_interleave(h // hk, 1)
        counts = torch.full_like(lists[..., 0], count)
        return flex.BlockMask.from_kv_blocks(0 * counts, lists, counts, lists, block, seq_lengths=(s, s))

    def exact(q: Any, k: Any, v: Any) -> Any:
        return plain(q, k, v, lambda scores: scores.masked_fill(~is_kept, -torch.inf))

    inputs = [tokens_first(b, heads, s, d) for heads in (h, hk, hk)]
    return case_of(inputs, options, exact, flex_peer(make_mask, block), b * h * s * count * block, backward)


@workload(standard=with_both_passes([{"h": 32, "hk": 8, "d": 128}, {"h": 32, "hk": 8, "d": 128, "function": True}]))
def attention_documents(
    h: int, d: int, hk: int = 0, lengths: Sequence[int] = DOCUMENTS, function: bool = False, backward: bool = False
) -> Case:
    """Causal attention within each of the documents in one sequence, as intervals or as a mask function."""
    s, hk = sum(lengths), hk or h
    starts, counts = (torch.tensor(x, device=DEVICE) for x in ([0, *itertools.accumulate(lengths[:-1])], lengths))
    first, token = starts.repeat_interleave(counts).int(), torch.arange(s, dtype=torch.int32, device=DEVICE)
    bounds = torch.stack([0 * token, first, token + 1], 1)[None, None]
    block_map = block_map_of_intervals(bounds, s)

    def options(g: Any, bind: Bind) -> dict[str, Any]:
        def keeps(g: Any, score: Any) -> Any:
            query, key = g.gen_index(score, 2), g.gen_index(score, 3)
            return g.logical_and(g.cmp_ge(query, key), g.cmp_ge(key, bind(first.view(1, 1, s, 1))))

        mask = {"mask_mod": keeps} if function else {"key_intervals": bind(bounds)}
        return {"attn_scale": d**-0.5, "block_map": bind(block_map)} | mask

    def causal(scores: Any) -> Any:
        return scores.masked_fill(band(scores.shape[1], scores.shape[2]), -torch.inf)

    def is_kept(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (key >= first[query])

    def exact(q: Any, k: Any, v: Any) -> Any:
        pieces = zip(*(tensor.split(list(lengths), 1) for tensor in (q, k, v)), strict=True)
        return torch.cat([plain(q, k, v, causal) for q, k, v in pieces], 1)

    inputs = [tokens_first(1, heads, s, d) for heads in (h, hk, hk)]
    peers = flex_peer(lambda: flex.create_block_mask(is_kept, None, None, s, s, DEVICE))
    return case_of(inputs, options, exact, peers, h * sum(n * (n + 1) // 2 for n in lengths), backward)


@workload(
    standard=with_both_passes(
        [{"b": 2, "h": 32, "hk": 8, "s": 8192, "d": 128}, {"b": 16, "h": 12, "s": 1024, "d": 64}]  # As `attention`.
        + [{"b": 32, "h": 4, "s": 4096, "d": d} for d in (128, 256)]
    )
)
def attention_hstu(b: int, h: int, s: int, d: int, hk: int = 0, backward: bool = False) -> Case:
    """Causal."""

    def options(*_: Any) -> dict[str, Any]:
        return {"attn_scale": d**-0.5, "output_scale": 1 / s, "diagonal_band_right_bound": 0}

    def exact(q: Any, k: Any, v: Any) -> Any:
        return torch.nn.functional.silu(q.float() @ k.float().mT * d**-0.5).tril() @ v.float() / s

    inputs = [tokens_first(b, heads, s, d) for heads in (h, hk or h, hk or h)]
    return case_of(inputs, options, exact, {}, b * h * s * (s + 1) // 2, backward, is_hstu=True)
