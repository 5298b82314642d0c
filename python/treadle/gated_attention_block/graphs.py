"""The gated attention block as one graph for each pass. Inside, tensors are [batch, tokens, heads, features]."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import treadle
from treadle import tensor

SWAP = [0, 2, 1, 3]


@dataclasses.dataclass(frozen=True)
class GatedAttentionBlockGeometry:
    """The sizes of a block. A window bound counts keys beside the diagonal, and -1 means none."""

    d_model: int
    h_q: int
    h_kv: int
    d_head: int
    rope_dim: int
    qk_norm: bool = True
    qk_norm_eps: float = 1e-6
    attn_scale: float | None = None
    is_causal: bool = True
    causal_bottom_right: bool = False
    window_left: int = -1
    window_right: int = -1

    def validate(self) -> None:
        if min(self.d_model, self.h_q, self.h_kv, self.d_head) < 1 or self.h_q % self.h_kv:
            raise ValueError(f"every size must be positive, and h_kv must divide h_q: {self}")
        if not 0 < self.rope_dim <= self.d_head or self.rope_dim % 2:
            raise ValueError(f"rope_dim is {self.rope_dim}, but must be even and from 2 to d_head, {self.d_head}")

    @property
    def n_qkvg(self) -> int:
        return 2 * (self.h_q + self.h_kv) * self.d_head


class Block:
    """`inputs` are h, w_qkvg, w_q_norm, w_k_norm, cos, sin and w_o, with the dims that the user knows them by."""

    def __init__(self, graph: treadle.pygraph, geometry: GatedAttentionBlockGeometry, inputs: Sequence[Any]) -> None:
        geometry.validate()
        self.g, self.geometry = graph, geometry
        h, w_qkvg, *norms, cos, sin, w_o = inputs
        self.dtype, (self.batch, self.tokens) = h.get_data_type(), h.get_dim()[:2]
        self.rows, self.width = self.batch * self.tokens, geometry.h_q * geometry.d_head
        if any((norm is not None) != geometry.qk_norm for norm in norms):
            raise ValueError("w_q_norm and w_k_norm must be given if qk_norm is set, and only then")
        self.h = self._input("h", h, [self.batch, self.tokens, geometry.d_model], [1, self.rows, geometry.d_model])
        self.w_qkvg = self._input("w_qkvg", w_qkvg, dims := [geometry.n_qkvg, geometry.d_model], [1, *dims])
        self.w_o = self._input("w_o", w_o, dims := [geometry.d_model, self.width], [1, *dims])
        self.norms = [
            w and self._input("a norm's weight", w, [geometry.d_head], [1, 1, 1, geometry.d_head]) for w in norms
        ]
        shared = 1 if cos.get_dim()[0] == 1 else self.batch
        table = [shared, self.tokens, geometry.rope_dim], [shared, self.tokens, 1, geometry.rope_dim]
        self.cos, self.sin = (self._input(*each, *table) for each in (("cos", cos), ("sin", sin)))

    def projection(self) -> tensor:
        return self.g.matmul(self.h, self._transposed(self.w_qkvg)).set_data_type(self.dtype)

    def forward(self, seq_lens: tensor | None) -> list[tensor]:
        """The result, and what the backward pass needs: the projection, the attention's result and its statistics."""
        g, geometry = self.g, self.geometry
        projection = self.projection()
        q, gate, k, v = self.split(projection)
        inputs = (self.prepare(q, self.norms[0])[0], self.prepare(k, self.norms[1])[0], v)
        q, k, v = (g.transpose(x, SWAP) for x in inputs)
        o, stats = g.sdpa(q, k, v, generate_stats=True, **self._options(seq_lens))
        o.set_data_type(self.dtype)
        result = g.matmul(self._gated(g.transpose(o, SWAP), g.sigmoid(gate)), self._transposed(self.w_o))
        return [self._reshaped(result, [self.batch, self.tokens, geometry.d_model]), projection, o, stats]

    def backward(self, gradient: tensor, saved: Sequence[tensor], seq_lens: tensor | None) -> list[tensor | None]:
        """The gradients of h, w_qkvg, w_q_norm, w_k_norm and w_o."""
        g, geometry = self.g, self.geometry
        projection, o, stats = saved
        gradient = self._reshaped(gradient, [1, self.rows, geometry.d_model])
        q, gate, k, v = self.split(projection)
        mixed, opening = g.transpose(o, SWAP), g.sigmoid(gate)
        d_w_o = g.matmul(self._transposed(gradient), self._gated(mixed, opening))
        d_gated = self._in_heads(g.matmul(gradient, self.w_o).set_data_type(self.dtype), geometry.h_q)
        d_mixed = g.mul(d_gated, opening).set_data_type(self.dtype)
        d_gate = g.sigmoid_backward(g.mul(d_gated, mixed), gate)

        prepared = [self.prepare(x, norm) for x, norm in zip((q, k), self.norms, strict=True)]
        queries, keys, values, d_o = (g.transpose(x, SWAP) for x in (prepared[0][0], prepared[1][0], v, d_mixed))
        found = g.sdpa_backward(queries, keys, values, o, d_o, stats, **self._options(seq_lens))
        *d_rotated, d_v = (g.transpose(each.set_data_type(self.dtype), SWAP) for each in found)
        d_inputs, d_norms = [], []
        for d_x, x, norm, (_, inverse) in zip(d_rotated, (q, k), self.norms, prepared, strict=True):
            d_x, d_norm = g.rotary(d_x, self.cos, self.sin, backward=True), None
            if norm is not None and inverse is not None:
                d_x, d_norm, _ = g.rmsnorm_backward(d_x, x, norm, inverse, has_dbias=False)
            d_inputs.append(d_x)
            d_norms.append(d_norm and self._reshaped(d_norm, [geometry.d_head]))

        d_heads = self._joined([d_inputs[0], d_gate, d_inputs[1], d_v], 2)
        d_projection = self._reshaped(d_heads, [1, self.rows, geometry.n_qkvg])
        return [
            self._reshaped(g.matmul(d_projection, self.w_qkvg), [self.batch, self.tokens, geometry.d_model]),
            self._reshaped(g.matmul(self._transposed(d_projection), self.h), [geometry.n_qkvg, geometry.d_model]),
            *d_norms,
            self._reshaped(d_w_o, [geometry.d_model, self.width]),
        ]

    def _options(self, seq_lens: tensor | None) -> dict[str, Any]:
        geometry, alignment = self.geometry, treadle.diagonal_alignment
        right = 0 if geometry.is_causal else geometry.window_right
        return {
            "attn_scale": geometry.d_head**-0.5 if geometry.attn_scale is None else geometry.attn_scale,
            "diagonal_alignment": alignment.BOTTOM_RIGHT if geometry.causal_bottom_right else alignment.TOP_LEFT,
            "diagonal_band_left_bound": geometry.window_left + 1 if geometry.window_left >= 0 else None,
            "diagonal_band_right_bound": right if right >= 0 else None,
            "use_padding_mask": seq_lens is not None,
            "seq_len_kv": seq_lens and self._input("seq_lens", seq_lens, [self.batch], [self.batch, 1, 1, 1]),
        }

    def prepare(self, x: tensor, norm: tensor | None) -> tuple[tensor, tensor | None]:
        """Q or K, normalised and rotated, and its inverse RMS."""
        inverse = None
        if norm is not None:
            x, inverse = self.g.rmsnorm(treadle.norm_forward_phase.TRAINING, x, norm, epsilon=self.geometry.qk_norm_eps)
        return self.g.rotary(x, self.cos, self.sin).set_data_type(self.dtype), inverse

    def split(self, projection: tensor) -> list[tensor]:
        """Q, the gate, K and V."""
        h_q, h_kv = self.geometry.h_q, self.geometry.h_kv
        heads = self._in_heads(projection, 2 * (h_q + h_kv))
        bounds = (slice(h_q), slice(h_q, 2 * h_q), slice(2 * h_q, 2 * h_q + h_kv), slice(2 * h_q + h_kv, None))
        return [self.g.slice(heads, [slice(None), slice(None), each]) for each in bounds]

    def _gated(self, mixed: tensor, opening: tensor) -> tensor:
        return self._reshaped(self.g.mul(mixed, opening).set_data_type(self.dtype), [1, self.rows, self.width])

    def _input(self, name: str, x: tensor, dims: list[int], wanted: list[int]) -> tensor:
        if list(x.get_dim()) != dims:
            raise ValueError(f"{name} has the shape {tuple(x.get_dim())}, but must have {tuple(dims)}")
        return self._reshaped(x, wanted)

    def _in_heads(self, x: tensor, heads: int) -> tensor:
        return self._reshaped(x, [self.batch, self.tokens, heads, self.geometry.d_head])

    def _joined(self, pieces: list[tensor], axis: int) -> tensor:
        return self.g.concatenate(pieces, axis).set_data_type(self.dtype)

    def _transposed(self, matrix: tensor) -> tensor:
        return self.g.transpose(matrix, [0, 2, 1])

    def _reshaped(self, x: tensor, dims: list[int]) -> tensor:
        strides = [1] * len(dims)
        for axis in reversed(range(len(dims) - 1)):
            strides[axis] = strides[axis + 1] * max(dims[axis + 1], 1)
        return self.g.reshape(x, reshape_mode=treadle.reshape_mode.LOGICAL).set_dim(dims).set_stride(strides)
