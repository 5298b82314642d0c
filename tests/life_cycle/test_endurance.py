"""Long lives and hard times: memory levels off, and running out of it or of disk leaves the process working."""

import ctypes
import functools
import gc
import json
from concurrent.futures import ThreadPoolExecutor

import layer
import numpy as np
import pytest

import treadle


def memory_in_use(device):
    """On the host, by the allocator's own count, and on the GPU."""

    class Statistics(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in ["a", "b", "c", "d", "mapped", "e", "f", "allocated", "g", "h"]]

    statistics = ctypes.CFUNCTYPE(Statistics)(("mallinfo2", ctypes.CDLL(None)))()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if device == "cuda":
        assert ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return [statistics.mapped + statistics.allocated, total.value - free.value]


def live_and_die(device, number):
    """No two graphs have the same sizes. Some also run, are reshaped, or go through their stored form."""
    handle = treadle.create_handle("cpu" if device == "cpu" else "cuda")
    rows, depth = 1 + number % 61, 8 * (1 + number // 61)
    g = layer.built(rows, depth, handle=handle)
    if number % 49 == 0:
        stored = treadle.pygraph(handle=handle)
        stored.deserialize(layer.built(rows, handle=handle).serialize())
        layer.check(stored, handle, rows + 1, **layer.shapes(rows + 1))
    with pytest.raises(ValueError):
        g.execute({}, 0, handle)
    treadle.destroy_handle(handle)


def soak(device, graphs):
    """What is in use after each fifth of the graphs. Every fifth has eight new threads."""
    keeps_the_context = treadle.DeviceMemory(treadle.create_handle("cpu" if device == "cpu" else "cuda"), 1)
    readings = []
    for first in range(5):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(functools.partial(live_and_die, device), range(first, graphs, 5)))
        keeps_the_context.read(np.zeros(1, np.uint8))
        gc.collect()
        readings.append(memory_in_use(device))
    return readings


@pytest.mark.devices("cpu", "cuda")
def test_memory_levels_off(device, slow):
    graphs = 100_000 if slow else 5_000
    # In a process of its own, so that other tests' memory does not count.
    code = f"from life_cycle.test_endurance import soak; print(soak({device.name!r}, {graphs}))"
    readings = np.array(json.loads(layer.python(code)[0]))
    # A single reading may catch threads that have yet to hand back their caches.
    host, gpu = readings[3:].min(0) - readings[:2].min(0)
    assert host < 32 * graphs and gpu <= 0, readings


def test_running_out_of_memory_is_an_error_and_work_goes_on(device):
    with pytest.raises((MemoryError, RuntimeError), match=r"(?i)out.of.(host )?memory"):
        treadle.DeviceMemory(device.handle, 2**55)
    layer.check(layer.built(handle=device.handle), device.handle)


@pytest.mark.devices("cpu")
def test_a_full_disk_only_costs_the_cache(device, tmp_path):
    code = """if True:
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        g = treadle.pygraph("", treadle.data_type.FLOAT, sm_version=90)
        g.neg(g.tensor([8])).set_output(True)
        g.build(layer.A)"""
    _, info = layer.python(code, TREADLE_CACHE_DIR=tmp_path, TREADLE_DRIVER_LIBRARY="none", TREADLE_NVRTC_LIBRARY="")
    assert info["compiled"] == 1 and not [path for path in tmp_path.rglob("*") if path.is_file()]
