"""Growers for the norms."""

import numpy as np
import references as ref
from number_formats import I64
from random_graph import epsilon_of

import treadle

from .registry import add_packing, grows, method

EPSILON = float(np.float32(1e-3))


def norm_geometry(r, op):
    """X, the axes to normalise, and the dims of the scale and of the statistics."""
    x = r.pick(range(3 if op.startswith("instance") else 2, 6), least=1)
    rank = len(x.shape)
    if op.startswith(("instance", "batch", "dbn")):
        axes, scaled = [axis for axis in range(rank) if axis > 1 or (axis == 0 and not op.startswith("instance"))], [1]
    else:
        axes = [axis for axis in range(1, rank) if r.chance(0.4)] if r.chance(0.4) else [rank - 1]
        scaled = [0, *axes] if op.startswith("ada") else axes
    return (
        x,
        axes,
        [n if axis in scaled else 1 for axis, n in enumerate(x.shape)],
        [1 if axis in axes else n for axis, n in enumerate(x.shape)],
    )


@grows("layernorm", "rmsnorm", "adalayernorm", "instancenorm")
def norm(r, op):
    x, axes, scale, _ = norm_geometry(r, op)
    is_training, centered = r.chance(0.5), op != "rmsnorm"
    kept = [0, 1, 2] if is_training and centered else [0, 2] if is_training else [0]
    phase = treadle.norm_forward_phase.TRAINING if is_training else treadle.norm_forward_phase.INFERENCE
    add_packing(
        r,
        op,
        [x, r.operand(scale), r.operand(scale)],
        lambda *x: [ref.norm(*x, axes, EPSILON, centered)[index] for index in kept],
        method(r, op, phase, epsilon=r.graph.scalar(EPSILON, rank=len(scale))),
        compute=r.compute_type(),
    )


@grows("layernorm_backward", "rmsnorm_backward", "adalayernorm_backward", "instancenorm_backward", "batchnorm_backward")
def norm_backward(r, op):
    x, axes, scale, statistics = norm_geometry(r, op)
    inputs = [r.operand(x.shape), x, r.operand(scale), r.operand(statistics), r.operand(statistics, positive=True)]
    if op == "rmsnorm_backward":
        count = r.choice([2, 3])
        del inputs[3]
        reference = lambda dy, x, scale, inverse: ref.norm_backward(dy, x, scale, 0, inverse, axes, False)[:count]  # noqa: E731
        build = method(r, op, has_dbias=count == 3)
    else:
        reference, build = lambda *x: ref.norm_backward(*x, axes), method(r, op)
    # DX is a difference of terms of this size, and may be far smaller.
    dy, _, gain, *_, inverse = (np.abs(v.exact) for v in inputs)
    normal = (np.abs(x.exact) + np.abs(inputs[3].exact) * (op != "rmsnorm_backward")) * inverse
    terms = inverse * (dy * gain + ref.average(dy * gain, axes) + normal * ref.average(dy * gain * normal, axes))
    compute = r.compute_type()
    add_packing(r, op, inputs, reference, build, compute=compute, floor=[4 * epsilon_of(compute) * terms, 0, 0])


def running(old_mean, old_variance, mean, variance, count):
    return 0.75 * old_mean + 0.25 * mean, 0.75 * old_variance + 0.25 * variance * count / max(count - 1, 1)


@grows("batchnorm", "batchnorm_inference", "genstats", "bn_finalize", "dbn_weight")
def batch_norm(r, op):
    x, axes, shape, _ = norm_geometry(r, "batch")
    count = x.exact.size // x.shape[1]
    a, b, c, d = (r.operand(shape, positive=index == 1) for index in range(4))
    epsilon_, momentum = (r.graph.scalar(value, rank=len(shape)) for value in (EPSILON, 0.25))

    def training(x, scale, bias, old_mean, old_variance):
        y, mean, inverse = ref.norm(x, scale, bias, axes, EPSILON)
        return y, mean, inverse, *running(old_mean, old_variance, mean, ref.average((x - mean) ** 2, axes), count)

    def finalize(total, squares, scale, bias):
        mean, variance = total / 64, np.maximum(squares / 64 - (total / 64) ** 2, 0)
        inverse = (variance + EPSILON) ** -0.5
        return scale * inverse, bias - mean * scale * inverse, mean, inverse

    def weight_gradient(dy, x, mean, inverse, scale):
        _, dscale, dbias = ref.norm_backward(dy, x, scale, mean, inverse, axes)
        slope = -scale * inverse**2 * dscale / count
        return dscale, dbias, scale * inverse, slope, -scale * inverse * dbias / count - slope * mean

    inputs, reference, build = {
        "batchnorm": ([x, a, b, c, d], training, method(r, op, epsilon=epsilon_, momentum=momentum)),
        "batchnorm_inference": (
            [x, a, b, c, d],
            lambda x, mean, inverse, scale, bias: (x - mean) * inverse * scale + bias,
            method(r, op),
        ),
        "genstats": ([x], lambda x: (ref.sum_to(x, shape), ref.sum_to(x * x, shape)), method(r, op)),
        "bn_finalize": (
            [a, b, c, d],
            finalize,
            method(r, op, epsilon=epsilon_, accum_count=r.graph.scalar(64, I64, rank=len(shape))),
        ),
        "dbn_weight": ([r.operand(x.shape), x, a, b, c], weight_gradient, method(r, op)),
    }[op]
    add_packing(r, op, inputs, reference, build, compute=r.compute_type())
