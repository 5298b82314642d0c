"""What test_every_function.py leaves out: packing, states, decoding, and the original's entry points."""

import pytest
import torch

import treadle
import treadle.torch as ours
from treadle.linear_attention import ops as original

pytestmark = pytest.mark.devices("cpu", "cuda")
NAMES = ["gated_delta_net", "kimi_delta_attention", "mamba2"]


def problem(name, device, *tokens, dtype=torch.float64):
    """The tensors that have tokens, and the others, by name."""
    torch.manual_seed(0)

    def drawn(*shape):
        return torch.randn(shape, dtype=dtype, device=device.name)

    q, k, v, scalars = drawn(*tokens, 1, 4), drawn(*tokens, 1, 4), drawn(*tokens, 2, 3), drawn(*tokens, 2)
    if name == "mamba2":
        of_heads = {"A": -drawn(2).abs(), "D": drawn(2), "dt_bias": drawn(2)}
        return {"x": v, "dt": scalars, "B": k, "C": q, "z": drawn(*v.shape)}, of_heads
    gate = (2, 4) if name == "kimi_delta_attention" else (2,)
    options = dict.fromkeys(["use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "safe_gate"], True)
    of_tokens = {"q": q, "k": k, "v": v, "g": drawn(*tokens, *gate), "beta": scalars}
    return of_tokens, options | {"a_log": drawn(2), "dt_bias": drawn(*gate)}


@pytest.mark.parametrize("name", NAMES)
def test_gradients_of_packed_sequences_match_finite_differences(name, device):
    of_tokens, others = problem(name, device, 6)
    given = of_tokens | others | {"initial_state": torch.randn(3, 2, 3, 4, dtype=torch.float64, device=device.name)}
    leaves = {key: value.requires_grad_() for key, value in given.items() if torch.is_tensor(value)}
    given |= {"cu_seqlens": torch.tensor([0, 2, 2, 6], device=device.name), "output_final_state": True}

    def function(*tensors):
        return getattr(ours, name)(**(given | dict(zip(leaves, tensors, strict=True))))

    assert torch.autograd.gradcheck(function, tuple(leaves.values()))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_decoding_in_a_pool_continues_a_prefill(name, is_compiled, device):
    function = getattr(ours, name)
    of_tokens, others = problem(name, device, 2, 7)
    expected, final_state = function(**of_tokens, **others, output_final_state=True)
    pool = final_state.new_zeros(4, *final_state.shape[1:])
    places = torch.tensor([3, 1], dtype=torch.int32, device=device.name)

    def step(part):
        return function(**part, **others, initial_state=pool, state_indices=places)[0]

    torch.compiler.reset()
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if is_compiled else step
    parts = [slice(0, 5), slice(5, 6), slice(6, 7)]
    found = [step({key: value[:, part] for key, value in of_tokens.items()}) for part in parts]
    torch.testing.assert_close(torch.cat(found, 1), expected)
    torch.testing.assert_close(pool[places], final_state)
    assert not pool[::2].any()


def test_a_batch_of_one_may_hold_packed_sequences(device):
    of_tokens, others = problem("gated_delta_net", device, 2, 5)
    packed = {key: value.flatten(0, 1)[None] for key, value in of_tokens.items()}
    found, _ = ours.gated_delta_net(**packed, **others, cu_seqlens=torch.tensor([0, 5, 10], device=device.name))
    torch.testing.assert_close(found.view(2, 5, 2, 3), ours.gated_delta_net(**of_tokens, **others)[0])


def test_an_update_in_place_refuses_to_be_trained(device):
    of_tokens, others = problem("gated_delta_net", device, 2, 1)
    with pytest.raises(ValueError, match="need an initial_state"):
        ours.gated_delta_net(**of_tokens, **others, overwrite_initial_state=True)
    others["initial_state"] = of_tokens["v"].requires_grad_().new_zeros(2, 2, 3, 4)
    with pytest.raises(RuntimeError, match="no_grad"):
        ours.gated_delta_net(**of_tokens, **others, overwrite_initial_state=True)


def test_the_original_takes_its_gate_by_position_and_gives_an_empty_state(device):
    of_tokens, others = problem("kimi_delta_attention", device, 6, dtype=torch.float32)
    arguments = *of_tokens.values(), torch.tensor([0, 6], device=device.name)
    flags = None, None, False, True, False, True, True
    output, state = original.kimi_delta_attention(*arguments, *flags, -2.0, others["a_log"], others["dt_bias"])
    assert state.shape == (0,)
    assert torch.equal(output, ours.kimi_delta_attention(*arguments, **others, gate_lower_bound=-2)[0])
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match="checkpoint_every_n_tokens"):
        original.kimi_delta_attention(*arguments, checkpoint_every_n_tokens=64)


@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba2"])
@pytest.mark.parametrize("workload", ["", "_backward", "_decode"])
def test_the_benchmark_agrees_with_its_reference(kind, workload, device):
    from treadle.bench.runner import verdict
    from treadle.bench.workloads import linear_attention

    tokens = {} if workload == "_decode" else {"tokens": 70}
    case = getattr(linear_attention, f"linear_attention{workload}")(kind, batch=2, heads=2, key_heads=1, **tokens)
    assert "failure" not in verdict(case, list(case.providers["treadle"]()()), list(case.reference()))
