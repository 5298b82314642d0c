"""Runs a Problem through the graph API and compares it with the reference. All unused memory holds NaN."""

import itertools
import os

import numpy as np
import pytest
from attention_problem import BF16, FP16, FP32, HSTU_SCALE, Data, assert_matches, reference

import treadle
from harness import strides_of

GAP_TOKENS = 3
hoppers_plans = pytest.mark.skipif(bool(os.environ.get("TREADLE_ARCH")), reason="these plans are Hopper's")


def column(values, dtype=np.int32):
    return np.array(values, dtype).reshape(-1, 1, 1, 1)


def laid_out(array, order):
    axes = ["bhsd".index(axis) for axis in order]
    return np.ascontiguousarray(array.transpose(axes)).transpose(np.argsort(axes))


class Tensors:
    """Turns dense arrays into the problem's padded, ragged or paged tensors, and back."""

    def __init__(self, g, p):
        self.g, self.p = g, p
        self.outputs = {}

    def input(self, array, lengths):
        array = array.copy()
        for entry, length in zip(array, lengths, strict=True):
            entry[:, length:] = np.nan
        if not self.p.ragged:
            return self.g.input(laid_out(array, self.p.order))
        starts = self._starts(lengths)
        packed = np.full((max(starts[-1] - GAP_TOKENS, 1), array.shape[1], array.shape[3]), np.nan, array.dtype)
        for entry, start, length in zip(array, starts, lengths, strict=False):
            packed[start : start + length] = entry[:, :length].swapaxes(0, 1)
        return self._make_ragged(self.g.input(packed.ravel()), array.shape, starts)

    def paged_input(self, array, lengths):
        """The pool and its table."""
        batch, heads, tokens, size = array.shape
        page, per_sequence = self.p.page, -(-tokens // self.p.page)
        table = np.random.default_rng(size).permutation(batch * per_sequence).reshape(batch, per_sequence)
        pool = np.full((table.size, heads, page, size), np.nan, array.dtype)
        for entry, pages, length in zip(array, table, lengths, strict=True):
            keys = np.arange(length)
            pool[pages[keys // page], :, keys % page] = entry[:, :length].swapaxes(0, 1)
            pages[-(-length // page) :] = 2**30
        return self.g.input(laid_out(pool, self.p.order)), self.g.input(table.astype(np.int32)[:, None, :, None])

    def output(self, name, tensor, shape, dtype, lengths=None):
        if self.p.ragged and lengths is not None:
            starts = self._starts(lengths)
            self.g.output(self._make_ragged(tensor, shape, starts), dtype, elements=starts[-1] * shape[1] * shape[3])
        else:
            self.g.output(tensor, dtype, dim=shape, stride=strides_of(laid_out(np.empty(shape), self.p.order)))
        self.outputs[name] = tensor, shape, lengths if self.p.ragged else None

    def given_output(self, name, shape, dtype=FP32):
        tensor = self.g.tensor(shape, name=name)
        self.outputs[name] = tensor, shape, None
        return self.g.output(tensor, dtype)

    def run_every_plan(self, engine):
        """Yields the outputs by name, as dense arrays."""
        tensors = [tensor for tensor, _, _ in self.outputs.values()]
        for _, arrays in self.g.run_every_plan(*tensors, engine=engine):
            arrays = arrays if len(tensors) > 1 else [arrays]
            yield {name: self._dense(name, array) for name, array in zip(self.outputs, arrays, strict=True)}

    def _dense(self, name, array):
        _, shape, lengths = self.outputs[name]
        if lengths is None:
            return array
        packed = array.reshape(-1, shape[1], shape[3])
        dense = np.full(shape, -np.inf if name in ("stats", "max") else 0, array.dtype)
        for entry, start, length in zip(dense, self._starts(lengths), lengths, strict=False):
            entry[:, :length] = packed[start : start + length].swapaxes(0, 1)
            assert (packed[start + length :][:GAP_TOKENS].view(np.uint8) == 0xFF).all(), f"{name} has a written gap"
        return dense

    @staticmethod
    def _starts(lengths):
        return np.cumsum([0, *(lengths + GAP_TOKENS)])

    def _make_ragged(self, tensor, shape, starts):
        """Offsets are int64 elements, or with `cumulative` int32 tokens."""
        token = shape[1] * shape[3]
        tensor.set_dim(shape).set_stride([2**31 - 1, shape[3], token, 1])
        if self.p.cumulative:
            return tensor.set_ragged_offset(self.g.input(column(starts))).set_ragged_offset_multiplier(token)
        return tensor.set_ragged_offset(self.g.input(column(starts * token, np.int64)))


def colors_differ(g, score, data):
    shifted = g.add(g.add(g.gen_index(score, 2), g.gen_index(score, 3)), g.input(data.query_shifts))
    color = g.mod(shifted, g.scalar(3, np.int32, rank=4), compute_data_type=treadle.data_type.INT32)
    return g.cmp_neq(color, g.input(data.key_colors))


def options(g, p, data, backward=False):
    alignment = treadle.diagonal_alignment.BOTTOM_RIGHT if p.bottom_right else treadle.diagonal_alignment.TOP_LEFT
    chosen = {
        "attn_scale": p.scale,
        "diagonal_alignment": alignment,
        "diagonal_band_left_bound": p.left,
        "diagonal_band_right_bound": p.right,
        "use_alibi_mask": p.alibi,
        "use_padding_mask": p.is_padded,
        "bias": g.input(data.bias) if p.bias else None,
        "sink_token": g.input(data.sink) if p.sink else None,
        "score_mod": (lambda graph, score: p.score_mod.on_graph(g, score)) if p.score_mod else None,
    }
    for side, lengths in (("q", p.q_lengths), ("kv", p.k_lengths)) if p.is_padded else ():
        if p.cumulative:
            chosen[f"cu_seq_len_{side}"] = g.input(column(np.cumsum([0, *lengths])))
        else:
            chosen[f"seq_len_{side}"] = g.input(column(lengths))
    if p.blocks:
        chosen |= {"block_map": g.input(data.block_map), "query_block_size": p.blocks[0], "key_block_size": p.blocks[1]}
    if p.mask_mod:
        chosen["mask_mod"] = lambda graph, score: colors_differ(g, score, data)
    if p.bounds:
        chosen["key_intervals"] = g.input(data.intervals)
    if p.hstu:
        del chosen["use_alibi_mask"], chosen["sink_token"]
        chosen["output_scale"] = HSTU_SCALE
    if p.dropout == "mask":
        scales = [2, 0.5] if backward and not p.hstu else [2]
        chosen["dropout"] = (g.input(data.kept.astype(p.dtype)), *(g.scalar(scale, rank=4) for scale in scales))
    elif p.dropout:
        chosen["dropout"] = (p.dropout, g.input(column([1234], np.int64)), g.input(column([56], np.int64)))
    return chosen | {"use_deterministic_algorithm": p.deterministic}


def declare_forward(device, p, data):
    g = device.graph()
    tensors = Tensors(g, p)
    chosen = options(g, p, data)
    q = tensors.input(data.q, p.q_lengths)
    if p.page:
        k, chosen["paged_attention_k_table"] = tensors.paged_input(data.k, p.k_lengths)
        v, chosen["paged_attention_v_table"] = tensors.paged_input(data.v, p.k_lengths)
        chosen["paged_attention_max_seq_len_kv"] = p.max_k
    else:
        k, v = tensors.input(data.k, p.k_lengths), tensors.input(data.v, p.k_lengths)
    if p.block_mask:
        chosen["block_mask"] = g.input(np.packbits(data.blocks, axis=3, bitorder="little"))
    if isinstance(p.dropout, float):
        chosen["rng_dump"] = tensors.given_output("kept", p.score_shape)
    rows = (*p.score_shape[:3], 1)
    if p.max_and_sum:
        chosen |= {"score_max": tensors.given_output("max", rows), "score_sum_exp": tensors.given_output("sum", rows)}
    if p.hstu:
        tensors.output("o", g.hstu_attention(q, k, v, **chosen), data.d_o.shape, p.out_dtype, p.q_lengths)
        return tensors
    o, stats = g.sdpa(q, k, v, generate_stats=True, **chosen)
    tensors.output("o", o, data.d_o.shape, p.out_dtype, p.q_lengths)
    tensors.output("stats", stats, rows, FP32, p.q_lengths)
    return tensors


def declare_backward(device, p, data):
    g = device.graph()
    tensors = Tensors(g, p)
    chosen = options(g, p, data, backward=True)
    if p.bias:
        chosen["dBias"] = tensors.given_output("d_bias", data.bias.shape, p.dtype)
    if p.sink:
        chosen["dSink_token"] = tensors.given_output("d_sink", data.sink.shape)
    if p.score_mod and p.score_mod.bprop:
        chosen["score_mod_bprop"] = lambda graph, gradient: p.score_mod.bprop(g, gradient)
    if p.ragged:
        chosen["max_total_seq_len_q"] = int(p.q_lengths.sum())
    if p.d_stats:
        chosen["dStats"] = tensors.input(data.d_stats, p.q_lengths)
    given = (data.q, data.d_o) if p.hstu else (data.q, data.o, data.d_o, data.stats)
    q, *rest = (tensors.input(array, p.q_lengths) for array in given)
    k, v = (tensors.input(array, p.k_lengths) for array in (data.k, data.v))
    backward = g.hstu_attention_backward if p.hstu else g.sdpa_backward
    d_q, d_k, d_v = backward(q, k, v, *rest, **chosen)
    tensors.output("d_q", d_q, data.q.shape, p.out_dtype, p.q_lengths)
    tensors.output("d_k", d_k, data.k.shape, p.out_dtype, p.k_lengths)
    tensors.output("d_v", d_v, data.v.shape, p.out_dtype, p.k_lengths)
    return tensors


def compare(p, data, results, backward=False):
    exact = reference(p, data, backward=backward)
    plain = reference(p, data, p.dtype if p.dtype in (BF16, FP32) else FP16, backward)
    for name, result in results.items():
        assert_matches(name, result, exact[name], plain[name])


def likeliest(device, results, count):
    """Each plan costs the emulator a compile."""
    return itertools.islice(results, count if device.name == "emulated" else None)


def check_forward(device, p, engine="hopper", data=None):
    """Checks the plans whose name has `engine`, and returns the outputs of the last."""
    data = data or Data(p, np.random.default_rng(0))
    for results in likeliest(device, declare_forward(device, p, data).run_every_plan(engine), 1):
        if "kept" in results:
            data.kept = results.pop("kept")
            assert set(np.unique(data.kept)) <= {0, 1}
        compare(p, data, results)
    return results


def check_backward(device, p, engine="hopper", data=None):
    data = data or Data(p, np.random.default_rng(0))
    if isinstance(p.dropout, float):
        check_forward(device, p, engine, data)  # For its dropout mask.
    forward = reference(p, data)
    data.o, data.stats = forward["o"].astype(p.dtype), forward["stats"].astype(FP32)
    for results in likeliest(
        device, declare_backward(device, p, data).run_every_plan(engine), 1 if p.deterministic else 2
    ):
        compare(p, data, results, backward=True)
    return results
