"""The original's NSA, DSA and gated block entry points, against plain PyTorch in float64."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch_cases import assert_close, plain_attention
from torch_sparse_cases import gated_inputs, keeping, listed, plain_gated, signs

import treadle
import treadle.torch
from treadle.gated_attention_block import (
    GatedAttentionBlockBwd,
    GatedAttentionBlockFwd,
    GatedAttentionBlockGeometry,
    SavedForBackward,
)

pytestmark = pytest.mark.devices("cpu", "cuda")
NSA, DSA = treadle.NSA, treadle.DSA
STARTS = [0, 40, 64]


@pytest.fixture
def check(make):
    with torch.device(make.device):
        yield lambda found, expected: assert_close(list(found), expected, 1e-4 if make.dtype == torch.float32 else 2e-2)


def sequences(starts, *tensors):
    """Of packed [tokens, heads, features], as [1, heads, tokens, features]."""
    return [[t[a:b].transpose(0, 1)[None].double() for t in tensors] for a, b in itertools.pairwise(starts)]


def packed(results):
    return [torch.cat([each[0].transpose(0, 1) for each in parts]) for parts in zip(*results, strict=True)]


def test_nsa_selection(make, check):
    q, k, v = (make.constant(64, heads, 64) for heads in (4, 2, 2))
    blocks, counts = make.constant(64, 2, 3).argsort(-1).int(), torch.randint(1, 4, (64, 2), dtype=torch.int32)
    o, total, largest = NSA.selection_attention_wrapper(q, k, v, blocks, counts, *[make.integers(STARTS)] * 2, 8)
    used = blocks.masked_fill(torch.arange(3) >= counts[..., None], -1)
    expected = [plain_attention(*x, keeping(listed(i, x[0].shape[2], 8))) for *x, i in sequences(STARTS, q, k, v, used)]
    check([o, (largest + total.log())[..., 0]], packed(expected))


def test_nsa_compression_and_choice(make, check):
    q, k, v, short = make.constant(64, 4, 64), make.constant(32, 2, 64), make.constant(32, 2, 64), [0, 20, 32]
    starts = make.integers(STARTS), make.integers(short)
    o, lse = NSA.compression_attention_wrapper(q, k, v, *starts, enable_lse=True, scale_v=2.0)
    choice = {"k_value": 3, "selection_block_size": 4, "compress_stride": 2, "max_s_k": 20}
    scores, blocks = NSA.topk_reduction_wrapper(q, k, lse * -math.log2(math.e), *starts, **choice)
    expected = []
    for (own_q,), (own_k, own_v) in zip(sequences(STARTS, q), sequences(short, k, v), strict=True):
        query, keys = torch.arange(own_q.shape[2])[:, None], own_k.shape[2]
        mask = keeping((2 * torch.arange(keys) + 1 <= query)[None, None])
        weights, own_lse = plain_attention(own_q, own_k, torch.eye(keys).double()[None, None], mask)
        sums, block = weights.unflatten(1, (2, 2)).sum(2).unflatten(3, (-1, 2)).sum(4), torch.arange(keys // 2)
        best = sums.masked_fill((block == 0) | (block >= (query + 1) // 4 - 2), -math.inf).topk(3).values
        expected.append((2 * weights @ own_v.repeat_interleave(2, 1), own_lse[..., None], best))
    check([o, lse, scores.sort(descending=True).values], packed(expected))
    assert torch.equal(blocks < 0, scores.isneginf())

    dense = [t[:n].transpose(0, 1)[None] for t, n in ((q, 40), (k, 20), (v, 20))]
    check(NSA.compression_attention_wrapper(*dense, enable_lse=True), [expected[0][0] / 2, expected[0][1][..., 0]])


def test_nsa_sliding_window_as_a_class(make, check):
    q, k, v = (make.constant(64, heads, 64) for heads in (4, 2, 2))
    o, stats, lengths = torch.empty_like(q), torch.empty(64, 4, 1), make.integers(STARTS).diff()
    kernel = NSA.SlidingWindowAttention(q, k, v, o, stats, 5, 0, lengths, lengths, max_seq_len_q=40, max_seq_len_kv=40)
    assert kernel.check_support()
    kernel.execute(q, k, v, o, stats, lengths, lengths)

    def band(scores):
        return scores.masked_fill(torch.ones_like(scores).tril().triu(-4) == 0, -math.inf)

    check([o, stats[..., 0]], packed([plain_attention(*x, band) for x in sequences(STARTS, q, k, v)]))


def test_dsa_attention_and_its_gradients(make, check):
    q, kv, sinks, d_out = make.constant(5, 4, 576), make.constant(30, 576), torch.randn(4), make.constant(5, 4, 512)
    indices, lengths = make.constant(5, 30).argsort(-1)[:, :8].int(), make.integers([8, 0, 3, 8, 5])
    found = DSA.sparse_attention_forward_wrapper(q, kv, indices, attn_sink=sinks, topk_length=lengths, indexer_topk=2)
    gradients = DSA.sparse_attention_backward_wrapper(
        q, kv, found["out"], d_out, found["lse"], sinks, indices, None, lengths
    )

    leaves = q, kv, sinks = [tensor.double().requires_grad_() for tensor in (q, kv, sinks)]
    scores = (q @ kv[indices].mT / 24).masked_fill((torch.arange(8) >= lengths[:, None])[:, None], -math.inf)
    out = torch.cat([scores, sinks[:, None].expand(5, 4, 1)], 2).softmax(2)[..., :8] @ kv[indices][..., :512]
    lses = [part.logsumexp(2).nan_to_num(neginf=math.inf) for part in (scores, scores[..., :2])]
    check(found, [out, scores.amax(2), *lses])
    check(gradients, torch.autograd.grad(out, leaves, d_out.double()))


def test_dsa_top_k_staggers_its_rows(make):
    values = torch.arange(10.0, device=make.device).expand(4, 10)
    indices, chosen = DSA.indexer_top_k_wrapper(values, make.integers([10, 2]), top_k=2, next_n=2)
    assert indices.tolist() == [[7, 8], [8, 9], [0, -1], [0, 1]] and chosen[0].tolist() == [7, 8]


@pytest.mark.parametrize("is_global", [False, True])
def test_dsa_indexer_chooses_its_best_keys(make, check, is_global):
    q, k, w = make.constant(2, 9, 8, 64), make.constant(2, 12, 1, 64), make.constant(2, 9, 8, scale=0.1)
    scores = torch.einsum(
        "bqhk,bqh->bqk", torch.einsum("bqhd,bkd->bqhk", q.double(), k[:, :, 0].double()).relu(), w.double()
    )
    is_hidden = torch.arange(12) >= (torch.arange(9)[:, None] + 1) // 2
    values, best = scores.masked_fill(is_hidden, -math.inf).topk(3)
    best, order = best.masked_fill(values.isinf(), 99).sort()
    values = values.gather(2, order).to(make.device)
    indices, *found = DSA.indexer_forward_top_k_wrapper(q, k, w, 3, ratio=2, topk_indices_global=is_global)
    assert (
        indices.tolist() == torch.where(best == 99, -1, best + 12 * is_global * torch.arange(2)[:, None, None]).tolist()
    )
    check(found, [values, values.softmax(2).nan_to_num()])


@pytest.mark.parametrize("is_dense", [False, True])
def test_dsa_indexer_training(make, check, is_dense):
    index = signs(make, 2, 9, 8, 64).detach(), make.constant(2, 9, 8, scale=0.1), signs(make, 2, 12, 64).detach()
    q, k, lse, offsets = (
        make.constant(2, 9, 4, 64),
        make.constant(2, 12, 64),
        torch.randn(2, 9, 4),
        make.integers([3, 9]),
    )
    leaves = [tensor.double().requires_grad_() for tensor in index]
    scores = torch.einsum("bqhk,bqh->bqk", torch.einsum("bqhd,bkd->bqhk", leaves[0], leaves[2]).relu(), leaves[1])
    attention = (torch.einsum("bqhd,bkd->bqhk", q.double(), k.double()) / 8 - lse[..., None]).exp().sum(2)
    if is_dense:
        causal = {"ratio": 2, "q_causal_offsets": offsets}
        hidden = torch.arange(12) >= (offsets[:, None, None] + torch.arange(9)[:, None] + 1) // 2
        masked = scores.masked_fill(hidden, -math.inf)
        check(DSA.indexer_forward_wrapper(index[0], index[2][:, :, None], index[1], **causal), [masked])
        predict = DSA.dense_indexer_score_recompute_wrapper(index[0], index[2][:, :, None], index[1], **causal)
        target = DSA.dense_attn_score_recompute_wrapper(q, k[:, :, None], lse, 1 / 8, **causal)
        attention = attention.masked_fill(hidden, 0)
        check([*predict, *target], [scores.masked_fill(hidden, 0), masked.logsumexp(2), attention, attention.sum(2)])
        gradients = DSA.dense_indexer_backward_wrapper(*index, *target, *predict, loss_coeff=3.0, **causal)
    else:
        indices = make.constant(2, 9, 12).argsort(-1)[..., :5]
        hidden = torch.arange(5) >= 4
        masked = scores.gather(2, indices).masked_fill(hidden, -math.inf)
        attention = attention.gather(2, indices).masked_fill(hidden, 0)
        across = (indices + make.integers([0, 12])[:, None, None]).masked_fill(hidden, -1).int()
        (predict,) = DSA.sparse_indexer_score_recompute_wrapper(
            index[0], index[2], index[1], across, topk_indices_global=True
        )
        (target,) = DSA.sparse_attn_score_recompute_wrapper(q, k, lse, across, 1 / 8, topk_indices_global=True)
        check([predict, target], [masked.softmax(2), attention / attention.sum(2, keepdim=True)])
        gradients = DSA.indexer_backward_wrapper(
            *index, target, predict, across, grad_loss=torch.tensor(3.0), topk_indices_global=True
        )
    loss = -(attention / attention.sum(2, keepdim=True) * masked.log_softmax(2).masked_fill(hidden, 0)).sum(2).mean()
    check(gradients, torch.autograd.grad(3 * loss, leaves))


def test_the_gated_block(make, check):
    inputs = [tensor.detach() for tensor in gated_inputs(make, 11)]
    out = torch.empty_like(inputs[0])
    block = GatedAttentionBlockFwd(*inputs, out, GatedAttentionBlockGeometry(48, 4, 2, 64, 16))
    block.execute(*inputs, out, torch.empty(block.get_workspace_size(), dtype=torch.uint8))
    check([out], [plain_gated(*(tensor.double() for tensor in inputs))])


@pytest.mark.parametrize("keeps_projection", [False, True])
def test_the_gated_block_trains(make, check, keeps_projection):
    h, *weights = inputs = [tensor.detach() for tensor in gated_inputs(make, 11)]
    geometry, out, dy = GatedAttentionBlockGeometry(48, 4, 2, 64, 16), torch.empty_like(h), make.constant(*h.shape)
    gate, o = (h.new_empty(2, 11, 4, 64) for _ in range(2))
    floats = (torch.empty(shape) for shape in ((2, 4, 11), (2, 11, 4), (2, 11, 2)))
    slab = h.new_empty(22, geometry.n_qkvg) if keeps_projection else None
    saved = SavedForBackward(
        h, slab[:, 256:512].view(gate.shape) if keeps_projection else gate, o, *floats, proj_slab=slab
    )
    GatedAttentionBlockFwd(*inputs, out, geometry, save_for_backward=True).execute(*inputs, out, saved=saved)
    projection = (h.double() @ weights[0].double().T).view(2, 11, 12, 64)
    check([saved.gate, saved.rstd_k], [projection[:, :, 4:8], projection[:, :, 8:10].square().mean(3).rsqrt()])

    backward = GatedAttentionBlockBwd(dy, saved, *weights, geometry, need_dw_o=False)
    assert backward.check_support()
    found = {"dh": torch.empty_like(h), "dw_qkvg": torch.empty_like(weights[0])}
    found |= {"dw_q_norm": torch.empty(64), "dw_k_norm": torch.empty(64)}
    backward.execute(dy, saved, *weights, **found)
    leaves = [tensor.double().requires_grad_() for tensor in inputs]
    check(found.values(), torch.autograd.grad(plain_gated(*leaves), leaves[:4], dy.double()))
    with pytest.raises(ValueError, match="dh must be a tensor"):
        backward.execute(dy, saved, *weights)
    with pytest.raises(ValueError, match="dw_o was given"):
        backward.execute(dy, saved, *weights, **found, dw_o=torch.empty_like(weights[-1]))
    with pytest.raises(ValueError, match="dw_qkvg has the shape"):
        backward.execute(dy, saved, *weights, **found | {"dw_qkvg": found["dw_qkvg"].view(48, -1)})
    with pytest.raises(TypeError, match="saved must be a SavedForBackward"):
        backward.execute(dy, None, *weights, **found)


def test_both_passes_of_the_gated_block_take_the_saved_lengths(make, check):
    h, *weights = inputs = [tensor.detach() for tensor in gated_inputs(make, 11)]
    geometry, lengths = GatedAttentionBlockGeometry(48, 4, 2, 64, 16), make.integers([5, 2])
    out, dh, dy = torch.empty_like(h), torch.empty_like(h), h.new_ones(()).expand_as(h)
    saved = SavedForBackward(h, None, h.new_empty(2, 11, 4, 64), torch.empty(2, 4, 11), None, None, seq_lens=lengths)
    forward = GatedAttentionBlockFwd(*inputs, out, geometry, save_for_backward=True)
    forward.execute(*inputs, out, saved=saved)
    only_dh = {"need_dw_qkvg": False, "need_dw_o": False, "need_dw_norms": False, "seq_lens_present": True}
    backward = GatedAttentionBlockBwd(dy, saved, *weights, geometry, **only_dh)
    assert backward.check_support()
    backward.execute(dy, saved, *weights, dh)
    expected = treadle.torch.gated_attention(leaf := h.clone().requires_grad_(), *weights, 4, seq_len_kv=lengths)
    check([out, dh], [expected.detach().double(), torch.autograd.grad(expected, leaf, dy)[0].double()])
    with pytest.raises(ValueError, match="needs seq_lens"):
        backward.execute(dy, dataclasses.replace(saved, seq_lens=None), *weights, dh)
    with pytest.raises(ValueError, match="needs saved"):
        forward.execute(*inputs, out)
