"""The checks of test_distributed.py, in two CPU processes that meet through the file that the argument names."""

import copy
import functools
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch_cases import Maker, assert_close, results_and_gradients

import treadle.torch as ours
import treadle.torch.distributed  # noqa: F401


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.weights = nn.Parameter(torch.ones(32)), nn.Parameter(torch.randn(4, 32, 32) / 6)
        self.w_up, self.w_down = nn.Parameter(torch.randn(4, 32, 32) / 6), nn.Parameter(torch.randn(4, 32, 16) / 4)

    def forward(self, x):
        heads = ours.linear(ours.rms_norm(x, (32,), self.gain), self.weights[0]).unflatten(2, (2, 16)).transpose(1, 2)
        x = ours.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        tokens = ours.gated_mlp(x, *self.weights[1:], residual=x).flatten(0, 1)
        return ours.moe_mlp(tokens, self.w_up, self.w_down, *reversed(tokens[:, :4].topk(2))).square().mean()


def data_parallel(mesh, wrap):
    torch.manual_seed(0)
    whole, x = Block(), torch.randn(4, 9, 32)
    model = wrap(copy.deepcopy(whole))
    model(x.chunk(2)[mesh.get_rank()]).backward()
    whole(x).backward()
    found = [each.grad.full_tensor() if hasattr(each.grad, "full_tensor") else each.grad for each in model.parameters()]
    assert_close(found, [each.grad for each in whole.parameters()], 1e-5)


def sharded(mesh, function, tensors, placements, is_local=True):
    expected, upstream = results_and_gradients(function, tensors)
    parts = [
        distribute_tensor(t.detach(), mesh, [p]).requires_grad_(t.requires_grad)
        for t, p in zip(tensors, placements, strict=True)
    ]
    upstream = [distribute_tensor(gradient, mesh, [Replicate()]) for gradient in upstream]
    with CommDebugMode() as communication:
        found, _ = results_and_gradients(function, parts, upstream)
    assert not is_local or (communication.get_total_counts() == 0 and found[0].placements == (placements[0],))
    assert_close([each.full_tensor() for each in found], expected, 1e-5)


def dtensors(mesh):
    make, whole = Maker("cpu", torch.float32), Replicate()

    def dense(q, k, v, bias, sinks, lengths):
        options = {"enable_gqa": True, "sinks": sinks, "seq_len_kv": lengths, "return_lse": True}
        return ours.scaled_dot_product_attention(q, k, v, bias, **options)

    def tensors(heads, key_heads):
        keys = [make(3, key_heads, 7, 16) for _ in "kv"]
        return [make(3, heads, 5, 16), *keys, make(1, heads, 5, 7), make(heads), make.integers([7, 2, 4])]

    sharded(mesh, dense, tensors(4, 2), [*[Shard(0)] * 3, whole, whole, Shard(0)])
    sharded(mesh, dense, tensors(4, 2), [*[Shard(1)] * 4, Shard(0), whole])
    sharded(mesh, dense, tensors(4, 1), [Shard(1), whole, whole, Shard(1), Shard(0), whole])
    sharded(mesh, dense, tensors(6, 3), [*[Shard(1)] * 4, Shard(0), whole], is_local=False)
    sharded(mesh, dense, tensors(4, 2), [*[Shard(2)] * 3, whole, whole, whole], is_local=False)
    sharded(
        mesh,
        lambda q, k, v, starts: ours.varlen_attention(q, k, v, starts, starts, 6, 6, return_lse=True),
        [make(9, 4, 16), make(9, 2, 16), make(9, 2, 16), make.integers([0, 3, 9])],
        [*[Shard(1)] * 3, whole],
    )


def run(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    data_parallel(mesh, nn.parallel.DistributedDataParallel)
    data_parallel(mesh, functools.partial(fully_shard, mesh=mesh))
    dtensors(mesh)
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
