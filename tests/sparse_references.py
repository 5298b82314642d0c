"""Sparse attention in float64, as dense attention with a count of how often each key is listed.

Tensors are [batch, heads, tokens, features].
"""

import numpy as np


def listed_keys(indices, counts, keys, block_size=1, is_causal=False):
    """[batch, heads, queries, entries, keys]: whether an entry names a key."""
    queries, entries = indices.shape[2:]
    names = indices[..., None] == np.arange(keys) // block_size
    if counts is not None:
        names = names & (np.arange(entries) < counts)[..., None]
    return names & band(queries, keys)[:, None] if is_causal else names


def band(queries, keys, window=None):
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    return (behind >= 0) & (behind < (np.inf if window is None else window))


def for_queries(x, q):
    return np.repeat(x, q.shape[1] // x.shape[1], 1)


def for_keys(x, k):
    return x.reshape(x.shape[0], k.shape[1], x.shape[1] // k.shape[1], *x.shape[2:]).sum(2)


def products(q, k, scale):
    return scale * q @ for_queries(k, q).swapaxes(2, 3)


def probabilities(q, k, times, scale, sinks=None):
    """And each row's logarithm of the sum of exponentials. `times` broadcasts to [batch, key heads, queries, keys]."""
    times = for_queries(np.broadcast_to(times, (*k.shape[:2], q.shape[2], k.shape[2])), q)
    with np.errstate(divide="ignore"):
        scores = products(q, k, scale) + np.log(times * 1.0)
    stats = np.logaddexp.reduce(scores, 3, keepdims=True)
    stats = stats if sinks is None else np.logaddexp(stats, sinks)
    return np.exp(scores - np.where(np.isinf(stats), 0, stats)), stats


def attention(q, k, v, times, scale, sinks=None):
    weights, stats = probabilities(q, k, times, scale, sinks)
    return weights @ for_queries(v, q), stats


def attention_backward(q, k, v, d_o, times, scale, sinks=None):
    """The gradients of q, k, v and the sinks."""
    weights, _ = probabilities(q, k, times, scale, sinks)
    of_weights = d_o @ for_queries(v, q).swapaxes(2, 3)
    mean = (weights * of_weights).sum(3, keepdims=True)
    of_products = scale * weights * (of_weights - mean)
    return (
        of_products @ for_queries(k, q),
        for_keys(of_products.swapaxes(2, 3) @ q, k),
        for_keys(weights.swapaxes(2, 3) @ d_o, k),
        -((1 - weights.sum(3, keepdims=True)) * mean).sum((0, 2), keepdims=True),
    )


def indexer(q, k, weights, scale):
    return for_keys(weights * np.maximum(products(q, k, scale), 0), k)


def indexer_backward(q, k, weights, d_scores, scale):
    """The gradients of q, k and the weights."""
    scores, upstream = products(q, k, scale), for_queries(d_scores, q)
    of_products = scale * weights * upstream * (scores > 0)
    d_weights = (upstream * np.maximum(scores, 0)).sum(3, keepdims=True)
    return of_products @ for_queries(k, q), for_keys(of_products.swapaxes(2, 3) @ q, k), d_weights


def importance(q, k, stats, scale):
    return for_keys(np.exp(products(q, k, scale) - stats), k)


def at_entries(dense, names, fill):
    return np.where(names.any(4), (names * dense[..., None, :]).sum(4), fill)


def top_k(values, k, counts=None):
    indices = np.full((*values.shape[:-1], k), -1)
    limits = np.broadcast_to(values.shape[-1] if counts is None else counts, (*values.shape[:-1], 1))
    for at in np.ndindex(values.shape[:-1]):
        row = values[at][: max(limits[at][0], 0)]
        order = np.lexsort((-np.nan_to_num(row, nan=0, posinf=np.inf, neginf=-np.inf), ~np.isnan(row)))
        best = np.sort(order[row[order] != -np.inf][:k])
        indices[at][: len(best)] = best
    return indices


class Native:
    """Native sparse attention. `given` may have k_compressed, v_compressed, k_window and v_window."""

    def __init__(self, q, k, v, gates, scale, *, block_size, window_size, compress_stride, compress_size, **given):
        self.q, self.k, self.gates, self.scale, self.block_size, self.given = q, k, gates, scale, block_size, given
        queries, keys = q.shape[2], k.shape[2]
        starts = np.arange(0, keys - compress_size + 1, compress_stride)[:, None]
        self.means = ((np.arange(keys) >= starts) & (np.arange(keys) < starts + compress_size)) / compress_size
        self.positions = np.arange(queries)[:, None] + keys - queries
        self.sources = [
            (given.get("k_compressed", self.means @ k), given.get("v_compressed", self.means @ v)),
            (k, v),
            (given.get("k_window", k), given.get("v_window", v)),
        ]
        self.masks = [starts.T + compress_size - 1 <= self.positions, None, band(queries, keys, window_size)]

    def block_scores(self, initial_blocks=1, local_blocks=2):
        """+inf for the blocks that must be chosen, and -inf for those that must not."""
        keys = self.k.shape[2]
        blocks = np.arange(-(-keys // self.block_size))
        weights, _ = probabilities(self.q, self.sources[0][0], self.masks[0], self.scale)
        scores = for_keys(weights, self.k) @ self.means @ (np.arange(keys)[:, None] // self.block_size == blocks)
        current = self.positions // self.block_size
        scores = np.where((blocks < initial_blocks) | (blocks > current - local_blocks), np.inf, scores)
        return np.where(blocks > current, -np.inf, scores)

    def choose(self, indices):
        self.masks[1] = listed_keys(indices, None, self.k.shape[2], self.block_size, True).sum(3)

    def branches(self):
        return [attention(self.q, *kv, mask, self.scale)[0] for kv, mask in zip(self.sources, self.masks, strict=True)]

    def output(self):
        return sum(self.gates[..., [i]] * branch for i, branch in enumerate(self.branches()))

    def gradients(self, d_o):
        """By the names of the inputs."""
        parts = [
            attention_backward(self.q, *kv, self.gates[..., [i]] * d_o, mask, self.scale)
            for i, (kv, mask) in enumerate(zip(self.sources, self.masks, strict=True))
        ]
        found = {"q": sum(part[0] for part in parts)}
        found["gates"] = np.stack([(branch * d_o).sum(3) for branch in self.branches()], 3)
        for name, side in (("k", 1), ("v", 2)):
            compressed, found[name], window = (part[side] for part in parts)
            for kind, own, passed_on in (
                ("compressed", compressed, self.means.T @ compressed),
                ("window", window, window),
            ):
                if f"{name}_{kind}" in self.given:
                    found[f"{name}_{kind}"] = own
                else:
                    found[name] = found[name] + passed_on
        return found
