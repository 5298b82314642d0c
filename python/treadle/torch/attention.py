"""Attention."""

import math
from typing import Any

import torch
from torch import Tensor

import treadle

from .graph_op import GraphOp, autocast, like_if


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    left_bound: int | None = None,
    right_bound: int | None = None,
    bottom_right: bool = False,
    seq_len_q: Tensor | None = None,
    seq_len_kv: Tensor | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, with more options. A row that sees no key gives zeros.

    Args:
        left_bound: A query sees this many keys up to the diagonal, the diagonal among them: a sliding window.
        right_bound: It sees this many beyond the diagonal. `is_causal` makes it 0.
        bottom_right: The diagonal ends at the last query and key, as decoding needs.
        seq_len_q, seq_len_kv: The length of each batch entry, as integers on the device.
        sinks: One more logit for each head, which has no value.
        soft_cap: Scores become soft_cap * tanh(score / soft_cap), before the mask is added.
    """
    query, key, value = autocast(query, key, value)
    shape, key_shape, value_shape = query.shape, key.shape, value.shape
    is_regular = len(shape) == len(key_shape) == len(value_shape) == 4 and shape[0] == key_shape[0] == value_shape[0]
    if not enable_gqa and not (is_regular and shape[1] == key_shape[1] == value_shape[1]):
        heads = [tensor.shape[-3] if tensor.dim() > 2 else 1 for tensor in (query, key, value)]
        if any(count not in (1, heads[0]) for count in heads):
            raise ValueError(f"query, key and value have {heads} heads; grouped-query attention needs enable_gqa=True")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -math.inf)

    batch = (shape[0],)
    if not is_regular:
        batch = torch.broadcast_shapes(shape[:-3], key_shape[:-3], value_shape[:-3])
        query, key, value = (_with_one_batch_axis(tensor, batch) for tensor in (query, key, value))
    if attn_mask is not None:
        attn_mask = _with_one_batch_axis(attn_mask, batch if math.prod(attn_mask.shape[:-3]) > 1 else ())
    if seq_len_q is not None or seq_len_kv is not None:
        seq_len_q, seq_len_kv = _lengths(seq_len_q, query), _lengths(seq_len_kv, key)

    output: Tensor = forward(
        query,
        key,
        value,
        attn_mask,
        None if sinks is None else sinks.float().reshape(1, -1, 1, 1),
        seq_len_q,
        seq_len_kv,
        torch.randint(1 << 62, (1, 1, 1, 1), device=query.device) if dropout_p else None,
        dropout_p,
        1 / math.sqrt(shape[-1]) if scale is None else scale,
        soft_cap,
        left_bound,
        0 if is_causal else right_bound,
        bottom_right,
    )[0]
    if is_regular:
        return output
    return output.view(*batch, *output.shape[-min(max(len(shape), len(key_shape), len(value_shape)), 3) :])


def _with_one_batch_axis(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    rest = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest) if batch else tensor.reshape(1, *rest)


def _lengths(given: Tensor | None, sequences: Tensor) -> Tensor:
    if given is None:
        return sequences.new_full((sequences.shape[0], 1, 1, 1), sequences.shape[2], dtype=torch.int32)
    return given.reshape(-1, 1, 1, 1)


def _in_layout_of(model: Tensor, features: int) -> Tensor:
    """Models keep heads inside tokens, and can then merge the heads without a copy."""
    batch, heads, tokens, _ = model.shape
    if model.stride(1) < model.stride(2):
        return model.new_empty(batch, tokens, heads, features).transpose(1, 2)
    return model.new_empty(batch, heads, tokens, features)


def _options(graph: treadle.pygraph, *options: Any) -> dict[str, Any]:
    """The keywords that both passes share."""
    bias, sinks, seq_len_q, seq_len_kv, seed, dropout_p, scale, soft_cap, left_bound, right_bound, bottom_right = (
        options
    )

    def cap(graph: treadle.pygraph, score: treadle.tensor) -> treadle.tensor:
        squashed = graph.tanh(graph.mul(score, graph.tensor_scalar(1 / soft_cap)))
        return graph.mul(squashed, graph.tensor_scalar(float(soft_cap)))

    alignment = treadle.diagonal_alignment
    return {
        "attn_scale": scale,
        "bias": bias,
        "sink_token": sinks,
        "use_padding_mask": seq_len_q is not None,
        "seq_len_q": seq_len_q,
        "seq_len_kv": seq_len_kv,
        "dropout": seed and (dropout_p, seed, graph.tensor_scalar(0)),
        "score_mod": cap if soft_cap else None,
        "diagonal_band_left_bound": left_bound,
        "diagonal_band_right_bound": right_bound,
        "diagonal_alignment": alignment.BOTTOM_RIGHT if bottom_right else alignment.TOP_LEFT,
        "name": "attention",
    }


def _allocate_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    seq_len_q: Tensor | None,
    seq_len_kv: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
    soft_cap: float | None,
    left_bound: int | None,
    right_bound: int | None,
    bottom_right: bool,
) -> tuple[Tensor, Tensor]:
    return _in_layout_of(query, value.shape[3]), query.new_empty(*query.shape[:3], 1, dtype=torch.float32)


def _declare_forward(graph: treadle.pygraph, query: Any, key: Any, value: Any, *options: Any) -> list[treadle.tensor]:
    return graph.sdpa(query, key, value, generate_stats=True, **_options(graph, *options))


def _allocate_backward(
    gradient: Tensor,
    output: Tensor,
    stats: Tensor,
    wants_bias: bool,
    wants_sinks: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    seq_len_q: Tensor | None,
    seq_len_kv: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
    soft_cap: float | None,
    left_bound: int | None,
    right_bound: int | None,
    bottom_right: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    d_query, d_key, d_value = (_in_layout_of(tensor, tensor.shape[3]) for tensor in (query, key, value))
    return d_query, d_key, d_value, like_if(wants_bias, bias, query), like_if(wants_sinks, sinks, query)


def _declare_backward(graph: treadle.pygraph, *arguments: Any) -> list[treadle.tensor | None]:
    gradient, output, stats, wants_bias, wants_sinks, query, key, value, *options = arguments
    d_bias, d_sinks = (treadle.tensor() if is_wanted else None for is_wanted in (wants_bias, wants_sinks))
    gradients = graph.sdpa_backward(
        query,
        key,
        value,
        output,
        gradient,
        stats,
        dBias=d_bias,
        dSink_token=d_sinks,
        use_deterministic_algorithm=torch.are_deterministic_algorithms_enabled(),
        **_options(graph, *options),
    )
    return [*gradients, d_bias, d_sinks]


_TENSOR_ARGUMENTS = 8


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_ARGUMENTS])
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[_TENSOR_ARGUMENTS:]


def _differentiate(ctx: Any, gradient: Tensor, _: object) -> tuple[Tensor | None, ...]:
    output, stats, *tensors = ctx.saved_tensors
    wanted = ctx.needs_input_grad
    results = backward(gradient, output, stats, wanted[3], wanted[4], *tensors, *ctx.settings)
    return tuple(results[index] if is_wanted else None for index, is_wanted in enumerate(wanted))


forward = GraphOp("attention", _allocate_forward, _declare_forward)
backward = GraphOp("attention_backward", _allocate_backward, _declare_backward)
forward.differentiate(_save, _differentiate)
