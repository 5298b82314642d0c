"""Layouts, repeatability, reuse of plans, devices and CUDA graphs: where attention libraries have failed."""

import contextlib
import functools
import itertools
import random

import pytest
import torch
from torch.nn import functional
from torch_cases import Maker, assert_close, assert_matches, plain_attention, results_and_gradients
from torch_emulation import OnEmulator

import treadle
from treadle.torch import attention_op, flex_attention, linear, varlen_attention
from treadle.torch import scaled_dot_product_attention as attention

pytestmark = pytest.mark.devices("cpu", "cuda")
reference = functional.scaled_dot_product_attention


@pytest.mark.devices("cpu", "emulated", "cuda")
@pytest.mark.parametrize("layout", ["tokens_first", "half_of_a_longer_tensor", "constant_gradient"])
def test_the_output_and_its_gradient_each_have_their_own_strides(make, layout):
    shape = (2, 8 if make.device != "cpu" else 2, 128, 64)
    tensors, gradient = [make(*shape) for _ in range(3)], make.constant(*shape)

    def restride(saved):
        if saved.shape != shape or any(saved.data_ptr() == each.data_ptr() for each in tensors):
            return saved
        if layout == "tokens_first":
            return saved.transpose(1, 2).contiguous().transpose(1, 2)
        return torch.cat([saved, saved], 2)[:, :, :128] if layout == "half_of_a_longer_tensor" else saved

    def function(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(restride, lambda saved: saved):
            return attention(*tensors)

    upstream = make.constant().expand(shape) if layout == "constant_gradient" else gradient
    assert_matches(function, reference, *tensors, upstream=[upstream])


@pytest.mark.devices("cpu", "emulated", "cuda")
def test_a_view_that_is_not_aligned_after_one_that_is(make):
    shape = torch.Size((6 if make.device != "cpu" else 1, 4, 64, 64))
    memory = make.constant(3, shape.numel() + 8)
    for start in range(4):
        tensors = [row[start : start + shape.numel()].view(shape).requires_grad_() for row in memory]
        assert_matches(attention, reference, *tensors)


@pytest.mark.devices("cpu", "emulated", "cuda")
def test_inputs_and_masks_that_are_expanded(make):
    tensors = [make.constant(64, 64).expand(3, 2, 64, 64).requires_grad_() for _ in range(3)]
    found, _ = results_and_gradients(attention, tensors)
    assert all(0 not in result.stride() for result in found)
    mask = torch.rand(3, 1, 1, 64, device=make.device) < 0.7
    for given in (None, mask):
        assert_matches(*(functools.partial(f, attn_mask=given) for f in (attention, reference)), *tensors)


@pytest.mark.devices("cpu", "emulated", "cuda")
def test_statistics_have_their_own_strides(make):
    def heads_last(saved):
        return saved.transpose(1, 2).contiguous().transpose(1, 2) if saved.shape == (2, 4, 96) else saved

    def function(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(heads_last, lambda saved: saved):
            return attention(*tensors)

    assert_matches(function, reference, *(make(2, 4, 96, 64) for _ in range(3)))


@pytest.mark.slow
def test_one_query_on_very_many_keys_has_gradients(make):
    heads = 2 if make.device == "cpu" else 16
    assert_matches(attention, reference, make(1, heads, 1, 64), *(make(1, heads, 65536, 64) for _ in range(2)))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def packed_results(tensors, gradient, lengths):
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=gradient.device)
    tensors = [tensor[: sum(lengths)] for tensor in tensors]
    output = varlen_attention(*tensors, starts, starts, max(lengths), max(lengths))
    return output, *torch.autograd.grad(output, tensors, gradient[: sum(lengths)])


@pytest.mark.devices("cuda")
def test_deterministic_runs_of_a_long_sequence_agree_to_the_bit(make, deterministic):
    lengths = [32768, 100, 7]
    *tensors, gradient = (make(sum(lengths), 8, 128) for _ in range(4))
    first = packed_results(tensors, gradient, lengths)
    for _ in range(19):
        assert all(map(torch.equal, packed_results(tensors, gradient, lengths), first))


@pytest.mark.devices("cpu", "emulated", "cuda")
def test_a_deterministic_sequence_has_the_same_bits_among_others(make, deterministic):
    for lengths in [[197, 600]] + [[4096] + [8] * 63] * (make.device != "cpu"):
        *tensors, gradient = (make(sum(lengths), 2, 64) for _ in range(4))
        alone, together = (packed_results(tensors, gradient, some) for some in (lengths[:1], lengths))
        assert all(torch.equal(a, b[: lengths[0]]) for a, b in zip(alone, together, strict=True))


def test_a_plan_is_not_reused_for_other_strides_or_types(make):
    q, both = make(2, 8, 64, 128), make.constant(2, 8, 128, 2, 128)
    interleaved = [tensor.requires_grad_() for tensor in both.unbind(3)]
    contiguous = [tensor.detach().contiguous().requires_grad_() for tensor in interleaved]
    attention_op.forward.graphs.clear()
    for tensors in (
        [q, *contiguous],
        [q, *interleaved],
        [t.detach().half().requires_grad_() for t in (q, *contiguous)],
    ):
        assert_matches(attention, reference, *tensors)
    assert len(attention_op.forward.graphs) == 3


def test_two_anonymous_score_functions_on_one_shape(make):
    tensors = [make(1, 2, 64, 64) for _ in range(3)]
    for function in (lambda s, *_: s * 2, lambda s, *_: s * 0.5, lambda s, *_: s / 2):
        assert_matches(
            functools.partial(flex_attention, score_mod=function),
            lambda *t, modify=function: plain_attention(*t, modify)[0],
            *tensors,
        )


@contextlib.contextmanager
def at_most_kernels(device, count):
    """On the emulator the graphs are only built."""

    def loaded():
        return treadle.cache_info()["compiled"] + treadle.cache_info()["read_from_disk"]

    before = loaded()
    with OnEmulator(device.handle, only_builds=True) if device.name == "emulated" else contextlib.nullcontext():
        yield functools.partial(torch.empty, dtype=torch.bfloat16, device="cuda" if device.name == "cuda" else "cpu")
    assert loaded() - before <= count


@pytest.mark.devices("emulated", "cuda")
def test_decoding_needs_a_handful_of_kernels(device, slow):
    with at_most_kernels(device, 5) as empty:
        cache, query = empty(64, 1, 4096, 128), empty(64, 4, 1, 128)
        for keys, batch in zip(range(1, 4097, 1 if slow else 39), itertools.cycle(range(1, 65, 7))):
            attention(query[:batch], *[cache[:batch, :, :keys]] * 2, enable_gqa=True)


@pytest.mark.devices("emulated", "cuda")
def test_training_on_padded_batches_needs_a_handful_of_kernels(device):
    choose = random.Random(0).randrange
    with at_most_kernels(device, 7) as empty:
        for batch, length in ((choose(1, 9), choose(16, 1024)) for _ in range(60)):
            x = empty(batch, length, 4, 64).transpose(1, 2).requires_grad_()
            lengths = torch.full((batch,), length - 3, dtype=torch.int32, device=x.device)
            output = attention(x, x, x, is_causal=True, seq_len_q=lengths, seq_len_kv=lengths)
            output.backward(torch.empty_like(output))


@pytest.mark.devices("cuda")
def test_mixed_devices_are_refused(make):
    q = make(1, 2, 16, 64)
    with pytest.raises(RuntimeError, match="'key' is on cpu, but 'query' is on cuda"):
        attention(q, q.cpu(), q)


@pytest.mark.devices("cuda")
@pytest.mark.usefixtures("device")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    for name in ("cuda:0", "cuda:1"):
        make = Maker(name, torch.bfloat16)
        assert_matches(attention, reference, *(make(1, 32, 128, 128) for _ in range(3)))
        assert torch.cuda.current_device() == 0


@pytest.mark.devices("cuda")
def test_a_captured_call_keeps_its_own_workspace(make):
    x, weight = make.constant(16, 1001), make.constant(64, 1001)  # Rows that are not aligned are copied to a workspace.
    expected = linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = linear(x, weight)
    linear(make.constant(4096, 1001), make.constant(4096, 1001))
    bystanders = [torch.ones(1 << size, device="cuda") for size in range(10, 24)]
    graph.replay()
    assert torch.equal(found, expected) and all(tensor.eq(1).all() for tensor in bystanders)


@pytest.mark.devices("cuda")
def test_each_replay_draws_its_own_dropout_and_backward_uses_it(make):
    """With V = I the output is the kept probabilities P, and dV must be P^T dO."""
    q, k, gradient = make.constant(2, 4, 128, 64), make.constant(2, 4, 128, 64), make.constant(2, 4, 128, 128)
    v, patterns = torch.eye(128).to(q).repeat(2, 4, 1, 1).requires_grad_(), []

    def step():
        return results_and_gradients(functools.partial(attention, dropout_p=0.5), [q, k, v], [gradient])[0]

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        kept, d_v = step()
    for _ in range(2):
        graph.replay()
        assert_close([d_v], [kept.double().mT @ gradient.double()], 2e-2)
        patterns.append(kept != 0)
    assert not torch.equal(*patterns)
