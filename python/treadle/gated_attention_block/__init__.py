"""The original's gated attention block, for 16-bit types. treadle.torch.gated_attention has its gradients."""

from typing import Any

from treadle.api_base import APIBase, Declaration, Parameters

from .graphs import Block, GatedAttentionBlockGeometry

__all__ = ["GatedAttentionBlockFwd", "GatedAttentionBlockGeometry"]


def _declare(declaration: Declaration) -> None:
    def read(name: str) -> Any:
        return declaration.read(name, *declaration.layout(name)[:2]) if declaration.has(name) else None

    inputs = [read(name) for name in ("h", "w_qkvg", "w_q_norm", "w_k_norm", "cos", "sin", "w_o")]
    result, *_, stats = Block(declaration.graph, declaration.given.geometry, inputs).forward(read("seq_lens"))
    declaration.bind("out", result, *declaration.layout("out")[:2])
    if declaration.has("lse"):
        shape, stride, *_ = declaration.layout("lse")
        declaration.bind("lse", stats, [*shape, 1], [*stride, 1])


class GatedAttentionBlockFwd(APIBase):
    """Projects to Q, a gate, K and V; normalises and rotates Q and K; attends; gates; and projects back."""

    _declare = _declare
    _init = Parameters(
        "GatedAttentionBlockFwd",
        "@h, @w_qkvg, @w_q_norm, @w_k_norm, @cos, @sin, @w_o, @out, geometry, return_lse=False, "
        "seq_lens_present=False, inplace_qkv?, fuse_norm_rope=False, fuse_gate=False",
    )
    _execute = Parameters(
        "execute", "h, w_qkvg, w_q_norm, w_k_norm, cos, sin, w_o, out, workspace?, seq_lens?, lse?, current_stream?"
    )

    def get_workspace_size(self) -> int:
        """`execute` takes its workspace from PyTorch's allocator."""
        return 0
