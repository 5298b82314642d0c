"""The original's gated attention block, for 16-bit types. treadle.torch.gated_attention has it under autograd."""

import dataclasses
import enum
from typing import Any

import torch
from torch import Tensor

from treadle.api_base import APIBase, Arguments, Declaration, Parameters

from .graphs import SWAP, Block, GatedAttentionBlockGeometry

__all__ = [
    "GatedAttentionBlockBwd",
    "GatedAttentionBlockFwd",
    "GatedAttentionBlockGeometry",
    "RecomputePolicy",
    "SavedForBackward",
]

_WEIGHTS = ("w_qkvg", "w_q_norm", "w_k_norm", "cos", "sin", "w_o")
_GRADIENTS = ("dh", "dw_qkvg", "dw_q_norm", "dw_k_norm", "dw_o")

RecomputePolicy = enum.Enum("RecomputePolicy", ["SAVE_ALL", "RECOMPUTE_QK_PRE", "RECOMPUTE_GATE"])
"""It has no effect: the projection is computed again unless it was saved as `proj_slab`."""


@dataclasses.dataclass(frozen=True)
class SavedForBackward:
    """The input, and tensors for the forward pass to fill. The backward pass reads h, o, lse and proj_slab.

    `proj_slab` takes the whole projection, of which `gate`, `q_pre` and `k_pre` may be views. Both passes read
    `seq_lens`, unless they are given others.
    """

    h: Tensor
    gate: Tensor | None
    o: Tensor
    lse: Tensor
    rstd_q: Tensor | None
    rstd_k: Tensor | None
    q_pre: Tensor | None = None
    k_pre: Tensor | None = None
    proj_slab: Tensor | None = None
    seq_lens: Tensor | None = None

    def is_part_of_slab(self, tensor: Tensor | None) -> bool:
        slab = self.proj_slab
        if slab is None or tensor is None or tensor is slab:
            return False
        return bool(slab.data_ptr() <= tensor.data_ptr() < slab.data_ptr() + slab.nbytes)


def _read(declaration: Declaration, name: str) -> Any:
    return declaration.read(name, *declaration.layout(name)[:2]) if declaration.has(name) else None


def _block(declaration: Declaration, input_name: str) -> Block:
    inputs = [_read(declaration, name) for name in (input_name, *_WEIGHTS)]
    return Block(declaration.graph, declaration.given.geometry, inputs)


def _seq_lens(declaration: Declaration) -> Any:
    return _read(declaration, "seq_lens") or _read(declaration, "saved.seq_lens")


def _declare_forward(declaration: Declaration) -> None:
    block = _block(declaration, "h")
    result, projection, o, stats = block.forward(_seq_lens(declaration))
    declaration.bind("out", result, *declaration.layout("out")[:2])
    if declaration.has("lse"):
        shape, stride, *_ = declaration.layout("lse")
        declaration.bind("lse", declaration.graph.identity(stats), [*shape, 1], [*stride, 1])
    if declaration.has("saved.h"):
        _save(declaration, block, projection, o, stats)


def _save(declaration: Declaration, block: Block, projection: Any, o: Any, stats: Any) -> None:
    """Fills each tensor that the SavedForBackward has."""
    graph, geometry = declaration.graph, block.geometry
    queries, keys = ([block.batch, block.tokens, heads, geometry.d_head] for heads in (geometry.h_q, geometry.h_kv))
    q, gate, k, _ = block.split(projection)
    kept = {"o": (graph.transpose(o, SWAP), queries), "lse": (stats, [block.batch, geometry.h_q, block.tokens, 1])}
    kept["proj_slab"] = (projection, [1, block.rows, geometry.n_qkvg])
    kept |= {"q_pre": (q, queries), "gate": (gate, queries), "k_pre": (k, keys)}
    for name, x, norm, dims in zip(("rstd_q", "rstd_k"), (q, k), block.norms, (queries, keys), strict=True):
        if norm is not None:
            kept[name] = (block.prepare(x, norm)[1], [*dims[:3], 1])
    for name, (value, dims) in kept.items():
        if declaration.has(f"saved.{name}"):
            declaration.bind(f"saved.{name}", graph.identity(value), dims)


def _declare_backward(declaration: Declaration) -> None:
    block, graph = _block(declaration, "saved.h"), declaration.graph
    heads = [block.batch, block.tokens, block.geometry.h_q, block.geometry.d_head]
    if declaration.has("saved.proj_slab"):
        projection = declaration.read("saved.proj_slab", [1, block.rows, block.geometry.n_qkvg])
    else:
        projection = block.projection()
    o = graph.transpose(declaration.read("saved.o", heads), SWAP)
    stats = declaration.read("saved.lse", [block.batch, heads[2], block.tokens, 1])
    gradients = block.backward(_read(declaration, "dy"), (projection, o, stats), _seq_lens(declaration))
    for name, gradient in zip(_GRADIENTS, gradients, strict=True):
        if gradient is not None and _is_needed(vars(declaration.given), name):
            shape, stride, *_ = declaration.layout(name)
            if list(shape) != list(gradient.get_dim()):
                raise ValueError(f"{name} has the shape {shape}, but must have {tuple(gradient.get_dim())}")
            declaration.bind(name, graph.identity(gradient), shape, stride)
        elif declaration.has(name):
            raise ValueError(f"{name} was given, but the block was not made to compute it")


def _is_needed(given: Arguments, gradient: str) -> bool:
    need = given["need_dw_norms" if gradient.endswith("norm") else f"need_{gradient}"]
    return need is None or bool(need)


class _Pass(APIBase):
    @staticmethod
    def _tensors_in(given: Arguments) -> Arguments:
        saved = given.pop("saved", None)
        if saved is None and "dy" not in given:
            return given
        if not isinstance(saved, SavedForBackward):
            raise TypeError(f"saved must be a SavedForBackward, but is a {type(saved).__name__}")
        own = {name: value for name, value in vars(saved).items() if not saved.is_part_of_slab(value)}
        return given | {f"saved.{name}": value for name, value in own.items()}

    def _check_call(self, given: Arguments) -> None:
        if self._options["seq_lens_present"] and given.get("seq_lens") is None and given.get("saved.seq_lens") is None:
            raise ValueError("the block was made with seq_lens_present, so it needs seq_lens")
        if self._options.get("save_for_backward") and "saved.h" not in given:
            raise ValueError("the block was made with save_for_backward, so it needs saved")

    def get_workspace_size(self) -> int:
        """`execute` takes its workspace from PyTorch's allocator."""
        return 0


class GatedAttentionBlockFwd(_Pass):
    """Projects to Q, a gate, K and V; normalises and rotates Q and K; attends; gates; and projects back."""

    _declare = _declare_forward
    _init = Parameters(
        "GatedAttentionBlockFwd",
        "@h, @w_qkvg, @w_q_norm, @w_k_norm, @cos, @sin, @w_o, @out, geometry, return_lse=False, "
        "seq_lens_present=False, inplace_qkv?, fuse_norm_rope=False, fuse_gate=False, save_for_backward=False",
    )
    _execute = Parameters(
        "execute",
        "h, w_qkvg, w_q_norm, w_k_norm, cos, sin, w_o, out, workspace?, seq_lens?, lse?, saved?, current_stream?",
    )


class GatedAttentionBlockBwd(_Pass):
    """The gradients of the block's input and weights, from those of its result and a SavedForBackward."""

    _declare = _declare_backward
    _init = Parameters(
        "GatedAttentionBlockBwd",
        "@dy, @saved, @w_qkvg, @w_q_norm, @w_k_norm, @cos, @sin, @w_o, geometry, recompute?, need_dh=True, "
        "need_dw_qkvg=True, need_dw_o=True, need_dw_norms?, seq_lens_present=False, dw_norm_dtype?, "
        "fuse_gate_bwd=False",
    )
    _execute = Parameters(
        "execute",
        "dy, saved, w_qkvg, w_q_norm, w_k_norm, cos, sin, w_o, dh?, dw_qkvg?, dw_o?, dw_q_norm?, dw_k_norm?, "
        "workspace?, seq_lens?, current_stream?",
    )

    @staticmethod
    def _samples_of(given: Arguments) -> Arguments:
        """Each gradient is like what it is of."""
        sources = ("dy", "w_qkvg", "w_q_norm", "w_k_norm", "w_o")
        pairs = zip(_GRADIENTS, sources, strict=True)
        return given | {
            name: torch.empty(given[source].shape, dtype=given[source].dtype, device="meta")
            for name, source in pairs
            if given[source] is not None and _is_needed(given, name)
        }
