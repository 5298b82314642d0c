"""Inputs and checks that the matmul and MoE tests share."""

import ml_dtypes
import numpy as np
import pytest

BF16, FP16 = ml_dtypes.bfloat16, np.float16
E4M3, E5M2, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu
E2M1, INT4 = ml_dtypes.float4_e2m1fn, ml_dtypes.int4
HOPPER, SMALL, GENERIC = "hopper_matmul", "small_matmul", "generic_matmul"

on_gpu = pytest.mark.devices("emulated", "cuda")
# Each emulated kernel costs a host compile, so most variants run there only in a slow run.
without_emulator = pytest.mark.devices("cpu", "cuda")


def skip_unless_slow_on_emulator(device, slow):
    if device.name == "emulated" and not slow:
        pytest.skip("costs a compile; pass --slow")


def normal(rng, shape, dtype=BF16, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(dtype)


def small_integers(rng, shape, dtype=BF16, largest=2):
    """Sums of their products are exact, so a result must equal its reference."""
    return rng.integers(-largest, largest + 1, shape).astype(np.float32).astype(dtype)


def column_major(array):
    return np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)


def in_order(array, order):
    return column_major(array) if order == "column" else array


def exact(array):
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def product(a, b):
    return exact(a) @ exact(b)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def plain_layer(x, w_up, w_down, ids, weights, dy):
    """The output and the four gradients, one expert at a time."""
    x, w_up, w_down, weights, dy = map(exact, (x, w_up, w_down, weights, dy))
    y, dx, dw_up, dw_down, dweights = map(np.zeros_like, (x, x, w_up, w_down, weights))
    for expert in range(len(w_up)):
        token, choice = np.nonzero(ids == expert)
        weight = weights[token, choice, None]
        gate, value = np.split(x[token] @ w_up[expert].T, 2, axis=1)
        activation = gate * sigmoid(gate) * value
        out = activation @ w_down[expert].T
        np.add.at(y, token, weight * out)
        dweights[token, choice] = (dy[token] * out).sum(1)
        dw_down[expert] = (weight * dy[token]).T @ activation
        dactivation = weight * dy[token] @ w_down[expert]
        slope = sigmoid(gate) * (1 + gate * (1 - sigmoid(gate)))
        dprojection = np.hstack([dactivation * value * slope, dactivation * gate * sigmoid(gate)])
        dw_up[expert] = dprojection.T @ x[token]
        np.add.at(dx, token, dprojection @ w_up[expert])
    return y, dx, dw_up, dw_down, dweights


def assert_rounded(result, expected, noise=1e-5, label=""):
    """`result` is `expected` rounded to its type, give or take `noise` times the largest value."""
    tolerance = noise * np.abs(expected).max(initial=0)
    rounding = float(ml_dtypes.finfo(result.dtype).eps) / 2
    np.testing.assert_allclose(exact(result), expected, rtol=rounding, atol=tolerance, equal_nan=False, err_msg=label)


def assert_equal(result, expected, label=""):
    np.testing.assert_array_equal(exact(result), exact(np.asarray(expected).astype(result.dtype)), err_msg=label)


def relative_error(result, expected):
    return np.linalg.norm(exact(result) - expected) / np.linalg.norm(expected)


def as_if_large(graph):
    """At the sizes of tests, the kernel for small products would stand in for the main one."""
    return graph.deselect_engines([SMALL])


def runs(device, slow, graph, *outputs, engine=""):
    """(name, results) of every plan of `engine`; on the emulator in a quick run, of only the best."""
    if device.name != "emulated" or slow:
        return graph.run_every_plan(*outputs, engine=engine)
    return [next((graph if engine == SMALL else as_if_large(graph)).run_every_plan(*outputs, engine=engine))]
