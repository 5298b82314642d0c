"""Linear attention: gated delta net, Kimi delta attention and Mamba-2. See docs/linear_attention.md."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .gradients import Gradients
from .graph_op import GraphOp, autocast, is_training
from .op_graph import OpGraph

Results = tuple[Tensor, Tensor | None]


class _Ops:
    """An op with gradients, and one that updates its states in place.

    The parameters of `allocate` have the names of the graph method's. Its last tensor is `state_indices`, and its last
    flag `output_final_state`. `trained` lists the gradients in the order in which the backward method returns them.
    """

    def __init__(self, name: str, allocate: Callable[..., tuple[Tensor, Tensor]], trained: Sequence[str]) -> None:
        self._method, self._trained = name, trained
        names = list(inspect.signature(allocate).parameters)
        self._state = names.index("initial_state")
        self._indices = names.index("state_indices")
        self._plain = GraphOp(name, allocate, self._declare)
        Gradients(self._plain, self._declare_gradients, trained, second="d_final_state")

        def allocate_output(*arguments: Any) -> Tensor:
            return allocate(*arguments[:-1], False)[0]

        allocate_output.__signature__ = inspect.signature(allocate).replace(return_annotation=Tensor)  # type: ignore[attr-defined]
        self._in_place = GraphOp(f"{name}_", allocate_output, self._declare_in_place, mutates=["initial_state"])

    def __call__(self, arguments: Sequence[Any], output_final_state: bool, in_place: bool) -> Results:
        if not in_place and arguments[self._indices] is None:
            output, state = self._plain(*arguments, output_final_state)
            return output, state if output_final_state else None
        if arguments[self._state] is None:
            raise ValueError("overwrite_initial_state and state_indices need an initial_state")
        if is_training(*arguments[: self._indices]):
            raise RuntimeError("a state that is updated in place has no gradients; call this under torch.no_grad()")
        return self._in_place(*arguments, True), arguments[self._state]

    def _declare(self, graph: OpGraph, *_: Any) -> Any:
        return _add_node(graph, self._method)[:2]

    def _declare_in_place(self, graph: OpGraph, *_: Any) -> Any:
        output, state = self._declare(graph)
        graph.write(state, graph.named.initial_state)
        return [output]

    def _declare_gradients(self, graph: OpGraph, wanted: dict[str, Tensor]) -> None:
        # Tracing makes up a gradient for the empty tensor that stands in for a final state.
        d_final_state = graph.named.d_final_state if graph.named.output_final_state else None
        found = _add_node(graph, f"{self._method}_bwd", dO=graph.named.gradient, d_final_state=d_final_state)
        for name, gradient in zip(self._trained, found, strict=True):
            if name in wanted:
                graph.write(gradient, wanted[name])


def _add_node(graph: OpGraph, name: str, **further: Any) -> Any:
    """Passes those operands that the method has a parameter for."""
    method, given = getattr(graph, name), vars(graph.named) | further | {"compute_data_type": _real(graph.dtype)}
    return method(**{each: given[each] for each in inspect.signature(method).parameters if each in given})


def _real(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _allocate(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, state: Tensor | None, is_kept: bool
) -> tuple[Tensor, Tensor]:
    """The graph checks all else."""
    if not q.dim() == k.dim() == v.dim() in ((4,) if cu_seqlens is None else (3, 4)):
        raise ValueError(
            f"tensors of the shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)} must be "
            "[batch, tokens, heads, size]; with cu_seqlens, all may lack the batch axis"
        )
    heads = max(q.shape[-2], k.shape[-2], v.shape[-2])
    sequences = q.shape[0] if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
    state_shape = (sequences, heads, v.shape[-1], q.shape[-1]) if is_kept else (0,)
    return (
        v.new_empty(*v.shape[:-2], heads, v.shape[-1]),
        v.new_empty(state_shape, dtype=_real(v.dtype) if state is None else state.dtype),
    )


def _allocate_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    cu_seqlens: Tensor | None,
    state_indices: Tensor | None,
    scale: float | None,
    use_qk_l2norm: bool,
    use_beta_sigmoid: bool,
    allow_neg_eigval: bool,
    safe_gate: bool,
    batch_invariant: bool,
    gate_lower_bound: float | None,
    output_final_state: bool,
) -> tuple[Tensor, Tensor]:
    return _allocate(q, k, v, cu_seqlens, initial_state, output_final_state)


_DELTA_TRAINED = ("q", "k", "v", "g", "beta", "initial_state", "a_log", "dt_bias")
_gdn, _kda = _Ops("gdn", _allocate_delta, _DELTA_TRAINED), _Ops("kda", _allocate_delta, _DELTA_TRAINED)


def _delta_rule(name: str, ops: _Ops, summary: str) -> Callable[..., Results]:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        cu_seqlens: Tensor | None = None,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        batch_invariant: bool = False,
        use_beta_sigmoid_in_kernel: bool = False,
        safe_gate: bool = False,
        *,
        a_log: Tensor | None = None,
        dt_bias: Tensor | None = None,
        gate_lower_bound: float | None = None,
        allow_neg_eigval: bool = False,
        overwrite_initial_state: bool = False,
        state_indices: Tensor | None = None,
    ) -> Results:
        """A token does S *= exp(g), then S += beta (v - S k) k^T, and gives scale S q. Returns that and the last S.

        Args:
            q, k, v: [batch, tokens, heads, size]. Each count of heads divides the largest.
            beta: [batch, tokens, heads].
            cu_seqlens: Where each sequence starts, and the last ends. With it, the batch axis may be missing.
            initial_state: [sequences, heads, size of v, size of k].
            use_qk_l2norm_in_kernel: Scales q and k to unit length first.
            use_beta_sigmoid_in_kernel: Takes the sigmoid of beta, and with `allow_neg_eigval` twice that.
            overwrite_initial_state: Updates initial_state, for decoding. It has no gradient.
            state_indices: Likewise, but initial_state is a pool, and these are the sequences' places in it.
        """
        if gate_lower_bound is not None and ops is not _kda:
            raise ValueError("only kimi_delta_attention has a gate_lower_bound")
        tensors = (*autocast(q, k, v), g, beta, initial_state, a_log, dt_bias, cu_seqlens, state_indices)
        flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, safe_gate, batch_invariant)
        return ops((*tensors, scale, *flags, gate_lower_bound), output_final_state, overwrite_initial_state)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{summary}\n\n        {function.__doc__}"
    return function


gated_delta_net = _delta_rule(
    "gated_delta_net",
    _gdn,
    "Gated delta net. g is [batch, tokens, heads]; `safe_gate` takes -exp(a_log) softplus(g + dt_bias) for it.",
)
kimi_delta_attention = _delta_rule(
    "kimi_delta_attention",
    _kda,
    "Kimi delta attention. g is [batch, tokens, heads, size of k]; `safe_gate` takes "
    "gate_lower_bound sigmoid(exp(a_log) (g + dt_bias)) for it.",
)


def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    cu_seqlens: Tensor | None = None,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    z: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    dt_softplus: bool = True,
    dt_min: float | None = None,
    dt_max: float | None = None,
    batch_invariant: bool = False,
    overwrite_initial_state: bool = False,
    state_indices: Tensor | None = None,
) -> Results:
    """Mamba-2. With d = softplus(dt + dt_bias), a token does S = exp(A d) S + d x B^T, and gives (S C + D x) silu(z).

    Returns that and the last S. The arguments not listed are those of `gated_delta_net`.

    Args:
        x, z: [batch, tokens, heads, size].
        dt: [batch, tokens, heads].
        B, C: [batch, tokens, groups, size of the state].
        A, D, dt_bias: [heads]. A is negative, and not its logarithm.
        dt_min, dt_max: Bounds for d.
    """
    x, B, C = autocast(x, B, C)
    tensors = (x, dt, A, B, C, D, dt_bias, z, initial_state, cu_seqlens, state_indices)
    return _mamba2(
        (*tensors, dt_softplus, dt_min, dt_max, batch_invariant), output_final_state, overwrite_initial_state
    )


def _allocate_mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    z: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    state_indices: Tensor | None,
    dt_softplus: bool,
    dt_min: float | None,
    dt_max: float | None,
    batch_invariant: bool,
    output_final_state: bool,
) -> tuple[Tensor, Tensor]:
    return _allocate(C, B, x, cu_seqlens, initial_state, output_final_state)


_mamba2 = _Ops("mamba2", _allocate_mamba2, ("x", "dt", "A", "B", "C", "D", "dt_bias", "z", "initial_state"))
