"""Trains through gated delta net on packed sequences, then decodes a token at a time from a prefill's states."""

import torch

from treadle.torch import gated_delta_net

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
LENGTHS, KEY_HEADS, HEADS, SIZE = [70, 25], 2, 4, 64
torch.manual_seed(0)
ends = torch.tensor(LENGTHS, device=DEVICE).cumsum(0)
cu_seqlens = torch.nn.functional.pad(ends, (1, 0))
q, k, v = (
    torch.randn(sum(LENGTHS), heads, SIZE, device=DEVICE, dtype=DTYPE) for heads in (KEY_HEADS, KEY_HEADS, HEADS)
)
g = -torch.rand(sum(LENGTHS), HEADS, device=DEVICE) / 8
beta = torch.rand_like(g)

# Learn how strongly to write, so that the outputs match those of `beta`.
target, _ = gated_delta_net(q, k, v, g, beta, cu_seqlens, use_qk_l2norm_in_kernel=True)
logits = torch.zeros_like(beta, requires_grad=True)
optimizer, losses = torch.optim.Adam([logits], lr=0.1), []
for _ in range(20):
    output, _ = gated_delta_net(
        q, k, v, g, logits, cu_seqlens, use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True
    )
    loss = (output - target).float().square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 5

# Prefill all but the last token of each sequence, and decode that as a batch with one token each.
is_prompt = torch.ones(sum(LENGTHS), dtype=torch.bool, device=DEVICE).index_fill(0, ends - 1, False)
prompt_starts = cu_seqlens - torch.arange(len(cu_seqlens), device=DEVICE)
prompts = [tensor[is_prompt] for tensor in (q, k, v, g, beta)]
_, states = gated_delta_net(*prompts, prompt_starts, output_final_state=True, use_qk_l2norm_in_kernel=True)
last = [tensor[ends - 1, None] for tensor in (q, k, v, g, beta)]
decoded, _ = gated_delta_net(*last, initial_state=states, overwrite_initial_state=True, use_qk_l2norm_in_kernel=True)
torch.testing.assert_close(decoded[:, 0], target[ends - 1], atol=5e-3, rtol=0)
print("decoding continues the prefill")
