"""treadle.torch, against plain PyTorch in float64."""

import math

import pytest

import treadle

torch = pytest.importorskip("torch")
functional = torch.nn.functional
pytestmark = pytest.mark.devices("cpu", "cuda")


@pytest.fixture
def randn(device):
    """Leaves in the type that each device is tuned for."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.is_gpu else torch.float32
    return lambda *shape, scale=1: (scale * torch.randn(shape, device=device.name)).to(dtype).requires_grad_()


def assert_matches(function, reference, *tensors):
    """In the result and in each gradient."""
    exact = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    result, expected = function(*tensors), reference(*exact)
    assert result.shape == expected.shape and result.dtype == tensors[0].dtype
    upstream = torch.randn_like(result)
    gradients = torch.autograd.grad(result, [t for t in tensors if t.requires_grad], upstream)
    wanted = torch.autograd.grad(expected, [t for t in exact if t.requires_grad], upstream.double())
    tolerance = 2e-2 if result.dtype == torch.bfloat16 else 1e-5
    for ours, theirs in zip([result, *gradients], [expected, *wanted], strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def attention(*tensors, **options):
    return treadle.torch.scaled_dot_product_attention(*tensors, **options)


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
def test_attention_means_what_pytorchs_does(randn, query, key, mask, options):
    tensors = [randn(*query), randn(*key), randn(*key), *([randn(*mask)] if mask else [])]
    reference = functional.scaled_dot_product_attention
    assert_matches(lambda *t: attention(*t, **options), lambda *t: reference(*t, **options), *tensors)


def test_attention_takes_boolean_masks_unaligned_views_and_expanded_gradients(randn):
    packed = randn(2, 20, 3, 2, 65)
    mask = torch.rand(20, 20, device=packed.device) < 0.7

    def summed(function):
        return lambda x: function(*x[..., 1:].permute(2, 0, 3, 1, 4), mask).sum((2, 3))

    assert_matches(summed(attention), summed(functional.scaled_dot_product_attention), packed)


def test_attention_with_a_window_lengths_sinks_and_a_soft_cap(randn):
    q, k, v, sinks = randn(2, 2, 9, 64), randn(2, 2, 40, 64), randn(2, 2, 40, 32), randn(2)
    lengths = torch.tensor([40, 13], device=q.device)

    def reference(q, k, v, sinks):
        scores = 2 * torch.tanh(q @ k.mT / 8 / 2)
        query, key = torch.arange(9, device=q.device)[:, None], torch.arange(40, device=q.device)
        behind = query + lengths.view(2, 1, 1, 1) - 9 - key
        scores = scores.masked_fill((behind < 0) | (behind >= 6), -math.inf)
        return torch.cat([scores, sinks.view(2, 1, 1).expand(2, 2, 9, 1)], 3).softmax(3)[..., :-1] @ v

    options = {"is_causal": True, "bottom_right": True, "left_bound": 6, "seq_len_kv": lengths, "soft_cap": 2}
    assert_matches(lambda q, k, v, sinks: attention(q, k, v, sinks=sinks, **options), reference, q, k, v, sinks)


def test_dropout_follows_the_generator_and_backward_uses_the_same_pattern(randn):
    q, k, v = (randn(1, 2, 64, 64) for _ in range(3))

    def seeded(*tensors, seed=1):
        torch.manual_seed(seed)
        return attention(*tensors, dropout_p=0.25)

    identity = torch.eye(64).to(v).expand_as(v)
    kept = seeded(q, k, identity) != 0
    assert 0.7 < kept.float().mean() < 0.8 and not torch.equal(kept, seeded(q, k, identity, seed=2) != 0)
    assert_matches(seeded, lambda q, k, v: ((q @ k.mT / 8).softmax(3) * kept / 0.75) @ v, q, k, v)


def layer_inputs(randn, tokens=19):
    x = randn(tokens, 64)
    ids = torch.rand(tokens, 5, device=x.device).topk(2).indices
    return x, randn(5, 96, 64, scale=1 / 8), randn(5, 64, 48, scale=1 / 7), ids, randn(tokens, 2)


@pytest.mark.parametrize("trains_experts", [True, False])
def test_moe_mlp(randn, trains_experts):
    x, w_up, w_down, ids, weights = layer_inputs(randn)

    def reference(x, w_up, w_down, weights):
        gate, value = torch.einsum("td,tknd->tkn", x, w_up[ids]).chunk(2, 2)
        return torch.einsum("tkn,tkdn,tk->td", functional.silu(gate) * value, w_down[ids], weights)

    experts = (tensor.requires_grad_(trains_experts) for tensor in (w_up, w_down))
    assert_matches(lambda *t: treadle.torch.moe_mlp(*t[:3], ids, t[3]), reference, x, *experts, weights)


def test_the_originals_functions(randn):
    ops = treadle.experimental.ops
    q, k = randn(1, 2, 5, 64), randn(1, 2, 9, 64)
    expected = attention(q, k, k, bottom_right=True, left_bound=3, right_bound=1)
    result = ops.scaled_dot_product_attention(q, k, k, diagonal_alignment=1, left_bound=3, right_bound=1)
    assert torch.equal(result, expected)

    token, weight = randn(1, 4, 16), randn(2, 16, 8)
    offsets, index = (torch.tensor(v, dtype=torch.int32, device=q.device) for v in ([0, 2], [3, 0, 1, 1, 2]))
    result = ops.moe_grouped_matmul(token, weight, offsets.view(2, 1, 1), index.view(1, 5, 1), mode="gather")
    expected = token[0, index, None].double() @ weight[[0, 0, 1, 1, 1]].double()
    torch.testing.assert_close(result[0], expected[:, 0].to(result))


def test_autocast_and_deterministic_mode(device):
    q = torch.randn(1, 2, 300, 64, device=device.name, requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(device.name, torch.bfloat16):
            results = [attention(q, q, q) for _ in range(2)]
        gradients = [torch.autograd.grad(result.square().sum(), q)[0] for result in results]
    finally:
        torch.use_deterministic_algorithms(False)
    assert (results[0].dtype, gradients[0].dtype) == (torch.bfloat16, torch.float32) and torch.equal(*gradients)


def test_opcheck(randn):
    q, k, v = (randn(2, 8, 2, 16).transpose(1, 2).detach().requires_grad_() for _ in range(3))
    arguments = (q, k, v, randn(1, 2, 8, 8), None, None, None, None, 0.0, 0.25, None, None, 0, False)
    torch.library.opcheck(treadle.torch.attention.forward.op, arguments)
    torch.library.opcheck(treadle.torch.experts.layer.op, (*layer_inputs(randn), True))


def test_one_compiled_graph_serves_every_length(randn):
    from treadle.torch import moe_mlp, scaled_dot_product_attention

    def block(x, *layer):
        heads = x.view(1, -1, 2, 32).transpose(1, 2)
        mixed = scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return moe_mlp(mixed.transpose(1, 2).reshape(x.shape), *layer)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(19, "default"), (33, "fail_on_recompile")]:
        inputs = layer_inputs(randn, tokens)
        with torch.compiler.set_stance(stance):
            result = compiled(*inputs)
        expected = block(*inputs)
        assert torch.equal(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs[1]) for y in (result, expected)))


@pytest.mark.devices("cuda")
def test_a_captured_call_replays_on_new_data(randn):
    q = randn(1, 2, 200, 64).detach()
    attention(q, q, q)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = attention(q, q, q)
    q.normal_()
    graph.replay()
    assert torch.equal(result, attention(q, q, q))
