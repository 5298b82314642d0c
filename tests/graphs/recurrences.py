"""Gated delta net, Kimi delta attention and Mamba-2 in float64: a token at a time, with every state kept.

Tensors are packed, and go by the names of the ops' parameters. Results go by those names too: "o" and "final_state", or
the name of the input that each is the gradient of.
"""

import itertools

import numpy as np

RESULTS = {
    "gdn_bwd": ["q", "k", "v", "g", "beta", "initial_state", "a_log", "dt_bias"],
    "mamba2_bwd": ["x", "dt", "A", "B", "C", "D", "dt_bias", "z", "initial_state"],
    "gdn": ["o", "final_state", "checkpoints"],
    "mamba2": ["o", "final_state"],
}
RESULTS |= {"kda": RESULTS["gdn"], "kda_bwd": RESULTS["gdn_bwd"]}


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softplus(x):
    return np.log1p(np.exp(x))


def slope(function, x):
    """Of a pointwise function, by a complex step, which is exact to rounding."""
    return function(x + 1e-30j).imag * 1e30


def summed_to(gradient, like):
    """Over tokens and features for a parameter, and else over the heads that share."""
    if like.ndim < 3:
        return gradient.sum(0).reshape(*like.shape, -1).sum(-1)
    return gradient.reshape(*like.shape[:2], gradient.shape[1] // like.shape[1], like.shape[2]).sum(2)


def scan(offsets, q, k, v, log_decay, strength, erases, initial_state, d_o, d_final_state):
    """Every tensor has all heads. Returns o, the final states, and the gradients."""
    states = (len(offsets) - 1, *v.shape[1:], k.shape[2])
    final = np.zeros(states) + initial_state
    d_initial = np.zeros(states) + d_final_state
    o, dq, dk, dv, d_log_decay, d_strength = (np.zeros(x.shape) for x in (v, q, k, v, k, strength))
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        history = []
        for t in range(start, end):
            decayed = final[n] * np.exp(log_decay[t])[:, None]
            residual = v[t] - erases * np.einsum("hvk,hk->hv", decayed, k[t])
            final[n] = decayed + (strength[t, :, None] * residual)[:, :, None] * k[t, :, None]
            o[t] = np.einsum("hvk,hk->hv", final[n], q[t])
            if d_o is not None:
                dq[t] = np.einsum("hvk,hv->hk", final[n], d_o[t])
                history.append((t, decayed, residual))
        d = d_initial[n]
        for t, decayed, residual in reversed(history):
            d += d_o[t, :, :, None] * q[t, :, None]
            d_written = np.einsum("hvk,hk->hv", d, k[t])
            dv[t], d_strength[t] = strength[t, :, None] * d_written, (d_written * residual).sum(1)
            dk[t] = strength[t, :, None] * np.einsum("hvk,hv->hk", d, residual)
            dk[t] -= erases * np.einsum("hvk,hv->hk", decayed, dv[t])
            d -= erases * dv[t, :, :, None] * k[t, :, None]
            d_log_decay[t] = (d * decayed).sum(1)
            d *= np.exp(log_decay[t])[:, None]
    return o, final, (dq, dk, dv, d_log_decay, d_strength, d_initial)


def delta(offsets, q, k, v, g, beta, *, initial_state=0, a_log=None, dt_bias=None, dO=None, d_final_state=0, **options):
    def gate(g, a_log):
        if not options.get("safe_gate"):
            return g
        if g.ndim == 2:
            return -np.exp(a_log) * softplus(g + dt_bias)
        return options.get("gate_lower_bound", -5) * sigmoid(np.exp(a_log)[:, None] * (g + dt_bias))

    def strength(beta):
        return sigmoid(beta) * (1 + options.get("allow_neg_eigval", 0)) if options.get("use_beta_sigmoid") else beta

    def length(x):
        return np.sqrt((x * x).sum(2, keepdims=True) + 1e-6) if options.get("use_qk_l2norm") else 1

    def through_length(gradient, x):
        gradient, unit = summed_to(gradient, x), x / length(x)
        along = unit * (unit * gradient).sum(2, keepdims=True) if options.get("use_qk_l2norm") else 0
        return (gradient - along) / length(x)

    scale = options.get("scale", q.shape[2] ** -0.5)
    qkv = (np.repeat(x, g.shape[1] // x.shape[1], 1) for x in (scale * q / length(q), k / length(k), v))
    log_decay = np.atleast_3d(gate(g, a_log))
    o, final, (dq, dk, dv, dg, d_beta, d_initial) = scan(
        offsets, *qkv, log_decay, strength(beta), True, initial_state, dO, d_final_state
    )
    if dO is None:
        return {"o": o, "final_state": final}
    dg = dg.sum(2) if g.ndim == 2 else dg
    d = {"q": through_length(scale * dq, q), "k": through_length(dk, k), "v": summed_to(dv, v), "g": dg}
    d |= {"beta": d_beta * slope(strength, beta), "initial_state": d_initial}
    if options.get("safe_gate"):
        d["g"] = dg * slope(lambda x: gate(x, a_log), g)
        d |= {"dt_bias": d["g"].sum(0), "a_log": summed_to(dg * slope(lambda x: gate(g, x), a_log), a_log)}
    return d


def mamba2(offsets, x, dt, A, B, C, *, D=None, dt_bias=0, z=None, initial_state=0, dO=None, d_final_state=0, **options):
    def step(dt):
        free = softplus(dt + dt_bias) if options.get("dt_softplus", True) else dt + dt_bias
        bounded = np.clip(free.real, options.get("dt_min", -np.inf), options.get("dt_max", np.inf))
        return np.where(bounded == free.real, free, bounded)

    def silu(z):
        return z * sigmoid(z)

    is_used = np.isin(np.arange(len(x)), range(offsets[0], offsets[-1]))[:, None, None]
    opening = is_used * (1 if z is None else silu(z))
    skip = 0 if D is None else D[:, None]
    d_y = None if dO is None else dO * opening
    q, k = (np.repeat(group, x.shape[1] // group.shape[1], 1) for group in (C, B))
    y, final, (dq, dk, dv, d_log_decay, d_step, d_initial) = scan(
        offsets, q, k, x, (A * step(dt))[:, :, None], step(dt), False, initial_state, d_y, d_final_state
    )
    y = is_used * (y + skip * x)
    if dO is None:
        return {"o": y * opening, "final_state": final}
    d_dt = (d_step + A * d_log_decay.sum(2)) * slope(step, dt)
    d = {"x": dv + skip * d_y, "dt": d_dt, "A": (d_log_decay.sum(2) * step(dt)).sum(0), "dt_bias": d_dt.sum(0)}
    d |= {"B": summed_to(dk, B), "C": summed_to(dq, C), "D": (d_y * x).sum((0, 2)), "initial_state": d_initial}
    return d if z is None else d | {"z": dO * y * slope(silu, z)}


def reference(op, offsets, **arguments):
    return (mamba2 if op.startswith("mamba2") else delta)(offsets, **arguments)


def random_inputs(rng, op, offsets, heads, key_size, value_size, tokens=None):
    """Every tensor that the op can take, in ranges that suit it without options. `heads` are those of q, k and v."""
    tokens, most = offsets[-1] if tokens is None else tokens, max(heads)
    q, k = (rng.standard_normal((tokens, count, key_size)) for count in heads[:2])
    k /= np.linalg.norm(k, axis=2, keepdims=True)
    v = rng.standard_normal((tokens, heads[2], value_size))
    gate = (most, key_size) if op.startswith("kda") else (most,)
    states = (len(offsets) - 1, most, value_size, key_size)
    inputs = {"initial_state": rng.standard_normal(states) / 4, "dt_bias": rng.standard_normal(gate) - 2}
    if op.startswith("mamba2"):
        inputs |= {"x": v, "dt": rng.standard_normal((tokens, most)) - 1, "A": -rng.random(most) / 4, "B": k, "C": q}
        inputs |= {"D": rng.standard_normal(most), "z": rng.standard_normal(v.shape)}
    else:
        inputs |= {"q": q, "k": k, "v": v, "g": -rng.exponential(0.02, (tokens, *gate))}
        inputs |= {"beta": rng.random((tokens, most)), "a_log": rng.standard_normal(most) / 4}
    if op.endswith("bwd"):
        inputs |= {"dO": rng.standard_normal((tokens, most, value_size))}
        inputs |= {"d_final_state": rng.standard_normal(states) / 4}
    return inputs
