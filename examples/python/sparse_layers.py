"""DeepSeek sparse attention, native sparse attention and a gated attention block, in PyTorch."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from treadle.torch import deepseek_sparse_attention, gated_attention, native_sparse_attention

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
TOKENS, HEADS = 96, 8


def dense(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


# An indexer chooses 16 tokens for each query. It learns from its loss which ones the attention wants.
q, latent = torch.randn(1, HEADS, TOKENS, 80), torch.randn(1, 1, TOKENS, 80)
indexer = [torch.randn(1, *shape, requires_grad=True) for shape in ((4, TOKENS, 32), (1, TOKENS, 32), (4, TOKENS))]
optimizer, losses = torch.optim.Adam(indexer, lr=0.05), []
for _ in range(10):
    output, loss = deepseek_sparse_attention(q, latent, *indexer, k=16, value_features=64, return_loss=True)
    optimizer.zero_grad()
    loss.mean().backward()
    optimizer.step()
    losses.append(loss.mean().item())
print(f"the indexer's loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")
assert losses[-1] < losses[0] / 2
# The first 16 queries have no more tokens than that to choose from.
torch.testing.assert_close(output[:, :, :16], dense(q, latent, latent[..., :64])[:, :, :16])

# With all of the weight on the selected branch, and room for every block, this too is causal attention.
q, k, v = (torch.randn(1, heads, TOKENS, 64) for heads in (HEADS, 2, 2))
gates = torch.tensor([0.0, 1.0, 0.0]).expand(1, HEADS, TOKENS, 3)
output, blocks = native_sparse_attention(q, k, v, gates, block_size=16, block_count=6, return_indices=True)
print("query 40 chose the blocks", blocks[0, 0, 40].tolist())
torch.testing.assert_close(output, dense(q, k, v))

# A whole layer. With no norm and no rotation, it is easy to check.
x, w_qkvg, w_o = torch.randn(1, TOKENS, 32), torch.randn(20 * 16, 32) / 6, torch.randn(32, HEADS * 16) / 11
cos, sin = torch.ones(1, TOKENS, 8), torch.zeros(1, TOKENS, 8)
q, gate, k, v = (x @ w_qkvg.T).view(1, TOKENS, 20, 16).transpose(1, 2).split([HEADS, HEADS, 2, 2], 1)
expected = (dense(q, k, v) * gate.sigmoid()).transpose(1, 2).flatten(2) @ w_o.T
torch.testing.assert_close(gated_attention(x, w_qkvg, None, None, cos, sin, w_o, HEADS), expected)
