"""Every element type in NumPy, and what a cast to it must give."""

import ml_dtypes
import numpy as np

F64, F32, F16, BF16 = map(np.dtype, (np.float64, np.float32, np.float16, ml_dtypes.bfloat16))
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E8M0, E2M1 = np.dtype(ml_dtypes.float8_e8m0fnu), np.dtype(ml_dtypes.float4_e2m1fn)
I64, I32, I8, U8, I4 = map(np.dtype, (np.int64, np.int32, np.int8, np.uint8, ml_dtypes.int4))
BOOL, C64, C128 = map(np.dtype, (bool, np.complex64, np.complex128))

FLOATS = [F64, F32, F16, BF16, E4M3, E5M2, E8M0, E2M1]
INTEGERS = [I64, I32, I8, U8, I4]
COMPLEX = [C64, C128]
ALL_TYPES = [*FLOATS, *INTEGERS, BOOL, *COMPLEX]


def largest(dtype):
    return float((ml_dtypes.iinfo if dtype in INTEGERS else ml_dtypes.finfo)(dtype).max)


def widen(array):
    return array.astype(C128 if array.dtype in COMPLEX else F64)


def rounded(values, dtype):
    """The values of `dtype` that a cast gives, as float64 or complex128."""
    values = np.asarray(values)
    if dtype == BOOL:
        return (values != 0).astype(F64)
    if dtype in COMPLEX:
        return values.astype(dtype).astype(C128)
    values = values.real.astype(F64)
    if dtype in INTEGERS:
        return np.clip(np.rint(np.nan_to_num(values)), ml_dtypes.iinfo(dtype).min, largest(dtype))
    with np.errstate(all="ignore"):
        if dtype != F64:
            values = values.astype(F32).astype(F64)
        if dtype == E8M0:
            return 2.0 ** np.clip(np.ceil(np.log2(np.abs(values))), -127, 127)
        if dtype.itemsize == 1:
            values = np.clip(values, -largest(dtype), largest(dtype))
        return values.astype(dtype).astype(F64)


def rounded_up(values, dtype):
    """The least positive value of `dtype` that is no less."""
    if dtype == F32:
        return np.maximum(rounded(values, F32), np.finfo(F32).tiny)
    codes = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        table = codes.astype(F64)
    table = np.sort(table[np.isfinite(table) & (table >= (2.0**-126 if dtype == BF16 else 2.0**-127))])
    return table[np.minimum(np.searchsorted(table, values), len(table) - 1)]


def epsilon(dtype):
    """The largest relative error of one rounding."""
    return float(ml_dtypes.finfo(dtype).eps) / 2
