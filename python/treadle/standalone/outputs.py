"""What the GEMM wrappers allocate. Which outputs exist depends on the types, as it does in the original."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from treadle.api_base import Arguments

from .operands import FP4_PAIRS, FP8, in_elements, new_matrix, new_scales


def _rows(tensor: torch.Tensor) -> int:
    return in_elements(tensor.shape, tensor.stride(), tensor.dtype)[0][0]


def _floats(x: SimpleNamespace, *shape: int) -> torch.Tensor:
    return x.a.new_empty(shape, dtype=torch.float32)


def _dense(x: SimpleNamespace, dtype: Any, major: str, parts: int = 1) -> torch.Tensor:
    return new_matrix(x.a, _rows(x.a), _rows(x.b) // parts, x.b.shape[2], dtype, major)


def _dense_scales(x: SimpleNamespace, result: torch.Tensor, dtype: Any) -> torch.Tensor | None:
    rows, columns, batch = result.shape
    return new_scales(x.a, rows, columns, batch, dtype, x.sf_vec_size) if result.dtype in FP8 else None


def _amax_of_d(x: SimpleNamespace) -> torch.Tensor | None:
    return _floats(x, 1) if x.a.dtype in FP4_PAIRS and x.d_dtype.itemsize > 1 else None


def gemm_amax(x: SimpleNamespace) -> Arguments:
    return {"c": _dense(x, x.c_dtype, x.c_major), "amax": _floats(x, 1, 1, 1)}


def gemm_swiglu(x: SimpleNamespace) -> Arguments:
    c = _dense(x, x.c_dtype, x.c_major, parts=2)
    return {
        "ab12": _dense(x, x.ab12_dtype, x.c_major),
        "c": c,
        "sfc": None if x.sfa is None else _dense_scales(x, c, torch.float8_e8m0fnu),
        "amax": _floats(x, 1, 1, 1) if x.a.dtype in FP4_PAIRS and x.c_dtype == torch.bfloat16 else None,
    }


def gemm_srelu(x: SimpleNamespace) -> Arguments:
    c, d = _dense(x, x.c_dtype, x.c_major), _dense(x, x.d_dtype, x.c_major)
    return {"c": c, "d": d, "amax": _amax_of_d(x), "sfd": _dense_scales(x, d, x.sfa.dtype)}


def gemm_dsrelu(x: SimpleNamespace) -> Arguments:
    d, dprob = _dense(x, x.d_dtype, x.d_major), _floats(x, _rows(x.a), 1, x.b.shape[2])
    return {"d": d, "dprob": dprob, "amax": _amax_of_d(x), "sfd": _dense_scales(x, d, x.sfa.dtype)}


def grouped(names: str, widening: float = 1) -> Callable[[SimpleNamespace], Arguments]:
    """d has `widening` times as many columns as the product."""

    def allocate(x: SimpleNamespace) -> Arguments:
        b = getattr(x, "b", None)
        if b is None and getattr(x, "n", None) is None:
            raise ValueError("give the weights as b_tensor, or as b_ptrs with n and b_dtype")
        rows, experts, product = _rows(x.a), x.padded_offsets.numel(), x.n if b is None else _rows(b)
        columns = int(product * widening)
        is_quantized = x.a.dtype in FP8 and x.d_dtype.itemsize == 1

        def new(name: str) -> torch.Tensor | None:
            match name:
                case "c":
                    return new_matrix(x.a, rows, product, 1, x.c_dtype, x.cd_major)
                case "d" | "d_row":
                    return new_matrix(x.a, rows, columns, 1, x.d_dtype, x.cd_major)
                case "d_col" if is_quantized:
                    return new("d")
                case "sfd_row" if is_quantized:
                    return new_scales(x.a, rows, columns, 1, x.sfa.dtype, x.sf_vec_size)
                case "sfd_col" if is_quantized:
                    return new_scales(x.a, columns, rows, 1, x.sfa.dtype, x.sf_vec_size)
                case "amax" if x.d_dtype.itemsize == 2:
                    return _floats(x, experts, 2, 1) if widening == 2 else _floats(x, experts, 1)
                case "dprob":
                    return _floats(x, rows, 1, 1)
                case "dbias" if x.generate_dbias:
                    return x.a.new_empty((experts, columns, 1), dtype=torch.bfloat16)
            return None

        own = {"dprob": getattr(x, "dprob", getattr(x, "dprob_buf", None)), "amax": getattr(x, "amax_buf", None)}
        return {name: new(name) if own.get(name) is None else own[name] for name in names.split()}

    return allocate


def wgrad(x: SimpleNamespace) -> Arguments:
    if x.output_mode not in ("dense", "discrete"):
        raise ValueError(f"output_mode is 'dense' or 'discrete', not {x.output_mode!r}")
    if x.wgrad is not None or x.wgrad_ptrs is not None:
        return {"wgrad": x.wgrad}
    new = x.a.new_zeros if x.accumulate_on_output else x.a.new_empty
    return {"wgrad": new((x.offsets.numel(), _rows(x.a), _rows(x.b.T)), dtype=x.wgrad_dtype)}
