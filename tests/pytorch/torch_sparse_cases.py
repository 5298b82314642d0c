"""Adds to torch_cases.CASES the functions over lists of keys, and the gated attention block."""

import math

import torch
from torch.nn import functional
from torch_cases import CASES, Case, causal, heads, plain_attention

import treadle.torch as ours


def keeping(kept):
    """`kept` is [batch, key heads, queries, keys]."""
    return lambda scores: scores.masked_fill(~kept.repeat_interleave(scores.shape[1] // kept.shape[1], 1), -math.inf)


def listed(indices, keys, block_size=1):
    return (indices[..., None] == torch.arange(keys, device=indices.device) // block_size).any(-2)


def distinct_blocks(make, tokens):
    """-1 and blocks beyond the sequence among them."""
    return make.constant(2, 2, tokens, 12).argsort(-1)[..., :4] - 1


def plain_indexer(q, k, weights):
    return (weights[..., None] * (q @ k.mT / math.sqrt(q.shape[-1])).relu()).sum(1, keepdim=True)


def signs(make, *shape):
    """An odd number of odd products never sums to 0, where rounding would move a ReLU's kink."""
    values = make.constant(*shape).sign()
    return torch.cat([values[..., 1:], torch.zeros_like(values[..., :1])], -1).requires_grad_()


def plain_latent(q, cache, lengths, table):
    def attend(index):
        rows = cache[table[index, : -(-lengths[index] // cache.shape[2])]].transpose(0, 1).flatten(1, 2)
        return plain_attention(q[index], rows[:, : lengths[index]], rows[:, : lengths[index], :256], causal)[0]

    return torch.stack([attend(index) for index in range(len(q))])


def plain_native(q, k, v, gates, block_size=4, window=6):
    """With three blocks, which are then the first and the two up to the query's own."""
    token = torch.arange(k.shape[2], device=k.device)
    block, query = token // block_size, token[:, None]
    whole = len(token) // block_size
    means = [x[:, :, : whole * block_size].unflatten(2, (whole, block_size)).mean(3) for x in (k, v)]
    masks = (
        (token[:whole] + 1) * block_size <= query + 1,
        (token <= query) & ((block == 0) | (block >= query // block_size - 1)),
        (token <= query) & (token > query - window),
    )
    branches = zip((means, (k, v), (k, v)), masks, gates.split(1, -1), strict=True)
    return sum(gate * plain_attention(q, *keys, keeping(mask[None, None]))[0] for keys, mask, gate in branches)


def plain_gated(x, w_qkvg, w_q_norm, w_k_norm, cos, sin, w_o, count=4, modify=causal):
    def prepared(part, weight):
        part = part if weight is None else functional.rms_norm(part, weight.shape, weight, 1e-6)
        low, high = part[..., : cos.shape[-1]].chunk(2, -1)
        turned = torch.cat([low, high], -1) * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
        return torch.cat([turned, part[..., cos.shape[-1] :]], -1)

    projected = (
        (x @ w_qkvg.T).unflatten(2, (len(w_qkvg) * count // w_o.shape[1], w_o.shape[1] // count)).transpose(1, 2)
    )
    q, gate, keys_and_values = projected.tensor_split([count, 2 * count], 1)
    k, v = keys_and_values.chunk(2, 1)
    mixed, _ = plain_attention(prepared(q, w_q_norm), prepared(k, w_k_norm), v, modify)
    return (mixed * gate.sigmoid()).transpose(1, 2).flatten(2) @ w_o.T


def gated_inputs(make, tokens, rotated=16):
    weights = make(12 * 64, 48, scale=1 / 7), make(64), make(64)
    return (
        make(2, tokens, 48),
        *weights,
        *(make.constant(2, tokens, rotated) for _ in "cs"),
        make(48, 256, scale=1 / 16),
    )


CASES |= {
    "sparse_attention": Case(
        lambda *t: ours.sparse_attention(*t, block_size=4, is_causal=True),
        lambda q, k, v, i: plain_attention(q, k, v, lambda s: causal(keeping(listed(i, k.shape[2], 4))(s)))[0],
        lambda make, n: (heads(make, n, 4), heads(make, n, 2), heads(make, n, 2), distinct_blocks(make, n)),
    ),
    "latent_attention": Case(
        lambda *t: ours.latent_attention(*t, value_features=256),
        plain_latent,
        lambda make, n: (
            make.constant(2, 4, min(n, 2), 320),
            make.constant(5, 1, 16, 320),
            make.integers([45, 9]),
            make.integers([[4, 0, 2], [1, -1, 99]]),
        ),
    ),
    "indexer_scores": Case(
        lambda q, k, w: ours.indexer_scores(q, k, w).to(
            torch.bfloat16 if torch.is_autocast_enabled(q.device.type) else q.dtype
        ),
        plain_indexer,
        lambda make, n: (signs(make, 2, 4, n, 64), signs(make, 2, 1, n, 64), make(2, 4, n)),
    ),
    "native_sparse_attention": Case(
        lambda *t: ours.native_sparse_attention(*t, block_size=4, block_count=3, window_size=6),
        plain_native,
        lambda make, n: (heads(make, n, 4), heads(make, n, 2), heads(make, n, 2), make(2, 4, n, 3)),
    ),
    "gated_attention": Case(lambda *t: ours.gated_attention(*t, 4), plain_gated, gated_inputs),
}
