"""The bias, activation and residual that follow a product or a norm, and their gradients."""

from collections.abc import Callable

import torch

import treadle

from .op_graph import OpGraph

ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_approx_tanh",
    "silu": "swish",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}
"""From our names to the graph's."""


def _operation(graph: OpGraph, activation: str, suffix: str = "") -> Callable[..., treadle.tensor]:
    if activation not in ACTIVATIONS:
        raise ValueError(f"the activation is '{activation}', but must be one of {', '.join(ACTIVATIONS)}")
    method: Callable[..., treadle.tensor] = getattr(graph, ACTIVATIONS[activation] + suffix)
    return method


def activate(graph: OpGraph, activation: str | None, value: treadle.tensor) -> treadle.tensor:
    return _operation(graph, activation)(value) if activation else value


def activation_gradient(
    graph: OpGraph, activation: str | None, gradient: treadle.tensor, value: treadle.tensor
) -> treadle.tensor:
    """`value` is what the activation was given."""
    return _operation(graph, activation, "_backward")(gradient, value) if activation else gradient


def add(graph: OpGraph, value: treadle.tensor, other: treadle.tensor | None) -> treadle.tensor:
    return value if other is None else graph.add(value, other)


def narrow(graph: OpGraph, value: treadle.tensor, dtype: torch.dtype) -> treadle.tensor:
    """The value rounded to the type of the other factor of its product."""
    if value.get_data_type() == treadle.datatypes._torch_to_cudnn_data_type(dtype):
        return value
    return graph.identity(value).set_data_type(dtype)


def total(graph: OpGraph, value: treadle.tensor) -> treadle.tensor:
    """The sum over the axes that the result it is written to lacks."""
    return graph.reduction(value, treadle.reduction_mode.ADD)
