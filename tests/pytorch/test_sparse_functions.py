"""The options of the sparse functions and the gated block, against plain PyTorch in float64."""

import functools
import itertools
import math

import pytest
import torch
from torch_cases import assert_matches, causal, heads, plain_attention
from torch_sparse_cases import gated_inputs, keeping, listed, plain_gated, plain_indexer, plain_native, signs

import treadle.torch as ours

pytestmark = pytest.mark.devices("cpu", "cuda")


def test_top_k(make):
    values = make.constant(3, 50).float()
    values[0, 5:] = -math.inf
    chosen = ours.top_k(values, 7, make.integers([50, 50, 2]))
    assert chosen[0].tolist() == [0, 1, 2, 3, 4, -1, -1] and chosen[2].tolist() == [0, 1] + [-1] * 5
    assert torch.equal(values[1, chosen[1]].sort().values, values[1].sort().values[-7:])


def test_sinks_counts_and_values_that_are_the_start_of_the_keys(make):
    indices, counts = make.constant(2, 1, 9, 20).argsort(-1)[..., :6], make.integers([[list(range(9))]] * 2)

    def reference(q, k, sinks):
        kept = listed(indices.masked_fill(torch.arange(6, device=make.device) >= counts[..., None], -1), 20)
        scores = torch.cat([keeping(kept)(q @ k.mT / 8), sinks[:, None, None].expand(2, 4, 9, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ k[..., :40]

    def function(q, k, sinks):
        return ours.sparse_attention(q, k, None, indices, counts=counts, value_features=40, sinks=sinks)

    assert_matches(function, reference, heads(make, 9, 4), heads(make, 20, 1), make(4))


@pytest.mark.parametrize("keys", [30, 12], ids=["longer_cache", "queries_without_keys"])
def test_deepseek_sparse_attention_and_its_loss(make, keys):
    tensors = heads(make, 20, 4), heads(make, keys, 1), signs(make, 2, 8, 20, 64), signs(make, 2, 1, keys, 64)
    tensors += (make(2, 8, 20),)
    indices = ours.top_k(ours.indexer_scores(*tensors[2:], causal_ratio=1), 5)
    exact = causal(plain_indexer(*(tensor.detach().double() for tensor in tensors[2:])))
    kept = listed(indices, keys)
    assert (exact.masked_fill(kept, -math.inf).amax(-1) <= exact.masked_fill(~kept, math.inf).amin(-1) + 1e-4).all()
    assert torch.equal(kept.sum(-1), exact.isfinite().sum(-1).clamp(max=5))

    def reference(q, latent, *indexer):
        identity = torch.eye(keys, dtype=q.dtype, device=q.device)[None, None]
        weights, _ = plain_attention(q, latent, identity, keeping(kept))
        target = weights.detach().mean(1, keepdim=True)
        predicted = plain_indexer(*indexer).masked_fill(~kept, -1e4).log_softmax(-1)
        return weights @ latent[..., :32], (torch.xlogy(target, target) - target * predicted).sum(-1)

    function = functools.partial(ours.deepseek_sparse_attention, k=5, value_features=32, return_loss=True)
    assert_matches(function, reference, *tensors)


def test_packed_native_sparse_attention(make):
    starts = [0, 21, 21, 24, 43]

    def reference(*tensors):
        return torch.cat([plain_native(*(t[:, :, a:b] for t in tensors)) for a, b in itertools.pairwise(starts)], 2)

    packing = dict.fromkeys(("cu_seq_len_q", "cu_seq_len_kv"), make.integers(starts))
    function = functools.partial(ours.native_sparse_attention, block_size=4, block_count=3, window_size=6, **packing)
    assert_matches(function, reference, make(1, 4, 43, 64), make(1, 2, 43, 64), make(1, 2, 43, 64), make(1, 4, 43, 3))


@pytest.mark.parametrize("layer", ["native", "deepseek"])
def test_packed_tokens_in_no_sequence_get_zeros(make, layer):
    def run(tensors, starts):
        packing = dict.fromkeys(("cu_seq_len_q", "cu_seq_len_kv"), make.integers(starts))
        if layer == "native":
            return ours.native_sparse_attention(*tensors, block_size=4, block_count=3, window_size=6, **packing)
        output, loss = ours.deepseek_sparse_attention(
            *tensors[:5], 5, value_features=32, sinks=tensors[5], return_loss=True, **packing
        )
        return output + loss[..., None]

    shapes = [(1, 4, 40, 64), (1, 1, 40, 64), (1, 1, 40, 64), (1, 4, 40, 3)]
    shapes = shapes if layer == "native" else [*shapes[:2], *shapes[:2], (1, 4, 40), (4,)]
    tensors = [make(*shape) for shape in shapes]
    padded = run(tensors, [4, 16, 33])
    alone = run([each[:, :, 4:33] if each.dim() > 1 else each for each in tensors], [0, 12, 29])
    alone = torch.nn.functional.pad(alone, (0, 0, 4, 7))
    torch.testing.assert_close(padded, alone)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), tensors) for each in (padded, alone)))


def test_offsets_and_pages_that_are_out_of_range_stay_inside_the_tensors(make):
    q, k = make.constant(1, 2, 6, 64), make.constant(1, 1, 6, 64)
    indices = make.integers([[[list(range(6))] * 6]])
    wild, tame = make.integers([-(1 << 30), 1 << 30]), make.integers([0, 6])
    expected = ours.sparse_attention(q, k, k, indices)
    packed = ours.sparse_attention(q, k, k, indices, cu_seq_len_q=wild, cu_seq_len_kv=wild)
    paged = ours.sparse_attention(q, k, k, indices, page_table=wild[None], seq_len_kv=tame[1:])
    assert torch.equal(packed, expected) and torch.equal(paged, expected)


def test_gated_attention_without_norms_in_a_window_over_padded_keys(make):
    x, w_qkvg, _, _, cos, sin, w_o = gated_inputs(make, 19, rotated=64)
    lengths, token = make.integers([19, 7]), torch.arange(19, device=make.device)
    kept = (token <= token[:, None]) & (token > token[:, None] - 5) & (token < lengths[:, None, None, None])
    assert_matches(
        lambda x, w, w_o: ours.gated_attention(
            x, w, None, None, cos[:1], sin[:1], w_o, 4, left_bound=5, seq_len_kv=lengths
        ),
        lambda x, w, w_o: plain_gated(x, w, None, None, cos[:1], sin[:1], w_o, modify=keeping(kept)),
        x,
        w_qkvg,
        w_o,
    )


def test_a_gated_block_of_the_wrong_size_is_named(make):
    x, w_qkvg, *rest = gated_inputs(make, 3)
    with pytest.raises(ValueError, match="w_qkvg has the shape"):
        ours.gated_attention(x, w_qkvg[:, 1:], *rest, 4)
