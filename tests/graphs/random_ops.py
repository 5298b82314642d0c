"""For each op, a function that adds a random valid node of it to a RandomGraph."""

import inspect

import numpy as np
import references as ref
from number_formats import BF16, BOOL, COMPLEX, E2M1, E4M3, E5M2, E8M0, F16, F32, I4, I8, I32, I64, INTEGERS
from products import plain_layer, sigmoid
from random_graph import epsilon_of, require

import treadle

GROWERS = {}
EPSILON = float(np.float32(1e-3))


def grows(*ops):
    def register(grow):
        GROWERS.update({op: lambda r, op=op: grow(r, op) for op in ops})
        return grow

    return register


def with_dims(shape, build):
    """For an op whose output dims the program must set."""
    return lambda *tensors, **settings: build(*tensors, **settings).set_dim(shape)


def method(r, name, *leading, **attributes):
    return lambda *tensors, **settings: getattr(r.graph, name)(*leading, *tensors, **attributes, **settings)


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


@grows("hadamard")
def hadamard(r, op):
    x, scale = r.pick(), r.choice([1.0, 0.25])
    axis = r.choice([-1, *range(len(x.shape))])
    size = r.choice([size for size in (1, 2, 4, 8, 16, 32, 64) if x.shape[axis] % size == 0][-3:])
    build = method(r, op, block_size=size, axis=axis, scale=scale)
    r.add(op, [x], lambda x: scale * ref.hadamard(x, size, axis), build, compute=r.compute_type())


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


def add_packing(r, *arguments, **settings):
    """For the ops whose graphs hold booleans as bits."""
    r.add(*arguments, **settings)
    r.packs_masks = True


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
