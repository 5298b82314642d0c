"""Work that passes over memory once. PyTorch's `negate` is the bandwidth to compare the others and the norms with."""

from typing import Any

import torch

from ..frame import Case, eager, graphs, randn, workload


@workload(standard=[{"size": 1 << 26}])
def negate(size: int) -> Case:
    x = randn(1, 1, 1, size, dtype=torch.float32)

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        return {graph.neg(bind(x)): torch.empty_like(x)}

    return Case(graphs(body) | {"torch": eager(torch.neg, x)}, lambda: -x, tolerance=0, bytes=2 * x.nbytes)


@workload(standard=[{"size": 1 << 20}, {"size": 1 << 28}])
def vector_sum(size: int) -> Case:
    x = randn(1, 1, 1, size, dtype=torch.float32) + 1

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        return {graph.reduction(bind(x), mode=api.reduction_mode.ADD): x.new_empty(1, 1, 1, 1)}

    providers = graphs(body) | {"torch": eager(torch.sum, x)}
    return Case(providers, lambda: x.sum(dtype=torch.float64), tolerance=1e-5, bytes=x.nbytes)


@workload(standard=[{"rows": 8192, "columns": 16384}])
def transpose(rows: int, columns: int) -> Case:
    x = randn(1, rows, columns).mT

    def body(api: Any, graph: Any, bind: Any) -> dict[Any, Any]:
        return {graph.identity(bind(x)): x.new_empty(x.shape)}

    return Case(graphs(body) | {"torch": eager(x.contiguous)}, lambda: x, tolerance=0, bytes=2 * x.nbytes)
