"""Grows a random graph, and beside each tensor its float64 value and how far a right result may be from that.

The slack comes from the reference alone: each op is evaluated again with its inputs moved by their own slack and by a
few rounding errors. So it is zero where the arithmetic is exact, and wide only next to a jump.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from number_formats import ALL_TYPES, BF16, BOOL, C64, COMPLEX, E2M1, F16, F32, F64, I4, INTEGERS, rounded, widen

import treadle
from harness import graph_type


class RejectedError(Exception):
    """The proposed op is not a fair test: its result is not finite, or too uncertain to check."""


@dataclass(eq=False)
class Known:
    tensor: treadle.tensor
    exact: np.ndarray
    slack: np.ndarray
    dtype: np.dtype
    stride: list | None = None
    is_input: bool = False
    is_used: bool = False

    @property
    def shape(self):
        return self.exact.shape


def require(condition):
    if not condition:
        raise RejectedError


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def epsilon_of(compute):
    return 0.0 if compute in INTEGERS else 2.0**-24 if compute in (F32, C64) else 2.0**-53


def round_known(exact, slack, dtype):
    centre = rounded(exact, dtype)
    if dtype == BOOL:
        return centre, 1.0 * ((np.abs(exact) <= slack) & (slack > 0))
    if dtype in COMPLEX:
        return centre, np.where(slack > 0, slack + 2 * epsilon_of(dtype) * np.abs(exact), 0)
    ends = (exact - slack, exact + slack, np.where(np.abs(exact) <= slack, 0, exact))
    return centre, np.max([np.abs(rounded(end, dtype) - centre) for end in ends], axis=0)


class RandomGraph:
    def __init__(self, device, seed):
        self.rng = np.random.default_rng(seed)
        self.graph = device.graph()
        self.values = []
        self.covered = set()
        self.packs_masks = False

    def choice(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def extent(self, least=0):
        return max(least, self.choice([0] + [1] * 6 + [2, 3, 4, 5, 7, 8, 16] * 4 + [24, 32, 33, 64, 130]))

    def shape(self, rank=None, least=0):
        while True:
            shape = tuple(self.extent(least) for _ in range(rank or self.choice([1, 2, 2, 3, 3, 4, 4, 5, 6])))
            if np.prod(shape) <= 20000:
                return shape

    def dtype(self, is_complex=False):
        if is_complex:
            return self.choice(COMPLEX)
        return self.choice([F32] * 12 + [F16, BF16] * 4 + [dtype for dtype in ALL_TYPES if dtype not in COMPLEX])

    def strides(self, shape, gaps=True):
        strides, step = [0] * len(shape), self.choice([1] * 9 + [2]) if gaps else 1
        for axis in self.rng.permutation(len(shape)) if self.chance(0.5) else reversed(range(len(shape))):
            strides[axis] = step
            step = step * max(shape[axis], 1) + (self.choice([0] * 8 + [1, 8]) if gaps else 0)
        return strides

    def placement(self, dtype):
        is_bits = dtype == BOOL and self.packs_masks and self.chance(0.7)
        unit = 8 if is_bits else 2 if dtype in (E2M1, I4) else 1
        return {"offset": unit * self.choice([0] * 5 + [1, 3]), "is_bits": bool(is_bits)}

    def fresh(self, shape, dtype=None, values=None, positive=False):
        """A new input."""
        dtype = self.dtype() if dtype is None else dtype
        is_drawn = values is None
        if is_drawn:
            values = self.rng.standard_normal(shape) * (3 if dtype in INTEGERS else 1)
            values = values + 1j * self.rng.standard_normal(shape) if dtype in COMPLEX else values
            values = values > 0 if dtype == BOOL else np.abs(values) + 0.6 if positive else values
        stride = [0 if is_drawn and self.chance(0.04) else step for step in self.strides(shape)]
        memory = np.zeros(1 + sum(max(n - 1, 0) * step for n, step in zip(shape, stride, strict=True)), dtype)
        array = np.ndarray(shape, dtype, memory, 0, [step * dtype.itemsize for step in stride])
        array[...] = rounded(values, dtype).astype(dtype)
        if array.size == 1 and self.chance(0.5):
            tensor, stride = self.graph.scalar(array.ravel()[0], dtype, rank=len(shape)), None
        else:
            tensor = self.graph.input(array, f"in{len(self.graph.inputs)}", **self.placement(dtype))
        return Known(tensor, widen(array), np.zeros(shape), dtype, stride, is_input=True)

    def pick(self, ranks=range(1, 7), least=0, is_complex=False):
        """Mostly a recent value of the graph."""
        fitting = [
            v
            for v in self.values
            if len(v.shape) in ranks and min(v.shape) >= least and (v.dtype in COMPLEX) == is_complex
        ]
        if fitting and self.chance(0.9):
            return fitting[-1] if self.chance(0.6) else self.choice(fitting)
        return self.fresh(self.shape(self.choice(ranks), least), self.dtype(is_complex), positive=self.chance(0.3))

    def operand(self, shape, broadcast=False, is_complex=False, positive=False):
        shape = tuple(1 if broadcast and self.chance(0.3) else n for n in shape)
        fitting = [v for v in self.values if v.shape == shape and (v.dtype in COMPLEX) == is_complex]
        if fitting and not positive and self.chance(0.5):
            return self.choice(fitting)
        return self.fresh(shape, self.dtype(is_complex), positive=positive)

    def add(
        self,
        label,
        inputs,
        reference,
        build,
        *,
        compute=F32,
        error=16,
        floor=0.0,
        dtypes=None,
        pointwise=False,
        bound=1e4,
    ):
        """Adds `build(*tensors, compute_data_type=)`, whose outputs must be `reference(*arrays)`.

        `error` is how many rounding errors of the compute type each input and the result may be off by; 0 means that
        the op is exact. `floor` is an absolute error on top, or a list of them. Results past `bound` are rejected.
        With `compute` None the op only moves elements.
        """
        known = [
            (v.exact, v.slack) if compute is None or v.dtype in COMPLEX else round_known(v.exact, v.slack, compute)
            for v in inputs
        ]
        epsilon = 0 if compute is None else epsilon_of(compute)
        with np.errstate(all="ignore"):
            exact = [np.asarray(result) * 1.0 for result in as_tuple(reference(*(centre for centre, _ in known)))]
            require(all(np.all(np.abs(result) < bound) and result.size < 100000 for result in exact))
            spread = self._spread(reference, known, exact, error * epsilon, pointwise)
        outputs = []
        for index, (result, moved) in enumerate(zip(exact, spread, strict=True)):
            dtype = dtypes[index] if dtypes else self.dtype(np.iscomplexobj(result))
            is_exact = error == 0 and (compute is None or np.array_equal(rounded(result, compute), result))
            slack = (
                moved
                + (floor[index] if isinstance(floor, list) else floor)
                + (0 if is_exact and not moved.any() else (error + 2) * epsilon * np.abs(result))
            )
            require(not np.isnan(slack).any())  # Rounding to bool would make that look certain.
            result, slack = round_known(result, slack, dtype)
            require(
                np.all(np.isfinite(slack))
                and np.count_nonzero(slack > 0.1 * np.abs(result) + 0.02) <= 0.25 * slack.size
            )
            outputs.append((result, slack, dtype))

        settings = {} if compute is None else {"compute_data_type": graph_type(compute)}
        tensors = [t for t in as_tuple(build(*(v.tensor for v in inputs), **settings)) if t is not None]
        self.covered |= {label, *(v.dtype for v in inputs), *(dtype for *_, dtype in outputs)}
        for value in inputs:
            value.is_used = True
            if value not in self.values:
                self.values.insert(0, value)
        for tensor, (result, slack, dtype) in zip(tensors, outputs, strict=True):
            tensor.set_data_type(graph_type(dtype))
            if not tensor.get_stride() and self.chance(0.6):
                tensor.set_dim(result.shape).set_stride(self.strides(result.shape))
            self.values.append(Known(tensor, result, slack, dtype, tensor.get_stride() or None))

    def _spread(self, reference, known, exact, relative, pointwise):
        reach = [slack + relative * np.abs(centre) for centre, slack in known]
        if pointwise:
            trials, margin = list(itertools.product([-1, 0, 1], repeat=len(known))), 1.5
        else:
            trials, margin = [[self.rng.choice([-1, 1], centre.shape) for centre, _ in known] for _ in range(12)], 4
        spread = [np.zeros(result.shape) for result in exact]
        for signs in trials:
            moved = as_tuple(reference(*(c + sign * r for (c, _), sign, r in zip(known, signs, reach, strict=True))))
            spread = [np.maximum(s, margin * np.abs(m - e)) for s, m, e in zip(spread, moved, exact, strict=True)]
        return spread

    def outputs(self):
        """Marks every value that nothing uses, and some that something does."""
        chosen = [v for v in self.values if not v.is_input and (not v.is_used or self.chance(0.2))]
        for value in chosen:
            self.graph.output(value.tensor, **self.placement(value.dtype))
        return chosen

    def compute_type(self):
        return self.choice([F32] * 7 + [F64])
