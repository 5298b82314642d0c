"""Turns a function that declares a graph into a PyTorch custom op."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

import treadle
from treadle import _arrays
from treadle import _compiled_module as core

from . import autograd
from .op_graph import OpGraph

CACHED_GRAPHS = 1024

_LIBRARY = torch.library.Library("treadle", "FRAGMENT")
_TORCH = core.Torch(
    Tensor,
    torch.nn.Parameter,
    torch.dtype,
    observers=[
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._are_functorch_transforms_active,
        torch._C._is_tracing,
        torch._C._autograd._profiler_enabled,
    ],
    is_grad_enabled=torch.is_grad_enabled,
    is_deterministic=torch._C._get_deterministic_algorithms,
    current_gpu=getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device),
    is_negated=Tensor.is_neg,
)


class GraphOp:
    """The op torch.ops.treadle.<name>, which is its attribute `op`.

    Call this object and not `op`. The meaning is the same, but plain tensors in eager mode then skip PyTorch's
    dispatcher, which costs several times as much as a launch. Arguments are given by position.

    `allocate(*arguments)` returns a new tensor for the result, or a tuple of them; autograd is slow on a list. Its
    annotations are the op's schema, and it also serves for fake tensors. The first argument is a tensor. An op cannot
    return None, so a result that is not wanted has the shape (0,); the short way does give None for it.

    `declare(graph, *arguments)` gets an OpGraph, and graph tensors in place of PyTorch's. It returns one for each
    result, with None where the result is not wanted or was given to `graph.write`; or None for all of them.

    Both run once for each combination of layouts and other arguments, so checks in them cost later calls nothing.
    `mutates` names the arguments that the graph writes; such an op has no gradient.
    """

    registered: ClassVar[dict[object, "GraphOp"]] = {}

    def __init__(
        self,
        name: str,
        allocate: Callable[..., Any],
        declare: Callable[..., Sequence[treadle.tensor | None] | None],
        mutates: Sequence[str] = (),
    ) -> None:
        self.graphs: dict[bytes, core.Launch] = {}
        self.name, self.allocate, self._declare = name, allocate, declare
        self._lock = threading.Lock()
        schema = torch.library.infer_schema(allocate, mutates_args=mutates)
        _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
        self.op = getattr(torch.ops.treadle, name).default
        self._kinds = {parameter.name: str(parameter.type) for parameter in self.op._schema.arguments}
        self._mutated = [index for index, parameter in enumerate(self._kinds) if parameter in mutates]
        self._caller = core.Caller(_TORCH, self.graphs, self._build, self._dispatch, self.op)
        count = len(self.op._schema.returns)
        self._set_rule(autograd.Rule(lambda *_: None, self._refuse_gradient, count, count))
        _LIBRARY.impl(name, self._caller.kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, allocate, lib=_LIBRARY)
        self.registered[self.op] = self

    def __call__(self, *arguments: Any) -> Any:
        may_have_tangents = forward_ad._current_level >= 0  # Such tensors look plain, and the op would drop them.
        if is_dynamo_compiling():
            if may_have_tangents:  # The compiler then leaves the call to eager mode, which can tell.
                raise NotImplementedError("treadle's ops have no forward-mode derivative")
            return self.op(*arguments)
        if self._mutated:
            torch.autograd.graph.increment_version([arguments[i] for i in self._mutated if arguments[i] is not None])
        return self._transformable(*arguments) if may_have_tangents else self._caller.call(arguments)

    def differentiate(
        self, save: Callable[..., None], backward: Callable[..., Any], differentiable: int = 1, shown: int = 0
    ) -> None:
        """As torch.library.register_autograd's setup_context and backward, for so many of the first results.

        The other results are only for `save`, and a call may leave them out, unless they are among the first `shown`.
        """
        rule = autograd.Rule(save, backward, differentiable, max(shown, differentiable))
        torch.library.register_autograd(self.op, backward, setup_context=rule.set_up, lib=_LIBRARY)
        self._set_rule(rule)
        if any(torch._library.utils.is_tensorlist_like_type(each.type) for each in self.op._schema.arguments):
            self._caller.record = None

    def declare(self, arguments: Sequence[Any], **target: Any) -> OpGraph:
        """The graph of a call, yet to be built. `target` is pygraph's `handle` or `sm_version`."""
        pairs = zip(self._kinds.items(), arguments, strict=True)
        named = {name: None if value is None else _as_declared(name, kind, value) for (name, kind), value in pairs}
        graph = OpGraph(self.name, named, self.allocate(*named.values()), **target)
        if outputs := self._declare(graph, *graph.operands):
            for result, output in zip(graph.results, outputs, strict=True):
                if output is not None:
                    graph.write(output, result)
        if torch.are_deterministic_algorithms_enabled():
            graph.deselect_numeric_notes([treadle.numerical_note.NONDETERMINISTIC])
        return graph

    def _build(self, key: bytes, arguments: Sequence[Any]) -> core.Launch:
        device = arguments[0].device
        with torch.no_grad():
            graph = self.declare(arguments, handle=_arrays.shared_handle(str(device)))
            allocators = [_allocator(each.shape, each.stride(), each.dtype, device) for each in graph.results]
            is_wanted = graph.wanted_results()
            try:
                graph.build_operation_graph()
                graph.create_execution_plans([treadle.heur_mode.A])
                graph.compile_ahead()
                graph.build_plans()
            finally:
                graph.forget_tensors()
        if size := graph.get_workspace_size():
            allocators.append(_allocator((size,), (1,), torch.uint8, device))
        ordinal = -1 if device.type == "cpu" else device.index
        launch = core.Launch(
            graph,
            allocators,
            is_wanted,
            graph.returns_tuple,
            graph.slots(),
            ordinal,
            # PyTorch's public form of this query makes a Stream object, which costs more than the launch.
            functools.partial(torch._C._cuda_getCurrentRawStream, ordinal) if ordinal >= 0 else int,
        )
        with self._lock:
            self.graphs[key] = launch
            if len(self.graphs) > CACHED_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
        return launch

    def _set_rule(self, rule: autograd.Rule) -> None:
        self._caller.record = autograd.recorded(self.name, rule)
        self._transformable = autograd.transformable(self.name, self.op, rule)

    def _dispatch(self, *arguments: Any) -> Any:
        return (self._transformable if autograd.is_transform_differentiating() else self.op)(*arguments)

    def _refuse_gradient(self, *_: object) -> None:
        raise RuntimeError(f"{self.op} has no derivative")


def _as_declared(name: str, kind: str, value: Any) -> Any:
    """The conversion and the check that the dispatcher would have made."""
    if isinstance(value, Tensor) != (kind in ("Tensor", "Optional[Tensor]")):
        raise TypeError(f"'{name}' is a {type(value).__name__}, but must be of the type {kind}")
    return float(value) if kind in ("float", "Optional[float]") else value


def _allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """Inductor's allocators skip the dispatcher, but know only the current GPU, which is part of a graph's key."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return functools.partial(allocate, tuple(shape), tuple(strides), dtype)


def annotate(function: Any, types: Mapping[str, Any], result_count: int) -> None:
    """For an `allocate` whose parameters are not written out."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature(
        [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in types.items()],
        return_annotation=Tensor if result_count == 1 else tuple.__class_getitem__((Tensor,) * result_count),
    )


def autocast(*tensors: Any) -> Sequence[Any]:
    """The tensors in the type that autocast gives a matrix product. None stays None."""
    if not torch._C._is_any_autocast_enabled() or not torch.is_autocast_enabled(kind := tensors[0].device.type):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    is_cast = (torch.float32, torch.float16, torch.bfloat16)
    return [each.to(dtype) if each is not None and each.dtype in is_cast else each for each in tensors]


def is_training(*tensors: Tensor | None) -> bool:
    """Whether an op on these must keep what its backward pass needs."""
    if torch.is_grad_enabled():
        is_hidden = torch._C._are_functorch_transforms_active()  # Under vmap, no tensor says that it needs a gradient.
        for tensor in tensors:
            if tensor is not None and (tensor.requires_grad or (is_hidden and tensor.is_floating_point())):
                return True
    return False


def like_if(is_wanted: bool, tensor: Tensor | None, anchor: Tensor) -> Tensor:
    """Room for a gradient."""
    return tensor.new_empty(tensor.shape) if is_wanted and tensor is not None else anchor.new_empty(0)
