"""Causal attention over one sequence that is split between processes, forward and backward.

Keys and values travel round a ring, and each rank merges its partial results by their log-sum-exps. Rank r of n holds
pieces r and 2n - 1 - r of the sequence, so all have the same work at every step. It uses two GPUs, or else the CPU.
"""

import os
import tempfile

import torch
from torch import Tensor, distributed

from treadle.torch import merge_attention, scaled_dot_product_attention

RANKS, HEADS, TOKENS, FEATURES = 2, 4, 256, 64


def rotated(tensor: Tensor, step: int) -> Tensor:
    rank, received = distributed.get_rank(), torch.empty_like(tensor, memory_format=torch.contiguous_format)
    send = distributed.P2POp(distributed.isend, tensor.contiguous(), (rank + step) % RANKS)
    receive = distributed.P2POp(distributed.irecv, received, (rank - step) % RANKS)
    for request in distributed.batch_isend_irecv([send, receive]):
        request.wait()
    return received


class PassOn(torch.autograd.Function):
    """Gradients go round the other way."""

    forward = staticmethod(lambda ctx, tensor: rotated(tensor, 1))
    backward = staticmethod(lambda ctx, gradient: rotated(gradient, -1))


def ring_attention(query: Tensor, keys_and_values: Tensor) -> Tensor:
    rank, halves, parts = distributed.get_rank(), query.chunk(2, 2), ([], [])
    for step in range(RANKS):
        owner = (rank - step) % RANKS
        keys_and_values = PassOn.apply(keys_and_values) if step else keys_and_values
        early = keys_and_values.chunk(2, 3)[0]
        # For each half of the queries, the keys here that come before it.
        visible = (
            (early, keys_and_values) if owner == rank else (early, early) if owner < rank else (None, keys_and_values)
        )
        for half, seen, found in zip(halves, visible, parts, strict=True):
            if seen is not None:
                options = {"is_causal": owner == rank, "bottom_right": True, "return_lse": True}
                found.append(scaled_dot_product_attention(half, *seen, **options))
    return torch.cat([merge_attention(*zip(*found, strict=True))[0] for found in parts], 2)


def run(rank: int, store: str) -> None:
    has_gpus = torch.cuda.device_count() >= RANKS
    device, dtype = (torch.device("cuda", rank), torch.bfloat16) if has_gpus else (None, torch.float32)
    distributed.init_process_group("nccl" if has_gpus else "gloo", store, rank=rank, world_size=RANKS, device_id=device)

    def own(tensor: Tensor) -> Tensor:
        pieces = tensor.chunk(2 * RANKS, -2)
        return torch.cat([pieces[rank], pieces[-1 - rank]], -2)

    torch.manual_seed(0)
    whole = torch.randn(3, 1, HEADS, TOKENS, FEATURES).to(device, dtype).float().requires_grad_()
    expected = torch.nn.functional.scaled_dot_product_attention(*whole, is_causal=True)
    expected.square().sum().backward()

    local = own(whole.detach()).to(dtype).requires_grad_()
    output = ring_attention(local[0], local[1:])
    output.square().sum().backward()
    for name, found, exact in (("output", output, own(expected)), ("gradients", local.grad, own(whole.grad))):
        error = ((found - exact).abs().max() / exact.abs().max()).item()
        print(f"rank {rank}: error of the {name} {error:.1e}")
        assert error < (2e-2 if has_gpus else 1e-5)
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (f"file://{folder}/store",), nprocs=RANKS)
