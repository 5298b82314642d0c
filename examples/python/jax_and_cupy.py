"""Runs a graph on the arrays of NumPy, JAX and CuPy, whichever are installed. DLPack shares them, with no copy."""

import importlib
import importlib.util

import numpy as np

import treadle

DLPACK_CUDA = 2


def relu_of_product(library, a, b):
    kind, ordinal = a.__dlpack_device__()
    handle = treadle.create_handle(ordinal if kind == DLPACK_CUDA else "cpu")
    fp32 = treadle.data_type.FLOAT
    graph = treadle.pygraph("relu_of_product", fp32, fp32, fp32, handle)
    first, second = graph.tensor_like(a), graph.tensor_like(b)
    result = graph.relu(graph.matmul(first, second)).set_output(True)
    graph.build([treadle.heur_mode.A])

    # JAX takes its arrays to be constant, so write only into new ones that nothing has read.
    output = library.empty(result.get_dim(), "float32")
    workspace = library.empty(graph.get_workspace_size(), "uint8")
    if (
        library.__name__ == "jax.numpy"
    ):  # It works on a stream of its own. CuPy uses the default one, as the handle does.
        for array in (a, b, output, workspace):
            array.block_until_ready()
    graph.execute({first: a, second: b, result: output}, workspace, handle)
    treadle.synchronize(handle)
    treadle.destroy_handle(handle)
    return output


random = np.random.default_rng(0)
a, b = random.standard_normal((1, 100, 64), "float32"), random.standard_normal((1, 64, 48), "float32")
for name in ("numpy", "jax.numpy", "cupy"):
    if importlib.util.find_spec(name.partition(".")[0]):
        library = importlib.import_module(name)
        if name == "cupy" and not library.is_available():
            continue
        found = relu_of_product(library, library.asarray(a), library.asarray(b))
        error = float(abs(found - library.asarray(np.maximum(a @ b, 0))).max())
        print(f"{name}: error {error:.1e}")
        assert error < 1e-4
