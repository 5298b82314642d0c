"""One small graph for the life-cycle tests, and a way to run it in a fresh process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import treadle

TESTS = Path(__file__).parent
X, W, BIAS, Y = 1, 2, 3, 4
A = [treadle.heur_mode.A]


def declare(rows=24, depth=64, dtype=np.float16, **settings):
    """y = relu(x @ w + bias) * 0.5, with the uids above."""
    g = treadle.pygraph("layer", dtype, np.float32, np.float32, **settings)
    x, w = g.tensor([1, rows, depth], name="x", uid=X), g.tensor([1, depth, 32], name="w", uid=W)
    hidden = g.relu(g.add(g.matmul(x, w, name="product"), g.tensor([1, 1, 32], name="bias", uid=BIAS)))
    g.mul(hidden, g.tensor_scalar(0.5)).set_output(True).set_name("y").set_uid(Y)
    return g


def built(*args, **settings):
    g = declare(*args, **settings)
    g.build(A)
    return g


def shapes(rows):
    """The overrides that give the layer another number of rows."""
    return {
        "override_uids": [X, Y],
        "override_shapes": [[1, rows, 64], [1, rows, 32]],
        "override_strides": [[rows * 64, 64, 1], [rows * 32, 32, 1]],
    }


def upload(handle, array):
    memory = treadle.DeviceMemory(handle, max(array.nbytes, 1))
    memory.write(array)
    return memory


def check(g, handle, rows=24, depth=64, dtype=np.float16, execute=None, workspace_bytes=None, **overrides):
    """Runs the layer on small integers, for which every plan is exact."""
    rng = np.random.default_rng(rows)
    x, w, bias = (rng.integers(-2, 3, shape).astype(dtype) for shape in [(rows, depth), (depth, 32), 32])
    y = np.full((rows, 32), np.nan, dtype)
    buffers = {uid: upload(handle, array) for uid, array in {X: x, W: w, BIAS: bias, Y: y}.items()}
    if workspace_bytes is None:
        workspace_bytes = g.get_workspace_size(handle, **overrides)
    workspace = upload(handle, np.full(workspace_bytes, 0xFF, np.uint8))
    pack = {uid: memory.address for uid, memory in buffers.items()}
    (execute or g.execute)(pack, workspace.address, handle=handle, **overrides)
    buffers[Y].read(y)
    assert np.array_equal(y, np.maximum(x.astype(np.float64) @ w + bias, 0) / 2)


def plan_names(g):
    return [g.get_plan_name_at_index(index) for index in range(g.get_execution_plan_count())]


def start_python(code, **environment):
    """The code sees `treadle` and `layer`. At its end the process prints treadle.cache_info()."""
    program = f"import json, layer, treadle\n{code}\nprint(json.dumps(treadle.cache_info()))"
    path = os.pathsep.join([str(TESTS), str(Path(treadle.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, "-c", program], env=environment, text=True, **pipes)


def finish(process):
    """What it printed before the last line, and its cache_info."""
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    printed, _, info = output.rstrip().rpartition("\n")
    return printed, json.loads(info)


def python(code, **environment):
    return finish(start_python(code, **environment))
