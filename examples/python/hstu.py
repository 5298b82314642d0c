"""Causal HSTU attention over the packed histories of three users, with its gradients."""

import itertools

import torch

from treadle.torch import hstu_attention

STARTS, LONGEST = [0, 170, 200, 290], 170
device = "cuda" if torch.cuda.is_available() else "cpu"
leaves = [torch.randn(STARTS[-1], 4, 64, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in "qkv"]
starts = torch.tensor(STARTS, dtype=torch.int32, device=device)

packing = (starts, starts, LONGEST, LONGEST)
output = hstu_attention(*leaves, scale=0.125, output_scale=1 / LONGEST, is_causal=True, packing=packing)

histories = []
for first, last in itertools.pairwise(STARTS):
    q, k, v = (leaf[first:last].float().transpose(0, 1) for leaf in leaves)
    histories.append(torch.nn.functional.silu(0.125 * q @ k.mT).tril() @ v / LONGEST)
expected = torch.cat(histories, 1).transpose(0, 1).bfloat16()
found, exact = ([each, *torch.autograd.grad(each.sum(), leaves)] for each in (output, expected))
torch.testing.assert_close(found, exact, atol=5e-3, rtol=2e-2)
print("O, dQ, dK and dV match PyTorch")
