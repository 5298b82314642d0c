"""Attention in which each block of queries sees the first block of keys, its neighbour, and causally its own."""

import torch

import treadle

BLOCK, BLOCKS = 64, 6
device = "cuda" if torch.cuda.is_available() else "cpu"
q, k, v = torch.randn(3, 1, 4, BLOCK * BLOCKS, 64, dtype=torch.bfloat16, device=device)
own = torch.arange(BLOCKS, dtype=torch.int32, device=device).view(1, 1, BLOCKS, 1)
full = torch.cat([torch.where(own > 0, 0, -1).int(), own - 1], 3)  # An index of -1 is ignored.


def causal(graph: treadle.pygraph, score: treadle.tensor) -> treadle.tensor:
    return graph.cmp_ge(graph.gen_index(score, 2), graph.gen_index(score, 3))


graph = treadle.pygraph("block sparse", torch.bfloat16, torch.float32, torch.float32, treadle.create_handle(device))
pack = {graph.tensor_like(buffer): buffer for buffer in (q, k, v, own, full)}
*qkv, partial_lists, full_lists = pack
block_map = graph.block_map_of_lists(partial_lists, full_indices=full_lists, key_blocks=BLOCKS)
sparsity = {"block_map": block_map, "query_block_size": BLOCK, "key_block_size": BLOCK, "mask_mod": causal}
output, _ = graph.sdpa(*qkv, attn_scale=0.125, generate_stats=False, **sparsity)
pack[output.set_output(True)] = o = torch.empty_like(q)
graph.build([treadle.heur_mode.A])
graph.execute(pack, torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device))

block = torch.arange(BLOCK * BLOCKS, device=device) // BLOCK
kept = ((block == 0) | (block[:, None] - block <= 1)).tril()
expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), kept)
torch.testing.assert_close(o.float(), expected, atol=2e-2, rtol=2e-2)
print("O matches PyTorch")
