"""Shows how the calls of a piece of PyTorch code are run."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

import treadle
from treadle import _arrays

from .graph_op import GraphOp


def graphs_of(function: Callable[[], object], sm_version: int | None = None) -> list[tuple[str, treadle.pygraph]]:
    """Runs `function`, and gives the name and the planned graph of each treadle op that it called, backward ones too.

    `graph.explain()` then tells the kernels. With `sm_version` the graphs are planned for that GPU, wherever they ran.
    """
    found: list[tuple[str, treadle.pygraph]] = []

    class Recorder(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, types: object, arguments: Any = (), keywords: Any = None) -> Any:
            if known := GraphOp.registered.get(op):
                here = {"handle": _arrays.shared_handle(str(arguments[0].device))}
                graph = known.declare(arguments, **({"sm_version": sm_version} if sm_version else here))
                graph.build_operation_graph()
                graph.forget_tensors()
                graph.create_execution_plans([treadle.heur_mode.A])
                found.append((known.name, graph))
            return op(*arguments, **keywords or {})

    with Recorder():
        function()
    return found
