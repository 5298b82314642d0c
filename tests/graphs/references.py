"""The ops in float64 NumPy, from their definitions."""

import functools
import itertools
import math

import numpy as np
from number_formats import largest, rounded_up

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gelu_tanh_slope(x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return 0.5 * (1 + np.tanh(inner)) + 0.5 * x / np.cosh(inner) ** 2 * math.sqrt(2 / math.pi) * (1 + 0.134145 * x**2)


def relu(x, negative_slope=0.0, lower_clip=0.0, upper_clip=np.inf):
    return np.minimum(np.where(x > lower_clip, x, lower_clip + negative_slope * (x - lower_clip)), upper_clip)


def relu_backward(loss, x, negative_slope=0.0, lower_clip=0.0, upper_clip=np.inf):
    return loss * np.where(x >= upper_clip, 0, np.where(x > lower_clip, 1, negative_slope))


def swish_backward(loss, x, swish_beta=1.0):
    return loss * sigmoid(swish_beta * x) * (1 + swish_beta * x * sigmoid(-swish_beta * x))


# Correctly rounded on any device.
EXACT_POINTWISE = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "bias": lambda a, b: a + b,
    "scale": lambda a, b: a * b,
    "neg": lambda a: -a,
    "identity": lambda a: a,
    "max": lambda a, b: np.maximum(a, b),
    "min": lambda a, b: np.minimum(a, b),
    "abs": lambda a: np.abs(a),
    "ceil": lambda a: np.ceil(a),
    "floor": lambda a: np.floor(a),
    "mod": lambda a, b: np.fmod(a, b),
    "cmp_eq": lambda a, b: a == b,
    "cmp_neq": lambda a, b: a != b,
    "cmp_gt": lambda a, b: a > b,
    "cmp_ge": lambda a, b: a >= b,
    "cmp_lt": lambda a, b: a < b,
    "cmp_le": lambda a, b: a <= b,
    "logical_and": lambda a, b: np.logical_and(a, b),
    "logical_or": lambda a, b: np.logical_or(a, b),
    "logical_not": lambda a: np.logical_not(a),
    "binary_select": lambda a, b, mask: np.where(mask != 0, a, b),
}

APPROXIMATE_POINTWISE = {
    "div": lambda a, b: a / b,
    "add_square": lambda a, b: a + b * b,
    "reciprocal": lambda a: 1 / a,
    "pow": lambda a, b: a**b,
    "exp": lambda a: np.exp(a),
    "log": lambda a: np.log(a),
    "sqrt": lambda a: np.sqrt(a),
    "rsqrt": lambda a: a**-0.5,
    "sin": lambda a: np.sin(a),
    "cos": lambda a: np.cos(a),
    "tan": lambda a: np.tan(a),
    "erf": lambda a: erf(a),
    "tanh": lambda a: np.tanh(a),
    "sigmoid": sigmoid,
    "relu": relu,
    "leaky_relu": relu,
    "elu": lambda a: np.where(a > 0, a, np.exp(a) - 1),
    "gelu": lambda a: 0.5 * a * (1 + erf(a / math.sqrt(2))),
    "gelu_approx_tanh": gelu_tanh,
    "softplus": lambda a: np.logaddexp(0, a),
    "swish": lambda a, swish_beta=1.0: a * sigmoid(swish_beta * a),
    "tanh_backward": lambda loss, x: loss / np.cosh(x) ** 2,
    "sigmoid_backward": lambda loss, x: loss / (2 + 2 * np.cosh(x)),
    "relu_backward": relu_backward,
    "leaky_relu_backward": relu_backward,
    "elu_backward": lambda loss, x: loss * np.exp(np.minimum(x, 0)),
    "gelu_backward": lambda loss, x: (
        loss * (0.5 + 0.5 * erf(x / math.sqrt(2)) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))
    ),
    "gelu_approx_tanh_backward": lambda loss, x: loss * gelu_tanh_slope(x),
    "softplus_backward": lambda loss, x: loss * sigmoid(x),
    "swish_backward": swish_backward,
}

POINTWISE = EXACT_POINTWISE | APPROXIMATE_POINTWISE

REDUCTIONS = {
    "ADD": lambda x, **axes: x.sum(**axes),
    "MUL": lambda x, **axes: x.prod(**axes),
    "MIN": lambda x, **axes: x.min(initial=np.inf, **axes),
    "MAX": lambda x, **axes: x.max(initial=-np.inf, **axes),
    "AMAX": lambda x, **axes: np.abs(x).max(initial=0, **axes),
    "AVG": lambda x, **axes: x.sum(**axes) / np.ones(x.shape).sum(**axes),
    "NORM1": lambda x, **axes: np.abs(x).sum(**axes),
    "NORM2": lambda x, **axes: np.sqrt((np.abs(x) ** 2).sum(**axes)),
    "MUL_NO_ZEROS": lambda x, **axes: np.where(x == 0, 1, x).prod(**axes),
}


def average(x, axes):
    return REDUCTIONS["AVG"](x, axis=tuple(axes), keepdims=True)


def sum_to(x, shape):
    return x.sum(axis=tuple(axis for axis, extent in enumerate(shape) if extent == 1), keepdims=True)


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def norm(x, scale, bias, axes, epsilon, centered=True):
    """Y, the mean and the inverse deviation."""
    mean = average(x, axes) if centered else 0
    inverse = (average((x - mean) ** 2, axes) + epsilon) ** -0.5
    return (x - mean) * inverse * scale + bias, mean, inverse


def norm_backward(dy, x, scale, mean, inverse, axes, centered=True):
    """DX, DSCALE and DBIAS."""
    normal, weighted = (x - mean) * inverse, dy * scale
    dx = inverse * (weighted - centered * average(weighted, axes) - normal * average(weighted * normal, axes))
    return dx, sum_to(dy * normal, scale.shape), sum_to(dy, scale.shape)


def pad(x, before, after, **how):
    return np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], **how)


def taps(padded_shape, window, stride, dilation):
    """Yields each place in a window, with the index that takes it from every window."""
    for tap in itertools.product(*map(range, window)):
        ranges = zip(tap, window, padded_shape[2:], stride, dilation, strict=True)
        yield tap, (..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, n, s, d in ranges))


class Convolution:
    def __init__(self, image, filter_, pre_padding, post_padding, stride, dilation, flipped=False):
        self.image, self.filter, self.padding = image, filter_, (pre_padding, post_padding)
        self.groups = image[1] // filter_[1]
        self.flip = (..., *[slice(None, None, -1 if flipped else 1)] * len(stride))
        self.padded = pad(np.zeros(image), *self.padding).shape
        self.taps = list(taps(self.padded, filter_[2:], stride, dilation))
        self.result = (image[0], filter_[0], *np.zeros(self.padded)[self.taps[0][1]].shape[2:])

    def forward(self, x, w):
        x, w = self._grouped(pad(x, *self.padding), 1), self._grouped(w[self.flip], 0)
        terms = (np.einsum("ngc...,gkc->ngk...", x[index], w[(..., *tap)]) for tap, index in self.taps)
        return sum(terms).reshape(self.result)

    def data_gradient(self, dy, w):
        dy, w, dx = self._grouped(dy, 1), self._grouped(w[self.flip], 0), self._grouped(np.zeros(self.padded), 1)
        for tap, index in self.taps:
            dx[index] += np.einsum("ngk...,gkc->ngc...", dy, w[(..., *tap)])
        inside = (slice(p, p + n) for p, n in zip(self.padding[0], self.image[2:], strict=True))
        return dx.reshape(self.padded)[(..., *inside)]

    def weight_gradient(self, x, dy):
        x, dy, dw = (
            self._grouped(pad(x, *self.padding), 1),
            self._grouped(dy, 1),
            self._grouped(np.zeros(self.filter), 0),
        )
        axes = "xyz"[: len(self.image) - 2]
        for tap, index in self.taps:
            dw[(..., *tap)] = np.einsum(f"ngk{axes},ngc{axes}->gkc", dy, x[index])
        return dw.reshape(self.filter)[self.flip]

    def _grouped(self, array, axis):
        shape = array.shape
        return array.reshape(*shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :])


def causal_conv1d(x, w, bias, silu, dy=None):
    """With `dy`, the gradients of x, w and the bias."""
    conv = Convolution(x.shape, (len(w), 1, w.shape[1]), [w.shape[1] - 1], [0], [1], [1])
    z = conv.forward(x, w[:, None]) + bias[:, None]
    gate = 1 / (1 + np.exp(-z))
    if dy is None:
        return z * gate if silu else z
    dz = dy * gate * (1 + z * (1 - gate)) if silu else dy
    return conv.data_gradient(dz, w[:, None]), conv.weight_gradient(x, dz)[:, 0], dz.sum((0, 2))


def windows(x, window, stride, pre_padding, post_padding, **how):
    """The windows' elements along a new first axis."""
    padded = pad(x, pre_padding, post_padding, **how)
    return np.stack([padded[index] for _, index in taps(padded.shape, window, stride, [1] * len(window))])


def interpolate(x, extents, linear):
    for axis, extent in enumerate(extents, start=2):
        count = x.shape[axis]
        if linear:
            centres = (np.arange(extent) + 0.5) * count / extent - 0.5
            x = np.apply_along_axis(functools.partial(np.interp, centres, np.arange(count)), axis, x)
        else:
            x = x.take(np.arange(extent) * count // extent, axis)
    return x


def rope(x, angles, scale, backward=False):
    """As a matrix for each position, whose transpose is the gradient."""
    positions, channels, half = x.shape[2], x.shape[3], angles.shape[3] // 2
    matrix = np.tile(np.eye(channels), (positions, 1, 1))
    for index, channel in enumerate(range(channels - 2 * half, channels)):
        angle = angles[:positions, 0, 0, index]
        matrix[:, channel, channel] = np.cos(angle)
        matrix[:, channel, channel + (half if index < half else -half)] = np.sin(angle) * (-1 if index < half else 1)
    return scale * np.einsum("sji,bhsj->bhsi" if backward else "sij,bhsj->bhsi", matrix, x)


def rotary(x, cos, sin, backward=False):
    """As a matrix for each row."""
    rotated = np.arange(cos.shape[-1])
    half = rotated.size // 2
    matrix = np.tile(np.eye(x.shape[-1]), (*cos.shape[:-1], 1, 1))
    matrix[..., rotated, rotated] = cos
    matrix[..., rotated, np.roll(rotated, half)] = np.where(rotated < half, -sin, sin)
    return np.einsum("...ji,...j->...i" if backward else "...ij,...j->...i", matrix, x)


def stretched(scales, block, shape):
    return scales[np.ix_(*(np.arange(n) // size for n, size in zip(shape, block, strict=True)))]


def block_quantize(x, axis, size, dtype, scale_dtype):
    """Y before its rounding, and the scales."""
    amax = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], size), axis)
    scales = rounded_up(amax / largest(dtype), scale_dtype)
    return x / np.take(scales, np.arange(x.shape[axis]) // size, axis), scales


def tile_offsets(rows, blocks):
    """Where F8_128x4 puts each scale of a matrix."""
    r, c = np.ogrid[:rows, :blocks]
    return 512 * (r // 128 * -(-blocks // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4


def philox(key, counter):
    """Philox-4x32-10 on Python integers."""
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def uniform(seed, offset, count):
    words = [philox([seed % 2**32, seed >> 32], [i, 0, offset % 2**32, offset >> 32])[0] for i in range(count)]
    return (np.array(words, np.int64) >> 8 | 1) / 2**24


def attention_scores(q, k, scale, causal):
    scores = scale * q @ np.repeat(k, q.shape[1] // k.shape[1], 1).swapaxes(2, 3)
    return np.where(np.tri(*scores.shape[2:], dtype=bool) | (not causal), scores, -np.inf)


def attention(q, k, v, scale, causal):
    return softmax(attention_scores(q, k, scale, causal), 3) @ np.repeat(v, q.shape[1] // v.shape[1], 1)


def attention_backward(weights, q, k, v, o, do, scale):
    """For K and V with one head, or with as many as Q."""
    scores = scale * weights * (do @ v.swapaxes(2, 3) - (do * o).sum(3, keepdims=True))
    return scores @ k, sum_to(scores.swapaxes(2, 3) @ q, k.shape), sum_to(weights.swapaxes(2, 3) @ do, v.shape)


def hstu(q, k, v, do, scale, causal, size):
    """O and the three gradients, with `size` applied to the factors of each product after the first."""
    scores = np.maximum(attention_scores(q, k, scale, causal), -500)
    weights = size(scores * sigmoid(scores))
    slopes = scale * size(swish_backward(1, scores)) * (size(do) @ size(v).swapaxes(2, 3))
    d_k, d_v = slopes.swapaxes(2, 3) @ size(q), weights.swapaxes(2, 3) @ size(do)
    return weights @ size(v), slopes @ size(k), sum_to(d_k, k.shape), sum_to(d_v, v.shape)


def listed_blocks(width):
    def reference(indices, counts):
        live = np.where(np.arange(indices.shape[3]) < counts, indices, -1)
        return (live[..., None] == np.arange(width)).any(3)

    return reference


def covered_blocks(keys, rows, columns):
    def reference(bounds):
        kept = (np.arange(keys)[:, None] < bounds[:, :, :, None]).sum(4) % 2
        kinds = np.zeros((*kept.shape[:2], -(-kept.shape[2] // rows), -(-keys // columns)))
        for b, h, i, j in np.ndindex(kinds.shape):
            block = kept[b, h, i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
            kinds[b, h, i, j] = int(block.any()) + int(block.all())
        return kinds

    return reference


def expert_layer(x, up, down, ids, shares, dy, bound=False):
    """Y, and the gradients of X, both weights and the shares. With `bound`, the gate is open whatever its sign."""
    gate, value = np.split(np.einsum("td,tknd->tkn", x, up[ids]), 2, 2)
    opened, slope = (gate, 1.1) if bound else (gate * sigmoid(gate), swish_backward(1, gate))
    hidden, back = opened * value, np.einsum("td,tkdn->tkn", dy, down[ids])
    projection = shares[..., None] * np.concatenate([back * value * slope, back * opened], 2)
    owners = np.eye(len(up))[ids]
    return (
        np.einsum("tk,tkn,tkdn->td", shares, hidden, down[ids]),
        np.einsum("tkn,tknd->td", projection, up[ids]),
        np.einsum("tke,tkn,td->end", owners, projection, x, optimize=True),
        np.einsum("tke,tkn,td->edn", owners, shares[..., None] * hidden, dy, optimize=True),
        (back * hidden).sum(2),
    )


def hadamard(x, size, axis=-1):
    matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)])
    last = np.moveaxis(x, axis, -1)
    return np.moveaxis((last.reshape(-1, size) @ matrix).reshape(last.shape), -1, axis)
