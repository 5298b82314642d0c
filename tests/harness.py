"""Runs graphs on NumPy arrays, on any device, and checks that they touch only what they should.

    g = device.graph()
    c = g.matmul(g.input(a), g.input(b))
    result = g.run(g.output(c, np.float32), engine="sm90_gemm")

Outputs, the workspace, gaps between elements and a guard band around every buffer start as 0xFF bytes, which is NaN in
each floating-point type. After a run, everything but the outputs' elements and the workspace must be as it was.
"""

import functools
import os
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import treadle
from treadle import data_type

GUARD_BYTES = 1024
NIBBLE_TYPES = {data_type.FP4_E2M1: np.dtype(ml_dtypes.float4_e2m1fn), data_type.INT4: np.dtype(ml_dtypes.int4)}


def graph_type(dtype):
    if dtype is None or isinstance(dtype, data_type):
        return dtype
    return next((key for key, other in NIBBLE_TYPES.items() if other == dtype), np.dtype(dtype))


def numpy_type(type_):
    return NIBBLE_TYPES[type_] if type_ in NIBBLE_TYPES else treadle.datatypes.to_numpy(type_)


def stand_in_for(engine):
    """Under TREADLE_ARCH, the portable kernels take the place of Hopper's."""
    return engine.replace("hopper", "portable") if os.environ.get("TREADLE_ARCH") else engine


def strides_of(array):
    """In elements."""
    return [stride // array.itemsize for stride in array.strides]


@dataclass
class Device:
    name: str
    handle: int

    @staticmethod
    @functools.cache
    def named(name):
        return Device(name, treadle.create_handle("cpu" if name == "cpu" else "cuda"))

    @property
    def is_gpu(self):
        return self.name != "cpu"

    def graph(self, **settings):
        """A graph whose intermediate and compute types are fp32 unless `settings` say otherwise."""
        defaults = {"intermediate_data_type": data_type.FLOAT, "compute_data_type": data_type.FLOAT}
        return CheckedGraph(self, **(defaults | settings))


class Layout:
    """Where the elements of an array lie in a buffer with guard bands. `offset` is in elements."""

    def __init__(self, dim, stride, dtype, offset=0, is_bits=False):
        self.dim, self.stride, self.dtype = tuple(dim), tuple(stride), np.dtype(dtype)
        self.bits = 1 if is_bits else 4 if self.dtype in NIBBLE_TYPES.values() else 8 * self.dtype.itemsize
        self.span = 0 if 0 in self.dim else 1 + sum((n - 1) * step for n, step in zip(dim, stride, strict=True))
        self.start = GUARD_BYTES + offset * self.bits // 8
        self.end = self.start + (self.span * self.bits + 7) // 8

    def blank(self):
        return np.full(self.end + GUARD_BYTES, 0xFF, np.uint8)

    def read(self, image):
        return self._elements(self._unpack(image[self.start : self.end].copy()))

    def write(self, image, array):
        unpacked = self._unpack(image[self.start : self.end])
        self._elements(unpacked)[...] = array
        if self.bits < 8:
            fields = (unpacked.reshape(-1, 8 // self.bits) & self._mask()) << self._shifts()
            image[self.start : self.end] = fields.sum(axis=1)

    def _elements(self, unpacked):
        return np.ndarray(self.dim, self.dtype, unpacked, 0, [step * self.dtype.itemsize for step in self.stride])

    def _unpack(self, packed):
        """Gives each element of a narrow type a byte, as NumPy has it. The lowest bits come first."""
        return packed if self.bits >= 8 else (packed[:, None] >> self._shifts() & self._mask()).ravel()

    def _shifts(self):
        return np.arange(0, 8, self.bits, dtype=np.uint8)

    def _mask(self):
        return np.uint8((1 << self.bits) - 1)


class Buffer:
    def __init__(self, device, layout, contents=None):
        self.layout = layout
        self.image = layout.blank()
        if contents is not None:
            layout.write(self.image, contents)
        # The emulator faults on any access beyond an allocation, even a read, and guard bands would hide those from it.
        is_emulated = device.name == "emulated"
        self.allocated = (
            slice(GUARD_BYTES, layout.end + -layout.end % 16) if is_emulated and layout.span else slice(0, None)
        )
        self.memory = treadle.DeviceMemory(device.handle, self.image[self.allocated].size)
        self.memory.write(self.image[self.allocated])
        self.address = self.memory.address + layout.start - self.allocated.start

    def fetch(self, name, written=()):
        """The array for each layout in `written`. Checks that nothing else changed."""
        image = self.image.copy()
        self.memory.read(image[self.allocated])
        arrays = [layout.read(image) for layout in written]
        for layout in written:
            layout.write(image, layout.read(self.image))
        if not np.array_equal(image, self.image):
            first = np.flatnonzero(image != self.image)[0] - self.layout.start
            size = self.layout.end - self.layout.start
            raise AssertionError(f"'{name}' ({size} bytes) was written where it must not be, first at byte {first}")
        return arrays


@dataclass
class Output:
    offset: int = 0
    is_bits: bool = False
    elements: int | None = None
    in_place_of: treadle.tensor | None = None


class CheckedGraph(treadle.pygraph):
    def __init__(self, device, **settings):
        super().__init__(handle=device.handle, **settings)
        self.device = device
        self.inputs = {}
        self.scalars = {}
        self.outputs = {}
        self.pointed_to = []

    def input(self, array, name="", *, offset=0, is_bits=False, **declared):
        """A tensor with the array's dims, strides, type and values.

        `offset` moves the buffer by that many elements, and lowers the declared alignment to match. `is_bits` packs a
        bool array. `declared` goes to `tensor()`; with `dim` and `stride` there, the array is just the memory.
        """
        array = np.atleast_1d(array)
        layout = Layout(array.shape, strides_of(array), array.dtype, offset, is_bits)
        described = {"dim": layout.dim, "stride": layout.stride, "data_type": graph_type(array.dtype)}
        tensor = self.tensor(name=name, **(described | declared))
        tensor.set_is_bool_array(array.dtype == bool and not is_bits)
        self.inputs[tensor] = layout, array
        return self._aligned(tensor, layout.start)

    def pointers_to(self, arrays, offset=0):
        """An int64 tensor with the address of a copy of each array, or null for None."""
        addresses = np.zeros(len(arrays), np.int64)
        for index, array in enumerate(arrays):
            if array is not None:
                layout = Layout(array.shape, strides_of(array), array.dtype, offset)
                self.pointed_to.append(Buffer(self.device, layout, array))
                addresses[index] = self.pointed_to[-1].address
        return self.input(addresses)

    def scalar(self, value, dtype=np.float32, name="", rank=1):
        """A pass-by-value tensor."""
        tensor = self.tensor([1] * rank, data_type=graph_type(dtype), is_pass_by_value=True, name=name)
        self.scalars[tensor] = np.array([value], dtype)
        return tensor

    def output(self, tensor, dtype=None, *, dim=None, stride=None, like=None, **placement):
        """Makes `tensor` an output. `like` is an array that gives the dims, strides and type.

        `placement`: `offset` and `is_bits` as for an input; `elements`, to get a flat buffer of that size back, as a
        ragged tensor needs; `in_place_of`, an input whose buffer it shares.
        """
        if like is not None:
            dim, stride, dtype = like.shape, strides_of(like), like.dtype if dtype is None else dtype
        if dtype is not None:
            tensor.set_data_type(graph_type(dtype))
        if dim is not None:
            tensor.set_dim(dim)
        if stride is not None:
            tensor.set_stride(stride)
        self.outputs[tensor] = output = Output(**placement)
        if tensor.get_data_type() == data_type.BOOLEAN:
            tensor.set_is_bool_array(not output.is_bits)
        if output.offset:
            assert tensor.get_data_type() != data_type.NOT_SET, "an output with an offset needs its type"
            layout = Layout([1], [1], numpy_type(tensor.get_data_type()), output.offset, output.is_bits)
            self._aligned(tensor, layout.start)
        return tensor.set_output(True)

    def run(self, *outputs, engine=None, plan=None):
        """Builds if need be, runs, and returns an array for each of `outputs`; for one, the array itself.

        On a GPU, the plan's name must contain `engine`.
        """
        self._plan(outputs)
        plan = -1 if plan is None else plan
        self.build_plan_at_index(plan)
        if engine is not None and self.device.is_gpu:
            assert stand_in_for(engine) in self.get_plan_name_at_index(plan), f"expected {engine}:\n{self.explain()}"

        buffers = {tensor: Buffer(self.device, *entry) for tensor, entry in self.inputs.items()}
        written = {tensor: {} for tensor in buffers}
        for tensor, output in self.outputs.items():
            layout = self._layout_of(tensor, output)
            owner = output.in_place_of or tensor
            if owner not in buffers:
                buffers[owner] = Buffer(self.device, layout)
            written.setdefault(owner, {})[tensor] = layout
        workspace = Buffer(self.device, Layout([self.get_workspace_size_plan_at_index(plan)], [1], np.uint8))

        pack = {tensor: buffers[owner].address for owner in buffers for tensor in (owner, *written[owner])}
        self.execute_plan_at_index(pack | self.scalars, workspace.address, plan)

        workspace.fetch("workspace", [workspace.layout])
        arrays = {}
        for owner, layouts in written.items():
            arrays.update(zip(layouts, buffers[owner].fetch(owner.get_name(), layouts.values()), strict=True))
        return arrays[outputs[0]] if len(outputs) == 1 else [arrays[tensor] for tensor in outputs]

    def run_every_plan(self, *outputs, engine=""):
        """Yields (name, what `run` returns) for each plan; on a GPU, for each whose name contains `engine`."""
        self._plan(outputs)
        names = [self.get_plan_name_at_index(index) for index in range(self.get_execution_plan_count())]
        chosen = [index for index, name in enumerate(names) if stand_in_for(engine) in name or not self.device.is_gpu]
        assert chosen, f"no plan has {engine} among {names}"
        for index in chosen:
            yield names[index], self.run(*outputs, plan=index)

    def _plan(self, outputs):
        for tensor in outputs:
            if tensor not in self.outputs:
                self.output(tensor)
        if self.get_execution_plan_count() == 0:
            self.create_execution_plans()
        self.check_support()

    @staticmethod
    def _layout_of(tensor, output):
        shape = (tensor.get_dim(), tensor.get_stride()) if output.elements is None else ([output.elements], [1])
        return Layout(*shape, numpy_type(tensor.get_data_type()), output.offset, output.is_bits)

    @staticmethod
    def _aligned(tensor, start):
        return tensor.set_alignment(min(start & -start, tensor.get_alignment()))
