"""Growers for ops on blocks of neighbours."""

import numpy as np
import references as ref
from number_formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, I4, I8
from random_graph import require

from .registry import grows, method


@grows("hadamard")
def hadamard(r, op):
    x, scale = r.pick(), r.choice([1.0, 0.25])
    axis = r.choice([-1, *range(len(x.shape))])
    size = r.choice([size for size in (1, 2, 4, 8, 16, 32, 64) if x.shape[axis] % size == 0][-3:])
    build = method(r, op, block_size=size, axis=axis, scale=scale)
    r.add(op, [x], lambda x: scale * ref.hadamard(x, size, axis), build, compute=r.compute_type())


@grows("block_scale_quantize")
def quantize(r, op):
    x = r.pick(range(1, 6), least=1)
    require(not x.slack.any())
    axis, size = r.choice(range(len(x.shape))), r.choice([1, 2, 3, 4, 8, 16, 32])
    dtypes = [r.choice([E4M3, E5M2, E2M1, I8, I4]), r.choice([E8M0, E8M0, E4M3, F32, F16, BF16])]
    # A block of zeros has the least scale, which must survive the ops that follow.
    require(dtypes[1] in (E4M3, F16) or np.all(ref.block_quantize(x.exact, axis, size, *dtypes)[1] > 1e-20))
    r.add(
        op,
        [x],
        lambda x: ref.block_quantize(x, axis, size, *dtypes),
        method(r, op, block_size=size, axis=axis, transpose=r.chance(0.3)),
        error=0,
        dtypes=dtypes,
        bound=1e5,
    )


@grows("block_scale_dequantize")
def dequantize(r, op):
    x = r.pick(range(2, 6))
    block = [1] * (len(x.shape) - 2) + [r.choice([1, 2, 16]), r.choice([1, 3, 32])]
    scales = r.operand([-(-n // size) + r.choice([0, 0, 1]) for n, size in zip(x.shape, block, strict=True)])
    r.add(
        op,
        [x, scales],
        lambda x, scales: x * ref.stretched(scales, block, x.shape),
        method(r, op, block_size=block[-2:]),
        error=0,
    )
