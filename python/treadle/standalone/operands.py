"""The original's conventions for the operands of a GEMM: the batch axis is last, and fp4 comes in pairs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import treadle
from treadle.api_base import Declaration

from .formula import Value
from .groups import TILE_BLOCKS, TILE_ROWS

FP4_PAIRS = (torch.float4_e2m1fn_x2, torch.uint8)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
TILED = treadle.tensor_reordering.F8_128x4
# Scales have the axes (row % 32, row / 32, row tile, block, block tile, batch), which lie in this order.
TILED_ORDER = (5, 2, 4, 0, 1, 3)


def element_type(dtype: Any) -> Any:
    return treadle.data_type.FP4_E2M1 if dtype in FP4_PAIRS else dtype


def scale_type(dtype: Any) -> Any:
    return torch.float8_e8m0fnu if dtype in (torch.int8, torch.uint8) else dtype


def new_matrix(like: torch.Tensor, rows: int, columns: int, batch: int, dtype: Any, major: str) -> torch.Tensor:
    if major not in ("m", "n"):
        raise ValueError(f"the major axis of a result is 'm' or 'n', not {major!r}")
    outer, inner = (columns, rows) if major == "m" else (rows, columns)
    memory = like.new_empty((batch, outer, inner // 2 if dtype in FP4_PAIRS else inner), dtype=dtype)
    return memory.permute((2, 1, 0) if major == "m" else (1, 2, 0))


def new_scales(like: torch.Tensor, rows: int, columns: int, batch: int, dtype: Any, block_size: int) -> torch.Tensor:
    tiles = math.ceil(rows / TILE_ROWS), math.ceil(columns / block_size / TILE_BLOCKS)
    return like.new_empty((batch, *tiles, 32, 4, TILE_BLOCKS), dtype=dtype).permute(3, 4, 1, 5, 2, 0)


def in_elements(shape: Sequence[int], stride: Sequence[int], dtype: Any) -> tuple[list[int], list[int]]:
    """The dims and strides of a (rows, columns, batch) tensor, whose later axes may be left out."""
    dims, steps = [*shape, 1, 1][:3], [*stride, 0, 0][:3]
    if dtype not in FP4_PAIRS:
        return dims, steps
    packed = int(steps[1] == 1 and (dims[1] > 1 or steps[0] != 1))
    dims[packed] *= 2
    return dims, [step if axis == packed else 2 * step for axis, step in enumerate(steps)]


class Operands:
    def __init__(self, declaration: Declaration) -> None:
        self.declaration, self.graph, self.given = declaration, declaration.graph, declaration.given
        self.has = declaration.has

    def flat(self, name: str, *dims: int) -> Value:
        return Value(self.graph, self.declaration.read(name, dims), dims)

    def matrix(self, name: str, order: Sequence[int] = (2, 0, 1)) -> Value:
        """[batch, rows, columns], or the axes in another order."""
        dims, strides, type_ = self._placement(name, order)
        return Value(self.graph, self.declaration.read(name, dims, strides, type_), dims)

    def write(self, name: str, value: Value) -> None:
        """Does nothing for an output that is absent."""
        if self.has(name):
            self._bind(name, value.apply("identity"))

    def write_flat(self, name: str, value: Value, type_: Any = None) -> None:
        self.declaration.bind(name, value.apply("identity").tensor, value.dims, type_=type_)

    def dequantized(self, data: Value, scales: str, axis: int) -> Value:
        if not self.has("sfa") and not self.has("sfb") and not self.has("sfb_ptrs"):
            return data
        return self.scaled(data, self._tiled(scales, self.graph.tensor([]), data.dims, axis), axis)

    def scaled(self, data: Value, scales: treadle.tensor, axis: int) -> Value:
        block = [self.given.sf_vec_size if each == axis else 1 for each in (1, 2)]
        return Value(self.graph, self.graph.block_scale_dequantize(data.tensor, scales, block), data.dims)

    def write_quantized(self, name: str, value: Value, axis: int) -> Value:
        """Gives the scales, which the caller must store."""
        size = self.given.sf_vec_size
        scaled = value * self.flat("norm_const", 1, 1, 1) if self.has("norm_const") else value
        data, scales = self.graph.block_scale_quantize(scaled.tensor, size, axis)
        self._bind(name, Value(self.graph, data, value.dims))
        return Value(self.graph, scales, [math.ceil(n / size) if a == axis else n for a, n in enumerate(value.dims)])

    def write_result(self, name: str, scales: str, value: Value, axis: int = 2) -> None:
        """In blocks along `axis` if there is room for their scales, and else as it is."""
        if self.is_quantized(name, scales):
            self._tiled(scales, self.write_quantized(name, value, axis).tensor, value.dims, axis)
        else:
            self.write(name, value)

    def is_quantized(self, name: str, scales: str) -> bool:
        return self.has(name) and self.has(scales) and self.declaration.layout(name).dtype in FP8 + FP4_PAIRS

    def _placement(self, name: str, order: Sequence[int]) -> tuple[list[int], list[int], Any]:
        shape, stride, dtype, _ = self.declaration.layout(name)
        dims, strides = in_elements(shape, stride, dtype)
        return [dims[axis] for axis in order], [strides[axis] for axis in order], element_type(dtype)

    def _bind(self, name: str, value: Value) -> None:
        dims, strides, type_ = self._placement(name, (2, 0, 1))
        if dims != value.dims:
            raise ValueError(
                f"{name} must have {value.dims[1]} x {value.dims[2]} x {value.dims[0]} elements, "
                f"but has {dims[1]} x {dims[2]} x {dims[0]}"
            )
        self.declaration.bind(name, value.tensor, dims, strides, type_)

    def _tiled(self, name: str, tensor: treadle.tensor, data: Sequence[int], axis: int) -> treadle.tensor:
        layout = self.declaration.layout(name)
        memory = torch.empty_strided(layout.shape, layout.stride, device="meta")
        if not (memory.permute(TILED_ORDER) if memory.dim() == len(TILED_ORDER) else memory).is_contiguous():
            raise ValueError(f"{name} has strides {layout.stride}, which are not those of the F8_128x4 layout")
        dims, strides = self.tiled_layout(data, axis)
        if memory.numel() != math.prod(dims):
            size = self.given.sf_vec_size
            raise ValueError(f"{name} has {memory.numel()} scales, but blocks of {size} need {math.prod(dims)}")
        return self.declaration.bind(name, tensor, dims, strides, scale_type(layout.dtype)).set_reordering_type(TILED)

    def tiled_layout(self, data: Sequence[int], axis: int) -> tuple[list[int], list[int]]:
        """The dims and strides of the scales for blocks along `axis`."""
        rows = math.ceil(data[3 - axis] / TILE_ROWS) * TILE_ROWS
        blocks = math.ceil(data[axis] / self.given.sf_vec_size / TILE_BLOCKS) * TILE_BLOCKS
        if axis == 2:
            return [data[0], rows, blocks], [rows * blocks, blocks, 1]
        return [data[0], blocks, rows], [rows * blocks, 1, blocks]
