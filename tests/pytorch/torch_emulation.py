"""Runs the graphs of treadle.torch on the emulated GPU, which PyTorch knows nothing of."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import treadle
from treadle import _compiled_module as core
from treadle.torch.graph_op import GraphOp


class OnEmulator(TorchDispatchMode):
    def __init__(self, handle, only_builds=False):
        super().__init__()
        self.handle, self.only_builds = handle, only_builds

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op not in GraphOp.registered:
            return op(*arguments, **keywords or {})
        graph = GraphOp.registered[op].declare(arguments, handle=self.handle)
        graph.build([treadle.heur_mode.A])
        if not self.only_builds:
            self._run(graph)
        return graph.results if graph.returns_tuple else graph.results[0]

    def _run(self, graph):
        for result in graph.results:
            result.fill_(torch.nan if result.is_floating_point() else -1)
        storages = [tensor.untyped_storage() for tensor in graph.tensors]
        copies = [core.allocate(self.handle, storage.nbytes() + 1) for storage in storages]
        workspace = core.allocate(self.handle, graph.get_workspace_size() + 1)
        for copy, storage in zip(copies, storages, strict=True):
            core.copy(self.handle, copy, storage.data_ptr(), storage.nbytes())
        starts = [copy + t.storage_offset() * t.element_size() for copy, t in zip(copies, graph.tensors, strict=True)]
        graph._execute_with_ptrs([starts[number] + offset for number, offset in graph.slots()], workspace, self.handle)
        for copy, storage in list(zip(copies, storages, strict=True))[-len(graph.results) :]:
            core.copy(self.handle, storage.data_ptr(), copy, storage.nbytes())
        for address in (*copies, workspace):
            core.free(self.handle, address)
