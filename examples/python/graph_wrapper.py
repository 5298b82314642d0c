"""A matmul with a bias, called like a function on PyTorch tensors: on the GPU if there is one."""

import torch

import treadle

device = "cuda" if torch.cuda.is_available() else "cpu"
handle = treadle.create_handle(device)
a = torch.randn(16, 128, 512, dtype=torch.bfloat16, device=device)
b = torch.randn(16, 512, 128, dtype=torch.bfloat16, device=device)
d = torch.randn(1, 128, 128, dtype=torch.bfloat16, device=device)

with treadle.Graph(
    intermediate_data_type=treadle.data_type.FLOAT,
    compute_data_type=treadle.data_type.FLOAT,
    inputs=["mm::A", "mm::B", "bias::bias"],
    outputs=["bias::OUT_0"],
) as graph:
    product = graph.matmul(name="mm", A=a, B=b)
    graph.bias(name="bias", input=product, bias=d).set_output(True)

result = graph(a, b, d, handle=handle)

torch.testing.assert_close(result, (a.double() @ b.double() + d.double()).bfloat16(), atol=1e-3, rtol=1e-2)
print(graph.explain())
