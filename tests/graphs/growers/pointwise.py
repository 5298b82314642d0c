"""Growers for pointwise ops, reductions, and ops that depend on an element's position."""

import inspect

import numpy as np
import references as ref
from number_formats import BOOL, COMPLEX, F32, I32, I64, INTEGERS
from random_graph import epsilon_of, require

import treadle

from .registry import grows, method, with_dims


@grows(*ref.POINTWISE)
def pointwise(r, op):
    function = ref.POINTWISE[op]
    arity = sum(p.default is p.empty for p in inspect.signature(function).parameters.values())
    is_complex = op in ("add", "sub", "mul", "div", "neg", "identity", "add_square") and r.chance(0.25)
    first = r.pick(is_complex=is_complex)
    inputs = [first] + [r.operand(first.shape, broadcast=True, is_complex=is_complex) for _ in range(arity - 1)]
    inputs = [inputs[index] for index in r.rng.permutation(arity)]
    attributes = {}
    if "relu" in op and (op.startswith("leaky") or r.chance(0.5)):
        attributes["negative_slope"] = 0.125
    if op.startswith("relu") and r.chance(0.5):
        attributes |= {"lower_clip": -0.5, "upper_clip": 0.75}
    if "swish" in op and r.chance(0.5):
        attributes["swish_beta"] = 1.75
    is_exact = op in ref.EXACT_POINTWISE and not is_complex
    compute = (
        r.choice(COMPLEX) if is_complex else r.choice([I32, I64]) if is_exact and r.chance(0.15) else r.compute_type()
    )
    # These jump where a corner of the inputs' slack need not show it.
    if op in ("mod", "cmp_eq", "cmp_neq", "binary_select") or op.startswith("logical"):
        require(not any(v.slack.any() for v in inputs))
    if op == "binary_select" and compute in INTEGERS:
        inputs[2] = r.fresh(inputs[2].shape, BOOL)
    size = np.prod([max(1, np.abs(v.exact).max(initial=0)) for v in inputs])
    r.add(
        op,
        inputs,
        lambda *x: function(*x, **attributes),
        method(r, op, **attributes),
        compute=compute,
        pointwise=True,
        error=0 if is_exact else 8,
        floor=0 if is_exact else 8 * epsilon_of(compute) * size,
    )


@grows("gen_index")
def gen_index(r, op):
    x = r.pick()
    axis = r.choice(range(len(x.shape)))
    was_used = x.is_used
    r.add(op, [x], lambda x: np.indices(x.shape)[axis], method(r, op, axis=axis), error=0)
    x.is_used = was_used


@grows(*ref.REDUCTIONS)
def reduction(r, mode):
    is_complex = mode in ("ADD", "MUL", "AVG", "NORM2") and r.chance(0.15)
    x = r.pick(is_complex=is_complex)
    axes = tuple(axis for axis in range(len(x.shape)) if r.chance(0.5))
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    is_order = mode in ("MIN", "MAX", "AMAX")
    compute = (
        r.choice(COMPLEX) if is_complex else I32 if (is_order or mode == "ADD") and r.chance(0.15) else r.compute_type()
    )
    require(mode != "MUL_NO_ZEROS" or not x.slack.any())
    # A long product leaves the range of fp32 on the way.
    require("MUL" not in mode or x.exact.size <= 16 * np.prod(shape))
    r.add(
        mode,
        [x],
        lambda x: ref.REDUCTIONS[mode](x, axis=axes, keepdims=True),
        with_dims(shape, method(r, "reduction", mode=getattr(treadle.reduction_mode, mode))),
        compute=compute,
        error=0 if is_order else 16,
        floor=1e-30 * ("MUL" in mode),
    )


@grows("softmax")
def softmax(r, op):
    x = r.pick()
    axis = r.choice(range(len(x.shape)))
    r.add(op, [x], lambda x: ref.softmax(x, axis), method(r, op, axis=axis), compute=r.compute_type(), floor=1e-30)


@grows("rope", "rope_backward")
def rope(r, op):
    x = r.pick([4], least=1)
    rotated, scale = 2 * r.choice([x.shape[3] // 2, x.shape[3] // 4]), r.choice([1.0, 0.5])
    require(rotated > 0)
    angles = r.fresh((x.shape[2] + r.choice([0, 2]), 1, 1, rotated), F32)
    r.add(
        op,
        [x, angles],
        lambda *x: ref.rope(*x, scale, op != "rope"),
        method(r, op, output_scale=scale, rope_dim=rotated),
    )


@grows("rotary")
def rotary(r, op):
    x, backward = r.pick(least=1), r.chance(0.5)
    rotated = 2 * r.choice([x.shape[-1] // 2, x.shape[-1] // 4])
    require(0 < rotated <= 128 and x.exact.size * x.shape[-1] < 10**6)
    shape = [*(n if r.chance(0.6) else 1 for n in x.shape[:-1]), rotated]
    inputs = [x, r.operand(shape), r.operand(shape)]
    r.add(op, inputs, lambda *x: ref.rotary(*x, backward), method(r, op, backward=backward), compute=r.compute_type())


@grows("diagonal_band_mask")
def band_mask(r, op):
    x = r.pick(range(2, 6))
    per_batch = [x.shape[0] if len(x.shape) > 2 else 1] + [1] * (len(x.shape) - 1)
    queries, keys, bound = (r.fresh(per_batch, I32) for _ in range(3))
    side, is_strict = r.choice(["left_bound", "shift_right_bound"]), r.chance(0.5)
    row, column = np.indices(x.shape)[-2:]
    diagonal = row + keys.exact - queries.exact
    margin = column + bound.exact - diagonal if side == "left_bound" else diagonal + bound.exact - column
    mode = treadle.pointwise_mode.CMP_GT if is_strict else treadle.pointwise_mode.CMP_GE
    build = method(
        r, op, b=-9.0, seq_len_q=queries.tensor, seq_len_kv=keys.tensor, comparison_mode=mode, **{side: bound.tensor}
    )
    r.add(op, [x], lambda x: np.where(margin >= is_strict, x, -9), build, error=0)


@grows("UNIFORM", "BERNOULLI", "NORMAL")
def rng(r, distribution):
    shape = r.pick().shape
    count, seed, offset = int(np.prod(shape)), int(r.rng.integers(2**50)), int(r.rng.integers(2**40))
    require(count < 2000)
    u = ref.uniform(seed, offset, 2 * count)
    normal = np.sqrt(-2 * np.log(u[::2])) * np.cos(2 * np.pi * u[1::2])
    values = {"UNIFORM": u[:count], "BERNOULLI": u[:count] < 0.25, "NORMAL": normal}[distribution].reshape(shape)
    state = [r.fresh((1,), I64, np.array([word])).tensor for word in (seed, offset)]
    build = method(
        r,
        "rng",
        *state,
        distribution=getattr(treadle.rng_distribution, distribution),
        dim=shape,
        bernoulli_probability=0.25,
    )
    r.add(distribution, [], lambda: values, build, error=0, floor=1e-5 * (distribution == "NORMAL"))
