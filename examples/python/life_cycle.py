"""A graph's life on the CPU, with NumPy: build it, run it on two shapes, store it and restore it."""

import numpy as np

import treadle

handle = treadle.create_handle("cpu")
graph = treadle.pygraph("layer", np.float32, np.float32, np.float32, handle=handle, is_override_shape_enabled=True)
x = graph.tensor(dim=[1, 8, 32], stride=[256, 32, 1], name="x", uid=1)
w = graph.tensor(dim=[1, 32, 16], stride=[512, 16, 1], name="w", uid=2)
y = graph.relu(graph.matmul(x, w, name="project"), name="activate").set_output(True).set_uid(3)
graph.build([treadle.heur_mode.A])
print(graph.explain())

random = np.random.default_rng(0)
weights = random.standard_normal((1, 32, 16), np.float32)


def run(graph: treadle.pygraph, rows: int, **overrides: object) -> None:
    inputs, outputs = random.standard_normal((1, rows, 32), np.float32), np.empty((1, rows, 16), np.float32)
    workspace = np.empty(graph.get_workspace_size(handle, **overrides), np.uint8)
    graph.execute({1: inputs, 2: weights, 3: outputs}, workspace, handle, **overrides)
    np.testing.assert_allclose(outputs, np.maximum(inputs @ weights, 0), atol=1e-4)


run(graph, 8)
run(
    graph,
    100,
    override_uids=[1, 3],
    override_shapes=[[1, 100, 32], [1, 100, 16]],
    override_strides=[[3200, 32, 1], [1600, 16, 1]],
)

stored = bytes(graph.serialize())
restored = treadle.pygraph(handle=handle)
restored.deserialize(stored)
run(restored, 8)
print(f"restored from {len(stored)} bytes; every result is right")
