"""A channels-last convolution with a bias, a residual, ReLU and the statistics that a batch norm needs."""

import numpy as np

import treadle

rng = np.random.default_rng(0)


def channels_last(n, c, h, w):
    return rng.standard_normal((n, h, w, c)).astype(np.float16).transpose(0, 3, 1, 2)


arrays = [channels_last(*dims) for dims in [(2, 64, 7, 7), (64, 64, 3, 3), (1, 64, 1, 1)]]
handle = treadle.create_handle("cpu")  # With a GPU's handle and tensors, this graph is one kernel and a small sum.
FLOAT = treadle.data_type.FLOAT

with treadle.Graph(handle=handle, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    x, w, bias = arrays
    y = graph.conv_fprop(x, w, padding=[1, 1], stride=[1, 1], dilation=[1, 1])
    y = graph.relu(graph.add(graph.bias(y, bias), x))
    outputs = [tensor.set_output(True).set_data_type(FLOAT) for tensor in (y, *graph.genstats(y))]

graph.set_io_tuples(arrays, outputs)
result, total, squares = graph(*arrays)

padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
expected = np.maximum(np.einsum("nchwrs,kcrs->nkhw", windows, w) + bias + x, 0)
np.testing.assert_allclose(result, expected, atol=1e-3)
np.testing.assert_allclose(total.ravel(), expected.sum((0, 2, 3)), rtol=1e-4)
np.testing.assert_allclose(squares.ravel(), (expected**2).sum((0, 2, 3)), rtol=1e-4)
print(graph.explain())
