"""Work that is put into a CUDA graph, by capturing a stream or by populating."""

import contextlib
import ctypes
import os

import layer
import numpy as np
import pytest

import treadle

pytestmark = pytest.mark.devices("emulated", "cuda")
SIZE = 32
NON_BLOCKING, GLOBAL_MODE = 1, 0


class Driver:
    """Its calls, in the device's primary context. Every argument is a word."""

    def __init__(self):
        self.library = ctypes.CDLL(os.environ.get("TREADLE_DRIVER_LIBRARY", "libcuda.so.1"))

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*map(ctypes.c_void_p, arguments)) == 0, name

    def new(self, name, *arguments):
        made = ctypes.c_void_p()
        self.call(name, ctypes.addressof(made), *arguments)
        return made.value

    def launch(self, cuda_graph):
        executable = self.new("cuGraphInstantiateWithFlags", cuda_graph, 0)
        self.call("cuGraphLaunch", executable, 0)
        self.call("cuCtxSynchronize")
        self.call("cuGraphExecDestroy", executable)

    @contextlib.contextmanager
    def capture(self):
        """As PyTorch captures. It yields a handle and the CUDA graph."""
        stream, cuda_graph = self.new("cuStreamCreate", NON_BLOCKING), self.new("cuGraphCreate", 0)
        handle, ended = treadle.create_handle("cuda"), ctypes.c_void_p()
        treadle.set_stream(handle, stream)
        self.call("cuStreamBeginCaptureToGraph", stream, cuda_graph, 0, 0, 0, GLOBAL_MODE)
        try:
            yield handle, cuda_graph
        finally:
            self.call("cuStreamEndCapture", stream, ctypes.addressof(ended))


@pytest.fixture
def driver(device):
    driver = Driver()
    driver.call("cuCtxPushCurrent_v2", driver.new("cuDevicePrimaryCtxRetain", 0))
    yield driver
    driver.new("cuCtxPopCurrent_v2")


class Chain:
    """x times several matrices in turn: launches of one kernel, which only their order tells apart."""

    def __init__(self, device, length):
        self.handle, self.length = device.handle, length
        self.graph = g = treadle.pygraph("chain", np.float32, np.float32, np.float32, handle=device.handle)
        product = g.tensor([1, SIZE, SIZE], uid=1)
        for uid in range(2, 2 + length):
            product = g.matmul(product, g.tensor([1, SIZE, SIZE], uid=uid))
        product.set_output(True).set_uid(2 + length)
        g.select_engines(["generic_matmul"]).build(layer.A)

    def new_buffers(self, rng):
        """The variant pack and the workspace."""
        arrays = rng.integers(-1, 2, (self.length + 2, SIZE, SIZE)).astype(np.float32)
        self.expected = np.linalg.multi_dot(arrays[:-1])
        workspace = np.zeros(self.graph.get_workspace_size(), np.uint8)
        self.memories = [layer.upload(self.handle, array) for array in (workspace, *arrays)]
        return {uid: memory.address for uid, memory in enumerate(self.memories) if uid}, self.memories[0].address

    def is_right(self):
        self.memories[-1].read(result := np.empty_like(self.expected))
        return np.array_equal(result, self.expected)


def test_an_update_gives_each_launch_its_own_buffers(device, driver, rng):
    chain, cuda_graph = Chain(device, 5), driver.new("cuGraphCreate", 0)
    for fill in (chain.graph.populate_cuda_graph, *[chain.graph.update_cuda_graph] * 2):
        fill(device.handle, *chain.new_buffers(rng), cuda_graph)
        assert not chain.is_right()
        driver.launch(cuda_graph)
        assert chain.is_right()


def test_the_cuda_graph_of_another_plan_is_refused_and_left_as_it_was(device, driver, rng):
    chain, other, cuda_graph = Chain(device, 2), Chain(device, 3), driver.new("cuGraphCreate", 0)
    chain.graph.populate_cuda_graph(device.handle, *chain.new_buffers(rng), cuda_graph)
    with pytest.raises(RuntimeError, match="must be empty"):
        other.graph.populate_cuda_graph(device.handle, *other.new_buffers(rng), cuda_graph)
    with pytest.raises(RuntimeError, match="one that this plan populated"):
        other.graph.update_cuda_graph(device.handle, *other.new_buffers(rng), cuda_graph)
    driver.launch(cuda_graph)
    assert chain.is_right()


def test_a_graph_may_be_built_during_a_capture_but_not_tuned(device, driver):
    x = np.arange(SIZE, dtype=np.float32)
    source, result = layer.upload(device.handle, x), layer.upload(device.handle, x)
    with driver.capture() as (handle, cuda_graph):
        g = treadle.pygraph("unseen", np.float32, np.float32, np.float32, handle=handle)
        y = g.tensor([SIZE], uid=1)
        for _ in range(7):  # No other test loads this kernel.
            y = g.floor(g.neg(y))
        y.set_output(True).set_uid(2)
        g.build(layer.A)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            g.autotune({1: source.address, 2: result.address}, None, handle)
        g.execute({1: source.address, 2: result.address}, None, handle)
    del g
    driver.launch(cuda_graph)
    result.read(found := np.empty_like(x))
    assert np.array_equal(found, -x)
