"""An open implementation of the cuDNN Frontend graph API, with its own GPU kernels.

Describe a computation with `pygraph` or `Graph`, build it once, and run it many times. See docs/python.md.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from . import _compiled_module, datatypes
from ._compiled_module import (
    attention_implementation,
    behavior_note,
    build_plan_policy,
    clear_cache,
    convolution_mode,
    create_device_properties,
    create_handle,
    create_kernel_cache,
    cudnnGraphNotSupportedError,
    data_type,
    destroy_handle,
    diagonal_alignment,
    get_device,
    get_last_error_string,
    get_stream,
    heur_mode,
    knob,
    knob_type,
    moe_grouped_matmul_mode,
    norm_forward_phase,
    numerical_note,
    padding_mode,
    pointwise_mode,
    reduction_mode,
    resample_mode,
    reshape_mode,
    rng_distribution,
    scalar_type,
    set_stream,
    synchronize,
    tensor,
    tensor_reordering,
)
from ._pygraph import pygraph
from .direct import algorithms, gemv, hgemm, query_devices, reduce_sum, sgemm, tf32_gemm
from .graph import graph, graph_cache, jit
from .memory import DeviceMemory
from .wrapper import Graph

__version__ = _compiled_module.VERSION
__all__ = [
    "DeviceMemory",
    "Graph",
    "algorithms",
    "attention_implementation",
    "backend_version",
    "backend_version_string",
    "behavior_note",
    "build_plan_policy",
    "cache_info",
    "clear_cache",
    "convolution_mode",
    "create_device_properties",
    "create_handle",
    "create_kernel_cache",
    "cudnnGraphNotSupportedError",
    "data_type",
    "datatypes",
    "destroy_handle",
    "diagonal_alignment",
    "environment",
    "gemv",
    "get_device",
    "get_last_error_string",
    "get_prefix",
    "get_stream",
    "graph",
    "graph_cache",
    "heur_mode",
    "hgemm",
    "jit",
    "knob",
    "knob_type",
    "moe_grouped_matmul_mode",
    "norm_forward_phase",
    "numerical_note",
    "padding_mode",
    "pointwise_mode",
    "pygraph",
    "query_devices",
    "reduce_sum",
    "reduction_mode",
    "resample_mode",
    "reshape_mode",
    "rng_distribution",
    "scalar_type",
    "set_stream",
    "sgemm",
    "synchronize",
    "tensor",
    "tensor_reordering",
    "tf32_gemm",
]

# The original's top-level names that load at first use, and the submodule of each.
_LAZY_NAMES: dict[str, str] = {
    "BSA": "block_sparse_attention",
    "DSA": "deepseek_sparse_attention",
    "NSA": "native_sparse_attention",
    **dict.fromkeys(("create_mask_plan", "flex_attn_func", "FlexAttentionFwd", "FlexAttentionBwd"), "flex_attention"),
    **dict.fromkeys(("hstu_attention_forward", "hstu_attention_backward"), "hstu_attention"),
    **dict.fromkeys(("HSTUFwdSm100", "HSTUBwdSm100"), "hstu_attention"),
    **dict.fromkeys(("causal_conv1d_forward", "causal_conv1d_backward"), "causal_conv1d_calls"),
}


def backend_version() -> int:
    """The level of cuDNN's features that treadle implements, as major * 10000 + minor * 100 + patch."""
    return _compiled_module.BACKEND_LEVEL


def backend_version_string() -> str:
    return _dotted(backend_version())


def environment() -> Any:
    """Versions, devices, and the CUDA libraries that were found."""
    return json.loads(_compiled_module.environment_report())


def cache_info() -> Any:
    """The kernel cache on disk, and how many kernels this process compiled."""
    return json.loads(_compiled_module.cache_report())


def get_prefix() -> str:
    """The folder of an installed treadle that has libtreadle.so, `include` and `cmake`."""
    return str(Path(_compiled_module.__file__).parent)


def __getattr__(name: str) -> Any:
    """Most submodules need PyTorch, so they load at first use."""
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    if "sm100" in name.lower():
        return getattr(importlib.import_module(f"{__name__}.standalone"), name)
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def _dotted(level: int) -> str:
    return f"{level // 10000}.{level // 100 % 100}.{level % 100}"


def _add_pip_libraries_to_search_path() -> None:
    """pip puts NVRTC where the loader does not look."""
    given = os.environ.get("TREADLE_LIBRARY_PATH", "").split(":")
    found = [str(folder) for entry in sys.path if entry for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    os.environ["TREADLE_LIBRARY_PATH"] = ":".join(filter(None, dict.fromkeys(given + found)))


_add_pip_libraries_to_search_path()
