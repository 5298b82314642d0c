"""Block-sparse, interval and HSTU attention, and the original's entry points for them, against float64."""

import itertools
import math

import pytest
import torch
from torch.nn import functional
from torch_cases import as_tuple, assert_close, assert_matches, plain_attention, results_and_gradients

import treadle
from treadle.torch import block_map_of_lists, block_sparse_attention

pytestmark = pytest.mark.devices("cpu", "cuda")
STARTS_Q, STARTS_K = [0, 150, 150, 190], [0, 260, 270, 310]


def keeping(mask):
    return lambda scores: scores.masked_fill(~mask, -math.inf)


def spread(blocks, side, queries, keys):
    return blocks.repeat_interleave(side, -2).repeat_interleave(side, -1)[..., :queries, :keys]


def random_bounds(heads, tokens, device):
    """[heads, 3, tokens]"""
    return torch.randint(0, 300, (heads, 3, tokens), dtype=torch.int32, device=device).sort(1).values


def between(bounds, keys):
    key = torch.arange(keys, device=bounds.device)
    first, second, third = (bounds[:, index, :, None] for index in range(3))
    return (key < first) | ((second <= key) & (key < third))


def for_each_sequence(function, q, k, v):
    """`function` takes [heads, tokens, features] and the slice of its queries."""
    pieces = []
    for queries, keys in zip(itertools.pairwise(STARTS_Q), itertools.pairwise(STARTS_K), strict=True):
        parts = (t[slice(*run)].transpose(0, 1) for t, run in ((q, queries), (k, keys), (v, keys)))
        pieces.append(as_tuple(function(*parts, slice(*queries))))
    output, *rest = (torch.cat(parts, 1) for parts in zip(*pieces, strict=True))
    return output.transpose(0, 1), *rest


def assert_explicit(found, reference, tensors, upstream):
    """`found` are the results and then the gradients."""
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    tolerance = 1e-5 if tensors[0].dtype == torch.float32 else 2e-2
    assert_close(found, results_and_gradients(reference, exact, upstream)[0], tolerance)


def test_lists_with_a_key_mask_in_the_partial_blocks(make):
    q, k, v = make(2, 4, 150, 64), make(2, 2, 200, 64), make(2, 2, 200, 64)
    partial, full = make.integers([[[[0, 9], [-1, 3], [2, 1]]]]), make.integers([[[[2], [0], [0]]]])
    block_map = block_map_of_lists(partial, None, full, make.integers([[[1, 1, 0]]]), key_blocks=4)
    key_mask = make.constant(2, 1, 1, 200) > 0
    kinds = spread(make.integers([[1, 0, 2, 0], [2, 0, 0, 1], [0, 1, 1, 0]]), 64, 150, 200)
    assert_matches(
        lambda *t: block_sparse_attention(*t, block_map, block_size=64, key_mask=key_mask, return_lse=True),
        lambda *t: plain_attention(*t, keeping((kinds == 2) | ((kinds == 1) & key_mask))),
        *(q, k, v),
    )


@pytest.mark.parametrize(("layout", "has_sizes"), [("bhsd", False), ("bshd", True)])
def test_the_originals_block_sparse_attention(make, layout, has_sizes):
    def turned(*tensors):
        return [tensor.transpose(1, 2) if layout == "bshd" else tensor for tensor in tensors]

    q, k, v, d_o = (
        tensor.contiguous() for tensor in turned(*(make.constant(2, 2, n, 64) for n in (128, 250, 250, 128)))
    )
    indices = make.constant(2, 2, 2, 4).float().argsort(3).int()
    counts = make.integers([[[0, 4], [1, 2]], [[3, 1], [2, 2]]]) if has_sizes else None
    sizes = make.integers([[64, 7, 64, 30], [1, 64, 63, 58]]) if has_sizes else None
    lists, options = (indices, 3, sizes, counts), {"layout": layout, "sparse_block_size": 64}
    o, lse = treadle.BSA.block_sparse_attention_forward(q, k, v, *lists, **options)
    d_k = torch.empty_like(k)
    gradients = treadle.BSA.block_sparse_attention_backward(d_o, q, k, v, o, lse, *lists, dk_tensor=d_k, **options)
    assert o.is_contiguous() and gradients["dk_tensor"].data_ptr() == d_k.data_ptr()

    mask = spread(indices.argsort(3) < (counts[..., None] if has_sizes else 3), 64, 128, 250)
    if has_sizes:
        mask = mask & (torch.arange(250, device=q.device) % 64 < spread(sizes[:, None, None], 64, 1, 250))

    def reference(*tensors):
        output, lse = plain_attention(*turned(*tensors), keeping(mask))
        return *turned(output), lse.detach()

    assert_explicit([o, lse, *gradients], reference, (q, k, v), [d_o, lse])


def test_packed_attention_takes_the_expanded_gradient_of_a_sum(make):
    packing = (make.integers(STARTS_Q), make.integers(STARTS_K), 150, 260)
    assert_matches(
        lambda *t: block_sparse_attention(*t, packing=packing).sum((0, 2)),
        lambda *t: for_each_sequence(lambda q, k, v, _: plain_attention(q, k, v), *t)[0].sum((0, 2)),
        *(make(tokens, 2, 64) for tokens in (190, 310, 310)),
    )


def test_flex_attention_on_dense_tensors(make):
    q, k, v = make(2, 140, 4, 64), make(2, 300, 2, 64), make(2, 300, 2, 32)
    bounds = random_bounds(4, 280, q.device)
    plan, mask = treadle.create_mask_plan(bounds, q, k, v), between(bounds, 300).unflatten(1, (2, 140)).transpose(0, 1)
    bounds.zero_()  # The plan has its own.

    def reference(*tensors):
        output, lse = plain_attention(*(t.transpose(1, 2) for t in tensors), keeping(mask))
        return output.transpose(1, 2), lse

    assert_matches(lambda *t: treadle.flex_attn_func(*t, mask_plan=plan, return_lse=True), reference, q, k, v)
    with pytest.raises(ValueError, match=r"k has the shape \(2, 299, 2, 64\)"):
        treadle.flex_attn_func(q, k[:, 1:], v[:, 1:], mask_plan=plan)


def test_flex_attention_on_packed_tensors_by_function_and_by_class(make):
    q, k, v, d_o, d_lse = make(190, 2, 64), make(310, 1, 64), make(310, 1, 64), make(190, 2, 64), make(2, 190).float()
    bounds = random_bounds(1, 190, q.device)
    starts = {"cu_seqlens_q": make.integers(STARTS_Q), "cu_seqlens_k": make.integers(STARTS_K)}
    plan = treadle.create_mask_plan(bounds, q, k, v, **starts, max_seqlen_q=200, max_seqlen_k=260)

    def reference(*tensors):
        def one(q, k, v, rows):
            return plain_attention(q, k, v, keeping(between(bounds[:, :, rows], k.shape[1])))

        return for_each_sequence(one, *tensors)

    assert_matches(lambda *t: treadle.flex_attn_func(*t, mask_plan=plan, return_lse=True), reference, q, k, v)
    o, lse, *gradients = map(torch.empty_like, (q, d_lse, q, k, v))
    treadle.FlexAttentionFwd(q, k, v, o, plan, lse).execute(q, k, v, o, plan, lse)
    arguments = (q, k, v, o, d_o.detach(), lse, *gradients, plan, d_lse.detach())
    treadle.FlexAttentionBwd(*arguments, deterministic=True).execute(*arguments, workspace=None)
    assert_explicit([o, lse, *gradients], reference, (q, k, v), [d_o, d_lse])


@pytest.mark.parametrize("mask", ["window", "intervals", "paged"])
def test_the_originals_hstu(make, mask):
    q, k, v, d_o = (make.constant(tokens, 2, 64) for tokens in (190, 310, 310, 190))
    bounds = random_bounds(1, 190 + 256, q.device) if mask == "intervals" else None
    left, right = window = {"window": (40, 3), "intervals": (-1, -1), "paged": (-1, 0)}[mask]
    starts, settings = (make.integers(STARTS_Q), make.integers(STARTS_K)), (150, 260, window, 0.25)
    pages = {}
    if mask == "paged":
        pool, ids = q.new_full((6, 2, 128, 2, 64), math.nan), [4, 0, 2, 5, 1]
        for page, (first, last) in zip(ids, itertools.pairwise([0, 128, 256, 260, 270, 310]), strict=True):
            pool[page, :, : last - first] = torch.stack([k[first:last], v[first:last]])
        pages = {"paged_kv_tensor": pool, "page_ids_tensor": make.integers(ids)}
        pages["page_indptrs_tensor"] = make.integers([0, 3, 4, 5])

    def one(q, k, v, rows):
        kept = torch.ones(q.shape[1], k.shape[1], device=q.device)
        diagonal = k.shape[1] - q.shape[1]
        kept = kept.tril(diagonal + right) if right >= 0 else between(bounds[:, :, rows], k.shape[1])
        return (functional.silu(0.25 * q @ k.mT) * (kept.triu(diagonal - left) if left >= 0 else kept)) @ v / 150

    (o,) = treadle.hstu_attention_forward(q, k, v, *starts, *settings, func_tensor=bounds, **pages)
    gradients = treadle.hstu_attention_backward(d_o, q, k, v, *starts, *settings, func_tensor=bounds)
    assert_explicit([o, *gradients], lambda *t: for_each_sequence(one, *t), (q, k, v), [d_o])

    o, *gradients = map(torch.empty_like, (q, q, k, v))
    treadle.HSTUFwdSm100(q, k, v, o, *starts, *settings).execute(q, k, v, o, *starts, bounds, **pages)
    arguments = (d_o, q, k, v, *gradients, *starts)
    treadle.HSTUBwdSm100(*arguments, *settings).execute(*arguments, bounds)
    assert_explicit([o, *gradients], lambda *t: for_each_sequence(one, *t), (q, k, v), [d_o])
