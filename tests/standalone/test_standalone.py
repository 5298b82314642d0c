"""The original's stand-alone kernels, against plain PyTorch in float64."""

import itertools
import subprocess
import sys

import pytest

import treadle

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("on_device")
silu = torch.nn.functional.silu

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
SIZES, SPARE_ROWS, K, N = [256, 0, 128], 128, 96, 128
ENDS = list(itertools.accumulate(SIZES))
ROWS = ENDS[-1] + SPARE_ROWS
GROUPS = [slice(end - size, end) for end, size in zip(ENDS, SIZES, strict=True)]


@pytest.fixture
def on_device(device, slow, monkeypatch):
    torch.manual_seed(0)
    treadle.api_base._build.cache_clear()
    if device.name == "emulated":
        if not slow:
            pytest.skip("compiles many kernels")
        monkeypatch.setattr(treadle._arrays, "shared_handle", lambda _: device.handle)
        monkeypatch.setattr(treadle.pygraph, "execute", execute_on_copies)
    with torch.device("cuda" if device.name == "cuda" else "cpu"):
        yield


def execute_on_copies(graph, pack, workspace, handle):
    """PyTorch cannot hold the emulated device's memory."""
    if any(tensor.dtype == torch.int64 for tensor in pack.values()):
        pytest.skip("its pointers are to host memory")
    copies = {}

    def address_of(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            image, memory = (
                torch.empty(0, dtype=torch.uint8).set_(storage),
                treadle.DeviceMemory(handle, storage.nbytes()),
            )
            memory.write(image.numpy())
            copies[storage.data_ptr()] = memory, image
        return copies[storage.data_ptr()][0].address + tensor.data_ptr() - storage.data_ptr()

    addresses = {uid: address_of(tensor) for uid, tensor in pack.items()}
    treadle._compiled_module.GraphBase.execute(graph, addresses, address_of(workspace.fill_(0xFF)), handle)
    for memory, image in copies.values():
        memory.read(image.numpy())


def tiled(scales):
    """From [batch, rows, blocks] to the original's six axes."""
    batch, rows, blocks = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -blocks % 4, 0, -rows % 128), value=1)
    tiles = padded.view(batch, -1, 4, 32, padded.shape[2] // 4, 4).permute(0, 1, 4, 3, 2, 5).contiguous()
    return tiles.to(E8M0).permute(3, 4, 1, 5, 2, 0)


def untiled(scales):
    return scales.double().permute(5, 2, 1, 0, 4, 3).flatten(1, 3).flatten(2)


def factor(batch, rows, depth=K, dtype=E4M3):
    """(rows, depth, batch), its scales, and the exact values [batch, rows, depth]."""
    if dtype == FP4:
        codes = torch.randint(16, (batch, rows, depth), dtype=torch.uint8)
        data, values = (codes[..., ::2] | codes[..., 1::2] << 4).view(FP4), torch.tensor(FP4_VALUES)[codes.long()]
    else:
        data = values = torch.randn(batch, rows, depth).to(dtype)
    scales = 2.0 ** torch.randint(-3, 0, (batch, rows, depth // 32))
    return data.permute(1, 2, 0), tiled(scales), values.double() * scales.repeat_interleave(32, 2)


def hadamard(x):
    matrix = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    return (x.unflatten(-1, (-1, 16)) @ matrix.double()).flatten(-2)


def blocks(x):
    return [part.flatten(-2) for part in x.unflatten(-1, (-1, 2, 32)).unbind(-2)]


def assert_close(actual, expected):
    """`actual` has the batch last."""
    actual = actual.permute(2, 0, 1) if actual.dim() == 3 and expected.dim() == 3 else actual
    assert actual.numel() == expected.numel()
    margin = torch.finfo(actual.dtype).eps * expected.abs() + 1e-5 * expected.abs().max()
    assert ((actual.double().reshape(expected.shape) - expected).abs() <= margin).all()


def assert_quantized(data, scales, expected):
    """[rows, columns] in blocks of 32 along the rows."""
    scales = scales[: len(expected), : expected.shape[1] // 32].repeat_interleave(32, 1)
    largest = expected.abs().unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1)
    assert ((data.double() * scales - expected).abs() <= expected.abs() / 15 + largest / 1e4).all()
    assert (scales <= (largest / 223).clamp(min=2.0**-127)).all()


@pytest.mark.parametrize("dtype, major", [(E4M3, "n"), (FP4, "m")])
def test_gemm_amax(dtype, major):
    (a, sfa, x), (b, sfb, w) = factor(2, 130, dtype=dtype), factor(2, 72, dtype=dtype)
    c, amax = treadle.gemm_amax_wrapper_sm100(a, b, sfa, sfb, c_major=major)
    assert c.stride("mn".index(major)) == 1
    assert_close(c, x @ w.mT)
    assert_close(amax, (x @ w.mT).abs().max())


def test_gemm_swiglu_with_and_without_scales():
    (a, sfa, x), (b, sfb, w) = factor(1, 130), factor(1, N)
    result = treadle.gemm_swiglu_wrapper_sm100(a, b, alpha=0.5)
    product = 0.5 * a.double().permute(2, 0, 1) @ b.double().permute(2, 1, 0)
    assert list(result.keys()) == ["ab12_tensor", "c_tensor", "sfc_tensor", "amax_tensor"] and result[2] is None
    assert_close(result["ab12_tensor"], product)
    assert_close(result[1], blocks(product)[0] * silu(blocks(product)[1]))

    options = {"sfa_tensor": sfa, "sfb_tensor": sfb, "norm_const_tensor": torch.tensor([3.0]), "sf_vec_size": 32}
    _, c, sfc, _ = treadle.gemm_swiglu_wrapper_sm100(a, b, c_dtype=E4M3, **options)
    value, gate = blocks(x[0] @ w[0].T)
    assert_quantized(c[..., 0], untiled(sfc)[0], 3 * value * silu(gate))


def test_gemm_srelu_and_its_gradient():
    (a, sfa, x), (b, sfb, w) = factor(2, 70, dtype=FP4), factor(2, 40, dtype=FP4)
    prob, upstream = torch.rand(70, 1, 2), torch.randn(70, 40, 2)
    product, weight = (2 * x @ w.mT).requires_grad_(), prob.double().permute(2, 0, 1).requires_grad_()
    expected = weight * product.relu() ** 2
    expected.backward(upstream.double().permute(2, 0, 1))
    c, d, amax, _ = treadle.gemm_srelu_wrapper_sm100(a, b, sfa, sfb, prob, 2.0, sf_vec_size=32)
    gradient, dprob, _, _ = treadle.gemm_dsrelu_wrapper_sm100(a, b, upstream, sfa, sfb, prob, 2.0, sf_vec_size=32)
    for pair in (c, product), (d, expected), (amax, expected.max()), (gradient, product.grad), (dprob, weight.grad):
        assert_close(*pair)


class Experts:
    """The rows past the last group hold NaN."""

    def __init__(self, as_pointers=False):
        (a, sfa, x), (self.b, self.sfb, w) = factor(1, ROWS), factor(len(SIZES), N)
        a.view(torch.uint8)[ENDS[-1] :] = 0x7F
        self.alpha, self.prob = torch.rand(len(SIZES)) + 0.5, torch.rand(ROWS, 1, 1)
        self.bias = torch.randn(len(SIZES), N).bfloat16().T
        self.arguments = {"a_tensor": a, "sfa_tensor": sfa, "alpha_tensor": self.alpha, "prob_tensor": self.prob}
        self.arguments |= {"padded_offsets": torch.tensor(ENDS, dtype=torch.int32), "sf_vec_size": 32}
        if as_pointers:
            addresses = [torch.tensor([part.data_ptr() for part in whole.unbind(-1)]) for whole in (self.b, self.sfb)]
            self.arguments |= {"b_ptrs": addresses[0], "sfb_ptrs": addresses[1], "n": N, "b_dtype": E4M3}
        else:
            self.arguments |= {"b_tensor": self.b, "sfb_tensor": self.sfb}
        self.x = torch.cat([x[0, rows] @ w[expert].T for expert, rows in enumerate(GROUPS)])
        self.expert = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))
        self.row_alpha, self.row_prob = self.alpha[self.expert, None], self.prob[: ENDS[-1], 0].double()
        self.linear = self.row_alpha * self.x + self.bias.T[self.expert]


def assert_routed(actual, expected):
    assert_close(actual[: ENDS[-1], :, 0], expected)


def assert_largest(amax, expected):
    assert amax[1] == -torch.inf
    assert_close(amax[::2], torch.stack([expected[rows].abs().max() for rows in GROUPS[::2]]))


def gated(c, name):
    gate, value = blocks(c)
    if name == "swiglu":
        return silu(gate) * value
    return (value.clamp(-7, 7) + 1) * gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7))


@pytest.mark.parametrize("act_func, as_pointers", [("swiglu", False), ("geglu", True)])
def test_grouped_glu(act_func, as_pointers):
    e = Experts(as_pointers)
    e.bias *= 4
    linear = e.row_alpha * e.x + e.bias.T[e.expert]
    c, d, _, amax, *_ = treadle.grouped_gemm_glu_wrapper_sm100(**e.arguments, bias_tensor=e.bias, act_func=act_func)
    assert_routed(c, linear)
    assert_routed(d, e.row_prob * gated(linear, act_func))
    assert_largest(amax, e.row_prob * gated(linear, act_func))
    assert not d[ENDS[-1] :].any()


def test_grouped_glu_hadamard():
    e = Experts()
    _, d, _ = treadle.grouped_gemm_glu_hadamard_wrapper_sm100(**e.arguments, bias_tensor=e.bias)
    exact = e.row_prob * gated(e.linear, "swiglu")
    rounding = exact.abs().unflatten(1, (-1, 16)).sum(2).repeat_interleave(16, 1) / 127
    assert ((d[: ENDS[-1], :, 0] - hadamard(exact)).abs() <= rounding).all()


def test_grouped_srelu():
    e = Experts()
    _, d, _, amax, *_ = treadle.grouped_gemm_srelu_wrapper_sm100(**e.arguments, bias_tensor=e.bias)
    assert_routed(d, e.row_prob * e.linear.relu() ** 2)
    assert_largest(amax, e.row_prob * e.linear.relu() ** 2)


@pytest.mark.parametrize("discrete", [False, True])
def test_grouped_results_are_quantized_along_both_axes(discrete):
    e = Experts()
    d, d_col, _, sfd_row, sfd_col = treadle.grouped_gemm_quant_wrapper_sm100(
        **e.arguments, norm_const_tensor=torch.tensor([0.25]), d_dtype=E4M3, discrete_col_sfd=discrete
    )
    expected = 0.25 * e.row_prob * e.row_alpha * e.x
    assert_quantized(d[: ENDS[-1], :, 0], untiled(sfd_row)[0], expected)
    assert_quantized(d_col[: ENDS[-1], :, 0].T, untiled(sfd_col)[0], expected.T)


def test_discrete_column_scales_lie_group_by_group():
    e = Experts()
    options = {"c_tensor": torch.randn(ROWS, 2 * N, 1), "beta_tensor": None, "d_dtype": E4M3, **e.arguments}
    dense, discrete = (
        treadle.grouped_gemm_dswiglu_wrapper_sm100(**options, discrete_col_sfd=flag)["sfd_col_tensor"].double()
        for flag in (False, True)
    )
    parts = [dense[:, :, :, :, rows.start // 128 : rows.stop // 128].permute(5, 2, 4, 0, 1, 3) for rows in GROUPS]
    expected = torch.cat([part.flatten() for part in parts])
    assert torch.equal(discrete.permute(5, 2, 4, 0, 1, 3).flatten()[: len(expected)], expected)


@pytest.mark.parametrize("act_func", ["swiglu", "geglu"])
def test_grouped_glu_gradients(act_func):
    e = Experts()
    c, beta, dprob = 5 * torch.randn(ROWS, 2 * N, 1), torch.rand(len(SIZES)) + 0.5, torch.zeros(ROWS, 1, 1)
    saved, upstream = c[: ENDS[-1], :, 0].double(), e.x
    if act_func == "swiglu":
        saved, upstream = saved * beta[e.expert, None], upstream * e.row_alpha**2
    (e.row_prob.requires_grad_() * gated(saved.requires_grad_(), act_func)).backward(upstream)
    d, _, _, dbias, amax, *_ = treadle.grouped_gemm_dglu_wrapper_sm100(
        **e.arguments, c_tensor=c, beta_tensor=beta, dprob_tensor=dprob, generate_dbias=True, act_func=f"d{act_func}"
    )
    assert_routed(d, saved.grad)
    assert_routed(dprob, e.row_prob.grad)
    assert_close(dbias[..., 0], torch.stack([d[rows, :, 0].double().sum(0) for rows in GROUPS]))
    for half, gradient in enumerate(blocks(saved.grad)):
        assert_largest(amax[:, half], gradient)


def test_grouped_srelu_gradients():
    e = Experts()
    upstream, product = torch.randn(ROWS, N, 1), (e.row_alpha**2 * e.x).requires_grad_()
    (e.row_prob.requires_grad_() * product.relu() ** 2).backward(upstream[: ENDS[-1], :, 0].double())
    d, _, dprob, *_ = treadle.grouped_gemm_dsrelu_wrapper_sm100(**e.arguments, c_tensor=upstream)
    assert_routed(d, product.grad)
    assert_routed(dprob, e.row_prob.grad)


@pytest.mark.parametrize("as_pointers", [False, True])
def test_weight_gradients_accumulate(as_pointers):
    a, b = ([factor(1, width, size) for size in SIZES if size] for width in (130, 72))

    def joined(parts):
        data = torch.cat([part[0][..., 0].view(torch.uint8) for part in parts], 1).view(E4M3)
        return data, torch.cat([part[1].permute(5, 2, 4, 0, 1, 3).flatten().view(torch.uint8) for part in parts])

    (x, sfa), (dy, sfb), wgrad = joined(a), joined(b), torch.ones(3, 130, 72)
    pointers = torch.tensor([part.data_ptr() for part in wgrad])
    options = {"wgrad_ptrs": pointers, "output_mode": "discrete"} if as_pointers else {"wgrad_tensor": wgrad}
    options |= {"global_scale_a": torch.tensor([2.0, 3, 4]), "wgrad_dtype": torch.float32, "accumulate_on_output": True}
    treadle.grouped_gemm_wgrad_wrapper_sm100(x, dy.T, sfa, sfb, torch.tensor(ENDS).int(), sf_vec_size=32, **options)
    first, last = (left[2][0] @ right[2][0].T for left, right in zip(a, b, strict=True))
    assert_close(wgrad.flatten(1), 1 + torch.stack([2 * first, 0 * first, 4 * last]).flatten(1))


def test_rmsnorm_rht_amax():
    x, w = torch.randn(12, 80).bfloat16(), torch.randn(80).bfloat16()
    o, amax = treadle.rmsnorm_rht_amax_wrapper_sm100(x, w, rows_per_cta=4)
    expected = hadamard(torch.nn.functional.rms_norm(x.double(), [80], w.double(), 1e-5)) / 4
    assert_close(o, expected)
    assert_close(amax, expected.view(3, -1).abs().amax(1))


@pytest.mark.parametrize("is_packed", [False, True])
def test_attention_and_its_gradients(is_packed):
    ours = q, k, v, do = [
        torch.randn(2, n, heads, 256).transpose(1, 2) for n, heads in [(9, 2), (14, 1), (14, 1), (9, 2)]
    ]
    exact = [tensor.double().requires_grad_() for tensor in (q, k, v)]
    distance = torch.arange(9)[:, None] + 5 - torch.arange(14)
    scores = (exact[0] @ exact[1].mT / 16).masked_fill((distance < 0) | (distance > 3), -torch.inf)
    result = scores.softmax(-1) @ exact[2]
    expected = [2 * result, scores.logsumexp(-1), *torch.autograd.grad(result, exact, do.double())]
    options = {"is_causal": True, "window_size": (3, -1)}
    if is_packed:
        ours, expected = ([tensor.transpose(1, 2).flatten(0, 1) for tensor in each] for each in (ours, expected))
        starts = torch.arange(3, dtype=torch.int32)
        options |= {"cum_seqlen_q_tensor": 9 * starts, "cum_seqlen_k_tensor": 14 * starts}
    o, lse = treadle.sdpa_fwd_wrapper_sm100_d256(*ours[:3], scale_output=2.0, **options)
    gradients = treadle.sdpa_bwd_wrapper_sm100_d256(*ours[:3], o / 2, ours[3], lse, **options)
    for actual, wanted in zip([o, lse, *gradients], expected, strict=True):
        assert_close(actual.flatten(), wanted.flatten())


def test_a_class_runs_sizes_other_than_its_samples():
    (a, sfa, _), (b, sfb, w), amax = factor(1, 128), factor(1, N), torch.empty(1, 1, 1)
    gemm = treadle.GemmAmaxSm100(a, b, sfa, sfb, sample_c=torch.empty(128, N, 1), sample_amax=amax)
    assert gemm.check_support()
    gemm.compile()
    (a, sfa, x), c = factor(1, 300), torch.empty(300, N, 1)
    gemm.execute(a, b, sfa, sfb, c_tensor=c, amax_tensor=amax, current_stream=None)
    assert_close(c, x @ w.mT)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"sf_vec_size": 16}, "sfa has 2048 scales, but blocks of 16 need 4096"),
        ({"act_func": "relu"}, "act_func is 'relu'"),
        ({"cd_major": "k"}, "is 'm' or 'n', not 'k'"),
        ({"b_tensor": None}, "give the weights"),
        ({"sfa_tensor": None}, "sfa must be a tensor"),
        ({"alpha_tensor": torch.ones(2, device="cpu")}, "alpha must have 3 elements, but has 2"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        treadle.grouped_gemm_glu_wrapper_sm100(**Experts(as_pointers=False).arguments | change)


def test_the_original_s_import_paths():
    program = """if True:
        import treadle.as_cudnn
        from cudnn import GemmAmaxSm100, gemm_amax_wrapper_sm100
        from cudnn.grouped_gemm.grouped_gemm_glu import GroupedGemmGluSm100
        from cudnn.api_base import TupleDict
        import cudnn, cudnn.sdpa, cudnn.graph
        assert GroupedGemmGluSm100 is treadle.GroupedGemmGluSm100 and TupleDict is treadle.api_base.TupleDict
        assert cudnn.sdpa.SdpafwdSm100D256 and callable(cudnn.graph) and not hasattr(cudnn, "nothing")"""
    subprocess.run([sys.executable, "-c", program], check=True)
