"""The options of the attention functions, against plain PyTorch in float64."""

import functools
import math

import pytest
import torch
from torch.nn import functional
from torch_cases import Maker, assert_close, assert_matches, causal, plain_attention, plain_paged, plain_varlen

import treadle
from treadle.torch import merge_attention, paged_attention, varlen_attention
from treadle.torch import scaled_dot_product_attention as attention

pytestmark = pytest.mark.devices("cpu", "cuda")


@pytest.mark.parametrize(
    "query, key, mask, options",
    [
        ((2, 4, 37, 64), (2, 2, 50, 64), None, {"is_causal": True, "enable_gqa": True}),
        ((2, 4, 37, 64), (2, 4, 50, 64), (4, 37, 50), {"scale": 0.2}),
        ((2, 4, 37, 64), (1, 1, 50, 64), (2, 1, 1, 50), {}),
        ((2, 3, 2, 9, 16), (3, 2, 7, 16), (2, 1, 1, 9, 7), {}),
        ((3, 9, 16), (3, 7, 16), (9, 7), {}),
        ((9, 16), (7, 16), None, {}),
    ],
)
def test_it_means_what_pytorchs_does(make, query, key, mask, options):
    tensors = [make(*query), make(*key), make(*key), *([make(*mask)] if mask else [])]
    reference = functional.scaled_dot_product_attention
    assert_matches(lambda *t: attention(*t, **options), lambda *t: reference(*t, **options), *tensors)
    assert attention(*tensors, **options, return_lse=True)[1].shape == query[:-1]


def test_boolean_masks_unaligned_views_and_expanded_gradients(make):
    packed = make(2, 20, 3, 2, 65)
    mask = torch.rand(20, 20, device=packed.device) < 0.7

    def summed(function):
        return lambda x: function(*x[..., 1:].permute(2, 0, 3, 1, 4), mask).sum((2, 3))

    assert_matches(summed(attention), summed(functional.scaled_dot_product_attention), packed)


def test_a_window_lengths_sinks_a_soft_cap_and_the_log_sum_exp(make):
    q, k, v, sinks = make(2, 2, 9, 64), make(2, 2, 40, 64), make(2, 2, 40, 32), make(2)
    lengths = torch.tensor([40, 13], device=q.device)

    def reference(q, k, v, sinks):
        scores = 2 * torch.tanh(q @ k.mT / 8 / 2)
        query, key = torch.arange(9, device=q.device)[:, None], torch.arange(40, device=q.device)
        behind = query + lengths.view(2, 1, 1, 1) - 9 - key
        scores = scores.masked_fill((behind < 0) | (behind >= 6), -math.inf)
        scores = torch.cat([scores, sinks.view(2, 1, 1).expand(2, 2, 9, 1)], 3)
        return scores.softmax(3)[..., :-1] @ v, scores.logsumexp(3)

    options = {"is_causal": True, "bottom_right": True, "left_bound": 6, "seq_len_kv": lengths, "soft_cap": 2}
    assert_matches(lambda *t: attention(*t[:3], sinks=t[3], return_lse=True, **options), reference, q, k, v, sinks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("of_output, of_lse", [(0, 1), (1e-6, 1), (1, 0), (1e-3, 1e-3), (100, 100)])
def test_the_gradients_of_the_output_and_the_log_sum_exp_may_have_any_ratio(device, dtype, of_output, of_lse):
    make = Maker(device.name, dtype)
    q, k, v = make(1, 2, 9, 64), make(1, 2, 12, 64), make.constant(1, 2, 12, 64)
    upstream = [make.constant(1, 2, 9, 64, scale=of_output), make.constant(1, 2, 9, scale=of_lse)]
    upstream[0][0, 0, 0] = 0
    assert_matches(functools.partial(attention, return_lse=True), plain_attention, q, k, v, upstream=upstream)


def test_a_loss_may_use_the_log_sum_exp_alone(make):
    q, k, v = make(1, 2, 9, 64), make(1, 2, 12, 64), make.constant(1, 2, 12, 64)
    assert_matches(lambda *t: attention(*t, return_lse=True)[1].to(q), lambda *t: plain_attention(*t)[1], q, k, v)


def test_parts_merge_into_the_whole_even_where_they_see_nothing(make):
    def in_parts(q, k, v):
        masks = causal(q.new_zeros(12, 9)).chunk(3, 1)
        parts = [attention(q, *part, return_lse=True) for part in zip(k.chunk(3, 2), v.chunk(3, 2), masks, strict=True)]
        return merge_attention(*zip(*parts, strict=True))

    tensors = make(1, 2, 12, 64), make(1, 2, 9, 64), make(1, 2, 9, 64)
    assert_matches(in_parts, lambda *t: plain_attention(*t, causal), *tensors)


def test_dropout_follows_the_generator_and_backward_uses_the_same_pattern(make):
    q, k, v = (make(1, 2, 64, 64) for _ in range(3))

    def seeded(*tensors, seed=1):
        torch.manual_seed(seed)
        return attention(*tensors, dropout_p=0.25)

    identity = torch.eye(64).to(v).expand_as(v)
    kept = seeded(q, k, identity) != 0
    assert 0.7 < kept.float().mean() < 0.8 and not torch.equal(kept, seeded(q, k, identity, seed=2) != 0)
    assert_matches(seeded, lambda q, k, v: ((q @ k.mT / 8).softmax(3) * kept / 0.75) @ v, q, k, v)


def test_packed_sequences_may_have_fewer_queries_than_keys(make):
    def reference(q, k, v):
        parts = zip(*(t.transpose(0, 1).split(n, 1) for t, n in ((q, [2, 5]), (k, [9, 6]), (v, [9, 6]))), strict=True)
        return torch.cat([plain_attention(*part, causal)[0] for part in parts], 1).transpose(0, 1)

    starts = make.integers([0, 2, 7]), make.integers([0, 9, 15]).long()
    tensors = make(7, 4, 64), make(15, 1, 64), make(15, 1, 32)
    assert_matches(lambda *t: varlen_attention(*t, *starts, 5, 9, is_causal=True), reference, *tensors)


@pytest.mark.devices("cpu", "cuda", "emulated")
@pytest.mark.parametrize("has_gaps", [False, True])
def test_tokens_in_no_sequence_get_zeros(make, has_gaps):
    starts, rows = make.integers([1, 6, 9]), [1, 2, 3, 6, 7, 8] if has_gaps else list(range(1, 9))
    options = dict.fromkeys(("seq_len_q", "seq_len_kv"), make.integers([3, 3])) if has_gaps else {}

    def padded(*tensors):
        return varlen_attention(*tensors, starts, starts, 5, 5, is_causal=True, return_lse=True, **options)

    def reference(*tensors):
        output, lse = plain_varlen(*(t[rows] for t in tensors), make.integers([0, len(rows) - 3, len(rows)]))
        whole, all_lse = torch.zeros_like(tensors[0]), lse.new_full((2, 20), -torch.inf)
        whole[rows], all_lse[:, rows] = output, lse
        return whole, all_lse

    assert_matches(padded, reference, *(make(20, 2, 64) for _ in range(3)))


@pytest.mark.devices("cpu", "cuda", "emulated")
@pytest.mark.parametrize("features", [64, 20])
@pytest.mark.parametrize("starts", [[4], [4, 4], list(range(5, 300, 3))], ids=len)
def test_padding_is_cleared_among_any_number_of_sequences(make, starts, features):
    x, offsets, lengths = make.constant(300, 3, features), make.integers(starts), make.integers(starts[1:]) % 2
    torch.full_like(x, math.nan)  # The result is likely to get this memory.
    found = varlen_attention(x, x, x, offsets, offsets, 1, 1, seq_len_q=lengths, seq_len_kv=lengths)
    expected, rows = torch.zeros_like(x), offsets[:-1][lengths == 1]
    expected[rows] = x[rows]
    assert_close([found], [expected], 1e-2)


def test_wild_offsets_lengths_and_pages_stay_inside_the_tensors(make):
    q, wild = make(8, 2, 64), make.integers([-(2**30), 8, 2**30])
    expected = attention(*[q.transpose(0, 1)] * 3).transpose(0, 1)
    assert_close([varlen_attention(q, q, q, wild, wild, 99, 99)], [expected], 1e-2)
    assert_close(
        [varlen_attention(q, q, q, wild, wild, 99, 99, seq_len_q=wild[1:], seq_len_kv=wild[1:])], [expected], 1e-2
    )
    pool = make.constant(2, 2, 16, 64)
    assert paged_attention(pool[:1], pool, pool, wild[None], wild[2:]).isfinite().all()


def test_paged_attention_takes_packed_queries(make):
    q, k, v = make.constant(7, 4, 64), make.constant(4, 2, 16, 64), make.constant(4, 2, 16, 64)
    table, lengths = make.integers([[3, 0], [1, 2]]), make.integers([20, 31])
    found = paged_attention(q, k, v, table, lengths, cu_seq_len_q=make.integers([0, 6, 7]), max_seq_len_q=6)
    for index, rows in enumerate((slice(0, 6), slice(6, 7))):
        inputs = (tensor.double() for tensor in (q[None, rows].transpose(1, 2), k, v))
        expected = plain_paged(*inputs, table[index:], lengths[index:])[0].transpose(0, 1)
        assert_close([found[rows]], [expected], 1e-2)


def test_the_originals_function(make):
    function = treadle.experimental.ops.scaled_dot_product_attention
    q, k = make(1, 2, 5, 64), make(1, 2, 9, 64)
    expected = attention(q, k, k, bottom_right=True, left_bound=3, right_bound=1)
    assert torch.equal(function(q, k, k, diagonal_alignment=1, left_bound=3, right_bound=1), expected)

    starts = make.integers([0, 4, 10])
    offsets, lengths = (starts * 128).view(3, 1, 1, 1), starts.diff().view(2, 1, 1, 1)
    options = dict.fromkeys(("cumulative_seq_len_q", "cumulative_seq_len_kv"), offsets)

    def packed(tokens):
        x = functional.pad(tokens, (0, 0, 0, 0, 0, 2)).view(2, 6, 2, 64).transpose(1, 2)
        found = function(x, x, x, is_causal=True, seq_len_q=lengths, seq_len_kv=lengths, **options)
        found = found.transpose(1, 2).flatten(0, 1)
        assert not found[10:].any()
        return found[:10]

    assert_matches(packed, lambda tokens: plain_varlen(tokens, tokens, tokens, starts)[0], make(10, 2, 64))
