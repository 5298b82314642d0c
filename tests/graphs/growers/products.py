"""Growers for matmuls and the mixtures of experts."""

import numpy as np
from number_formats import BF16, COMPLEX, E4M3, E5M2, F32, I32, I64, INTEGERS
from products import plain_layer, sigmoid
from random_graph import require

import treadle

from .registry import grows, method, with_dims


@grows("matmul")
def matmul(r, op):
    is_complex = r.chance(0.1)
    a = r.pick(range(2, 6), is_complex=is_complex)
    batch = [1 if r.chance(0.3) else r.choice([1, 3]) if n == 1 else n for n in a.shape[:-2]]
    shape = (*batch, a.shape[-1], r.extent())
    require(np.prod(shape) < 50000)
    b = r.fresh(shape, a.dtype) if r.chance(0.5) else r.operand(shape, is_complex=is_complex)
    compute = (
        r.choice(COMPLEX) if is_complex else I32 if a.dtype in INTEGERS and b.dtype in INTEGERS else r.compute_type()
    )
    # Tensor cores keep about 14 bits of a short sum of fp8 products.
    r.add(
        op, [a, b], np.matmul, method(r, op), compute=compute, error=1024 if {a.dtype, b.dtype} <= {E4M3, E5M2} else 16
    )


@grows("moe_grouped_matmul", "moe_grouped_matmul_bwd")
def grouped_matmul(r, op):
    tokens = r.pick([3], least=1)
    if tokens.shape[0] != 1:
        tokens = r.fresh((1, *tokens.shape[1:]))
    (_, rows, k), n, experts = tokens.shape, r.extent(1), r.choice([1, 2, 3])
    require(experts * k * n < 20000)
    groups = experts * r.choice([1, 1, 2])
    bounds = np.concatenate([[0], np.sort(r.rng.integers(0, rows + 1, groups - 1))])
    offsets = r.fresh((groups, 1, 1), r.choice([I32, I64]), bounds.reshape(-1, 1, 1))
    owners = np.eye(experts)[(np.searchsorted(bounds, np.arange(rows), "right") - 1) % experts]
    mode = r.choice(["NONE", "GATHER", "SCATTER"])
    order = np.arange(rows) if mode == "NONE" else r.rng.permutation(rows)

    def forward(x, w, *_):
        result = np.einsum("re,erk,ekn->rn", owners, x[:, order] if mode == "GATHER" else x, w, optimize=True)
        return result[None, np.argsort(order)] if mode == "SCATTER" else result[None]

    if op.endswith("bwd"):
        other = r.operand((1, rows, n))
        inputs, build = [other, tokens, offsets], with_dims((experts, k, n), method(r, op))
        reference = lambda dy, x, _: np.einsum("re,rk,rn->ekn", owners, x[0], dy[0], optimize=True)  # noqa: E731
    else:
        other = r.operand((experts, k, n))
        indices = {"NONE": [], "GATHER": [order], "SCATTER": [order // 2, order % 2]}[mode]
        inputs = [tokens, other, offsets, *(r.fresh((1, rows, 1), I32, index.reshape(1, -1, 1)) for index in indices)]
        reference, build = forward, method(r, op, mode=getattr(treadle.moe_grouped_matmul_mode, mode), top_k=2)
    r.add(op, inputs, reference, build, error=1024 if {tokens.dtype, other.dtype} <= {E4M3, E5M2} else 16)


@grows("moe_mlp", "moe_mlp_backward")
def moe_mlp(r, op):
    tokens, top, experts, d, n = (r.choice(sizes) for sizes in ([2, 9, 33], [1, 3], [1, 4], [5, 16], [3, 8]))
    ids = r.rng.integers(-1, experts, (tokens, top))
    x, dy, up, down = (r.fresh(shape, F32) for shape in [(tokens, d)] * 2 + [(experts, 2 * n, d), (experts, d, n)])
    inputs = [x, up, down, r.fresh(ids.shape, r.choice([I32, I64]), ids), r.fresh(ids.shape, r.choice([F32, BF16]))]
    if op == "moe_mlp":
        r.add(op, inputs, lambda x, up, down, _, w: plain_layer(x, up, down, ids, w, x)[0], method(r, op), error=64)
        return
    slots = np.argsort(np.where(ids < 0, experts, ids), axis=None, kind="stable")
    gate, value = np.split(np.einsum("rd,rnd->rn", x.exact[slots // top], up.exact[ids.flat[slots]]), 2, axis=1)
    saved = np.hstack([gate, value, gate * sigmoid(gate) * value * inputs[4].exact.flat[slots][:, None]])
    r.add(
        op,
        [dy, *inputs, r.fresh(saved.shape, F32, saved)],
        lambda dy, x, up, down, _, w, __: plain_layer(x, up, down, ids, w, dy)[1:],
        method(r, op),
        error=64,
    )
