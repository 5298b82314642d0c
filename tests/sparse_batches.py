"""Lays sequences out as the sparse ops take them, and compares results."""

import ml_dtypes
import numpy as np

BF16, F16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
TOLERANCES = {BF16: 2e-2, F16: 3e-3, F32: 2e-5}


def draw(rng, shape, dtype, scale=1.0):
    """In float64, but exact in `dtype`."""
    return (scale * rng.standard_normal(shape)).astype(dtype).astype(float)


def assert_close(result, exact, dtype, message=""):
    """Within a few roundings of the largest element. Infinities must agree."""
    largest = np.abs(exact[np.isfinite(exact)]).max(initial=1e-3)
    np.testing.assert_allclose(
        result.astype(float), exact, rtol=0, atol=TOLERANCES[dtype] * largest, equal_nan=False, err_msg=message
    )


def hostile_lists(rng, shape, blocks):
    """Indices and counts with everything that must be masked: -1, out of range, past the count; and an empty row."""
    indices = rng.integers(-1, blocks + 1, shape)
    indices[rng.random(shape) < 0.05] = np.iinfo(np.int32).max
    indices[rng.random(shape) < 0.05] = np.iinfo(np.int32).min
    counts = rng.integers(shape[3] // 2, shape[3] + 3, (*shape[:3], 1))
    counts[:, :, :1] = -1
    indices[:, :, 1:2] = -1
    return indices.astype(np.int32), counts.astype(np.int32)


class Batch:
    """Sequences are arrays [1, heads, tokens, features]. `layout` is "dense", "padded", "packed" or "paged"."""

    PAGE = 5

    def __init__(self, lengths, layout="dense"):
        self.queries, self.keys = zip(*lengths, strict=True)
        self.layout = layout

    def options(self, g):
        def integers(values):
            return g.input(np.array(values, np.int32))

        if self.layout == "packed":
            return {
                "cu_seq_len_q": integers(np.cumsum([0, *self.queries])),
                "cu_seq_len_kv": integers(np.cumsum([0, *self.keys])),
                "max_seq_len_q": max(self.queries),
                "max_seq_len_kv": max(self.keys),
            }
        found = {} if self.layout == "dense" else {"seq_len_kv": integers(self.keys)}
        return found | {"page_table": self.page_table(g)} if self.layout == "paged" else found

    def page_table(self, g):
        pages = np.arange(len(self.keys) * self.pages_each(), dtype=np.int32)[::-1].copy()
        return g.input(pages.reshape(len(self.keys), 1, -1, 1))

    def pages_each(self):
        return -(-max(self.keys) // self.PAGE)

    def join_queries(self, sequences):
        return np.concatenate(sequences, 2 if self.layout == "packed" else 0)

    def join_keys(self, sequences, fill=np.nan):
        if self.layout == "packed":
            return np.concatenate(sequences, 2)
        room = self.pages_each() * self.PAGE if self.layout == "paged" else max(x.shape[2] for x in sequences)
        padded = np.concatenate([padded_to(x, 2, room, fill) for x in sequences])
        if self.layout != "paged":
            return padded
        _, heads, _, features = padded.shape
        return padded.swapaxes(1, 2).reshape(-1, self.PAGE, heads, features)[::-1].swapaxes(1, 2)


def padded_to(array, axis, extent, fill):
    widths = [(0, extent - n if at == axis else 0) for at, n in enumerate(array.shape)]
    return np.pad(array, widths, constant_values=fill)


def tokens_outside(array, dtype):
    """With heads inside tokens, as models keep them."""
    return np.ascontiguousarray(array.swapaxes(1, 2)).astype(dtype).swapaxes(1, 2)
