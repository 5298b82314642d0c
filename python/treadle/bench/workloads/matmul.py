"""Dense products and mixture-of-experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..frame import Case, Provider, compiled, eager, graphs, randn, workload
from ..timing import DEVICE

FP8 = torch.float8_e4m3fn
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": FP8, "fp32": torch.float32, "tf32": torch.float32}
TOLERANCES = {"fp32": 1e-5, "tf32": 1e-3}
FUSIONS = ("", "bias+gelu", "bias+residual", "swiglu", "amax")


def swiglu(projection: Any) -> Any:
    gate, value = projection.chunk(2, dim=-1)
    return functional.silu(gate) * value


@workload(
    standard=[
        *({"m": side, "n": side, "k": side} for side in (4096, 8192, 1024)),
        {"m": 16, "n": 14336, "k": 4096},
        {"m": 256, "n": 4096, "k": 14336},
        {"m": 4096, "n": 50257, "k": 768},
        {"m": 4097, "n": 4099, "k": 4103},
        {"m": 16384, "n": 3072, "k": 768, "fusion": "bias+gelu"},
        {"m": 16384, "n": 768, "k": 768, "fusion": "bias+residual"},
        {"m": 8192, "n": 14336, "k": 4096, "fusion": "swiglu"},
        {"m": 16384, "n": 2816, "k": 1024, "fusion": "swiglu"},
        {"m": 8192, "n": 8192, "k": 8192, "dtype": "fp8"},
        {"m": 8192, "n": 4096, "k": 4096, "dtype": "fp8", "fusion": "amax"},
        *({"m": 4096, "n": 4096, "k": 4096, "dtype": dtype} for dtype in ("fp32", "tf32")),
    ],
    host_sizes=lambda length: {"m": length, "n": 256, "k": 256, "fusion": "bias+gelu"},
)
def matmul(m: int, n: int, k: int, fusion: str = "", dtype: str = "bf16") -> Case:
    """x [m, k] times w [n, k] transposed. With "amax", the result is scaled to fp8 and its largest magnitude kept."""
    if fusion not in FUSIONS or dtype not in DTYPES:
        raise ValueError(f"fusion must be one of {FUSIONS}, and dtype one of {tuple(DTYPES)}")
    torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
    result_type = torch.bfloat16 if dtype == "fp8" else DTYPES[dtype]
    x, w = randn(m, k, dtype=DTYPES[dtype]), randn(2 * n if fusion == "swiglu" else n, k, dtype=DTYPES[dtype])
    bias, residual = randn(n, dtype=result_type), randn(m, n, dtype=result_type)
    y = torch.empty(1, m, n, dtype=FP8 if fusion == "amax" else result_type, device=DEVICE)
    one, scale = (torch.full((1, 1, 1), value, device=DEVICE) for value in (1.0, k**-0.5))

    def body(api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        a = bind(x[None])
        c = g.matmul(a, bind(w[None, :n].mT))
        if fusion == "swiglu":
            c = g.mul(g.swish(c), g.matmul(a, bind(w[None, n:].mT)))
        elif fusion == "amax":
            c = g.mul(c, bind(one))
            return {g.mul(c, bind(scale)): y, g.reduction(c, mode=api.reduction_mode.AMAX): one.clone()}
        elif fusion:
            c = g.bias(c, bind(bias.view(1, 1, n)))
            c = g.gelu_approx_tanh(c) if fusion == "bias+gelu" else g.add(c, bind(residual[None]))
        return {c: y}

    def finish(c: Any) -> Any:
        if fusion == "amax":
            return (c * scale[0]).to(FP8), c.abs().amax()
        if fusion == "bias+gelu":
            return functional.gelu(c + bias, approximate="tanh")
        return swiglu(c) if fusion == "swiglu" else c + bias + residual if fusion else c

    def product() -> Any:
        return (
            torch._scaled_mm(x, w.T, one[0, 0, 0], one[0, 0, 0], out_dtype=result_type) if dtype == "fp8" else x @ w.T
        )

    providers = graphs(body)
    if dtype == "fp32":  # The original computes these in TF32.
        providers = {"treadle": providers["treadle"]}
    if fusion == "bias+gelu":
        providers["cublas"] = eager(lambda: torch._addmm_activation(bias, x, w.T, use_gelu=True))
    elif fusion:
        providers["torch.compile"] = compiled(lambda: finish(product()))
    else:
        providers["cublas"] = eager(product)
    return Case(
        providers,
        reference=lambda: finish(x.double() @ w.double().T),
        tolerance=0.13 if fusion == "amax" else TOLERANCES.get(dtype, 1e-2),  # One step of e4m3.
        flops=2 * m * len(w) * k,
        bytes=x.nbytes + w.nbytes + y.nbytes,
    )


@workload(standard=[{"m": 16, "n": 28672, "k": 8192, "bits": bits} for bits in (4, 8)])
def narrow_weights(m: int, n: int, k: int, bits: int = 4, block: int = 128) -> Case:
    """x [m, k] times integer weights [n, k] transposed, with a scale for each `block` of k."""
    if bits not in (4, 8):
        raise ValueError("bits must be 4 or 8")
    x, scales = randn(1, m, k), randn(1, n, k // block)
    values = torch.randint(-8, 8, (1, n, k), dtype=torch.int8, device=DEVICE)
    w = values if bits == 8 else (values[..., ::2] & 15 | values[..., 1::2] << 4).view(torch.uint8)

    def body(api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        weights = bind(w).set_dim([1, k, n]).set_stride([k * n, 1, k])
        weights.set_data_type(api.data_type.INT4 if bits == 4 else api.data_type.INT8)
        scaled = g.block_scale_dequantize(weights, bind(scales.mT), [block, 1]).set_data_type(api.data_type.BFLOAT16)
        return {g.matmul(bind(x), scaled): randn(1, m, n)}

    return Case(
        {"treadle": graphs(body)["treadle"]},
        reference=lambda: x.float() @ (values * scales.float().repeat_interleave(block, 2)).mT,
        tolerance=1e-2,
        flops=2 * m * n * k,
        bytes=w.nbytes + scales.nbytes,
    )


SCALED_FORMATS = {
    "fp8": (128, 128, torch.float32),
    "mxfp8": (32, 1, torch.float8_e8m0fnu),
    "nvfp4": (16, 1, FP8),
}
"""The depth of a block, its columns in the weights, and the type of its scale."""


@workload(standard=[{"m": 4096, "n": 7168, "k": 8192, "dtype": dtype} for dtype in SCALED_FORMATS])
def scaled_matmul(m: int, n: int, k: int, dtype: str = "fp8") -> Case:
    """x [m, k] times w [n, k] transposed, both with a scale for each block. "treadle.bf16" takes them expanded."""
    if dtype not in SCALED_FORMATS:
        raise ValueError(f"dtype must be one of {tuple(SCALED_FORMATS)}")
    depth, columns, scale_type = SCALED_FORMATS[dtype]

    def factor(lines: int, block_lines: int) -> tuple[Any, Any, Any]:
        scales = 2.0 ** torch.randint(-2, 3, (1, lines // block_lines, k // depth), device=DEVICE)
        if dtype == "nvfp4":
            codes = torch.randint(16, (1, lines, k), device=DEVICE)
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
            data = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
            values = torch.cat([magnitudes, -magnitudes])[codes]
        else:
            data = values = randn(1, lines, k, dtype=FP8)
        expanded = values.float() * scales.repeat_interleave(block_lines, 1).repeat_interleave(depth, 2)
        if dtype == "fp8" and block_lines == 1:  # As DeepGEMM and cuBLAS want them.
            scales = scales.mT.contiguous().mT
        return data, scales.to(scale_type), expanded.bfloat16()

    (x, x_scales, x_values), (w, w_scales, w_values) = factor(m, 1), factor(n, columns)

    def body(api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        a, b = bind(x), bind(w.mT)
        if dtype == "nvfp4":
            a.set_dim([1, m, k]).set_stride([m * k, k, 1]).set_data_type(api.data_type.FP4_E2M1)
            b.set_dim([1, k, n]).set_stride([k * n, 1, k]).set_data_type(api.data_type.FP4_E2M1)
        a = g.block_scale_dequantize(a, bind(x_scales), [1, depth])
        return {g.matmul(a, g.block_scale_dequantize(b, bind(w_scales.mT), [depth, columns])): randn(1, m, n)}

    def in_bf16(api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        return {g.matmul(bind(x_values), bind(w_values.mT)): randn(1, m, n)}

    return Case(
        {"treadle": graphs(body)["treadle"], "treadle.bf16": graphs(in_bf16)["treadle"]},
        reference=lambda: x_values.float() @ w_values.float().mT,
        tolerance=1e-2,
        flops=2 * m * n * k,
        bytes=x.nbytes + w.nbytes + 2 * m * n,
    )


class Experts:
    """A layer whose experts are unevenly popular."""

    def __init__(self, tokens: int, experts: int, top: int, d: int, n: int) -> None:
        scores = randn(tokens, experts, dtype=torch.float32) + 0.3 * randn(experts, dtype=torch.float32)
        self.ids, self.weights = scores.topk(top).indices, randn(tokens, top)
        self.order = self.ids.flatten().argsort(stable=True)
        self.inverse = self.order.argsort()
        self.ends = self.ids.flatten().bincount(minlength=experts).cumsum(0).int()
        self.x, self.up, self.down = randn(tokens, d), randn(experts, 2 * n, d) / d**0.5, randn(experts, d, n) / n**0.5
        self.top = top

    def grouped(self, rows: Any, matrices: Any) -> Any:
        return torch._grouped_mm(rows, matrices.mT, self.ends)

    def one_at_a_time(self, rows: Any, matrices: Any) -> Any:
        groups = rows.tensor_split(self.ends[:-1].tolist())
        return torch.cat([group @ matrix.T for group, matrix in zip(groups, matrices.unbind(), strict=True)])

    def layer(self, multiply: Callable[[Any, Any], Any], x: Any, up: Any, down: Any) -> Any:
        y = multiply(swiglu(multiply(x[self.order // self.top], up)), down)
        return (y[self.inverse].view(*self.ids.shape, -1) * self.weights[..., None]).sum(1)


LAYER = {"tokens": 8192, "experts": 128, "top": 8, "d": 2048, "n": 768}


@workload(standard=[LAYER])
def moe_matmul(tokens: int, experts: int, top: int, d: int, n: int) -> Case:
    """The up-projection of rows that are already sorted."""
    layer = Experts(tokens, experts, top, d, n)
    rows, first_rows = layer.x[layer.order // top], functional.pad(layer.ends[:-1], (1, 0)).view(experts, 1, 1)

    def body(api: Any, g: Any, bind: Callable[[Any], Any]) -> dict[Any, Any]:
        out = g.moe_grouped_matmul(bind(rows[None]), bind(layer.up.mT), bind(first_rows))
        return {out: randn(1, len(rows), 2 * n)}

    return Case(
        graphs(body) | {"torch": eager(layer.grouped, rows, layer.up)},
        reference=lambda: layer.one_at_a_time(rows.float(), layer.up.float()),
        tolerance=1e-2,
        flops=4 * len(rows) * d * n,
        bytes=layer.up.nbytes,
    )


def gradients(function: Callable[..., Any], inputs: tuple[Any, ...], of_result: Any) -> Provider:
    def make() -> Callable[[], Any]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        result = function(*leaves)
        return lambda: torch.autograd.grad(result, leaves, of_result.to(result.dtype), retain_graph=True)

    return make


@workload(standard=[LAYER, LAYER | {"backward": 1}, LAYER | {"tokens": 64}])
def moe_mlp(tokens: int, experts: int, top: int, d: int, n: int, backward: int = 0) -> Case:
    """The whole layer. Only treadle's time includes sorting the tokens."""
    import treadle.torch

    layer = Experts(tokens, experts, top, d, n)
    inputs, dy = (layer.x, layer.up, layer.down), randn(tokens, d)

    def provider(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Provider:
        return gradients(function, inputs, dy) if backward else eager(function, *inputs)

    calls = {
        "treadle": lambda x, up, down: treadle.torch.moe_mlp(x, up, down, layer.ids, layer.weights),
        "torch.compile": torch.compile(lambda *leaves: layer.layer(layer.grouped, *leaves), dynamic=False),
    }
    return Case(
        {name: provider(call, inputs) for name, call in calls.items()},
        reference=lambda: provider(
            lambda *leaves: layer.layer(layer.one_at_a_time, *leaves), tuple(t.float() for t in inputs)
        )()(),
        tolerance=2e-2,
        flops=(12 if backward else 6) * tokens * top * d * n,
        bytes=(2 if backward else 1) * (layer.up.nbytes + layer.down.nbytes),
    )
