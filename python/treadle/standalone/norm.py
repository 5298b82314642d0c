"""rmsnorm_rht_amax."""

import math
from types import SimpleNamespace

import torch

import treadle
from treadle.api_base import Arguments, Declaration

from .formula import Value
from .grouped import HADAMARD_BLOCK

# The original keeps at least this many blocks, of 8, 4 or else 2 rows. Programs see that in the size of amax.
_LEAST_MAXIMA = 148


def allocate(x: SimpleNamespace) -> Arguments:
    rows = x.x.shape[0]
    together = x.rows_per_cta or next((n for n in (8, 4) if rows % n == 0 and rows // n >= _LEAST_MAXIMA), 2)
    if rows % together != 0:
        raise ValueError(f"x has {rows} rows, which is not a multiple of rows_per_cta, {together}")
    return {"o": x.x.new_empty(x.x.shape[:2]), "amax": x.x.new_empty(rows // together, dtype=torch.float32)}


def declare(declaration: Declaration) -> None:
    """o = the RMS norm of x times w, with each 16 columns then times H / 4. One amax serves rows_per_cta rows."""
    graph = declaration.graph
    rows, columns = declaration.layout("x").shape[:2]
    maxima = math.prod(declaration.layout("amax").shape)
    if rows % max(maxima, 1) != 0:
        raise ValueError(f"amax has {maxima} elements, which does not divide the {rows} rows of x")
    dims = [maxima, rows // max(maxima, 1), columns]

    def strides(name: str) -> list[int]:
        row, column = declaration.layout(name).stride[:2]
        return [dims[1] * row, row, column]

    x, w = declaration.read("x", dims, strides("x")), declaration.read("w", [1, 1, columns])
    normed, _ = graph.rmsnorm(treadle.norm_forward_phase.INFERENCE, x, w, epsilon=declaration.given.eps)
    o = Value(graph, normed, dims).apply("hadamard", block_size=HADAMARD_BLOCK, scale=HADAMARD_BLOCK**-0.5)
    declaration.bind("o", o.apply("identity").tensor, dims, strides("o"))
    declaration.bind("amax", o.reduce("AMAX", 1, 2).tensor, [maxima, 1, 1])
