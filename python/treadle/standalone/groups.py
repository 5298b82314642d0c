"""Runs of rows, one for each expert, whose ends are on the device."""

import math

import torch

import treadle
from treadle.api_base import Declaration

from .formula import INT32, Value

# The F8_128x4 layout is made of tiles with this many rows and blocks.
TILE_ROWS, TILE_BLOCKS = 128, 4


class Groups:
    def __init__(self, declaration: Declaration, name: str) -> None:
        self._declaration, self._name = declaration, name
        self.count = math.prod(declaration.layout(name).shape)
        dims = [self.count, 1, 1]
        self.ends = Value(declaration.graph, declaration.read(name, dims), dims, INT32)
        self.bounds = (self.ends.slice(0, 0, 1) * 0).join(self.ends, 0)

    def pointers(self, name: str) -> treadle.tensor:
        """An address for each expert. A class is given no sample of those."""
        if not self._declaration.has(name):
            return self._declaration.graph.tensor([self.count], [1], treadle.data_type.INT64, name=name)
        shape, _, dtype, _ = self._declaration.layout(name)
        if dtype != torch.int64 or shape != (self.count,):
            raise ValueError(f"{name} must be int64 of shape ({self.count},), but is {dtype} of shape {shape}")
        return self._declaration.read(name, shape)

    def index(self, axis: int, extent: int) -> Value:
        """0, 1, 2, ... along one of three axes."""
        dims = [extent if each == axis else 1 for each in range(3)]
        model = self._declaration.read(self._name, dims, [0, 0, 0])
        return Value(self._declaration.graph, model, dims, INT32).apply("gen_index", axis=axis)

    def group_of(self, row: Value) -> Value:
        """`count` for a row past the last group. `row` has extent 1 on axis 0."""
        return (row >= self.ends).reduce("ADD", 0)

    def pick(self, values: Value, group: Value) -> Value:
        """From `values` [count, 1, N], for `group` [1, rows, 1]."""
        return values.at(group, self.index(1, 1), self.index(2, values.dims[2]))

    def largest(self, of_rows: Value, group: Value) -> Value:
        """[count, 1, N] from [1, rows, N]. It is -inf for a group without rows."""
        return of_rows.where(group.apply("cmp_eq", self.index(0, self.count)), -math.inf).reduce("MAX", 1)

    def _tile_range(self, tile: Value, tile_depth: int) -> tuple[Value, Value]:
        """The first tile and the tile count of the group that has `tile`."""
        group = self.group_of(tile * tile_depth)
        first = self.pick(self.bounds, group) // tile_depth
        return first, self.pick(self.bounds, group + 1) // tile_depth - first

    def read_scales(self, scales: Value, rows: int, blocks: int, block_size: int) -> Value:
        """[1, blocks, rows] from the flat memory [1, 1, n] in which each group's blocks are tiled on their own."""
        block, row = self.index(1, blocks), self.index(2, rows)
        first, count = self._tile_range(block // TILE_BLOCKS, TILE_BLOCKS * block_size)
        tile = first * math.ceil(rows / TILE_ROWS) + row // TILE_ROWS * count + block // TILE_BLOCKS - first
        place = tile * (TILE_ROWS * TILE_BLOCKS) + row % 32 * 16 + row % TILE_ROWS // 32 * 4 + block % TILE_BLOCKS
        return scales.at(self.index(0, 1), self.index(0, 1), place)

    def tile_scales(self, scales: Value, block_size: int) -> Value:
        """The reverse: [1, tiles, the elements of a tile] from [1, blocks, rows]."""
        row_tiles, block_tiles = math.ceil(scales.dims[2] / TILE_ROWS), math.ceil(scales.dims[1] / TILE_BLOCKS)
        tile, place = self.index(1, row_tiles * block_tiles), self.index(2, TILE_ROWS * TILE_BLOCKS)
        first, count = self._tile_range(tile // row_tiles, TILE_BLOCKS * block_size)
        tile = tile - first * row_tiles
        row = tile // count * TILE_ROWS + place % 16 // 4 * 32 + place // 16
        return scales.at(self.index(0, 1), (first + tile % count) * TILE_BLOCKS + place % TILE_BLOCKS, row)
