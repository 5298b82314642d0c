"""A residual add, an RMS norm and MXFP8 quantisation. On a GPU they are one kernel, which reads each input once."""

import ml_dtypes
import numpy as np

import treadle
from treadle import data_type

ROWS, WIDTH, BLOCK, EPSILON = 64, 1024, 32, 1e-5


def describe(graph: treadle.pygraph) -> dict[str, treadle.tensor]:
    x = graph.tensor([ROWS, WIDTH], [WIDTH, 1], name="x")
    residual = graph.tensor([ROWS, WIDTH], [WIDTH, 1], name="residual")
    gamma = graph.tensor([1, WIDTH], [WIDTH, 1], name="gamma")
    epsilon = graph.tensor([1, 1], [1, 1], data_type.FLOAT, is_pass_by_value=True, name="epsilon")

    stream = graph.add(x, residual).set_output(True)
    normed, _ = graph.rmsnorm(treadle.norm_forward_phase.INFERENCE, stream, gamma, epsilon=epsilon)
    y, scales = graph.block_scale_quantize(normed, BLOCK)
    y.set_output(True).set_data_type(data_type.FP8_E4M3)
    scales.set_output(True).set_data_type(data_type.FP8_E8M0)
    graph.build([treadle.heur_mode.A])
    return {
        "x": x,
        "residual": residual,
        "gamma": gamma,
        "epsilon": epsilon,
        "stream": stream,
        "y": y,
        "scales": scales,
    }


handle = treadle.create_handle("cpu")  # With "cuda" and CUDA tensors, nothing else changes.
graph = treadle.pygraph("norm", data_type.BFLOAT16, data_type.FLOAT, data_type.FLOAT, handle=handle)
tensors = describe(graph)
print(graph.explain())

random = np.random.default_rng(0)
arrays = {
    name: random.standard_normal(tensors[name].get_dim()).astype(ml_dtypes.bfloat16)
    for name in ("x", "residual", "gamma")
}
arrays |= {
    "epsilon": np.array([EPSILON], np.float32),
    "stream": np.empty((ROWS, WIDTH), ml_dtypes.bfloat16),
    "y": np.empty((ROWS, WIDTH), ml_dtypes.float8_e4m3fn),
    "scales": np.empty((ROWS, WIDTH // BLOCK), ml_dtypes.float8_e8m0fnu),
}
workspace = np.empty(graph.get_workspace_size(), np.uint8)
graph.execute({tensors[name]: array for name, array in arrays.items()}, workspace, handle)

stream, gamma, y, scales = (arrays[name].astype(np.float64) for name in ("stream", "gamma", "y", "scales"))
expected = stream / np.sqrt((stream**2).mean(1, keepdims=True) + EPSILON) * gamma
np.testing.assert_allclose(y * scales.repeat(BLOCK, 1), expected, rtol=2**-4, atol=1e-3)
print("the dequantised result is within one e4m3 rounding of the norm")
