"""Attention: forward, backward, fp8 and paged decode. The last query head and its key head are checked."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import treadle

from ..frame import Body, Case, Provider, Run, Sizes, build, eager, graphs, optional, randn, workload
from ..timing import DEVICE

SOFT_CAP = 50.0
DOCUMENTS = (4096, 137, 2011, 512, 77, 3000, 1500, 260, 911, 1800, 45, 2035)
STANDARD: list[Sizes] = [
    {"b": 2, "h": 32, "hk": 8, "s": 8192, "d": 128},
    {"b": 16, "h": 32, "hk": 8, "s": 1024, "d": 128},
    {"b": 4, "h": 24, "s": 4096, "d": 128, "causal": False},
    {"b": 16, "h": 12, "s": 1024, "d": 64},
    {"b": 128, "h": 12, "s": 197, "d": 64, "causal": False},
    {"b": 1, "h": 64, "hk": 8, "s": 8192, "d": 64, "window": 128},
    {"b": 1, "h": 32, "s": 4096, "d": 192, "dv": 128},
    {"b": 2, "h": 16, "hk": 8, "s": 4096, "d": 256},
    {"b": len(DOCUMENTS), "h": 32, "hk": 8, "s": max(DOCUMENTS), "d": 128, "lengths": DOCUMENTS},
]
FEATURES: list[Sizes] = [
    {"b": 2, "h": 32, "hk": 8, "s": 4096, "d": 128, "feature": name} for name in ("softcap", "bias", "dropout", "sink")
] + [{"b": 2, "h": 32, "hk": 8, "s": 4096, "d": 128, "causal": False, "feature": "softcap"}]


def column(values: Sequence[int], dtype: Any = torch.int32) -> Any:
    return torch.tensor(values, dtype=dtype, device=DEVICE).view(-1, 1, 1, 1)


def tokens_first(b: int, h: int, s: int, d: int, dtype: Any = torch.bfloat16) -> Any:
    return randn(b, s, h, d, dtype=dtype).transpose(1, 2)


def plain(q: Any, k: Any, v: Any, modify: Callable[[Any], Any] = lambda scores: scores) -> Any:
    """In fp32. `modify` may append keys that have no value."""
    scores = modify(q.float() @ k.float().mT * q.shape[-1] ** -0.5)
    return scores.softmax(-1)[..., : k.shape[-2]] @ v.float()


def band(queries: int, keys: int, window: int = 0) -> Any:
    """Which scores a bottom-right causal mask drops."""
    back = torch.arange(keys - queries, keys, device=DEVICE)[:, None] - torch.arange(keys, device=DEVICE)
    return (back < 0) | (back >= (window or keys))


def default_and_tuned(body: Body) -> dict[str, Provider]:
    """The kernels have more forms than the cost model can rank."""
    return graphs(body) | {"treadle.tuned": lambda: build(treadle, body, tuned=True)}


def first_results(providers: dict[str, Provider]) -> dict[str, Provider]:
    def keep_first(provider: Provider) -> Run:
        run = provider()
        return lambda: run()[0]

    return {name: functools.partial(keep_first, provider) for name, provider in providers.items()}


class Problem:
    """With `lengths`, the sequences are packed. What is checked is the first of them."""

    def __init__(
        self, b: int, h: int, s: int, d: int, hk: int, dv: int, causal: bool, window: int, lengths: Any, feature: str
    ) -> None:
        self.causal, self.window, self.lengths, self.feature = causal, window, lengths, feature
        hk, dv = hk or h, dv or d
        self.q, self.k, self.v = tokens_first(b, h, s, d), tokens_first(b, hk, s, d), tokens_first(b, hk, s, dv)
        self.o, self.stats = tokens_first(b, h, s, dv), torch.empty(b, h, s, 1, device=DEVICE)
        self.bias, self.sink = randn(1, h, s, s) if feature == "bias" else None, randn(1, h, 1, 1, dtype=torch.float32)
        self.starts = [0, *itertools.accumulate(lengths)]
        self.checked_length, self.group = lengths[0] if lengths else s, h // hk

        def pairs(n: int) -> int:
            width = min(window or n, n)
            return n * width - width * (width - 1) // 2 if causal else n * n

        self.pairs = h * sum(map(pairs, lengths or [s] * b))
        self.bytes = sum(t.nbytes for t in (self.q, self.k, self.v, self.o)) * sum(lengths or [b * s]) / (b * s)

    def options(self, api: Any, bind: Callable[[Any], Any], backward: bool = False) -> dict[str, Any]:
        options = {
            "attn_scale": self.q.shape[3] ** -0.5,
            "diagonal_band_right_bound": 0 if self.causal else None,
            "diagonal_band_left_bound": self.window or None,
        }
        if self.lengths:
            lengths = column(self.lengths)
            options |= {"use_padding_mask": True, "seq_len_q": bind(lengths), "seq_len_kv": bind(lengths)}
        if self.feature == "softcap":
            cap = bind(torch.full((1, 1, 1, 1), SOFT_CAP))
            options["score_mod"] = lambda g, score: g.mul(g.tanh(g.div(score, cap)), cap)
            if api is not treadle:
                options |= self.soft_cap_of_original(api, bind, cap, backward)
        elif self.feature == "bias":
            options["bias"] = bind(self.bias)
        elif self.feature == "dropout":  # So little that the reference need not know the mask; the work is the same.
            options["dropout"] = (1e-7, bind(column([1], torch.int64)), bind(column([0], torch.int64)))
        elif self.feature == "sink":
            options["sink_token"] = bind(self.sink)
        return options

    def soft_cap_of_original(self, api: Any, bind: Callable[[Any], Any], cap: Any, backward: bool) -> dict[str, Any]:
        """It takes no built-in mask beside a score function, and derives no gradient."""
        lowest, saved = bind(torch.full((1, 1, 1, 1), -1e9)) if self.causal else None, {}

        def modify(g: Any, score: Any) -> Any:
            saved["ratio"] = g.div(score, cap)
            capped = g.mul(g.tanh(saved["ratio"]), cap)
            if not self.causal:
                return capped
            query, key = (g.gen_index(capped, axis).set_data_type(api.data_type.INT32) for axis in (2, 3))
            is_kept = g.cmp_ge(query, key, compute_data_type=api.data_type.BOOLEAN)
            return g.binary_select(capped, lowest, is_kept.set_data_type(api.data_type.BOOLEAN))

        options = {"score_mod": modify, "diagonal_band_right_bound": None}
        return options | ({"score_mod_bprop": lambda g, d: g.tanh_backward(d, saved["ratio"])} if backward else {})

    def packed(self, bind: Callable[[Any], Any], tensor: Any, like: Any) -> Any:
        if self.lengths:
            tensor.set_ragged_offset(bind(column(self.starts, torch.int64) * like.stride(2)))
        return tensor

    def forward(self, api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        inputs = (self.packed(bind, bind(t), t) for t in (self.q, self.k, self.v))
        o, stats = g.sdpa(*inputs, generate_stats=True, **self.options(api, bind))
        return {self.packed(bind, o, self.o): self.o, stats: self.stats}

    def select(self, result: Any) -> Any:
        heads = self.group if result.shape[1] == self.q.shape[1] else 1
        return result[0, -heads:, : self.checked_length]

    def exact(self, q: Any, k: Any, v: Any) -> Any:
        def modify(scores: Any) -> Any:
            scores = SOFT_CAP * torch.tanh(scores / SOFT_CAP) if self.feature == "softcap" else scores
            scores = scores + self.select(self.bias) if self.feature == "bias" else scores
            if self.causal:
                scores = scores.masked_fill(band(scores.shape[1], scores.shape[2], self.window), -torch.inf)
            sink = self.select(self.sink).expand(-1, scores.shape[1], 1)
            return torch.cat([scores, sink], 2) if self.feature == "sink" else scores

        return plain(q, k, v, modify)


@workload(standard=STANDARD + FEATURES, host_sizes=lambda n: {"b": 1, "h": 4, "s": n, "d": 128})
def attention(
    b: int,
    h: int,
    s: int,
    d: int,
    hk: int = 0,
    dv: int = 0,
    causal: bool = True,
    window: int = 0,
    lengths: Sequence[int] = (),
    feature: str = "",
) -> Case:
    p = Problem(b, h, s, d, hk, dv, causal, window, lengths, feature)

    providers = first_results(default_and_tuned(p.forward))
    if flash := flash_attention(p):
        providers["fa3"] = eager(flash, p.q, p.k, p.v)
    if flash := flash_attention_2(p):
        providers["fa2"] = eager(flash, p.q, p.k, p.v)
    return Case(
        providers,
        reference=lambda: p.exact(*map(p.select, (p.q, p.k, p.v))),
        tolerance=1e-2,
        flops=2 * p.pairs * (d + (dv or d)),
        bytes=p.bytes,
        select=p.select,
    )


def flash_attention(p: Problem, deterministic: bool = False) -> Callable[..., Any] | None:
    """FlashAttention-3 on the problem, where it is installed and takes it."""
    module = optional("flash_attn_interface")
    if module is None or p.feature or p.lengths:
        return None
    options = {"causal": p.causal, "window_size": (p.window - 1, 0) if p.window else (-1, -1)}
    return lambda *inputs: module.flash_attn_func(
        *(t.transpose(1, 2) for t in inputs), deterministic=deterministic, **options
    ).transpose(1, 2)


def flash_attention_2(p: Problem) -> Callable[..., Any] | None:
    """PyTorch's flash backend, which is the peer of the portable kernels, where it takes the problem."""
    if p.feature or p.lengths or p.window or p.q.shape[-1] != p.v.shape[-1]:
        return None

    def attend(*inputs: Any) -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=p.causal, enable_gqa=True)

    return attend


@workload(standard=STANDARD + [STANDARD[row] | {"deterministic": True} for row in (0, 3)] + FEATURES)
def attention_backward(
    b: int,
    h: int,
    s: int,
    d: int,
    hk: int = 0,
    dv: int = 0,
    causal: bool = True,
    window: int = 0,
    lengths: Sequence[int] = (),
    feature: str = "",
    deterministic: bool = False,
) -> Case:
    p = Problem(b, h, s, d, hk, dv, causal, window, lengths, feature)
    inputs, d_o = (p.q, p.k, p.v), torch.randn_like(p.o)
    build(treadle, p.forward)()

    def body(api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        options = p.options(api, bind, backward=True)
        if lengths:
            total = -(-sum(lengths) // 64) * 64
            options |= {"max_total_seq_len_q": total, "max_total_seq_len_kv": total}
        tensors = (p.packed(bind, bind(t), t) for t in (*inputs, p.o, d_o))
        gradients = g.sdpa_backward(*tensors, bind(p.stats), use_deterministic_algorithm=deterministic, **options)
        return {p.packed(bind, gradient, t): torch.empty_like(t) for gradient, t in zip(gradients, inputs, strict=True)}

    def backward_of(function: Callable[..., Any], arguments: Sequence[Any], gradient: Any) -> Callable[[], Any]:
        leaves = [argument.detach().requires_grad_() for argument in arguments]
        output = function(*leaves)
        return lambda: torch.autograd.grad(output, leaves, gradient, retain_graph=True)

    providers = default_and_tuned(body)
    if flash := flash_attention(p, deterministic):
        providers["fa3"] = lambda: backward_of(flash, inputs, d_o)
    if not deterministic and (older := flash_attention_2(p)):
        providers["fa2"] = lambda: backward_of(older, inputs, d_o)
    return Case(
        providers,
        reference=lambda: backward_of(p.exact, [p.select(t).float() for t in inputs], p.select(d_o).float())(),
        tolerance=2e-2,
        flops=2 * p.pairs * (3 * d + 2 * (dv or d)),
        bytes=2 * p.bytes,
        select=p.select,
    )


@workload(standard=STANDARD[:1])
def attention_fp8(b: int, h: int, s: int, d: int, hk: int = 0) -> Case:
    q, k, v = (tokens_first(b, heads, s, d, torch.float8_e4m3fn) for heads in (h, hk or h, hk or h))
    one = torch.ones(1, 1, 1, 1, device=DEVICE)

    def body(api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        scales = (bind(one) for _ in range(6))
        o, _, amax_s, amax_o = g.sdpa_fp8(
            *map(bind, (q, k, v)), *scales, generate_stats=False, attn_scale=d**-0.5, use_causal_mask=True
        )
        return {o: torch.empty_like(q), amax_s: one.clone(), amax_o: one.clone()}

    return Case(
        first_results(default_and_tuned(body)),
        reference=lambda: plain(q[0, -1], k[0, -1], v[0, -1], lambda x: x.masked_fill(band(s, s), -torch.inf)),
        tolerance=7e-2,
        flops=2 * b * h * s * (s + 1) * d,
        select=lambda result: result[0, -1],
    )


@workload(
    standard=[
        {"b": 64, "context": 4096},
        {"b": 1, "context": 32768},
        {"b": 8, "context": 1024},
        {"b": 32, "context": 512, "first": 32768},
        {"b": 4, "context": 4096, "queries": 2048},
        {"b": 64, "context": 4096, "fp8": True},
        {"b": 32, "context": 512, "first": 32768, "fp8": True},
    ]
)
def attention_paged(
    b: int,
    context: int,
    first: int = 0,
    queries: int = 1,
    h: int = 32,
    hk: int = 8,
    d: int = 128,
    page: int = 16,
    fp8: bool = False,
) -> Case:
    """`first` is the context of the first request, if that differs. With `fp8` the cache is e4m3."""
    lengths = [first or context] + [context] * (b - 1)
    pages = -(-max(lengths) // page)
    q = tokens_first(b, h, queries, d)
    k, v = (tokens_first(b * pages, hk, page, d, torch.float8_e4m3fn if fp8 else q.dtype) for _ in "kv")
    table = torch.randperm(b * pages, device=DEVICE).int().view(b, 1, pages, 1)

    def body(api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        o, _ = g.sdpa(
            *map(bind, (q, k, v)),
            generate_stats=False,
            attn_scale=d**-0.5,
            use_causal_mask_bottom_right=queries > 1,
            use_padding_mask=True,
            seq_len_q=bind(column([queries] * b)),
            seq_len_kv=bind(column(lengths)),
            paged_attention_k_table=bind(table),
            paged_attention_v_table=bind(table),
            paged_attention_max_seq_len_kv=pages * page,
        )
        return {o: torch.empty_like(q)}

    def reference() -> Any:
        keys, values = (pool[table[0].flatten().long(), -1].flatten(0, 1)[: lengths[0]] for pool in (k, v))
        return plain(q[0, -1], keys, values, lambda x: x.masked_fill(band(queries, lengths[0]), -torch.inf))

    return Case(
        default_and_tuned(body),
        reference,
        tolerance=1e-2,
        flops=2 * h * d * queries * (2 * sum(lengths) - b * (queries - 1)),
        bytes=2 * k.itemsize * sum(lengths) * hk * d + 2 * q.nbytes,
        select=lambda result: result[0, -1],
    )
