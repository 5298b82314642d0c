"""Growers for ops that move elements."""

import numpy as np
from number_formats import BF16, COMPLEX, E4M3, E8M0, F32, I32, I64
from random_graph import require

import treadle

from .registry import grows, method, with_dims


def reshaping(r, x):
    factors = [int(part) for n in x.shape for part in ((2, n // 2) if n % 2 == 0 and r.chance(0.4) else (n,))]
    factors = r.rng.permutation(factors) if r.chance(0.3) else factors
    shape = [
        int(np.prod(part))
        for part in np.split(factors, np.sort(r.rng.integers(0, len(factors) + 1, r.choice(range(4)))))
    ]
    places = None if x.stride is None else np.tensordot(x.stride, np.indices(x.shape), 1)
    if places is None or sorted(places.ravel()) != list(range(places.size)) or r.chance(0.4):
        return lambda x: x.reshape(shape), with_dims(
            shape, method(r, "reshape", reshape_mode=treadle.reshape_mode.LOGICAL)
        )
    stride = r.strides(shape, gaps=False)

    def reread(x):
        memory = np.zeros(x.size, x.dtype)
        memory[places] = x
        return memory[np.tensordot(stride, np.indices(shape), 1)]

    return reread, lambda x: r.graph.reshape(x).set_dim(shape).set_stride(stride)


@grows("transpose", "slice", "concatenate", "reshape")
def movement(r, op):
    x = r.pick(is_complex=r.chance(0.1))
    rank, inputs = len(x.shape), [x]
    if op == "transpose":
        order = r.rng.permutation(rank).tolist()
        reference, build = lambda x: x.transpose(order), method(r, op, permutation=order)
    elif op == "slice":
        slices = [
            slice(r.choice([None, 1, n // 2, -2]), r.choice([None, None, -1, n + 3]), r.choice([None, None, 2, 3]))
            if r.chance(0.5)
            else slice(None)
            for n in x.shape
        ]
        reference, build = lambda x: x[tuple(slices)], method(r, op, slices=slices)
    elif op == "concatenate":
        axis = r.choice(range(rank))
        for _ in range(r.choice([0, 1, 1, 2])):
            inputs.append(
                r.operand(
                    [r.choice([n, n, 1, 0, 5]) if at == axis else n for at, n in enumerate(x.shape)],
                    is_complex=x.dtype in COMPLEX,
                )
            )
        reference, build = lambda *x: np.concatenate(x, axis), lambda *x: r.graph.concatenate(list(x), axis)
    else:
        reference, build = reshaping(r, x)
    r.add(op, inputs, reference, build, compute=None, error=0, dtypes=[x.dtype] if r.chance(0.8) else None)


@grows("gather")
def gather(r, op):
    x, shape = r.pick(range(1, 5), least=1), r.shape()
    require(x.dtype != E8M0)
    shapes = [shape] + [[1 if r.chance(0.4) else n for n in shape] for _ in x.shape[1:]]
    indices = [
        r.fresh(dims, r.choice([I32, I64]), r.rng.integers(-1, n + 1, dims))
        for n, dims in zip(x.shape, shapes, strict=True)
    ]
    build = method(r, op, indices=[index.tensor for index in indices])
    places = tuple(index.exact.astype(int) + 1 for index in indices)
    r.add(op, [x], lambda x: np.pad(x, 1)[places], build, compute=None, error=0, dtypes=[x.dtype])


@grows("unstack_pointers")
def unstack_pointers(r, op):
    x = r.fresh(r.shape(r.choice([1, 2, 3]), 2), r.choice([F32, BF16, E4M3]))
    room = np.zeros(x.shape, x.dtype)
    pointers = r.graph.pointers_to(room, offset=r.choice([0, 0, 1]))
    layout = [stride // room.itemsize for stride in room.strides]

    def build(tensor):
        packed = r.graph.reshape(tensor, reshape_mode=treadle.reshape_mode.LOGICAL)
        r.graph.unstack_pointers(packed.set_dim(x.shape).set_stride(layout), pointers)
        return r.graph.stack_pointers(pointers).set_dim(x.shape).set_stride(layout)

    r.add(op, [x], lambda x: x, build, compute=None, error=0, dtypes=[x.dtype])


@grows("stack_pointers")
def stack_pointers(r, op):
    entries = r.rng.standard_normal(r.shape(r.choice([1, 2, 3]), 1)).astype(r.choice([F32, BF16, E4M3]))
    pointers = r.graph.pointers_to(entries, offset=r.choice([0, 0, 1]))
    layout = [stride // entries.itemsize for stride in entries.strides]
    r.add(
        op,
        [],
        lambda: entries.astype(float),
        lambda: r.graph.stack_pointers(pointers).set_dim(entries.shape).set_stride(layout),
        compute=None,
        error=0,
        dtypes=[entries.dtype],
    )
