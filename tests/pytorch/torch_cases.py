"""A call of each function of treadle.torch, beside the same in plain PyTorch."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

import treadle.torch as ours


class Maker:
    """Random leaves of one type, on one device."""

    def __init__(self, device, dtype):
        torch.manual_seed(0)
        self.device, self.dtype = device, dtype

    def __call__(self, *shape, scale=1):
        return self.constant(*shape, scale=scale).requires_grad_()

    def constant(self, *shape, scale=1):
        return (scale * torch.randn(shape, device=self.device)).to(self.dtype)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def results_and_gradients(function, tensors, upstream=None):
    results = as_tuple(function(*tensors))
    upstream = upstream or [torch.randn_like(result) for result in results]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    pairs = [
        (each, gradient.to(each.dtype)) for each, gradient in zip(results, upstream, strict=True) if each.requires_grad
    ]
    gradients = torch.autograd.grad([y for y, _ in pairs], leaves, [dy for _, dy in pairs]) if leaves else ()
    return [*results, *gradients], upstream


def assert_close(found, expected, tolerance):
    """Relative to each tensor's largest finite magnitude."""
    for index, (result, exact) in enumerate(zip(found, expected, strict=True)):
        largest = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(
            result.double(), exact.double(), rtol=0, atol=tolerance * largest, msg=lambda text, i=index: f"{i}: {text}"
        )


def assert_matches(function, reference, *tensors, tolerance=None, upstream=None):
    """In the results and in each gradient, against float64."""
    exact = [t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in tensors]
    found, upstream = results_and_gradients(function, tensors, upstream)
    assert found[0].dtype == tensors[0].dtype
    tolerance = tolerance or (1e-5 if tensors[0].dtype == torch.float32 else 2e-2)
    assert_close(found, results_and_gradients(reference, exact, upstream)[0], tolerance)


def plain_attention(q, k, v, modify=lambda scores: scores):
    """The result and the log-sum-exp. A row that sees nothing gives zeros and -inf."""
    k, v = (tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3) for tensor in (k, v))
    scores = modify(q @ k.mT / math.sqrt(q.shape[-1]))
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    return scores.softmax(-1).masked_fill(is_empty, 0) @ v, scores.logsumexp(-1).masked_fill(
        is_empty[..., 0], -math.inf
    )


def causal(scores):
    """Bottom right."""
    queries, keys = scores.shape[-2:]
    return scores.masked_fill(torch.ones(queries, keys, device=scores.device).triu(keys - queries + 1) > 0, -math.inf)


@dataclass
class Case:
    function: Callable
    reference: Callable
    inputs: Callable
    """From a Maker and a number of tokens."""
    tolerance: float | None = None


def heads(make, tokens, count):
    return make.constant(2, tokens, count, 64).transpose(1, 2).requires_grad_()


def plain_varlen(q, k, v, starts):
    pieces = (
        plain_attention(*(t[start:end].transpose(0, 1) for t in (q, k, v)), causal)
        for start, end in itertools.pairwise(starts.tolist())
    )
    output, lse = (torch.cat(parts, 1) for parts in zip(*pieces, strict=True))
    return output.transpose(0, 1), lse


def plain_paged(q, k, v, table, lengths):
    def sequence(pool, index):
        pages = table[index, : -(-lengths[index] // pool.shape[2])]
        return pool[pages].transpose(0, 1).flatten(1, 2)[:, : lengths[index]]

    return torch.stack([plain_attention(q[i], sequence(k, i), sequence(v, i), causal)[0] for i in range(len(q))])


def plain_grouped(a, b, ends):
    *groups, rest = a.tensor_split(ends.tolist())
    return torch.cat(
        [*(rows @ matrix for rows, matrix in zip(groups, b, strict=True)), rest.new_zeros(len(rest), b.shape[2])]
    )


def plain_experts(x, w_up, w_down, ids, weights):
    gate, value = torch.einsum("td,tknd->tkn", x, w_up[ids]).chunk(2, 2)
    return torch.einsum("tkn,tkdn,tk->td", functional.silu(gate) * value, w_down[ids], weights)


def plain_routed(x, w_router, w_up, w_down):
    scores, ids = (logits := x @ w_router.T).topk(2)
    return plain_experts(x, w_up, w_down, ids, scores.softmax(1)), logits


def plain_rope(x, cos, sin):
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag], -1)


def plain_recurrence(q, k, v, log_decay, strength, state, erases=True):
    """[batch, tokens, heads, size], with heads that broadcast."""
    outputs = [v[:, :0]]
    for t in range(v.shape[1]):
        state = state * log_decay[:, t, :, None].exp()
        written = strength[:, t, :, None] * (v[:, t] - erases * (state * k[:, t, :, None]).sum(-1))
        state = state + written[..., None] * k[:, t, :, None]
        outputs.append((state * q[:, t, :, None]).sum(-1)[:, None])
    return torch.cat(outputs, 1), state + 0 * sum(each.sum() for each in (q, k, log_decay, strength))


def delta_rule_case(function, *gate_shape):
    def plain(q, k, v, g, beta, state):
        unit_q, unit_k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        return plain_recurrence(unit_q / 8, unit_k, v, g if gate_shape else g[..., None], beta.sigmoid(), state)

    def inputs(make, n):
        gate = make.constant(2, n, 2, *gate_shape, scale=0.1).abs().neg().requires_grad_()
        return make(2, n, 1, 64), make(2, n, 1, 64), make(2, n, 2, 32), gate, make(2, n, 2), make(2, 2, 32, 64)

    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    return Case(lambda *t: function(*t[:5], initial_state=t[5], **options), plain, inputs)


def plain_mamba2(x, dt, a, b, c, d):
    step = functional.softplus(dt)
    y, state = plain_recurrence(c, b, x, (a * step)[..., None], step, x.new_zeros(2, 8, 32, 64), erases=False)
    return y + d[:, None] * x + 0 * state.sum()


def channels_last(make, *shape, scale=1):
    return make.constant(*shape, scale=scale).contiguous(memory_format=torch.channels_last).requires_grad_()


CASES = {
    "attention": Case(
        lambda *t: ours.scaled_dot_product_attention(*t, is_causal=True, enable_gqa=True),
        lambda *t: plain_attention(*t, causal)[0],
        lambda make, n: (heads(make, n, 4), heads(make, n, 2), heads(make, n, 2)),
    ),
    "varlen_attention": Case(
        lambda q, k, v, cu: ours.varlen_attention(q, k, v, cu, cu, len(q), len(q), is_causal=True, return_lse=True),
        plain_varlen,
        lambda make, n: (make(n, 4, 64), make(n, 2, 64), make(n, 2, 64), make.integers([0, n // 3, n // 3, n])),
    ),
    "paged_attention": Case(
        ours.paged_attention,
        plain_paged,
        lambda make, n: (
            make.constant(2, 4, min(n, 2), 64),
            *(make.constant(5, 16, 2, 64).transpose(1, 2) for _ in "kv"),
            make.integers([[4, 0, 2], [1, -1, 99]]),
            make.integers([45, 9]),
        ),
    ),
    "block_sparse_attention": Case(
        lambda *t: ours.block_sparse_attention(*t, block_size=64, is_causal=True),
        lambda q, k, v, _: plain_attention(q, k, v, causal)[0],
        lambda make, n: (heads(make, n, 4), heads(make, n, 2), heads(make, n, 2), make.integers([[[[1] * 3] * 3]])),
    ),
    "hstu_attention": Case(
        lambda *t: ours.hstu_attention(*t, scale=0.2, output_scale=0.1, is_causal=True),
        lambda q, k, v, bias: 0.1 * functional.silu(0.2 * q @ k.mT + bias).tril() @ v,
        lambda make, n: (heads(make, n, 2), heads(make, n, 2), heads(make, n, 2), make(1, 2, n, n)),
    ),
    "linear": Case(
        lambda x, w, b, r: ours.linear(x, w, b, activation="gelu", residual=r),
        lambda x, w, b, r: functional.gelu(functional.linear(x, w, b)) + r,
        lambda make, n: (make(2, n, 64), make(48, 64, scale=1 / 8), make(48), make(2, n, 48)),
    ),
    "fp8_linear": Case(
        ours.fp8_linear,
        functional.linear,
        lambda make, n: (make(16, n, 64), make(48, 64, scale=1 / 8), make(48)),
        tolerance=2**-4,  # The rounding error of e4m3.
    ),
    "gated_mlp": Case(
        lambda x, gate, up, down: ours.gated_mlp(x, gate, up, down, residual=x),
        lambda x, gate, up, down: (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T + x,
        lambda make, n: (make(2, n, 64), make(96, 64, scale=1 / 8), make(96, 64, scale=1 / 8), make(64, 96, scale=0.1)),
    ),
    "grouped_mm": Case(
        lambda a, b, ends: ours.grouped_mm(a, b.mT, offs=ends),
        lambda a, b, ends: plain_grouped(a, b.mT, ends),
        lambda make, n: (make(n, 64), make(3, 48, 64), make.integers([n // 4, n // 4, n * 3 // 4])),
    ),
    "moe_mlp": Case(
        ours.moe_mlp,
        plain_experts,
        lambda make, n: (
            make(n, 64),
            make(5, 96, 64, scale=1 / 8),
            make(5, 64, 48, scale=1 / 7),
            make.constant(n, 5).topk(2).indices,
            make(n, 2),
        ),
    ),
    "routed_moe_mlp": Case(
        lambda *t: ours.routed_moe_mlp(*t, 2, return_logits=True),
        plain_routed,
        # Rounding them to bf16, as autocast does, must not change a choice.
        lambda make, n: (
            *(
                make.constant(rows, 64, scale=scale).bfloat16().to(make.dtype).requires_grad_()
                for rows, scale in ((n, 1), (5, 1 / 8))
            ),
            make(5, 96, 64, scale=1 / 8),
            make(5, 64, 48, scale=1 / 7),
        ),
    ),
    "rms_norm": Case(
        lambda x, w, r: ours.rms_norm(x, (64,), w, 1e-5, residual=r),
        lambda x, w, r: (functional.rms_norm(x + r, (64,), w, 1e-5), x + r),
        lambda make, n: (make(2, n, 64), make(64), make(2, n, 64)),
    ),
    "layer_norm": Case(
        lambda x, w, b: ours.layer_norm(x, (4, 16), w, b, activation="silu"),
        lambda x, w, b: functional.silu(functional.layer_norm(x, (4, 16), w, b)),
        lambda make, n: (make(n, 4, 16), make(4, 16), make(4, 16)),
    ),
    "softmax_cross_entropy": Case(
        lambda x, t: ours.softmax_cross_entropy(x, t, ignore_index=1, reduction="none").to(x.dtype),
        lambda x, t: functional.cross_entropy(x, t, ignore_index=1, reduction="none"),
        lambda make, n: (make(n, 72, scale=3), make.integers([row * 7 % 72 for row in range(6, n + 6)]).long() // 7),
    ),
    "rope": Case(
        ours.rope, plain_rope, lambda make, n: (heads(make, n, 4), make.constant(n, 32), make.constant(n, 32))
    ),
    "conv2d": Case(
        lambda x, w, b: ours.conv2d(x, w, b, stride=(1, 2), padding=1, activation="silu"),
        lambda x, w, b: functional.silu(functional.conv2d(x, w, b, (1, 2), 1)),
        lambda make, n: (channels_last(make, n, 64, 4, 5), channels_last(make, 32, 64, 3, 3, scale=1 / 24), make(32)),
    ),
    "gated_delta_net": delta_rule_case(ours.gated_delta_net),
    "kimi_delta_attention": delta_rule_case(ours.kimi_delta_attention, 64),
    "mamba2": Case(
        lambda *t: ours.mamba2(*t[:5], D=t[5])[0],
        plain_mamba2,
        # The gradient of A is one sum for each head. Of only a few such sums, all may be small by chance.
        lambda make, n: (
            make(2, n, 8, 32),
            make(2, n, 8),
            make.constant(8).abs().neg().requires_grad_(),
            *(make(2, n, 1, 64) for _ in "BC"),
            make(8),
        ),
    ),
    "causal_conv1d": Case(
        lambda x, w, b: ours.causal_conv1d(x, w, b, "silu"),
        lambda x, w, b: functional.silu(functional.conv1d(functional.pad(x, (3, 0)), w[:, None], b, groups=16)),
        lambda make, n: (make(n, 16, 24), make(16, 4), make(16)),
    ),
}
