"""The options of the functions other than attention, against plain PyTorch in float64."""

import contextlib
import math

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    Maker,
    assert_close,
    assert_matches,
    plain_experts,
    plain_grouped,
    plain_rope,
    results_and_gradients,
)

import treadle
import treadle.torch as ours

pytestmark = pytest.mark.devices("cpu", "cuda")

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation(make, name):
    tensors = make(64), make(24, 64, scale=1 / 8)
    assert_matches(lambda *t: ours.linear(*t, activation=name), lambda x, w: ACTIVATIONS[name](w @ x), *tensors)


def test_float64_is_computed_in_float64(device):
    make = Maker(device.name, torch.float64)
    assert torch.autograd.gradcheck(ours.gated_mlp, (make(2, 3), make(4, 3), make(4, 3), make(2, 4)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scales", [(), (48,), (48, 1)])
def test_a_weight_that_is_in_fp8_already(make, scales, dtype):
    weight, scale = make.constant(48, 64).to(dtype), make.constant(*scales).float().exp()
    assert_matches(
        lambda x: ours.fp8_linear(x, weight, weight_scale=scale),
        lambda x: x @ (weight.double() * scale.view(-1, 1)).T,
        make(32, 64),
        tolerance=2**-4,
    )


def test_fp8_scales_each_row_on_its_own_and_zeros_stay_zeros(make):
    x, weight = make.constant(3, 64) * torch.tensor([[0], [1e-20], [1e20]]).to(make.constant()), make.constant(48, 64)
    assert_close(ours.fp8_linear(x, weight), x.double() @ weight.double().T, 2**-4)


@pytest.mark.parametrize("sizes", [[40, 24, 56], [120], [0, 0]])
def test_rows_in_no_group_are_not_read_and_give_zeros(make, sizes):
    a, b, ends = make(256, 128), make(len(sizes), 128, 128), make.integers(sizes).cumsum(0)
    upstream = make.constant(256, 128)
    a.detach()[sum(sizes) :] = upstream[sum(sizes) :] = math.nan
    assert_matches(
        lambda *t: ours.grouped_mm(*t, offs=ends), lambda *t: plain_grouped(*t, ends), a, b, upstream=[upstream]
    )


@pytest.mark.parametrize("top", [1, 3])
def test_a_router_may_choose_one_expert_or_all(make, top):
    def reference(x, w_router, w_up, w_down):
        scores, ids = (x @ w_router.T).topk(top)
        return plain_experts(x, w_up, w_down, ids, scores.softmax(1))

    tensors = make(9, 64), make(3, 64, scale=1 / 8), make(3, 32, 64, scale=1 / 8), make(3, 64, 16, scale=1 / 4)
    assert_matches(lambda *t: ours.routed_moe_mlp(*t, top), reference, *tensors)


def test_the_other_forms_of_grouped_mm(make):
    ends = make.integers([5, 5, 16])

    def along_the_sum(a, b):
        return torch.stack([a[:, start:end] @ b[start:end] for start, end in ((0, 5), (5, 5), (5, 16))])

    def grouped(a, b):
        return ours.grouped_mm(a, b, offs=ends)

    assert_matches(grouped, along_the_sum, make(8, 20), make(20, 24))
    assert_matches(grouped, lambda a, b: plain_grouped(b.T, a.mT, ends).T, make(3, 8, 16), make(16, 20))
    assert_matches(ours.grouped_mm, torch.bmm, make(3, 8, 16), make(3, 16, 24))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("shape, normalized", [((5, 33), (33,)), ((4, 6), (4, 6))])
def test_a_norm_needs_no_weight(make, name, shape, normalized):
    function, reference = getattr(ours, name), getattr(functional, name)
    assert_matches(
        lambda x: function(x, normalized, eps=0.1), lambda x: reference(x, normalized, eps=0.1), make(*shape)
    )


def test_the_residual_stream_keeps_its_wider_type_and_may_be_used_alone(device):
    narrow, wide = Maker(device.name, torch.bfloat16), Maker(device.name, torch.float32)
    x, weight, stream = narrow(7, 64), wide(64), wide(7, 64, scale=3)
    normed, total = ours.rms_norm(x, (64,), weight, residual=stream)
    assert normed.dtype == torch.bfloat16 and torch.equal(total, x + stream)
    assert_matches(
        lambda x, w, r: ours.rms_norm(x, (64,), w, residual=r),
        lambda x, w, r: (functional.rms_norm(x + r, (64,), w), x + r),
        *(x, weight, stream),
    )
    assert all(gradient.eq(1).all() for gradient in torch.autograd.grad(total.sum(), (x, stream)))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("classes", [7, 50257])
def test_the_loss_leaves_out_ignored_targets_whatever_their_logits(make, classes, reduction):
    logits, targets = make(2, 3, classes, scale=4), make.integers([[0, -100, 5], [classes - 1, 2, 2]])
    logits.detach()[:, :, 1] = -math.inf
    exact = logits.detach().double().requires_grad_()
    logits.detach()[0, 1] = math.nan
    found, upstream = results_and_gradients(
        lambda x: ours.softmax_cross_entropy(x, targets, reduction=reduction), [logits]
    )
    expected, _ = results_and_gradients(
        lambda x: functional.cross_entropy(x.mT, targets.long(), reduction=reduction), [exact], upstream
    )
    assert_close(found[:1], expected[:1], 1e-5)
    assert_close(found[1:], expected[1:], 1e-2)


@pytest.mark.parametrize("offset", [1e6, torch.finfo().min])
def test_the_gradient_of_the_loss_is_accurate_for_large_logits(device, offset):
    logits = (Maker(device.name, torch.float32).constant(4, 7) + offset).requires_grad_()
    targets, exact = torch.arange(4, device=device.name), logits.detach().double()
    ours.softmax_cross_entropy(logits, targets, reduction="sum").backward()
    assert_close([logits.grad], [exact.softmax(1) - functional.one_hot(targets, 7)], 1e-5)


@pytest.mark.parametrize("watches_forward", [False, True])
def test_a_checkpoint_may_be_profiled_in_one_pass_only(make, watches_forward):
    x, weight = make(6, 8), make(4, 8)
    watchers = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]), contextlib.nullcontext()
    with watchers[not watches_forward]:
        loss = checkpoint(ours.linear, x, weight, use_reentrant=False).sum()
    with watchers[watches_forward]:
        loss.backward()
    assert_close([x.grad], [weight.double().sum(0).expand(6, 8)], 1e-2)


def test_a_target_that_names_no_class_gives_nan(make):
    losses = ours.softmax_cross_entropy(
        make(4, 8), torch.tensor([-1, 8, 2**32, 7], device=make.device), reduction="none"
    )
    assert losses.isnan().tolist() == [True, True, True, False]


def test_under_autocast_a_weights_gradient_is_not_rounded(device):
    make = Maker(device.name, torch.float32)
    x, weight, upstream = make.constant(40, 64).bfloat16(), make(24, 64), make.constant(40, 24).bfloat16()
    with torch.autocast(device.name, torch.bfloat16):
        (y, gradient), _ = results_and_gradients(ours.linear, [x, weight], [upstream])
    assert torch.equal(y, ours.linear(x, weight.bfloat16()))
    assert_close([gradient], [upstream.double().T @ x.double()], 1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_on_some_of_the_channels(make, interleaved):
    cos, sin = make.constant(2, 1, 9, 8), make.constant(2, 1, 9, 8)
    order = torch.arange(16).view(8, 2).T.flatten() if interleaved else torch.arange(16)

    def reference(x):
        return torch.cat([plain_rope(x[..., order], cos.double(), sin.double())[..., order.argsort()], x[..., 16:]], -1)

    assert_matches(lambda x: ours.rope(x, cos, sin, interleaved=interleaved), reference, make(2, 3, 9, 24))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "name, shape, window, options",
    [
        ("conv2d", (2, 4, 9, 8), (6, 2, 3, 2), {"padding": "same", "dilation": (2, 1), "groups": 2}),
        ("conv2d", (4, 9, 8), (6, 4, 3, 3), {"stride": 2, "padding": "valid"}),
        ("conv1d", (2, 4, 9), (4, 1, 3), {"stride": (3,), "padding": 2, "groups": 4}),
        ("conv3d", (1, 2, 4, 5, 6), (3, 2, 2, 3, 1), {"padding": (0, 1, 2)}),
    ],
)
def test_convolutions_mean_what_pytorchs_do(make, name, shape, window, options):
    function, reference = getattr(ours, name), getattr(functional, name)
    x, weight = make(*shape), make(*window)
    residual = make(*reference(x, weight, **options).shape)
    assert_matches(
        lambda x, w, r: function(x, w, residual=r, **options),
        lambda x, w, r: reference(x, w, **options) + r,
        x,
        weight,
        residual,
    )


def test_a_convolution_keeps_channels_last(make):
    x, weight = make(2, 8, 5, 5).contiguous(memory_format=torch.channels_last), make(4, 8, 3, 3)
    (y, d_x, d_weight), _ = results_and_gradients(ours.conv2d, [x, weight])
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in (y, d_x)) and d_weight.is_contiguous()


def test_the_originals_functions(make):
    ops, x, weight, bias = treadle.experimental.ops, make(3, 5, 16), make(16), make(16)
    assert_matches(ops.rms_norm, lambda x, w, b: functional.rms_norm(x, (16,), w, 1e-5) + b, x, weight, bias)
    assert ops.layer_norm is ours.layer_norm and treadle.ops.causal_conv1d is ours.causal_conv1d

    token, weight = make(1, 4, 16), make(2, 16, 8)
    offsets, index = make.integers([0, 2]), make.integers([3, 0, 1, 1, 2])
    result = ops.moe_grouped_matmul(token, weight, offsets.view(2, 1, 1), index.view(1, 5, 1), mode="gather")
    expected = token[0, index, None].double() @ weight[[0, 0, 1, 1, 1]].double()
    torch.testing.assert_close(result[0], expected[:, 0].to(result))


def test_the_originals_causal_conv1d_on_addresses(make):
    def plain(x, weight, bias):
        return functional.silu(functional.conv1d(functional.pad(x, (3, 0)), weight[:, None], bias, groups=6))

    inputs, d_y = [make(2, 6, 33), make(6, 4), make(6)], make.constant(2, 6, 33)
    y, d_x = torch.empty_like(d_y), torch.empty_like(d_y)
    d_weight, d_bias = (torch.zeros_like(each, dtype=torch.float32) for each in inputs[1:])
    given, sizes, type_ = [each.data_ptr() for each in inputs], (2, 6, 33, 4), 0 if make.dtype == torch.float32 else 9
    treadle.causal_conv1d_forward(0, *given, y.data_ptr(), *sizes, type_, 1)
    treadle.causal_conv1d_backward(
        0, *given, *(t.data_ptr() for t in (d_y, d_x, d_weight, d_bias)), *sizes, type_, 0, 1
    )
    expected, _ = results_and_gradients(plain, [each.detach().double().requires_grad_() for each in inputs], [d_y])
    assert_close([y, d_x, d_weight, d_bias], expected, 1e-5 if type_ == 0 else 2e-2)
    with pytest.raises(ValueError, match="a data type is 1"):
        treadle.causal_conv1d_forward(0, *given, y.data_ptr(), *sizes, 1, 1)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m: ours.linear(m(2, 8), m(4, 7)), r"input has the shape \(2, 8\), but must have \(2, 7\)"),
        (lambda m: ours.linear(m(2, 8).long(), m(4, 8).long()), "must be of a floating-point type"),
        (lambda m: ours.linear(m(2, 8), m(4, 8), m(1)), "bias has the shape"),
        (lambda m: ours.linear(m(2, 8), m(4, 8), residual=m(1, 4)), "residual has the shape"),
        (lambda m: ours.linear(m(2, 8), m(4, 8), activation="swish"), "must be one of relu"),
        (lambda m: ours.fp8_linear(m(2, 8), m(4, 8).to(torch.float8_e4m3fn)), "needs a weight_scale"),
        (lambda m: ours.gated_mlp(m(2, 8), m(4, 8), m(5, 8), m(8, 4)), "w_up has the shape"),
        (lambda m: ours.routed_moe_mlp(m(2, 8), m(3, 8), m(3, 4, 8), m(3, 8, 2), 4), "top is 4"),
        (lambda m: ours.softmax_cross_entropy(m(2, 8), m(2)), "must be int32 or int64"),
        (lambda m: ours.rms_norm(m(2, 8), (4,)), "input has the shape"),
        (lambda m: ours.rope(m(2, 8), m.constant(2, 8), m.constant(2, 8)), "one value for each pair"),
        (lambda m: ours.rope(m(2, 8), m(2, 4), m(2, 4)), "no gradient for cos"),
        (lambda m: ours.conv2d(m(1, 4, 2, 2), m(4, 4, 3, 3)), "does not fit"),
        (lambda m: ours.conv2d(m(1, 4, 5, 5), m(4, 2, 3, 3)), "input has the shape"),
        (lambda m: ours.grouped_mm(m(4, 8), m(2, 8, 8)), "vector of offsets"),
        (lambda m: ours.scaled_dot_product_attention(m(1, 4, 2, 8), m(1, 2, 2, 8), m(1, 2, 2, 8)), "enable_gqa"),
    ],
)
def test_bad_arguments_are_named(make, call, message):
    with pytest.raises(ValueError, match=message):
        call(make)
