"""flex_attention, against the same functions applied to whole tensors of scores in float64."""

import math
import re

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, or_masks
from torch_cases import Maker, assert_close, assert_matches, plain_attention, results_and_gradients

from treadle.torch import flex_attention, graphs_of, score_tensors

pytestmark = pytest.mark.devices("cpu", "cuda")
BATCH, HEADS, QUERIES, KEYS = 2, 4, 150, 200


def inputs(make, queries=QUERIES, keys=KEYS):
    return make(BATCH, HEADS, queries, 64), make(BATCH, 2, keys, 64), make(BATCH, 2, keys, 64)


def coordinates(scores):
    return torch.meshgrid(*(torch.arange(extent, device=scores.device) for extent in scores.shape), indexing="ij")


def reference(score_mod=None, mask_mod=None):
    def modify(scores):
        scores = score_mod(scores, *coordinates(scores)).to(scores) if score_mod else scores
        return scores.masked_fill(~mask_mod(*coordinates(scores)), -math.inf) if mask_mod else scores

    return lambda *tensors: plain_attention(*tensors, modify)


def ours(score_mod=None, block_mask=None):
    return lambda *tensors: flex_attention(*tensors, score_mod, block_mask, enable_gqa=True, return_lse=True)


def causal(b, h, i, j):
    return i >= j


def soft_cap(s, b, h, i, j):
    return 2 * torch.tanh(s / 2)


def score_mods(make):
    slopes, table = make.constant(HEADS, scale=0.02), make.constant(HEADS, QUERIES + KEYS)
    dense, gain = make.constant(BATCH, QUERIES + 8, KEYS + 8), make.constant()
    return {
        "soft_cap": soft_cap,
        "alibi": lambda s, b, h, i, j: s + (j - i) * slopes[h],
        "computed_slopes": lambda s, b, h, i, j: s - torch.exp2(-(h + 1) * 8.0 / HEADS) * (i - j).abs(),
        "negative_indices": lambda s, b, h, i, j: s + table[h, i - j] + table[-1, 3],
        "dense_bias": lambda s, b, h, i, j: gain * s + dense[b, i, j],
        "python_division": lambda s, b, h, i, j: s + ((i - j) // 7 % 3 + (i - j) % -5 + 9 // (j + 1) + (j / 8) % 1.5),
        "truncation": lambda s, b, h, i, j: s * torch.div(i - j, 90, rounding_mode="trunc") + torch.fmod(i - j, 3),
        "masking": lambda s, b, h, i, j: torch.where((i > j + 3) ^ (b == 5), s, -math.inf).masked_fill(j == 1, 0.5),
        "functions": lambda s, b, h, i, j: s.clamp(-1, 1) ** 2 + torch.log1p(torch.relu(s)) + (i < j).to(s.dtype),
    }


def mask_mods(make):
    document, prefix = (torch.rand(KEYS, device=make.device) < 0.03).cumsum(0), make.integers([140, 3])
    keep = torch.rand(HEADS, 3, 4, device=make.device) < 0.5
    return {
        "documents": lambda b, h, i, j: (i >= j) & (document[i] == document[j]),
        "prefix_and_window": or_masks(
            lambda b, h, i, j: j < prefix[b], and_masks(causal, lambda b, h, i, j: i - j < 9)
        ),
        "blocks": lambda b, h, i, j: keep[h, i // 64, j // 64],
    }


def blocks_of(mask_mod, make, size=64, queries=QUERIES, keys=KEYS):
    return create_block_mask(mask_mod, BATCH, HEADS, queries, keys, make.device, size)


@pytest.mark.parametrize("name", score_mods(Maker("cpu", torch.float32)))
def test_score_functions(make, name):
    score_mod = score_mods(make)[name]
    tolerance = 1e-4 if make.dtype == torch.float32 else None  # Scores of 30 and more are rounded to fp32.
    assert_matches(ours(score_mod), reference(score_mod), *inputs(make), tolerance=tolerance)


@pytest.mark.parametrize("size", [(64, 128), 24])
@pytest.mark.parametrize("name", mask_mods(Maker("cpu", torch.float32)))
def test_block_masks(make, name, size):
    mask_mod = mask_mods(make)[name]
    assert_matches(ours(soft_cap, blocks_of(mask_mod, make, size)), reference(soft_cap, mask_mod), *inputs(make))


@pytest.mark.slow
@pytest.mark.devices("emulated")
@pytest.mark.parametrize(
    "score, mask", [("soft_cap", "documents"), ("negative_indices", "blocks"), ("dense_bias", "prefix_and_window")]
)
def test_the_gpu_kernels(make, score, mask):
    score_mod, mask_mod = score_mods(make)[score], mask_mods(make)[mask]
    assert_matches(ours(score_mod, blocks_of(mask_mod, make, 128)), reference(score_mod, mask_mod), *inputs(make))


@pytest.mark.parametrize("size", [64, 16])
def test_listed_blocks_decide_without_a_mask_function(make, size):
    block_mask = BlockMask.from_kv_blocks(make.integers([2, 0]), make.integers([[2, 0, 1], [0, 1, 2]]), BLOCK_SIZE=size)
    expected = reference(mask_mod=lambda b, h, i, j: (i < size) & (j // size != 1))
    assert_matches(ours(block_mask=block_mask), expected, *inputs(make, 2 * size, 3 * size))


@pytest.mark.parametrize("name", score_mods(Maker("cpu", torch.float32)))
def test_the_gradient_of_a_captured_tensor_passes_through_any_function(make, name):
    score_mod = score_mods(make)[name]

    def learned(attention):
        return lambda q, k, v, gain: attention(lambda s, b, h, i, j: score_mod(s * gain[h], b, h, i, j))(q, k, v)

    assert_matches(learned(ours), learned(reference), *inputs(make, 100, 9), make(HEADS))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_captured_tensors_get_gradients(make, is_compiled, monkeypatch):
    monkeypatch.setattr(score_tensors, "SCORES_AT_A_TIME", BATCH * HEADS * 7 * 20)

    def learned(table, gain):
        return lambda s, b, h, i, j: torch.where(j < 15, s * gain[h] + table[h, i - j], -math.inf)

    block_mask = blocks_of(causal, make, queries=20, keys=20)
    assert_matches(
        torch.compile(
            lambda *t: ours(learned(*t[3:]), block_mask)(*t[:3]),
            fullgraph=True,
            backend="aot_eager",
            disable=not is_compiled,
        ),
        lambda *t: reference(learned(*t[3:]), causal)(*t[:3]),
        *inputs(make, 20, 20),
        make(HEADS, 40),
        make(HEADS),
    )


def test_a_captured_table_need_not_cover_what_is_masked(make):
    def window(b, h, i, j):
        return (i >= j) & (i - j < 5)

    block_mask = blocks_of(window, make)
    assert_matches(
        lambda *t: ours(lambda s, b, h, i, j: s + t[3][i - j], block_mask)(*t[:3]),
        lambda *t: reference(lambda s, b, h, i, j: s + t[3][(i - j).clamp(0, 4)], window)(*t[:3]),
        *inputs(make),
        make(5),
    )


def test_a_function_of_a_captured_tensor_may_overflow_where_it_is_masked(make):
    block_mask = blocks_of(causal, make)
    assert_matches(
        lambda *t: ours(lambda s, b, h, i, j: s - t[3][h] * torch.log(1.0 + i - j), block_mask)(*t[:3]),
        lambda *t: reference(lambda s, b, h, i, j: s - t[3][h] * torch.log(1.0 + (i - j).abs()), causal)(*t[:3]),
        *inputs(make),
        make(HEADS),
    )


def test_chained_indices_shared_keys_and_the_largest_scores(make):
    (q, k, v), table = inputs(make, 9, 12), make.constant(HEADS, 12)
    options = {"scale": 1, "enable_gqa": True, "return_aux": AuxRequest(max_scores=True)}
    _, aux = flex_attention(q, k[:1], v[:1], lambda s, b, h, i, j: s + table[h][j], **options)
    expected = q.double() @ k[:1].repeat_interleave(2, 1).double().mT + table[:, None]
    assert aux.lse is None
    assert_close([aux.max_scores], [expected.amax(3)], 1e-5)


def test_a_closure_is_read_at_each_call(make):
    tensors, factor = inputs(make, 9, 12), None

    def score_mod(s, b, h, i, j):
        return s * factor

    for factor in (2, 0.5, make.constant(), make.constant()):  # noqa: B007
        assert_matches(ours(score_mod), reference(score_mod), *tensors)


@pytest.mark.parametrize(
    "score_mod, error, message",
    [
        (lambda s, b, h, i, j: s if i > j else 0, TypeError, "cannot branch"),
        (lambda s, b, h, i, j: torch.cumsum(s, 0), NotImplementedError, "cannot use cumsum"),
        (lambda s, b, h, i, j: s + torch.ones(3), TypeError, "must be indexed"),
        (lambda s, b, h, i, j: s + torch.ones(3)[s], IndexError, "one integer for each axis"),
        (lambda s, b, h, i, j: s + (i & j), NotImplementedError, "booleans only"),
    ],
)
def test_what_cannot_be_compiled_is_named(make, score_mod, error, message):
    with pytest.raises(error, match=message):
        ours(score_mod)(*inputs(make, 2, 2))


@pytest.mark.parametrize("name", ["dense_bias", "masking"])
def test_one_compiled_graph_serves_every_length(make, name):
    score_mod, mask_mod = score_mods(make)[name], mask_mods(make)["prefix_and_window"]
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in [(130, "default"), (150, "fail_on_recompile")]:
        tensors, block_mask = inputs(make, length, length), blocks_of(mask_mod, make, 64, length, length)
        expected, upstream = results_and_gradients(ours(score_mod, block_mask), tensors)
        with torch.compiler.set_stance(stance):
            found, _ = results_and_gradients(
                lambda *t, m=block_mask: compiled(*t, score_mod, m, enable_gqa=True, return_lse=True), tensors, upstream
            )
        assert_close(found, expected, 1e-2 if found[0].is_cuda else 0)


@pytest.mark.devices("cpu")
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("mask", mask_mods(Maker("cpu", torch.float32)))
def test_on_hopper_no_score_goes_through_memory(mask):
    make = Maker("cpu", torch.bfloat16)
    function = ours(score_mods(make)["python_division"], blocks_of(mask_mods(make)[mask], make, 128))
    graphs = graphs_of(lambda: function(*inputs(make))[0].sum().backward(), sm_version=90)
    assert len(graphs) == 2
    for _, graph in graphs:
        plan = graph.explain()
        assert "runs on hopper_attention" in plan and not re.search(rf"map over .*{QUERIES}, {KEYS}\]", plan), plan
