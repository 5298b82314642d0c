"""Growers for convolutions and resampling."""

import numpy as np
import references as ref
from number_formats import E4M3, E5M2, I8, I32
from random_graph import require

import treadle

from .registry import add_packing, grows, method, with_dims


@grows("conv_fprop", "conv_dgrad", "conv_wgrad")
def convolution(r, op):
    x = r.pick(range(3, 6))
    require(min(x.shape[1:]) > 0 and x.exact.size < 6000)
    spatial = x.shape[2:]
    groups = r.choice([n for n in (1, 1, 2, 3, x.shape[1]) if x.shape[1] % n == 0])
    window, stride, dilation, before, after = (
        [r.choice(options) for _ in spatial] for options in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2], [0, 1, 2], [0, 1, 2])
    )
    require(
        all(n + p + q > d * (k - 1) for n, p, q, d, k in zip(spatial, before, after, dilation, window, strict=True))
    )
    shape, flipped = (groups * r.choice([1, 2, 8]), x.shape[1] // groups, *window), r.chance(0.3)
    conv = ref.Convolution(x.shape, shape, before, after, stride, dilation, flipped)
    require(np.prod(conv.result) < 30000)
    mode = treadle.convolution_mode.CONVOLUTION if flipped else treadle.convolution_mode.CROSS_CORRELATION
    build = method(
        r, op, pre_padding=before, post_padding=after, stride=stride, dilation=dilation, convolution_mode=mode
    )
    w, dy = (r.fresh(dims, x.dtype) if r.chance(0.6) else r.operand(dims) for dims in (shape, conv.result))
    inputs, reference, build = {
        "conv_fprop": ([x, w], conv.forward, build),
        "conv_dgrad": ([dy, w], conv.data_gradient, with_dims(x.shape, build)),
        "conv_wgrad": ([x, dy], conv.weight_gradient, with_dims(shape, build)),
    }[op]
    add_packing(r, op, inputs, reference, build, error=1024 if {v.dtype for v in inputs} <= {E4M3, E5M2} else 16)


@grows("causal_conv1d", "causal_conv1d_backward")
def causal_conv1d(r, op):
    x = r.pick([3], least=1)
    is_backward, has_bias, silu = op != "causal_conv1d", r.chance(0.7), r.chance(0.5)
    leading = [r.operand(x.shape)] * is_backward + [x, r.operand((x.shape[1], r.choice([1, 2, 4, 4, 11])))]
    inputs = leading + [r.operand(x.shape[1:2])] * has_bias

    def reference(*arrays):
        bias = arrays[-1] if has_bias else np.zeros(x.shape[1])
        if is_backward:
            return ref.causal_conv1d(*arrays[1:3], bias, silu, arrays[0])[: 2 + has_bias]
        return ref.causal_conv1d(*arrays[:2], bias, silu)

    activation = treadle.pointwise_mode.SWISH_FWD if silu else treadle.pointwise_mode.IDENTITY
    underflow = 2.0**-100 * silu  # A sigmoid below 2^-126 is flushed, and the other factors scale that loss.
    r.add(op, inputs, reference, method(r, op, activation=activation), compute=r.compute_type(), floor=underflow)


@grows("MAXPOOL", "AVGPOOL_INCLUDE_PADDING", "AVGPOOL_EXCLUDE_PADDING")
def pool(r, mode):
    x = r.pick(range(3, 6), least=1)
    window, stride = ([r.choice([1, 2, 3]) for _ in x.shape[2:]] for _ in range(2))
    before, after = ([r.choice(range(k)) for k in window] for _ in range(2))
    require(all(n + p + q >= k for n, p, q, k in zip(x.shape[2:], before, after, window, strict=True)))
    is_max = mode == "MAXPOOL"
    padding = r.choice(
        ["ZERO_PAD", *(["EDGE_VAL_PAD"] if "EXCLUDE" not in mode else []), *["NEG_INF_PAD"] * 3 * is_max]
    )
    how = (
        {"mode": "edge"} if padding == "EDGE_VAL_PAD" else {"constant_values": 0 if padding == "ZERO_PAD" else -np.inf}
    )
    has_index = is_max and not x.slack.any() and x.dtype != np.float64

    def reference(x):
        taps = ref.windows(x, window, stride, before, after, **how)
        if is_max:
            return (taps.max(0), taps.argmax(0)) if has_index else taps.max(0)
        return (
            taps.mean(0)
            if "INCLUDE" in mode
            else taps.sum(0) / ref.windows(np.ones(x.shape), window, stride, before, after).sum(0)
        )

    build = method(
        r,
        "resample",
        mode=getattr(treadle.resample_mode, mode),
        window=window,
        stride=stride,
        pre_padding=before,
        post_padding=after,
        padding_mode=getattr(treadle.padding_mode, padding),
        generate_index=has_index,
    )
    r.add(mode, [x], reference, build, error=0 if is_max else 16, dtypes=[r.dtype(), r.choice([I8, I32])])


@grows("NEAREST", "BILINEAR")
def interpolate(r, mode):
    x = r.pick(range(3, 6), least=1)
    extents, ones = [r.choice([n, 2 * n, n + 3, (n + 1) // 2]) for n in x.shape[2:]], [1] * (len(x.shape) - 2)
    resample = method(r, "resample", mode=getattr(treadle.resample_mode, mode), window=ones, stride=ones)
    r.add(
        mode,
        [x],
        lambda x: ref.interpolate(x, extents, mode == "BILINEAR"),
        lambda *x_, **settings: resample(*x_, **settings)[0].set_dim([*x.shape[:2], *extents]),
        error=16 * (mode == "BILINEAR"),
        floor=1e-6 * np.abs(x.exact).max() * (mode == "BILINEAR"),
    )
