"""The original's gated attention block, for 16-bit types. treadle.torch.gated_attention has it under autograd."""

import dataclasses
import enum
from typing import Any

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

    With a `proj_slab`, which takes the whole projection, `gate`, `q_pre` and `k_pre` are None or views of it.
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


def _read(declaration: Declaration, name: str) -> Any:
    return declaration.read(name, *declaration.layout(name)[:2]) if declaration.has(name) else None


def _block(declaration: Declaration, input_name: str) -> Block:
    inputs = [_read(declaration, name) for name in (input_name, *_WEIGHTS)]
    return Block(declaration.graph, declaration.given.geometry, inputs)


def _declare_forward(declaration: Declaration) -> None:
    block, graph = _block(declaration, "h"), declaration.graph
    result, projection, o, stats = block.forward(_read(declaration, "seq_lens"))
    declaration.bind("out", result, *declaration.layout("out")[:2])
    if declaration.has("lse"):
        shape, stride, *_ = declaration.layout("lse")
        declaration.bind("lse", graph.identity(stats), [*shape, 1], [*stride, 1])
    if not declaration.has("saved.o"):
        return
    heads = [block.batch, block.tokens, block.geometry.h_q, block.geometry.d_head]
    kept = {"o": (graph.transpose(o, SWAP), heads), "lse": (stats, [block.batch, heads[2], block.tokens, 1])}
    if block.q_inverse is not None and block.k_inverse is not None:
        kept["rstd_q"] = (block.q_inverse, [*heads[:3], 1])
        kept["rstd_k"] = (block.k_inverse, [*heads[:2], block.geometry.h_kv, 1])
    if declaration.has("saved.proj_slab"):
        kept["proj_slab"] = (projection, [1, block.rows, block.geometry.n_qkvg])
    else:
        q, gate, k, _ = block.split(projection)
        kept |= {"q_pre": (q, heads), "gate": (gate, heads), "k_pre": (k, [*heads[:2], block.geometry.h_kv, heads[3]])}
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
    seq_lens = _read(declaration, "seq_lens") or _read(declaration, "saved.seq_lens")
    gradients = block.backward(_read(declaration, "dy"), (projection, o, stats), seq_lens)
    for name, gradient in zip(_GRADIENTS, gradients, strict=True):
        if gradient is not None and _is_needed(vars(declaration.given), name):
            declaration.bind(name, gradient, gradient.get_dim())
        elif declaration.has(name):
            raise ValueError(f"{name} was given, but the block was not made to compute it")


def _is_needed(given: Arguments, gradient: str) -> bool:
    return given["need_dw_norms" if gradient.endswith("norm") else f"need_{gradient}"] is not False


class _Pass(APIBase):
    @staticmethod
    def _tensors_in(given: Arguments) -> Arguments:
        saved = given.pop("saved", None)
        return given | {f"saved.{name}": value for name, value in (vars(saved) if saved else {}).items()}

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
        return given | {name: given[source] for name, source in pairs if _is_needed(given, name)}
