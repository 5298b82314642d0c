"""A convolution, a bias, ReLU and max pooling as one graph, on NumPy arrays."""

import numpy as np

import treadle

rng = np.random.default_rng(0)
image = rng.standard_normal((2, 3, 16, 16), np.float32)
filters = rng.standard_normal((8, 3, 3, 3), np.float32)
bias = rng.standard_normal((1, 8, 1, 1), np.float32)

with treadle.Graph(handle=treadle.create_handle("cpu"), inputs=[image, filters, bias], outputs=["pool::Y"]) as graph:
    features = graph.conv_fprop(image, filters, padding=[0, 0], stride=[1, 1], dilation=[1, 1])
    features = graph.relu(graph.bias(features, bias))
    pooled, _ = graph.resample(features, treadle.resample_mode.MAXPOOL, window=[2, 2], stride=[2, 2], name="pool")
    pooled.set_output(True)

result = graph(image, filters, bias)

windows = np.lib.stride_tricks.sliding_window_view(image.astype(float), (3, 3), (2, 3))
expected = np.maximum(np.einsum("nchwrs,kcrs->nkhw", windows, filters) + bias, 0)
np.testing.assert_allclose(result, expected.reshape(2, 8, 7, 2, 7, 2).max((3, 5)), atol=1e-5)
print(graph.explain())
