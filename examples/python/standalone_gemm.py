"""The original's fused GEMM and SwiGLU, which it has only for Blackwell."""

import torch

from treadle import gemm_swiglu_wrapper_sm100

device = "cuda" if torch.cuda.is_available() else "cpu"
x, w = torch.randn(200, 64, device=device).bfloat16(), torch.randn(128, 64, device=device).bfloat16()

# The batch axis comes last.
product, gated, _, _ = gemm_swiglu_wrapper_sm100(x[..., None], w[..., None], alpha=0.125, c_dtype=torch.float32)

value, gate = (x.float() @ w.float().T / 8).view(200, 2, 2, 32).unbind(2)
torch.testing.assert_close(gated[..., 0], (value * torch.nn.functional.silu(gate)).flatten(1), atol=1e-4, rtol=1e-4)
print("product", tuple(product.shape), "gated", tuple(gated.shape))
