"""Score functions, each on the graph and in NumPy."""

import numpy as np
from attention_problem import ScoreMod

import treadle

CAP = 1.5
ARROW_WIDTH = 5


def _soft_cap(g, score):
    cap = g.scalar(CAP, rank=4)
    return g.mul(g.tanh(g.div(score, cap)), cap)


def _arrow(g, x, outside):
    row, key = (g.gen_index(x, axis).set_data_type(treadle.data_type.INT32) for axis in (2, 3))
    is_early = g.cmp_lt(key, g.input(np.full((1, 1, 1, 1), ARROW_WIDTH, np.int32)))
    keeps = g.logical_or(is_early, g.cmp_eq(row, key)).set_data_type(treadle.data_type.BOOLEAN)
    return g.binary_select(x, g.scalar(outside, rank=4), keeps)


def times(factor):
    return ScoreMod(lambda g, s: g.mul(s, g.scalar(factor, rank=4)), lambda s, i, j: factor * s, lambda s, i, j: factor)


SOFT_CAP = ScoreMod(_soft_cap, lambda s, i, j: CAP * np.tanh(s / CAP), lambda s, i, j: 1 - np.tanh(s / CAP) ** 2)
ARROW = ScoreMod(
    lambda g, s: _arrow(g, s, -np.inf),
    lambda s, i, j: np.where((j < ARROW_WIDTH) | (i == j), s, -np.inf),
    lambda s, i, j: (j < ARROW_WIDTH) | (i == j),
    bprop=lambda g, gradient: _arrow(g, gradient, 0),
)
WAVY = ScoreMod(
    lambda g, s: g.add(g.mul(g.sin(s), g.sigmoid(s)), g.max(s, g.exp(g.neg(g.abs(s))))),
    lambda s, i, j: np.sin(s) / (1 + np.exp(-s)) + np.maximum(s, np.exp(-np.abs(s))),
    lambda s, i, j: (
        (np.cos(s) + np.sin(s) / (1 + np.exp(s))) / (1 + np.exp(-s))
        + np.where(s >= np.exp(-np.abs(s)), 1, -np.sign(s) * np.exp(-np.abs(s)))
    ),
)
