"""The original's stand-alone GEMM, norm and attention kernels, as graphs. See docs/standalone.md."""

from .table import ENTRY_POINTS

_DEFINED = {name: value for entry in ENTRY_POINTS for name, value in entry.define().items()}
globals().update(_DEFINED)
__all__ = list(_DEFINED)
