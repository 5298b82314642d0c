"""Growers for linear attention."""

import numpy as np
import recurrences
from number_formats import F32, F64, I32, I64

from .registry import grows


@grows(*sorted(recurrences.RESULTS))
def linear_attention(r, op):
    offsets = np.cumsum([0, *(r.choice([0, 1, 3, 9]) for _ in range(r.choice([1, 3])))])
    shared = r.choice([1, 2])
    heads = (shared, shared, 2) if op.startswith("mamba2") or r.chance(0.7) else (2, shared, shared)
    arrays = recurrences.random_inputs(r.rng, op, offsets, heads, r.choice([3, 8]), r.choice([1, 5]))
    options = {} if op.endswith("bwd") else {"output_final_state": True}
    if op.startswith("mamba2"):
        dropped = [name for name in ("D", "dt_bias", "z") if r.chance(0.5)]
    else:
        options |= {name: r.chance(0.5) for name in ("use_qk_l2norm", "use_beta_sigmoid", "safe_gate")}
        dropped = [] if options["safe_gate"] else ["a_log", "dt_bias"]
    dropped += [name for name in ("initial_state", "d_final_state") if r.chance(0.5)]
    inputs = {name: r.fresh(array.shape, F32, array) for name, array in arrays.items() if name not in dropped}
    results = [name for name in recurrences.RESULTS[op] if name in (*inputs, "o", "final_state")]

    def reference(*values):
        found = recurrences.reference(op, offsets, **dict(zip(inputs, values, strict=True)), **options)
        return [found[name] for name in results]

    def build(*tensors, **compute):
        cu_seqlens = r.graph.input(offsets.astype(r.choice([I32, I64])))
        named = dict(zip(inputs, tensors, strict=True))
        return getattr(r.graph, op)(**named, cu_seqlens=cu_seqlens, **options, **compute)

    dtypes = [r.choice([F32, F64]) for _ in results]
    r.add(op, list(inputs.values()), reference, build, compute=r.compute_type(), error=64, floor=2e-5, dtypes=dtypes)
