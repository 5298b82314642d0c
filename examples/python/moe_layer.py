"""A mixture-of-experts layer as one operation: routing, SwiGLU experts and the weighted sum."""

import numpy as np

import treadle

TOKENS, TOP, EXPERTS, WIDTH, HIDDEN = 50, 2, 8, 64, 32
random = np.random.default_rng(0)
x = random.standard_normal((TOKENS, WIDTH), np.float32)
w_up = random.standard_normal((EXPERTS, 2 * HIDDEN, WIDTH), np.float32) / np.float32(WIDTH**0.5)
w_down = random.standard_normal((EXPERTS, WIDTH, HIDDEN), np.float32) / np.float32(HIDDEN**0.5)
scores = random.random((TOKENS, EXPERTS), np.float32)
expert_ids = np.argsort(-scores)[:, :TOP].astype(np.int32)
expert_weights = np.take_along_axis(scores, expert_ids, 1)
inputs = [x, w_up, w_down, expert_ids, expert_weights]

# With CUDA tensors in place of the arrays, nothing else changes.
with treadle.Graph(handle="auto") as graph:
    result, _ = graph.moe_mlp(*inputs)
    result.set_output(True)
graph.set_io_tuples(inputs, [result])
print(graph.explain())

y = graph(*inputs)

gate, value = np.split(np.einsum("td,tknd->tkn", x.astype(np.float64), w_up[expert_ids]), 2, axis=2)
expected = np.einsum("tk,tkn,tkdn->td", expert_weights, gate / (1 + np.exp(-gate)) * value, w_down[expert_ids])
np.testing.assert_allclose(y, expected, atol=1e-5)
print("the layer matches a plain version")
