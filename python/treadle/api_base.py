"""The frame of the original's stand-alone kernels. Each is a class and a wrapper; both run a cached graph."""

import contextlib
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch

import treadle
from treadle import _arrays, datatypes

CACHED_GRAPHS = 1024
ALIGNMENT = 16


class TupleDict(dict[str, Any]):
    """A dict that also unpacks and indexes by value, in the order of its keys."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __getitem__(self, key: str | int) -> Any:
        return list(self.values())[key] if isinstance(key, int) else super().__getitem__(key)


class Layout(NamedTuple):
    """What a graph may know of a tensor argument."""

    shape: Sequence[int]
    stride: Sequence[int]
    dtype: Any
    alignment: int


class Addressed(NamedTuple):
    """Stands for a contiguous tensor on the current device."""

    address: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Declaration:
    """A graph in the making. `given` has the arguments without `sample_` and `_tensor`, each tensor as a Layout."""

    def __init__(self, graph: treadle.pygraph, given: SimpleNamespace) -> None:
        self.graph, self.given = graph, given
        self.argument_of_uid: list[str] = []

    def has(self, name: str) -> bool:
        return getattr(self.given, name, None) is not None

    def layout(self, name: str) -> Layout:
        found = getattr(self.given, name, None)
        if not isinstance(found, Layout):
            raise ValueError(f"{name} must be a tensor, but is {found!r}")
        return found

    def read(self, name: str, dim: Sequence[int], stride: Sequence[int] = (), type_: Any = None) -> treadle.tensor:
        """An argument's memory, under any dims and strides."""
        return self.bind(name, self.graph.tensor(list(dim)), dim, stride, type_)

    def bind(
        self, name: str, tensor: treadle.tensor, dim: Sequence[int], stride: Sequence[int] = (), type_: Any = None
    ) -> treadle.tensor:
        """Puts a tensor of the graph in an argument's memory. With no strides, the argument must be contiguous."""
        layout = self.layout(name)
        if not stride:
            stride = _contiguous_strides(dim)
            if math.prod(layout.shape) != math.prod(dim):
                raise ValueError(f"{name} must have {math.prod(dim)} elements, but has {math.prod(layout.shape)}")
            if not torch.empty_strided(layout.shape, layout.stride, device="meta").is_contiguous():
                raise ValueError(f"{name} must be contiguous, but has strides {layout.stride}")
        self.argument_of_uid.append(name)
        tensor.set_name(name).set_uid(len(self.argument_of_uid)).set_alignment(layout.alignment).set_output(True)
        return tensor.set_dim(dim).set_stride(stride).set_data_type(datatypes._library_type(type_ or layout.dtype))


Declare = Callable[[Declaration], None]
Arguments = dict[str, Any]


class _Built(NamedTuple):
    graph: treadle.pygraph
    argument_of_uid: list[str]
    workspace_size: int


@functools.lru_cache(CACHED_GRAPHS)
def _build(declare: Declare, device: str, given: tuple[tuple[str, Any], ...]) -> _Built:
    graph = treadle.pygraph("stand-alone kernel", None, torch.float32, torch.float32, _arrays.shared_handle(device))
    declaration = Declaration(graph, SimpleNamespace(**dict(given)))
    declare(declaration)
    graph.build([treadle.heur_mode.A])
    return _Built(graph, declaration.argument_of_uid, graph.get_workspace_size())


def _alignment_of(address: int) -> int:
    return math.gcd(address, ALIGNMENT)


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(torch.empty(list(shape), device="meta").stride())


def _hashable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Layout(tuple(value.shape), value.stride(), value.dtype, _alignment_of(value.data_ptr()))
    if isinstance(value, Addressed):
        return Layout(value.shape, _contiguous_strides(value.shape), value.dtype, _alignment_of(value.address))
    return tuple(value) if isinstance(value, list) else value


def _device_of(arguments: Arguments) -> torch.device:
    for value in arguments.values():
        if isinstance(value, torch.Tensor):
            return value.device
        if isinstance(value, Addressed):
            return (
                torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
            )
    raise ValueError("none of the arguments is a PyTorch tensor")


def on_stream(stream: Any, device: torch.device) -> Any:
    """`stream` is PyTorch's, a CUstream, or None for the current one.

    Allocate under this too: the allocator keeps memory safe only on the stream that was current when it gave it out.
    """
    if stream is None or device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.stream(stream if isinstance(stream, torch.cuda.Stream) else _torch_stream(int(stream), device))


def _torch_stream(stream: int, device: torch.device) -> Any:
    return torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)


def run(
    declare: Declare, arguments: Arguments, allocate: Callable[[SimpleNamespace], Arguments] = lambda _: {}
) -> Arguments:
    """On the argument `stream`, or else on PyTorch's current one. Returns the outputs that `allocate` added."""
    device = _device_of(arguments)
    with on_stream(arguments.get("stream"), device):
        outputs = allocate(SimpleNamespace(**arguments))
        arguments = arguments | outputs
        given = tuple((name, _hashable(value)) for name, value in arguments.items() if name != "stream")
        built = _build(declare, str(device), given)
        workspace = torch.empty(built.workspace_size, dtype=torch.uint8, device=device)
        buffers = (arguments[name] for name in built.argument_of_uid)
        pack = {uid: each.address if isinstance(each, Addressed) else each for uid, each in enumerate(buffers, 1)}
        built.graph.execute(pack, workspace, _arrays.on_current_stream(str(device)))
    return outputs


class Parameters:
    """A Python signature, in which @x stands for sample_x, x* for x_tensor and x? for x=None."""

    def __init__(self, name: str, text: str) -> None:
        text = text.replace("@", "sample_").replace("*", "_tensor").replace("?", "=None")
        names = [parameter.split("=")[0].strip() for parameter in re.sub(r"\(.*?\)", "", text).split(",")]
        entries = (f"{re.sub('^sample_|^current_|_tensor', '', name)!r}: {name}" for name in names)
        # Python's own binding is twenty times as fast as inspect's. The text is treadle's, never a user's.
        self.bind: Callable[..., Arguments] = eval(f"lambda {text}: {{{', '.join(entries)}}}", dict(vars(torch)))
        self.bind.__qualname__ = name


class APIBase:
    """Takes sample tensors and options; `execute` then takes real tensors, outputs included, of any sizes."""

    _declare: ClassVar[Declare]
    _init: ClassVar[Parameters]
    _execute: ClassVar[Parameters]

    def __init__(self, *arguments: Any, **named: Any) -> None:
        given = self._samples_of(self._tensors_in(self._init.bind(*arguments, **named)))
        self._options = {name: value for name, value in given.items() if not isinstance(value, torch.Tensor)}
        # Samples without their memory, which may be large.
        self._samples = tuple((name, _hashable(value)) for name, value in given.items())
        self._device = next((str(value.device) for value in given.values() if isinstance(value, torch.Tensor)), "cpu")

    @staticmethod
    def _tensors_in(given: Arguments) -> Arguments:
        """For a class that takes tensors in records: each becomes an argument of its own."""
        return given

    @staticmethod
    def _samples_of(given: Arguments) -> Arguments:
        """For a class that takes no samples of its outputs: adds them."""
        return given

    def _check_call(self, given: Arguments) -> None:
        """For a class with options that demand arguments of `execute`, of which it has no samples."""

    def check_support(self) -> bool:
        """Raises an error that names what is wrong with the samples."""
        _build(type(self)._declare, self._device, self._samples)
        return True

    def compile(self) -> None:
        self.check_support()

    def execute(self, *arguments: Any, **named: Any) -> None:
        given = self._tensors_in(self._execute.bind(*arguments, **named))
        self._check_call(given)
        run(type(self)._declare, self._options | {name: value for name, value in given.items() if value is not None})

    __call__ = execute


class EntryPoint(NamedTuple):
    """`init`, `execute` and `wrapper` are Parameters. `allocate` gives the outputs, in the wrapper's order."""

    class_name: str
    wrapper_name: str
    declare: Declare
    allocate: Callable[[SimpleNamespace], Arguments]
    init: str
    execute: str
    wrapper: str

    def define(self) -> dict[str, Any]:
        """The class and the wrapper, by name."""
        init, parameters = Parameters(self.class_name, self.init), Parameters(self.wrapper_name, self.wrapper)

        def wrapper(*arguments: Any, **named: Any) -> TupleDict:
            outputs = run(self.declare, parameters.bind(*arguments, **named), self.allocate)
            return TupleDict({f"{name}_tensor": tensor for name, tensor in outputs.items()})

        wrapper.__name__ = wrapper.__qualname__ = self.wrapper_name
        wrapper.__doc__ = self.declare.__doc__
        vars(wrapper)["__signature__"] = inspect.signature(parameters.bind)
        members = {"_declare": self.declare, "_init": init, "_execute": Parameters("execute", self.execute)}
        members |= {"__doc__": self.declare.__doc__, "__signature__": inspect.signature(init.bind)}
        return {self.class_name: type(self.class_name, (APIBase,), members), self.wrapper_name: wrapper}
