"""The `graph` context manager, and the decorators for functions that make graphs."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import ParamSpec, TypeVar

from ._compiled_module import data_type, heur_mode, tensor
from ._pygraph import pygraph

P = ParamSpec("P")
R = TypeVar("R")


@contextlib.contextmanager
def graph(
    handle: int | None,
    name: str = "cudnn_graph",
    io_data_type: data_type = data_type.HALF,
    intermediate_data_type: data_type = data_type.FLOAT,
    compute_data_type: data_type = data_type.FLOAT,
) -> Iterator[tuple[pygraph, list[tensor]]]:
    """Yields a new graph and an empty list for its tensors. It builds nothing."""
    yield pygraph(name, io_data_type, intermediate_data_type, compute_data_type, handle), []


def jit(
    heur_modes: heur_mode | Sequence[heur_mode] = heur_mode.A, **kwargs: object
) -> Callable[[Callable[P, tuple[pygraph, Sequence[tensor]]]], Callable[P, tuple[pygraph, list[int]]]]:
    """For a function that returns (graph, tensors): builds the graph if it has no plans, and returns (graph, uids)."""
    modes = [heur_modes] if isinstance(heur_modes, heur_mode) else heur_modes

    def decorate(function: Callable[P, tuple[pygraph, Sequence[tensor]]]) -> Callable[P, tuple[pygraph, list[int]]]:
        @functools.wraps(function)
        def built(*args: P.args, **kwargs: P.kwargs) -> tuple[pygraph, list[int]]:
            made, tensors = function(*args, **kwargs)
            if made.get_execution_plan_count() == 0:
                made.build(modes)
            return made, [item.get_uid() for item in tensors]

        return built

    return decorate


def graph_cache(key_fn: Callable[..., Hashable], maxsize: int = 256) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Remembers a function's results by `key_fn` of its arguments. Past `maxsize`, the oldest goes first."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        results: dict[Hashable, R] = {}

        @functools.wraps(function)
        def cached(*args: P.args, **kwargs: P.kwargs) -> R:
            key = key_fn(*args, **kwargs)
            if key in results:
                return results[key]
            results[key] = result = function(*args, **kwargs)
            if len(results) > maxsize:
                del results[next(iter(results))]
            return result

        return cached

    return decorate
