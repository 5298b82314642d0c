"""Trains a transformer block with windowed attention and a mixture of experts, on batches of changing length."""

import torch
from torch import nn

from treadle.torch import moe_mlp, scaled_dot_product_attention

WIDTH, HEADS, EXPERTS, EXPERT_WIDTH = 128, 2, 4, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.router = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.w_up = nn.Parameter(torch.randn(EXPERTS, 2 * EXPERT_WIDTH, WIDTH) / WIDTH**0.5)
        self.w_down = nn.Parameter(torch.randn(EXPERTS, WIDTH, EXPERT_WIDTH) / EXPERT_WIDTH**0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + scaled_dot_product_attention(q, k, v, is_causal=True, left_bound=8).transpose(1, 2).flatten(2)
        tokens = x.flatten(0, 1)
        weights, ids = self.router(tokens).softmax(-1).topk(2)
        return x + moe_mlp(tokens, self.w_up, self.w_down, ids, weights).view_as(x)


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
block = Block().to(device)
optimizer = torch.optim.Adam(block.parameters(), lr=1e-2)
losses = []
for step in range(40):
    x = torch.randn(4, 16 + step, WIDTH, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = (block(x) - x).square().mean()  # The block learns to do nothing.
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 4
