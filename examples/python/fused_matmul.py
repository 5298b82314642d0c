"""Two products of one input, a SwiGLU gate and the result's amax. On Hopper they share a kernel."""

import ml_dtypes
import numpy as np

import treadle
from treadle import data_type

TOKENS, WIDTH, HIDDEN = 96, 256, 512
random = np.random.default_rng(0)
x = random.standard_normal((1, TOKENS, WIDTH)).astype(ml_dtypes.bfloat16)
w_gate, w_value = (random.standard_normal((2, 1, HIDDEN, WIDTH)) / WIDTH**0.5).astype(ml_dtypes.bfloat16).swapaxes(2, 3)

# With CUDA tensors in place of the arrays, nothing else changes.
with treadle.Graph(handle="auto", intermediate_data_type=data_type.FLOAT, compute_data_type=data_type.FLOAT) as graph:
    result = graph.mul(graph.swish(graph.matmul(x, w_gate)), graph.matmul(x, w_value))
    stored = graph.identity(result).set_output(True).set_data_type(data_type.BFLOAT16)
    largest = graph.reduction(result, mode=treadle.reduction_mode.AMAX)
    largest.set_output(True).set_dim([1, 1, 1]).set_data_type(data_type.FLOAT)
graph.set_io_tuples([x, w_gate, w_value], [stored, largest])
print(graph.explain())

y, amax = graph(x, w_gate, w_value)

gate, value = (x.astype(np.float64) @ w.astype(np.float64) for w in (w_gate, w_value))
expected = gate / (1 + np.exp(-gate)) * value
np.testing.assert_allclose(y.astype(np.float64), expected, rtol=2**-8, atol=1e-4)
np.testing.assert_allclose(amax.item(), np.abs(expected).max(), rtol=1e-5)
print("the result is within one bf16 rounding of the reference")
