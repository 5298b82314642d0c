import ctypes.util
import functools
import os
import sysconfig
from pathlib import Path

import pytest

from raw_device import RawDevice


@functools.cache
def open_device(name):
    if name == "emulated":
        return RawDevice(os.environ["TREADLE_DRIVER_LIBRARY"], os.environ["TREADLE_NVRTC_LIBRARY"])
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libnvrtc.so.*")
    return RawDevice("libcuda.so.1", ctypes.util.find_library("nvrtc") or max(wheels))


@pytest.fixture
def gpu(device):
    """The real or the emulated GPU, with its context current."""
    gpu = open_device(device.name)
    gpu.call("cuCtxPushCurrent_v2", gpu.context)
    yield gpu
    gpu.call("cuCtxPopCurrent_v2", None)
