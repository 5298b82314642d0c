"""Times the plans of a linear layer, cuDNN's and cuBLASLt's too, and starts the next graph with the winner."""

import os
import tempfile

import numpy as np

import treadle
from treadle import data_type

random = np.random.default_rng(0)
x, weights, bias = (
    random.integers(-2, 3, shape).astype(np.float16) for shape in [(1, 96, 256), (1, 256, 128), (1, 1, 128)]
)


def layer() -> treadle.Graph:
    # With CUDA tensors in place of the arrays, nothing else changes. The CPU has only one plan to choose.
    types = {
        "io_data_type": data_type.HALF,
        "intermediate_data_type": data_type.FLOAT,
        "compute_data_type": data_type.FLOAT,
    }
    with treadle.Graph(handle="auto", autotune=True, **types) as graph:
        y = graph.relu(graph.bias(graph.matmul(x, weights), bias)).set_output(True)
    graph.set_io_tuples([x, weights, bias], [y])
    return graph


# Winners are usually kept beside the kernel cache. This folder makes each run of the example start afresh.
with tempfile.TemporaryDirectory() as os.environ["TREADLE_TUNING_DIR"]:
    first = layer()
    assert not first.is_tuned()
    result = first(x, weights, bias)  # Compiles and times every plan, and runs the fastest.

    second = layer()  # As it would be in another process.
    assert second.is_tuned() and second.get_plan_name() == first.get_plan_name()
    print(second.explain())

np.testing.assert_array_equal(result, np.maximum(x.astype(np.float64) @ weights + bias, 0))
print("the result is exact")
