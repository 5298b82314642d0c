"""Graph: a pygraph that takes arrays as operands, builds itself, and is called like a function."""

from __future__ import annotations

import collections
import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from . import _arrays
from . import _compiled_module as core
from ._compiled_module import heur_mode, tensor
from ._operations import Operations
from ._pygraph import pygraph

_DECLARATIONS = ("tensor", "tensor_like", "tensor_scalar")
_QUERIES = (
    "deserialize",
    "explain",
    "get_autotune_workspace_size",
    "get_plan_name",
    "get_workspace_size",
    "get_workspace_size_plan_at_index",
    "is_tuned",
    "query_tensor_attributes_of_uid",
    "serialize",
    "to_dot",
)


class Graph:
    """Inside a `with` block it has the operations of `pygraph`; leaving the block builds it.

    A tensor is named by "node::port" ("mm::A", "mm::0" for a positional, "mm::C" for a result), by its own name or uid,
    by itself, or by the array that it was made from. `inputs` and `outputs` give the order of a positional call.
    `handle` may be "auto": PyTorch's current stream at each call. With `autotune`, the first call times the plans,
    unless an earlier process has. Other keywords go to `pygraph`.
    """

    def __init__(
        self,
        *,
        handle: int | Literal["auto"] | None = None,
        inputs: Sequence[object] | None = None,
        outputs: Sequence[object] | None = None,
        heuristics: Sequence[heur_mode] | None = None,
        workspace_alloc: bool = True,
        autotune: bool = False,
        **kwargs: Any,
    ) -> None:
        self._handle = handle
        self._heuristics = _as_list("heuristics", heuristics) or [heur_mode.A, heur_mode.FALLBACK]
        self._io_keys = _as_list("inputs", inputs), _as_list("outputs", outputs)
        self._allocates_workspace = workspace_alloc
        self._awaits_tuning = autotune
        self._building_lock = threading.Lock()
        self._settings = kwargs

        self._graph: pygraph | None = None
        self._node_names: set[str] = set()
        self._node_counts: collections.Counter[str] = collections.Counter()
        self._operands: dict[str, tensor] = {}
        self._results: dict[str, tensor] = {}
        self._declared: list[tensor] = []
        self._scalars: list[tensor] = []
        # By id. Each array is kept until the graph is built, so that no other takes its id.
        self._from_array: dict[int, tensor] = {}
        self._arrays: list[object] = []
        self._has_device_arrays = False
        self._masks: dict[tensor, bool] = {}  # Whether each BOOLEAN tensor in memory is a bool array.
        self._has_run = False

        self._device: str | None = None
        self._inputs: list[tensor] = []
        self._outputs: list[tensor] = []
        self._workspaces: dict[int | None, Any] = {}  # By stream.

    def __enter__(self) -> Graph:
        if self._graph is not None:
            raise RuntimeError("this Graph has already been entered; make another")
        self._graph = pygraph(handle=None if self._handle == "auto" else self._handle, **self._settings)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            return
        graph = self._entered()
        if isinstance(self._handle, int):
            device = core.get_device(self._handle)
        else:
            device = "cpu" if self._arrays and not self._has_device_arrays else _arrays.current_device()
            graph._use_handle(_arrays.shared_handle(device))
        graph.build(self._heuristics)
        self._awaits_tuning = self._awaits_tuning and not graph.is_tuned()
        self._device = device
        booleans = (item for item in self._ports_with_buffers() if item.get_data_type() == core.data_type.BOOLEAN)
        self._masks = {item: self._masks.get(item, False) for item in booleans}
        if any(self._io_keys):
            self.set_io_tuples(*self._io_keys)
        self._io_keys = [], []
        self._arrays.clear()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(pygraph, name):
            raise AttributeError(f"'Graph' object has no attribute '{name}'")
        method = getattr(self._entered(), name)
        if name in _QUERIES:
            return method
        if name in _DECLARATIONS:
            return functools.partial(self._declare, name)
        if name in vars(Operations):
            return functools.partial(self._add_node, name, method)
        raise RuntimeError(f"{name} cannot be called on a Graph, which builds and runs itself; use a pygraph")

    def _repr_svg_(self) -> Any:
        return self._entered()._repr_svg_()

    def set_io_tuples(self, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        """Sets the order of the arguments and results of a positional call."""
        self._io_keys = _as_list("inputs", inputs), _as_list("outputs", outputs)
        if self._device is None:
            return
        found_inputs = [self._find("input", key, self._operands) for key in inputs]
        found_outputs = [self._find("output", key, self._results | self._operands) for key in outputs]
        listed: set[tensor] = set()
        for item in found_inputs + found_outputs:
            if item in listed:
                raise ValueError(f"tensor '{item.get_name()}' is listed twice among the inputs and outputs")
            if item.get_is_virtual():
                raise ValueError(f"tensor '{item.get_name()}' is virtual, so it cannot be an input or an output")
            listed.add(item)
        for item, port in self._ports_with_buffers().items():
            if item not in listed:
                raise ValueError(f"tensor '{port}' is not virtual, so it must be among the inputs or outputs")
        self._inputs, self._outputs = found_inputs, found_outputs
        self._io_keys = [], []

    def __call__(self, *args: Any, handle: int | None = None, workspace: object = None) -> Any:
        """With the inputs, returns a new output or a list of them. With a dict, adds the outputs that it lacks."""
        if self._device is None:
            raise RuntimeError("the Graph is not built; call it after its `with` block")
        if len(args) == 1 and isinstance(args[0], dict):
            return self._call_with_dict(args[0], self._device, handle, workspace)
        if not self._outputs:
            raise ValueError("a positional call needs `inputs` and `outputs`, or set_io_tuples()")
        if len(args) != len(self._inputs):
            raise ValueError(f"the Graph has {len(self._inputs)} inputs, but got {len(args)}")
        pack = dict(zip(self._inputs, args, strict=True))
        results = self._run(pack, self._outputs, self._device, handle, workspace)
        return results[0] if len(results) == 1 else results

    def _entered(self) -> pygraph:
        if self._graph is None:
            raise RuntimeError("the Graph has not been entered; use it in a `with` statement")
        return self._graph

    def _declare(self, method: str, /, *args: Any, **kwargs: Any) -> tensor:
        if method == "tensor_like" and args and not isinstance(args[0], tensor):
            made = self._like(*args, **kwargs)
        else:
            made = getattr(self._entered(), method)(*args, **kwargs)
        (self._scalars if method == "tensor_scalar" else self._declared).append(made)
        return made

    def _like(self, array: Any, name: str = "") -> tensor:
        """The device is not known yet, so the rule is the CPU's: only one host element is pass-by-value."""
        made = self._entered().tensor_like(array, name)
        self._arrays.append(array)
        self._has_device_arrays |= not _arrays.is_on_host(array)
        if made.get_data_type() == core.data_type.BOOLEAN:
            self._masks[made] = True
        return made.set_is_pass_by_value(made.get_is_pass_by_value() and set(made.get_dim()) == {1})

    def _operand(self, port: str, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._operand(f"{port}::{index}", item) for index, item in enumerate(value))
        if hasattr(value, "__dlpack__"):
            if id(value) not in self._from_array:
                self._from_array[id(value)] = self._like(value, port)
            value = self._from_array[id(value)]
        if isinstance(value, tensor):
            self._operands[port] = value
        return value

    def _add_node(self, method_name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        node = kwargs.setdefault("name", f"{method_name}.{self._node_counts[method_name]}")
        if node in self._node_names:
            raise ValueError(f"the Graph already has a node named '{node}'")
        self._node_names.add(node)
        self._node_counts[method_name] += 1
        results = method(
            *(self._operand(f"{node}::{index}", value) for index, value in enumerate(args)),
            **{key: self._operand(f"{node}::{key}", value) for key, value in kwargs.items()},
        )
        for result in filter(None, results if isinstance(results, list) else [results]):
            self._results[result.get_name()] = result
        return results

    def _find(self, role: str, key: object, ports: dict[str, tensor]) -> tensor:
        if isinstance(key, str) and key in ports:
            return ports[key]
        if not isinstance(key, str | int):
            key = self._from_array.get(id(key), key)
        for item in (*ports.values(), *self._declared):
            if key is item or (isinstance(key, str | int) and key in (item.get_name(), item.get_uid())):
                return item
        raise ValueError(f"the Graph has no {role} {key!r}; its ports are {', '.join(ports)}")

    def _ports_with_buffers(self) -> dict[tensor, str]:
        """A tensor that is both a result and an operand goes by its result's port."""
        ports = (*self._operands.items(), *self._results.items())
        return {item: port for port, item in ports if not item.get_is_virtual() and item not in self._scalars}

    def _call_with_dict(self, given: dict[Any, Any], device: str, handle: int | None, workspace: object) -> Any:
        ports = self._results | self._operands
        pack = {item: given[port] for port, item in ports.items() if port in given}
        for item in (*ports.values(), *self._declared):
            for key in (item, item.get_name(), item.get_uid()):
                if key in given:
                    pack.setdefault(item, given[key])
        absent = {item: port for item, port in self._ports_with_buffers().items() if item not in pack}
        if missing := [port for port in absent.values() if port not in self._results]:
            raise RuntimeError(f"the call lacks the inputs {', '.join(missing)}")
        given.update(zip(absent.values(), self._run(pack, absent, device, handle, workspace), strict=True))
        return given

    def _follow_masks(self, pack: dict[tensor, Any]) -> None:
        """Programs declare a norm's mask from a bool array and then pass bits, and the other way round."""
        with self._building_lock:
            for mask, was_array in self._masks.items():
                is_array = _arrays.is_bool_array(pack[mask], math.prod(mask.get_dim())) if mask in pack else True
                if is_array in (None, was_array):
                    continue
                if self._has_run:
                    raise ValueError(f"mask '{mask.get_name()}' came as bits in one call and as bytes in another")
                self._masks[mask] = not was_array
                mask.set_is_bool_array(not was_array)
                self._entered().build(self._heuristics)
                self._workspaces.clear()

    def _run(
        self, pack: dict[tensor, Any], outputs: Iterable[tensor], device: str, handle: int | None, workspace: object
    ) -> list[Any]:
        """Allocates `outputs` and returns them."""
        graph = self._entered()
        follows_stream = handle is None and self._handle == "auto"
        if handle is None:
            if self._handle is None:
                raise RuntimeError("the call needs a handle, here or in the constructor of the Graph")
            handle = _arrays.on_current_stream(device) if self._handle == "auto" else self._handle
        as_numpy = _arrays.wants_numpy(device, pack.values())
        if workspace is None and not self._allocates_workspace:
            raise RuntimeError("the call needs a workspace, because workspace_alloc is False")
        if self._masks:
            self._follow_masks(pack)
        new = {t: _arrays.empty(t.get_dim(), t.get_stride(), t.get_data_type(), device, as_numpy) for t in outputs}
        if self._awaits_tuning:
            with self._building_lock:  # Another thread's call must not size its workspace for a plan that then loses.
                if not graph.is_tuned():
                    size = graph.get_autotune_workspace_size()
                    graph.autotune(
                        pack | new, _empty_bytes(size, device, as_numpy) if workspace is None else workspace, handle
                    )
            self._awaits_tuning = False
        if workspace is None:
            # A workspace for each call lets calls overlap. But PyTorch keeps freed memory safe only on its own stream.
            key = None if follows_stream or device == "cpu" else core.get_stream(handle)
            workspace = self._workspaces.get(key)
            if workspace is None:
                workspace = _empty_bytes(graph.get_workspace_size(), device, as_numpy)
            if key is not None:
                self._workspaces[key] = workspace
        graph.execute(pack | new, workspace, handle)
        self._has_run = True
        return list(new.values())


def _empty_bytes(size: int, device: str, as_numpy: bool) -> Any:
    return _arrays.empty([size], [1], core.data_type.UINT8, device, as_numpy)


def _as_list(name: str, values: Sequence[Any] | None) -> list[Any]:
    if values is not None and not isinstance(values, list | tuple):
        raise ValueError(f"{name} must be a list or a tuple, but is a {type(values).__name__}")
    return list(values or ())
