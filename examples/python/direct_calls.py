"""Products and sums of NumPy arrays in one call each, on the GPU if there is one."""

import numpy as np

import treadle

rng = np.random.default_rng(0)
a, b = rng.standard_normal((200, 300), np.float32), rng.standard_normal((300, 100), np.float32)
exact = a.astype(float) @ b

for algorithm in treadle.algorithms("sgemm"):
    error = np.abs(treadle.sgemm(a, b, algorithm=algorithm) - exact).max()
    print(f"{algorithm}: the largest error is {error:.1e}")
    assert error < 1e-3

np.testing.assert_allclose(treadle.gemv(a, b[:, 0], alpha=2), 2 * exact[:, 0], atol=1e-3)
np.testing.assert_allclose(treadle.reduce_sum(a), a.sum(dtype=float), atol=1e-2)
