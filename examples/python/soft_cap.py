"""Causal attention with soft-capped scores, forward and backward. The cap's gradient is derived."""

import torch

import treadle

CAP = 5.0
device = "cuda" if torch.cuda.is_available() else "cpu"
handle = treadle.create_handle(device)
shape = (2, 4, 300, 64)
q, k, v, d_o = torch.randn(4, *shape, dtype=torch.bfloat16, device=device)


def soft_cap(graph: treadle.pygraph, score: treadle.tensor) -> treadle.tensor:
    cap = graph.tensor_scalar(CAP)
    return graph.mul(graph.tanh(graph.div(score, cap)), cap)


def run(op: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], **options: bool) -> None:
    graph = treadle.pygraph(op, torch.bfloat16, torch.float32, torch.float32, handle)
    tensors = [graph.tensor(buffer.shape, buffer.stride(), buffer.dtype) for buffer in inputs]
    results = getattr(graph, op)(*tensors, attn_scale=0.125, use_causal_mask=True, score_mod=soft_cap, **options)
    tensors += [result.set_output(True) for result in results]
    graph.build([treadle.heur_mode.A])
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)
    graph.execute(dict(zip(tensors, inputs + outputs, strict=True)), workspace)


o, stats = torch.empty_like(q), torch.empty(*shape[:3], 1, device=device)
gradients = [torch.empty_like(tensor) for tensor in (q, k, v)]
run("sdpa", [q, k, v], [o, stats], generate_stats=True)
run("sdpa_backward", [q, k, v, o, d_o, stats], gradients, use_deterministic_algorithm=True)

leaves = [tensor.float().requires_grad_() for tensor in (q, k, v)]
scores = CAP * torch.tanh(leaves[0] @ leaves[1].mT * 0.125 / CAP)
expected = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(3) @ leaves[2]
for result, exact in zip([o, *gradients], [expected, *torch.autograd.grad(expected, leaves, d_o.float())], strict=True):
    torch.testing.assert_close(result.float(), exact, atol=2e-2, rtol=2e-2)
print("O, dQ, dK and dV match PyTorch")
