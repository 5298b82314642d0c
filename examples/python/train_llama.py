"""Trains a small Llama, dense and with experts, on batches of changing length: in stock PyTorch and on treadle.

It prints each variant's step time and peak memory, and checks that the loss curves agree. On the CPU it is tiny.
"""

import argparse
import gc
import itertools
import statistics
import time
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import treadle.torch as fused


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    heads: int
    key_heads: int
    hidden: int
    experts: int
    chosen: int
    expert_hidden: int
    batch: int
    longest: int
    rate: float


HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
SIZES = (
    Sizes(4096, 1024, 8, 8, 2, 2816, 32, 4, 512, 8, 2048, 3e-4)
    if HAS_GPU
    else Sizes(32, 64, 2, 4, 2, 96, 4, 2, 32, 4, 40, 3e-3)
)
HEAD, EPSILON = SIZES.width // SIZES.heads, 1e-5
VARIANTS = ["eager", "compile", "treadle", "treadle+compile"]


class Stock:
    """The functions of treadle.torch that the model uses, as a good PyTorch program would write them."""

    linear, scaled_dot_product_attention = functional.linear, functional.scaled_dot_product_attention

    @staticmethod
    def rms_norm(x, shape, weight, eps, residual):
        residual = x + residual
        return functional.rms_norm(residual, shape, weight, eps).to(x.dtype), residual

    @staticmethod
    def rope(x, cos, sin):
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    @staticmethod
    def gated_mlp(x, w_gate, w_up, w_down):
        return functional.linear(functional.silu(functional.linear(x, w_gate)) * functional.linear(x, w_up), w_down)

    @staticmethod
    def softmax_cross_entropy(logits, targets):
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @staticmethod
    def routed_moe_mlp(x, w_router, w_up, w_down, top):
        scores, ids = functional.linear(x, w_router).topk(top)
        weights = scores.softmax(1)
        experts, order = ids.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(w_up), device=DEVICE), right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // ids.shape[1]], w_up.to(x.dtype).mT, ends).chunk(2, 1)
        rows = torch._grouped_mm(functional.silu(gate) * up, w_down.to(x.dtype).mT, ends)
        return (rows[order.argsort()].unflatten(0, ids.shape) * weights[..., None].to(x.dtype)).sum(1).to(x.dtype)


def weight(*shape):
    return nn.Parameter(torch.randn(shape, device=DEVICE) * 0.02)


def gain():
    return nn.Parameter(torch.ones(SIZES.width, device=DEVICE))


class Block(nn.Module):
    def __init__(self, ops, has_experts):
        super().__init__()
        s, self.ops, self.attention_gain, self.mlp_gain = SIZES, ops, gain(), gain()
        self.qkv, self.out = weight((s.heads + 2 * s.key_heads) * HEAD, s.width), weight(s.width, s.width)
        self.has_experts = has_experts
        if has_experts:
            self.router = weight(s.experts, s.width)
            self.up, self.down = (
                weight(s.experts, 2 * s.expert_hidden, s.width),
                weight(s.experts, s.width, s.expert_hidden),
            )
        else:
            self.gate, self.up, self.down = (
                weight(s.hidden, s.width),
                weight(s.hidden, s.width),
                weight(s.width, s.hidden),
            )

    def forward(self, x, stream, cos, sin):
        """`x` has yet to be added to the residual stream, which the next norm does."""
        ops = self.ops
        x, stream = ops.rms_norm(x, (SIZES.width,), self.attention_gain, EPSILON, residual=stream)
        heads = ops.linear(x, self.qkv).unflatten(2, (-1, HEAD)).split([SIZES.heads, *[SIZES.key_heads] * 2], 2)
        q, k, v = (each.transpose(1, 2) for each in heads)
        q, k = ops.rope(q, cos, sin), ops.rope(k, cos, sin)
        x = ops.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = ops.linear(x.transpose(1, 2).flatten(2), self.out)
        x, stream = ops.rms_norm(x, (SIZES.width,), self.mlp_gain, EPSILON, residual=stream)
        if not self.has_experts:
            return ops.gated_mlp(x, self.gate, self.up, self.down), stream
        return ops.routed_moe_mlp(x.flatten(0, 1), self.router, self.up, self.down, SIZES.chosen).view_as(x), stream


class Head(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops, self.gain, self.weight = ops, gain(), weight(SIZES.vocabulary, SIZES.width)

    def forward(self, x, stream, targets):
        x, _ = self.ops.rms_norm(x, (SIZES.width,), self.gain, EPSILON, residual=stream)
        return self.ops.softmax_cross_entropy(self.ops.linear(x, self.weight), targets)


class Llama(nn.Module):
    def __init__(self, ops, has_experts):
        super().__init__()
        self.embedding, self.head = weight(SIZES.vocabulary, SIZES.width), Head(ops)
        self.blocks = nn.ModuleList(Block(ops, has_experts) for _ in range(SIZES.layers))

    def forward(self, tokens, targets):
        positions = torch.arange(tokens.shape[1], device=DEVICE)
        angles = positions[:, None] * 10000 ** -(torch.arange(0, HEAD, 2, device=DEVICE) / HEAD)
        cos, sin, stream = angles.cos(), angles.sin(), functional.embedding(tokens, self.embedding)
        x = torch.zeros_like(stream, dtype=torch.bfloat16, requires_grad=True)  # As it does in the later blocks.
        for block in self.blocks:
            x, stream = block(x, stream, cos, sin)
        return self.head(x, stream, targets)


def batches(steps):
    """Walks through the vocabulary, one or two entries at a time. The first batch is the longest."""
    random = torch.Generator().manual_seed(0)
    lengths = torch.randint(SIZES.longest // 2, SIZES.longest, (steps - 1,), generator=random).tolist()
    for length in (SIZES.longest, *lengths):
        walk = torch.randint(1, 3, (SIZES.batch, length + 1), generator=random).cumsum(1)
        tokens = (walk + torch.randint(SIZES.vocabulary, (SIZES.batch, 1), generator=random)) % SIZES.vocabulary
        yield tokens[:, :-1].contiguous().to(DEVICE), tokens[:, 1:].contiguous().to(DEVICE)


def make_step(variant, has_experts):
    torch.manual_seed(0)
    model = Llama(fused if "treadle" in variant else Stock, has_experts)
    optimizer = torch.optim.AdamW(model.parameters(), SIZES.rate, fused=True)
    if "compile" in variant:  # The blocks share one compiled program.
        for part in (*model.blocks, model.head):
            part.compile(fullgraph=True, dynamic=True)

    def step(tokens, targets):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def timed(step, data):
    """Each step's loss and milliseconds. As in a real training loop, the host does not wait for the GPU in between."""

    def now():
        if not HAS_GPU:
            return 1e3 * time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    losses, marks = [], [now()]
    for batch in data:
        losses.append(step(*batch))
        marks.append(now())
    losses = torch.stack(losses).cpu()
    return losses, [start.elapsed_time(end) if HAS_GPU else end - start for start, end in itertools.pairwise(marks)]


def train(variant, has_experts, data):
    torch.compiler.reset()
    gc.unfreeze()
    gc.collect()  # The previous variant's memory must not count.
    step = make_step(variant, has_experts)
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    gc.freeze()  # A full collection takes longer than a step.
    losses, (first, *times) = timed(step, data)
    memory = f"{torch.cuda.max_memory_allocated() / 2**30:.2f}" if HAS_GPU else "-"
    figures = f"{first:10.0f}{statistics.median(times):11.1f}{max(times):12.1f}{memory:>10}{losses[-1]:8.3f}"
    print(f"{'experts' if has_experts else 'dense':9}{variant:16}{figures}", flush=True)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200 if HAS_GPU else 30)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["eager", "treadle"], help=f"{VARIANTS}")
    arguments = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would stall the stock variants at each new length.
    data = list(batches(arguments.steps))
    print(f"{'':25}{'first ms':>10}{'median ms':>11}{'slowest ms':>12}{'peak GiB':>10}{'loss':>8}")
    for has_experts in (False, True):
        first, *others = (train(variant, has_experts, data) for variant in arguments.variants)
        assert first[-1] < first[0]
        for losses in others:
            assert ((losses - first).abs() / first).mean() < 3e-2


if __name__ == "__main__":
    main()
