"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import require_floating, require_shape
from .graph_op import GraphOp
from .op_graph import OpGraph


def rope(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates pairs of channels, in one pass. The result has the input's type and layout.

    Args:
        cos, sin: [..., pairs], which broadcast to the input's other axes, and get no gradient. The first 2 * pairs
            channels are rotated, and any others are copied.
        interleaved: Channel 2i pairs with 2i + 1, as in GPT-J. Otherwise i pairs with i + pairs, as in Llama.
    """
    output: Tensor = rotation(input, cos, sin, interleaved, False)
    return output


def _allocate(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, is_inverse: bool) -> Tensor:
    require_floating(input=input, cos=cos, sin=sin)
    require_shape("sin", sin, cos.shape)
    others = zip(reversed(cos.shape[:-1]), reversed(input.shape[:-1]), strict=False)
    fits = 0 < cos.dim() <= input.dim() and all(own == 1 or own == extent for own, extent in others)
    if not fits or 2 * cos.shape[-1] > input.shape[-1]:
        raise ValueError(
            f"cos has the shape {tuple(cos.shape)}, but must have one value for each pair of channels that is rotated, "
            f"and broadcast to the other axes of the input's {tuple(input.shape)}"
        )
    return torch.empty_like(input)


def _declare(graph: OpGraph, input: Any, cos: Any, sin: Any, interleaved: bool, is_inverse: bool) -> None:
    pairs, (output,) = cos.get_dim()[-1], graph.results

    def channels(start: int, stop: int | None, step: int = 1) -> Any:
        return lambda tensor: tensor[..., start:stop:step]

    first, second = channels(0, pairs), channels(pairs, 2 * pairs)
    if interleaved:
        first, second = channels(0, 2 * pairs, 2), channels(1, 2 * pairs, 2)
    if is_inverse:
        first, second = second, first
    x, y = graph.view(input, first), graph.view(input, second)
    graph.write(graph.sub(graph.mul(x, cos), graph.mul(y, sin)), output, first)
    graph.write(graph.add(graph.mul(y, cos), graph.mul(x, sin)), output, second)
    if 2 * pairs < output.shape[-1]:
        rest = channels(2 * pairs, None)
        graph.write(graph.identity(graph.view(input, rest)), output, rest)


def _save(ctx: Any, arguments: Sequence[Any], output: Tensor) -> None:
    if any(ctx.needs_input_grad[1:3]):
        raise ValueError("rope has no gradient for cos and sin; detach them")
    ctx.save_for_backward(*arguments[1:3])
    ctx.settings = arguments[3], not arguments[4]


rotation = GraphOp("rope", _allocate, _declare)
rotation.differentiate(_save, lambda ctx, d: (rotation(d, *ctx.saved_tensors, *ctx.settings), None, None, None, None))
