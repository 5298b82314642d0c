"""The experts function that Transformers calls."""

from typing import Any

import torch
from torch import Tensor
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from treadle.torch import grouped_mm, moe_mlp


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not _is_plain_swiglu(module):
        return _by_grouped_products(module, hidden_states, top_k_index, top_k_weights)
    weights = (each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj))
    return moe_mlp(hidden_states, *weights, top_k_index, top_k_weights).to(hidden_states.dtype)  # type: ignore[call-arg]


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _is_plain_swiglu(module: Any) -> bool:
    return (
        module.has_gate
        and not module.has_bias
        and not _has_norm(module)
        and type(module)._apply_gate is moe._default_apply_gate
        and isinstance(module.act_fn, torch.nn.SiLU | SiLUActivation)
    )


def _by_grouped_products(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Any other experts: the model's own activation between our two products."""
    count = module.down_proj.shape[0]
    ids, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(count, device=ids.device), right=True, out_int32=True)
    is_local, ids = ids < count, ids.clamp(max=count - 1)  # Expert parallelism marks other ranks' choices with `count`.

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        product = grouped_mm(rows, weight if module.is_transposed else weight.mT, offs=ends)
        return product + getattr(module, f"{name}_bias")[ids] if module.has_bias else product

    hidden = project(x[order // chosen.shape[1]], "gate_up_proj" if module.has_gate else "up_proj")
    rows = project(module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden), "down_proj")
    if _has_norm(module):
        rows = module._apply_post_expert_norm(rows, ids)
    rows = (rows * is_local[:, None])[order.argsort()].unflatten(0, chosen.shape)
    return (rows * weights[..., None]).sum(1).to(x.dtype)
