"""pygraph: the generated operations on top of the native life cycle."""

import importlib.util
import shutil
from typing import Any

from ._operations import Operations


class pygraph(Operations):
    """A graph of tensor operations.

    Declare tensors, add operations, mark the outputs, `build`, then `execute` as often as you like. A tensor that has
    no type takes `intermediate_data_type` if it is virtual and `io_data_type` if not. The graph is planned for the
    device of `handle`, for the GPU that `device_property` describes, or else for the current device.
    """

    tensor = Operations._make_tensor
    _execute = Operations.execute
    _execute_plan_at_index = Operations.execute_plan_at_index

    def _prepare_variant_pack_template(self) -> None:
        """Nothing needs preparing."""

    def _repr_svg_(self) -> Any:
        """The picture that a notebook shows. Without Graphviz it shows the description."""
        if not importlib.util.find_spec("graphviz") or not shutil.which("dot"):
            return None
        import graphviz

        return graphviz.Source(self.to_dot()).pipe(format="svg", encoding="utf-8")
