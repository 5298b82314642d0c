"""What every function of treadle.torch promises."""

import gc
import itertools
import weakref

import pytest
import torch
import torch_sparse_cases  # noqa: F401  # Adds its cases.
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch_cases import CASES, Maker, as_tuple, assert_close, assert_matches, results_and_gradients

from treadle.torch.graph_op import GraphOp

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.parametrize("name", CASES)]


def check(name, tensors, **options):
    case = CASES[name]
    assert_matches(case.function, case.reference, *tensors, tolerance=case.tolerance, **options)


def test_it_matches_plain_pytorch(name, make):
    check(name, CASES[name].inputs(make, 37))


@pytest.mark.slow
@pytest.mark.devices("emulated")
def test_its_gpu_kernels_match_plain_pytorch(name, make):
    check(name, CASES[name].inputs(make, 37))


def test_it_takes_no_tokens(name, make):
    check(name, CASES[name].inputs(make, 0))


def test_it_takes_any_strides_and_expanded_gradients(name, make):
    def scrambled(tensor):
        room = tensor.new_zeros([2 * extent + 1 for extent in reversed(tensor.shape)])
        view = room[(slice(1, None, 2),) * tensor.dim()].permute(*reversed(range(tensor.dim())))
        return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    tensors = [scrambled(tensor) for tensor in CASES[name].inputs(make, 9)]
    results = as_tuple(CASES[name].function(*tensors))
    check(name, tensors, upstream=[torch.ones_like(result.flatten()[0]).expand_as(result) for result in results])


def test_each_gradient_may_be_asked_for_alone(name, make):
    tensors = CASES[name].inputs(make, 9)
    for leaf in (tensor for tensor in tensors if tensor.requires_grad):
        check(name, [tensor if tensor is leaf else tensor.detach() for tensor in tensors])


def test_it_gives_the_same_without_autograd(name, make):
    tensors = CASES[name].inputs(make, 9)
    with torch.inference_mode():
        inferred = as_tuple(CASES[name].function(*tensors))
    assert_close(inferred, as_tuple(CASES[name].function(*tensors)), 1e-2 if make.dtype == torch.bfloat16 else 0)


def test_it_repeats_itself_under_autocast_in_deterministic_mode(name, device):
    case = CASES[name]
    tensors = case.inputs(Maker(device.name, torch.float32), 150)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(device.name, torch.bfloat16):
            first, upstream = results_and_gradients(case.function, tensors)
            second, _ = results_and_gradients(case.function, tensors, upstream)
    finally:
        torch.use_deterministic_algorithms(False)
    # Or they add fp32.
    keeps_type = name in (
        "linear",
        "gated_mlp",
        "rms_norm",
        "layer_norm",
        "rope",
        "causal_conv1d",
        "softmax_cross_entropy",
    )
    assert first[0].dtype == (torch.float32 if keeps_type else torch.bfloat16)
    assert all(map(torch.equal, first, second))
    assert_close(first, results_and_gradients(case.function, tensors, upstream)[0], case.tolerance or 3e-2)


def first_result_of(name, tensors):
    """As a function of the first tensor alone."""
    return lambda x: as_tuple(CASES[name].function(x, *(tensor.detach() for tensor in tensors[1:])))[0]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_gives_the_gradients_of_autograd(name, make):
    tensors = CASES[name].inputs(make, 9)
    function, x = first_result_of(name, tensors), tensors[0]
    if not x.requires_grad:
        pytest.skip("it has no gradient")
    batch = torch.stack([x, x.flip(-1)]).detach().requires_grad_()

    def loss(x):
        return function(x).float().square().sum()

    expected = torch.autograd.grad(sum(map(loss, batch)), batch)
    assert_close([torch.vmap(torch.func.grad(loss))(batch.detach())], expected, 1e-2 if x.is_cuda else 1e-6)
    assert_close(torch.autograd.grad(torch.vmap(loss)(batch).sum(), batch), expected, 1e-2 if x.is_cuda else 1e-6)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_a_tangent_is_refused_and_not_dropped(name, make):
    tensors = CASES[name].inputs(make, 9)
    function, x = first_result_of(name, tensors), tensors[0].detach()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(function, (x,), (x,))
    with forward_ad.dual_level():
        assert function(x).isfinite().any()
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            function(forward_ad.make_dual(x, x))


def test_a_first_call_keeps_no_tensor(name, make):
    """Nor until a garbage collection, which torch.compile's CUDA graphs would take for a leak."""
    gc.disable()
    try:
        tensors = CASES[name].inputs(make, 11)
        with torch.autograd.set_multithreading_enabled(False):  # A GPU's thread lets go of its results a little later.
            tensors = [*tensors, *itertools.chain(*results_and_gradients(CASES[name].function, tensors))]
        memories = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        del tensors
        assert all(memory() is None for memory in memories)
    finally:
        gc.enable()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op in GraphOp.registered:
            self.found.append((op, arguments))
        return op(*arguments, **keywords or {})


def test_opcheck(name, make):
    with Calls() as calls:
        results_and_gradients(CASES[name].function, CASES[name].inputs(make, 9))
    forward, *backward = calls.found
    torch.library.opcheck(*forward)
    for op, arguments in backward:
        detached = tuple(each.detach() if torch.is_tensor(each) else each for each in arguments)
        torch.library.opcheck(op, detached, test_utils=["test_schema", "test_faketensor"])


def test_one_compiled_graph_serves_every_length(name, make):
    function = CASES[name].function
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(19, "default"), (33, "fail_on_recompile")]:
        tensors = CASES[name].inputs(make, tokens)
        with torch.compiler.set_stance(stance):
            found, upstream = results_and_gradients(compiled, tensors)
        assert_close(found, results_and_gradients(function, tensors, upstream)[0], 1e-2 if found[0].is_cuda else 0)


@pytest.mark.slow
def test_it_runs_under_inductor(name, make):
    function, tensors = CASES[name].function, CASES[name].inputs(make, 19)
    torch.compiler.reset()
    found, upstream = results_and_gradients(torch.compile(function, fullgraph=True, dynamic=True), tensors)
    assert_close(found, results_and_gradients(function, tensors, upstream)[0], 1e-2 if found[0].is_cuda else 1e-6)


@pytest.mark.devices("cuda")
def test_both_passes_replay_from_a_cuda_graph_on_new_data(name, make):
    function, tensors = CASES[name].function, CASES[name].inputs(make, 150)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        upstream = results_and_gradients(function, tensors)[1]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        found, _ = results_and_gradients(function, tensors, upstream)
    tensors[0].detach().normal_()
    graph.replay()
    assert_close(found, results_and_gradients(function, tensors, upstream)[0], 1e-2)
