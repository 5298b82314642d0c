"""Compiles and launches primitives/kernels through NVRTC and the driver, real or emulated, without treadle."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np

INCLUDE_DIRECTORIES = [Path(__file__).parent / "primitives" / "kernels", Path(__file__).parents[1] / "kernels"]

DTYPES = {
    "Float16": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Float8E4M3": ml_dtypes.float8_e4m3fn,
    "Float8E5M2": ml_dtypes.float8_e5m2,
    "float": np.float32,
    "int8_t": np.int8,
    "uint8_t": np.uint8,
    "int32_t": np.int32,
}

# Values of cuda.h's enumerators.
MAP_TYPES = {"uint16": 1, "uint32": 2, "int32": 3, "float16": 6, "float32": 7, "bfloat16": 9, "tf32": 11}
MAP_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CLUSTER_DIMENSION = 4
PROGRAMMATIC_STREAM_SERIALIZATION = 6


class DeviceError(Exception):
    pass


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class Buffer:
    """A device copy of an array."""

    def __init__(self, device, array):
        array = np.ascontiguousarray(array)
        self.device, self.shape, self.dtype, self.strides = device, array.shape, array.dtype, array.strides
        self.address = c_void_p()
        device.call("cuMemAlloc_v2", byref(self.address), c_size_t(array.nbytes))
        device.copy(self.address, c_void_p(array.ctypes.data), array.nbytes)

    def __del__(self):
        self.device.driver.cuMemFree_v2(self.address)

    def numpy(self):
        array = np.empty(self.shape, self.dtype)
        self.device.copy(c_void_p(array.ctypes.data), self.address, array.nbytes)
        return array


class TensorMap:
    """Axes are in NumPy's order. `shape` is the part of the buffer that is the tensor; a swizzle of 16 is none."""

    def __init__(self, buffer, box, swizzle=16, shape=None, steps=None, fill_with_nan=False, element=None):
        def inside_out(ctype, values):
            return (ctype * 5)(*reversed(values))

        self.buffer = buffer
        storage = ctypes.create_string_buffer(256)
        encoded = ctypes.addressof(storage) + -ctypes.addressof(storage) % 128
        buffer.device.call(
            "cuTensorMapEncodeTiled",
            c_void_p(encoded),
            0 if buffer.dtype.itemsize == 1 else MAP_TYPES[element or buffer.dtype.name],
            len(box),
            buffer.address,
            inside_out(c_uint64, shape or buffer.shape),
            inside_out(c_uint64, buffer.strides[:-1]),
            inside_out(c_uint, box),
            inside_out(c_uint, steps or [1] * len(box)),
            0,
            MAP_SWIZZLES[swizzle],
            0,
            int(fill_with_nan),
        )
        self.encoded = ctypes.string_at(encoded, 128)


def pack_params(members):
    """Lays out tensor maps, pointers and ints as a C++ struct would."""
    params = b""
    for member in members:
        if isinstance(member, TensorMap):
            data = member.encoded
        else:
            data = bytes(member.address if isinstance(member, Buffer) else ctypes.c_int(member))
        params += bytes(-len(params) % min(len(data), 64)) + data
    return ctypes.create_string_buffer(params, 4096)


def compile_source(nvrtc, source):
    """Returns the cubin, or raises the compiler's log."""

    def fetch(what):
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        contents = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, contents)
        return contents

    options = [b"-arch=sm_90a", b"-std=c++17", *(b"-I" + bytes(path) for path in INCLUDE_DIRECTORIES)]
    program = c_void_p()
    nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"test.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            raise DeviceError(fetch("ProgramLog").value.decode())
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


class RawDevice:
    def __init__(self, driver_path, nvrtc_path):
        self.driver, self.nvrtc = ctypes.CDLL(str(driver_path)), ctypes.CDLL(str(nvrtc_path))
        self.context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.load = functools.cache(self.load)

    def call(self, function, *arguments):
        if status := getattr(self.driver, function)(*arguments):
            text = c_char_p()
            self.driver.cuGetErrorString(status, byref(text))
            raise DeviceError(f"{function}: {text.value.decode()}")

    def copy(self, to, source, size):
        self.call("cuMemcpyAsync", to, source, c_size_t(size), None)
        self.call("cuStreamSynchronize", None)

    def upload(self, array):
        return Buffer(self, array)

    def poisoned(self, shape, dtype):
        """Every bit is set: NaN, or -1."""
        return Buffer(self, np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype))

    def load(self, file, kernel):
        source = f'#include "{file}"\nnamespace treadle::kernels {{ TREADLE_KERNEL(test, {kernel}) }}\n'
        library, handle = c_void_p(), c_void_p()
        self.call("cuLibraryLoadData", byref(library), compile_source(self.nvrtc, source), None, None, 0, None, None, 0)
        self.call("cuLibraryGetKernel", byref(handle), library, b"test")
        return handle

    def launch(self, file, kernel, params, *, threads, blocks=1, cluster=1, shared=0, opt_in=True, early=False):
        """Runs the kernel type `kernel` of `file`. `params` are the members of its Params."""
        handle = self.load(file, kernel)
        self.call("cuKernelSetAttribute", MAX_DYNAMIC_SHARED_SIZE_BYTES, shared if opt_in else 48 << 10, handle, 0)
        attributes = (LaunchAttribute * 2)(
            (PROGRAMMATIC_STREAM_SERIALIZATION, (early,)), (CLUSTER_DIMENSION, (cluster, 1, 1))
        )
        config = LaunchConfig((blocks, 1, 1), (threads, 1, 1), shared, None, attributes, 1 + (cluster > 1))
        packed = pack_params(params)
        self.call("cuLaunchKernelEx", byref(config), handle, byref(c_void_p(ctypes.addressof(packed))), None)
        self.call("cuStreamSynchronize", None)


def small_integers(shape, dtype, seed=0):
    """Values that every type holds, and that tensor cores multiply and sum, exactly."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)
