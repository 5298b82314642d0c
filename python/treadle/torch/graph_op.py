"""Turns a function that declares a graph into a PyTorch custom op."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import treadle
from treadle import _arrays

CACHED_GRAPHS = 1024
ALIGNMENT = 16

_LIBRARY = torch.library.Library("treadle", "FRAGMENT")


class _Built(NamedTuple):
    graph: treadle.pygraph
    device: str
    workspace_size: int


class GraphOp:
    """The op torch.ops.treadle.<name>.

    `allocate(*arguments)` returns a new tensor for the result, or a tuple of them; autograd is slow on a list. Its
    annotations are the op's schema, and it also serves for fake tensors. The first argument is a tensor.

    `declare(graph, *arguments)` gets graph tensors in place of PyTorch's, and returns one for each result, or None
    where the result is not wanted. It runs once for each combination of layouts and other arguments.
    """

    def __init__(
        self,
        name: str,
        allocate: Callable[..., Any],
        declare: Callable[..., Sequence[treadle.tensor | None]],
    ) -> None:
        self.graphs: dict[object, _Built] = {}
        self._name, self._allocate, self._declare = name, allocate, declare
        self._lock = threading.Lock()
        _LIBRARY.define(name + torch.library.infer_schema(allocate, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.treadle, name).default
        torch.library.register_fake(self.op, allocate, lib=_LIBRARY)

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        """As torch.library.register_autograd's setup_context and backward."""
        torch.library.register_autograd(self.op, backward, setup_context=save, lib=_LIBRARY)

    def _run(self, *arguments: Any) -> Any:
        returned = self._allocate(*arguments)
        results = returned if isinstance(returned, tuple) else (returned,)
        device = arguments[0].device
        key = (device, torch.are_deterministic_algorithms_enabled(), *map(_signature, arguments))
        built = self.graphs.get(key) or self._remember(key, self._build(arguments, results))
        # PyTorch's public form of this query makes a Stream object, which costs more than the launch.
        stream = torch._C._cuda_getCurrentRawStream(device.index) if built.device != "cpu" else 0
        workspace = torch.empty(built.workspace_size, dtype=torch.uint8, device=device) if built.workspace_size else 0
        pack = dict(enumerate((*arguments, *results)))
        built.graph.execute(pack, workspace, _arrays.shared_handle(built.device, stream))
        return returned

    def _remember(self, key: object, built: _Built) -> _Built:
        with self._lock:
            self.graphs[key] = built
            if len(self.graphs) > CACHED_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
        return built

    def _build(self, arguments: Sequence[Any], results: Sequence[torch.Tensor]) -> _Built:
        """A tensor's uid is its position among the arguments and results."""
        device = str(arguments[0].device)
        graph = treadle.pygraph(self._name, None, torch.float32, torch.float32, _arrays.shared_handle(device))
        names = (argument.name for argument in self.op._schema.arguments)
        operands = [
            graph.tensor_like(value, name).set_is_pass_by_value(False).set_uid(uid) if torch.is_tensor(value) else value
            for uid, (name, value) in enumerate(zip(names, arguments, strict=True))
        ]
        outputs = self._declare(graph, *operands)
        for uid, (output, result) in enumerate(zip(outputs, results, strict=True), len(arguments)):
            if output is not None:
                output.set_output(True).set_uid(uid).set_dim(result.shape).set_stride(result.stride())
                output.set_data_type(result.dtype)
        if torch.are_deterministic_algorithms_enabled():
            graph.deselect_numeric_notes([treadle.numerical_note.NONDETERMINISTIC])
        graph.build([treadle.heur_mode.A])
        return _Built(graph, device, graph.get_workspace_size())


def _signature(argument: Any) -> object:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.data_ptr() % ALIGNMENT
    return tuple(argument) if isinstance(argument, list) else argument


def autocast(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """The tensors in the type that autocast gives a matrix product."""
    device_type = tensors[0].device.type
    if not torch.is_autocast_enabled(device_type):
        return list(tensors)
    return [tensor.to(torch.get_autocast_dtype(device_type)) for tensor in tensors]


def like_if(is_wanted: bool, tensor: torch.Tensor | None, anchor: torch.Tensor) -> torch.Tensor:
    """Room for a gradient. An op cannot return None, so one that is not wanted is empty."""
    return tensor.new_empty(tensor.shape) if is_wanted and tensor is not None else anchor.new_empty(0)
