"""The short way that an eager call takes must mean what the registered op does."""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import treadle.torch as ours
from treadle.torch import graph_op
from treadle.torch.graph_op import GraphOp

pytestmark = pytest.mark.devices("cpu", "cuda")


def allocate(x: Tensor, y: Tensor, factor: float) -> Tensor:
    return x.new_empty(x.shape)


def allocate_nothing(total: Tensor, x: Tensor) -> None:
    pass


def accumulate(graph, total, x):
    graph.write(graph.add(total, x), total)


scaled_sum = GraphOp("test_sum", allocate, lambda g, x, y, factor: [g.add(x, g.mul(y, g.tensor_scalar(factor)))])
add_to = GraphOp("test_add_to", allocate_nothing, accumulate, mutates=["total"])


def test_a_graph_serves_other_tensors_and_keeps_none(make):
    x, y = make.constant(5), make.constant(5)
    scaled_sum.graphs.clear()
    first = scaled_sum(x, x, 1)
    assert torch.equal(first, x + x) and torch.equal(scaled_sum(x, y, 1), x + y)
    assert len(scaled_sum.graphs) == 1 and torch.equal(scaled_sum(x, y, -1), x - y)
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in (x, first)]
    del x, first
    assert not any(reference() is not None for reference in memory)


def test_tensors_that_are_not_plain_memory_go_to_the_dispatcher(make):
    x = make.constant(3, 4).float()
    assert torch.equal(scaled_sum(x, torch.complex(x, x).conj().imag, 2.0), -x)
    assert scaled_sum(x.to("meta"), x.to("meta"), 1.0).is_meta
    assert torch.equal(torch.vmap(lambda row: scaled_sum(row, row, 1.0))(x), 2 * x)
    with torch.device(x.device):
        assert torch.equal(scaled_sum(x, x, 1.0), 2 * x)


def test_wrong_types_are_refused(make):
    x = make.constant(1)
    with pytest.raises(TypeError, match="'y' is a float"):
        scaled_sum(x, 1.0, 1.0)
    with pytest.raises(RuntimeError, match="factor"):
        scaled_sum(x, x, object())


def test_a_missing_derivative_is_an_error(make):
    x = make(4, 8)
    with pytest.raises(RuntimeError, match="no derivative"):
        scaled_sum(x, x, 1.0).sum().backward()
    (gradient,) = torch.autograd.grad(ours.rms_norm(x, (8,)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no derivative"):
        gradient.sum().backward()


def test_autograd_notices_a_mutation(make):
    total, weight = make.constant(4), make(4)
    expected, product = total + total.flip(0), (total * weight).sum()
    add_to(total, total.flip(0))
    assert torch.equal(total, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_activation_checkpointing(make):
    tensors = make(4, 8), make(16, 8), make(16, 8), make(8, 16)
    results = checkpoint(ours.gated_mlp, *tensors, use_reentrant=False), ours.gated_mlp(*tensors)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), tensors) for result in results))


def test_the_profiler_sees_the_op(make):
    x = make.constant(4)
    with torch.profiler.profile(acc_events=True) as profile:
        scaled_sum(x, x, 1.0)
    assert "treadle::test_sum" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_a_tangent_is_refused_when_compiling_too(make):
    x = make.constant(4)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.compile(lambda x: torch.func.jvp(lambda y: scaled_sum(y, y, 1.0), (x,), (x,)), backend="eager")(x)


@pytest.mark.devices("cuda")
def test_a_first_call_may_be_captured(make):
    x = make.constant(3, 77)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = scaled_sum(x, x, 3.0)
    graph.replay()
    assert torch.equal(total, 4 * x)


def test_threads_on_their_own_streams_share_a_cache_that_overflows(make, monkeypatch):
    monkeypatch.setattr(graph_op, "CACHED_GRAPHS", 2)
    scaled_sum.graphs.clear()

    def is_right(index):
        with torch.cuda.stream(torch.cuda.Stream()) if make.device == "cuda" else contextlib.nullcontext():
            x = make.constant(1 + index % 7, 64)
            return torch.equal(scaled_sum(x, x, 1.0), 2 * x)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(100)))
    assert len(scaled_sum.graphs) == 2
