"""Sizes that overflow 32-bit offsets or a grid's y and z axes, and strides of 0."""

import numpy as np
import pytest
from attention_graphs import check_backward, check_forward, compare
from attention_problem import BF16, FP16, FP32, Data, Problem, reference

import treadle
from treadle import data_type

both_passes = pytest.mark.parametrize("check", [check_forward, check_backward])


def backward_graph(g, q, k, v):
    rows = g.tensor([*q.get_dim()[:3], 1], data_type=data_type.FLOAT)
    for gradient in g.sdpa_backward(q, k, v, g.tensor_like(q), g.tensor_like(q), rows):
        gradient.set_output(True)
    g.create_execution_plans()


def test_sums_padded_past_32_bits_stay_on_tensor_cores():
    g = treadle.pygraph("graph", data_type.BFLOAT16, data_type.FLOAT, data_type.FLOAT, sm_version=90)
    backward_graph(g, *(g.tensor([16600, 16, 1, 128]) for _ in "qkv"))
    assert "hopper" in g.get_plan_name_at_index(0)
    assert g.get_workspace_size_plan_at_index(0) > 4 * 2**31


@pytest.mark.devices("cuda")
def test_sums_padded_past_32_bits(device):
    check_backward(device, Problem(1, 2, batch=16600, heads=16, size=128))


@pytest.mark.devices("cuda")
def test_keys_stored_sequence_first_past_32_bits(device):
    """On the GPU throughout, as the tensors are too large to lay out on the host. The last sequence is checked."""
    torch = pytest.importorskip("torch")
    from treadle.torch import scaled_dot_product_attention

    q, d_o = torch.randn(2, 704, 1, 256, 128, dtype=torch.bfloat16, device="cuda")
    k, v = (torch.randn(24000, 704, 1, 128, dtype=torch.bfloat16, device="cuda").permute(1, 2, 0, 3) for _ in "kv")
    leaves = [tensor.requires_grad_() for tensor in (q.clone(), k, v)]
    o = scaled_dot_product_attention(*leaves)
    found = dict(zip(("o", "d_q", "d_k", "d_v"), (o, *torch.autograd.grad(o, leaves, d_o)), strict=True))

    def last(tensor):
        return tensor[-1:].detach().float().cpu().numpy().astype(BF16)

    problem = Problem(256, 24000, batch=1, heads=1, size=128)
    data = Data(problem, np.random.default_rng(0))
    data.q, data.k, data.v, data.d_o, data.o = map(last, (q, k, v, d_o, o))
    compare(problem, data, {name: last(tensor) for name, tensor in found.items()}, backward=True)


@pytest.mark.devices("cpu", "cuda")
@both_passes
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), pytest.param(1, 65536, marks=pytest.mark.slow)])
def test_more_sequences_than_a_grid_has_rows(device, check, batch, heads):
    check(device, Problem(1, 2, batch=batch, heads=heads, size=8, dtype=FP16))


def test_inputs_that_all_sequences_share(device, rng):
    problem = Problem(64, 64, batch=8, bias="bk")
    data = Data(problem, rng)
    data.q, data.k, data.v = (np.broadcast_to(array[:1, :1], array.shape) for array in (data.q, data.k, data.v))
    is_kept = rng.random(data.bias.shape) < 0.7
    data.bias = np.where(is_kept, 0, -np.inf).astype(BF16)
    data.o, data.stats = (
        reference(problem, data)[name].astype(dtype) for name, dtype in (("o", BF16), ("stats", FP32))
    )

    for is_backward in (False, True):
        g = device.graph()
        inputs = [g.input(array) for array in (data.q, data.k, data.v)]
        assert inputs[0].get_stride() == [0, 0, 64, 1]
        options = {"attn_scale": problem.scale, "mask_mod": lambda *_, g=g: g.input(is_kept)}
        if is_backward:
            saved = (g.input(array) for array in (data.o, data.d_o, data.stats))
            names, outputs = ("d_q", "d_k", "d_v"), g.sdpa_backward(*inputs, *saved, **options)
        else:
            names, outputs = ("o", "stats"), g.sdpa(*inputs, generate_stats=True, **options)
        types = (FP32 if name == "stats" else BF16 for name in names)
        results = g.run(*map(g.output, outputs, types), engine="hopper")
        compare(problem, data, dict(zip(names, results, strict=True)), is_backward)
