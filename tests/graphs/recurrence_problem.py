"""One call of an op of linear attention: random inputs, the graph, and the comparison with the float64 reference."""

import numpy as np
import recurrences
from number_formats import F32, F64, epsilon

import treadle

OPTIONAL = {"initial_state", "d_final_state", "a_log", "dt_bias", "D", "z"}
NARROW = {"q", "k", "v", "x", "B", "C", "z", "dO"}
OF_TOKENS = NARROW | {"g", "beta", "dt", "o"}
STATES = ("initial_state", "d_final_state")


class Problem:
    """`given` names the optional tensors. `unused` tokens lie before and after the sequences, and hold NaN."""

    def __init__(self, op, lengths, heads=(2, 2, 2), sizes=(24, 20), dtype=F32, given=STATES, unused=(0, 0), **options):
        self.op, self.dtype, self.options = op, dtype, options
        self.offsets = np.cumsum([unused[0], *lengths]).astype(np.int32)
        self.is_batched = False
        tokens = self.offsets[-1] + unused[1]
        given = {*given, *["a_log", "dt_bias"] * options.get("safe_gate", False)}
        drawn = recurrences.random_inputs(np.random.default_rng(0), op, self.offsets, heads, *sizes, tokens)
        self.inputs = {
            name: array.astype(dtype if name in NARROW or dtype == F64 else F32)
            for name, array in drawn.items()
            if name in given or name not in OPTIONAL
        }
        if options.get("use_qk_l2norm"):
            self.inputs["k"] *= np.linspace(0.2, 5, tokens).astype(dtype)[:, None, None]

    def add_to(self, g):
        """The op's outputs, by their names in the reference."""
        self.tensors = {name: g.input(self._as_given(name, array), name) for name, array in self.inputs.items()}
        settings = self.options | ({} if self.is_batched else {"cu_seqlens": g.input(self.offsets)})
        if self.dtype == F64:
            settings["compute_data_type"] = treadle.data_type.DOUBLE
        if not self.op.endswith("bwd"):
            settings["output_final_state"] = True
        outputs = getattr(g, self.op)(**self.tensors, **settings)
        return {name: t for name, t in zip(recurrences.RESULTS[self.op], outputs, strict=True) if t is not None}

    def run(self, device, engine=""):
        """With the best plan that has `engine` in its name."""
        g = device.graph()
        outputs = self.add_to(g)
        _, results = next(g.run_every_plan(*outputs.values(), engine=engine))
        return dict(zip(outputs, results, strict=True))

    def check(self, device, engine=""):
        self.compare(self.run(device, engine))

    def compare(self, results):
        inputs = {name: array.astype(F64) for name, array in self.inputs.items()}
        expected = recurrences.reference(self.op, self.offsets, **inputs, **self.options)
        # Tensor cores round a few operands to a 16-bit type; with wider types, errors add up along a sequence.
        tolerance = epsilon(self.dtype) * (4 if self.dtype.itemsize <= 2 else 256)
        for name, result in results.items():
            wanted = expected[name]
            error = np.abs(result.astype(F64).reshape(wanted.shape) - wanted)
            # A parameter's gradient is a sum over tokens, whose terms cancel while their errors do not.
            bound = tolerance * np.abs(wanted).max(initial=0) * (4 if wanted.ndim == 1 else 1)
            assert np.all(error <= bound), (
                f"{name} is off by {error.max()}, over {bound}, at {np.argwhere(~(error <= bound))[0]}"
            )

    def _as_given(self, name, array):
        if name not in OF_TOKENS:
            return array
        if self.is_batched:
            return array.reshape(len(self.offsets) - 1, -1, *array.shape[1:])
        if self.offsets[-1] - self.offsets[0] < len(array):
            array = array.copy()
            array[: self.offsets[0]] = array[self.offsets[-1] :] = np.nan
        return array
