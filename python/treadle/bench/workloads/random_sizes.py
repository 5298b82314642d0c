"""Suites of seeded sizes that nothing was tuned to. Lengths are evenly spread over their logarithms."""

import random
from collections.abc import Callable
from typing import Any

from ..frame import Case, Sizes, workload
from .attention import attention, attention_backward, attention_paged
from .convolution import PASSES, convolution
from .matmul import matmul
from .norms import norm, rms_norm_backward

LARGEST_TENSOR = 1 << 26


class Draw(random.Random):
    def length(self, least: int, most: int, multiple: int = 1) -> int:
        length: float = least * (most / least) ** self.random()
        return round(length / multiple) * multiple


def drawn(count: int, sizes_of: Callable[[Draw], Sizes]) -> list[Sizes]:
    draw = Draw(0)
    return [sizes_of(draw) for _ in range(count)]


def without_tuning(case: Case) -> Case:
    """Default plans, and no peer that compiles for seconds at each size."""
    is_slow = ("tuned", "compile")
    case.providers = {name: provider for name, provider in case.providers.items() if not name.endswith(is_slow)}
    return case


@workload(standard=drawn(200, lambda draw: {side: draw.length(1, 16384) for side in "mnk"}), is_suite=True)
def random_matmuls(m: int, n: int, k: int) -> Case:
    case = matmul(m, n, k)
    case.providers = {name: case.providers[name] for name in ("treadle", "cublas")}
    return case


def attention_sizes(draw: Draw) -> Sizes:
    s, d, group = draw.length(16, 8192), draw.choice([32, 64, 64, 80, 96, 128, 128, 256]), draw.choice([1, 1, 4, 8])
    hk = draw.length(1, 32 // group)
    b = draw.length(1, min(max(LARGEST_TENSOR // (s * d * hk * group), 1), 128))
    return {"b": b, "h": hk * group, "hk": hk, "s": s, "d": d, "causal": draw.random() < 0.5}


@workload(standard=drawn(60, lambda draw: attention_sizes(draw) | {"backward": draw.random() < 0.5}), is_suite=True)
def random_attention(backward: bool, **sizes: Any) -> Case:
    """The sizes are those of `attention`."""
    return without_tuning((attention_backward if backward else attention)(**sizes))


def decoding_sizes(draw: Draw) -> Sizes:
    context, hk, d = draw.length(64, 65536), draw.choice([1, 2, 4, 8]), draw.choice([64, 128, 128])
    b = draw.length(1, min(4 * LARGEST_TENSOR // (context * hk * d), 256))
    heads = {"h": hk * draw.choice([1, 4, 7, 8, 16]), "hk": hk, "d": d}
    return {"b": b, "context": context, **heads, "page": draw.choice([16, 64, 256])}


@workload(standard=drawn(30, decoding_sizes), is_suite=True)
def random_decoding(**sizes: Any) -> Case:
    """The sizes are those of `attention_paged`."""
    return without_tuning(attention_paged(**sizes))


def norm_sizes(draw: Draw) -> Sizes:
    width = draw.length(64, 32768, draw.choice([8, 64]))
    kind = draw.choice(["rms", "layer", "add+rms", "rms backward"])
    return {"kind": kind, "rows": draw.length(1, LARGEST_TENSOR // width), "width": width}


@workload(standard=drawn(60, norm_sizes), is_suite=True)
def random_norms(kind: str, rows: int, width: int) -> Case:
    return without_tuning(rms_norm_backward(rows, width) if kind == "rms backward" else norm(kind, rows, width))


def convolution_sizes(draw: Draw) -> Sizes:
    hw = draw.length(7, 224)
    c, k = (draw.length(16, min(16384 // hw, 2048), draw.choice([8, 16, 32]) if hw > 56 else 16) for _ in "ck")
    n = draw.length(1, min(LARGEST_TENSOR // (max(c, k) * hw * hw), 256))
    window = {"r": draw.choice([1, 3, 3, 5]), "stride": draw.choice([1, 1, 2])}
    return {"n": n, "c": max(c, 16), "k": max(k, 16), "hw": hw, **window, "which": draw.choice(PASSES)}


@workload(standard=drawn(120, convolution_sizes), is_suite=True)
def random_convolutions(**sizes: Any) -> Case:
    """The sizes are those of `convolution`."""
    return without_tuning(convolution(**sizes))
