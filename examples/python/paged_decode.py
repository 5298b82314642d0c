"""One decoding step for requests of very different lengths, on a paged cache: on the GPU if there is one."""

import torch

import treadle

device = "cuda" if torch.cuda.is_available() else "cpu"
heads, kv_heads, size, page = 8, 2, 128, 16
lengths = [3000, 45, 700]
batch, pages = len(lengths), -(-max(lengths) // page)

q = torch.randn(batch, heads, 1, size, dtype=torch.bfloat16, device=device)
k, v = torch.randn(2, batch * pages, page, kv_heads, size, dtype=torch.bfloat16, device=device).transpose(2, 3)
table = torch.randperm(batch * pages, dtype=torch.int32, device=device).view(batch, 1, pages, 1)
key_counts = torch.tensor(lengths, dtype=torch.int32, device=device).view(batch, 1, 1, 1)
result = torch.empty_like(q)

graph = treadle.pygraph("decode", torch.bfloat16, torch.float32, torch.float32, treadle.create_handle(device))
buffers = {}


def bind(buffer: torch.Tensor) -> treadle.tensor:
    tensor = graph.tensor(buffer.shape, buffer.stride(), buffer.dtype)
    buffers[tensor] = buffer
    return tensor


pages_of = bind(table)
o, _ = graph.sdpa(
    bind(q),
    bind(k),
    bind(v),
    attn_scale=size**-0.5,
    generate_stats=False,
    use_padding_mask=True,
    seq_len_q=bind(torch.ones_like(key_counts)),
    seq_len_kv=bind(key_counts),
    paged_attention_k_table=pages_of,
    paged_attention_v_table=pages_of,
)
buffers[o.set_output(True)] = result
graph.build([treadle.heur_mode.A])

# The lengths and the table are read on the device, so every later step reuses this plan.
graph.execute(buffers, torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device))

for request, length in enumerate(lengths):
    keys, values = (pool[table[request].flatten()].transpose(0, 1).flatten(1, 2)[:, :length].float() for pool in (k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(q[request].float(), keys, values, enable_gqa=True)
    torch.testing.assert_close(result[request].float(), expected, atol=5e-3, rtol=1e-2)
print(graph.explain())
