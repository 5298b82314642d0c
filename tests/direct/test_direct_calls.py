"""sgemm and its kin from Python, on every algorithm that the device has."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from products import normal, product, relative_error, small_integers

import treadle

GEMMS = {"sgemm": np.float32, "tf32_gemm": np.float32, "hgemm": np.float16}


@pytest.fixture
def on(device):
    return {"device": treadle.get_device(device.handle)}


@pytest.mark.parametrize("call", GEMMS)
def test_alpha_and_beta_on_every_algorithm(on, rng, call):
    a, b, old = (small_integers(rng, shape, GEMMS[call]) for shape in [(70, 40), (40, 136), (70, 136)])
    for algorithm in treadle.algorithms(call, **on):
        c = old.astype(np.float32)
        assert getattr(treadle, call)(a, b, c, alpha=0.5, beta=-2, algorithm=algorithm, **on) is c
        np.testing.assert_array_equal(c, 0.5 * product(a, b) - 2 * old, algorithm)


def test_what_is_multiplied_by_zero_is_not_read(on, rng):
    a, b = small_integers(rng, (70, 40), np.float32), small_integers(rng, (40, 136), np.float32)
    c = np.full((70, 136), np.nan, np.float32)
    np.testing.assert_array_equal(treadle.sgemm(a, b, c, **on), product(a, b))
    np.testing.assert_array_equal(treadle.sgemm(a * np.nan, b, c, alpha=0, beta=2, **on), 2 * product(a, b))


@pytest.mark.parametrize("m, n, k", [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
def test_empty_matrices(on, m, n, k):
    c = treadle.sgemm(np.ones((m, k), np.float32), np.ones((k, n), np.float32), **on)
    np.testing.assert_array_equal(c, np.zeros((m, n)), strict=False)


@pytest.mark.devices("emulated", "cuda")
def test_only_tf32_gemm_rounds(on, rng, monkeypatch):
    monkeypatch.setenv("TREADLE_ALLOW_TF32", "1")
    a, b = normal(rng, (70, 200), np.float32), normal(rng, (200, 136), np.float32)
    assert relative_error(treadle.sgemm(a, b, **on), product(a, b)) < 1e-6
    for algorithm in ("tf32_mma", "production"):  # Truncating would be twice as bad.
        assert 1e-4 < relative_error(treadle.tf32_gemm(a, b, algorithm=algorithm, **on), product(a, b)) < 4e-4


@pytest.mark.parametrize("m, n", [(37, 300), (1, 1), (5, 0)])
def test_gemv(on, rng, m, n):
    a, x, old = (small_integers(rng, shape, np.float32) for shape in [(m, n), (n,), (m,)])
    np.testing.assert_array_equal(treadle.gemv(a, x, **on), product(a, x))
    np.testing.assert_array_equal(treadle.gemv(a, x, old.copy(), alpha=2, beta=3, **on), 2 * product(a, x) + 3 * old)


@pytest.mark.parametrize("shape", [(3, 1000), (1,), (), (0,)])
def test_reduce_sum_on_every_algorithm(on, rng, shape):
    x = np.asarray(small_integers(rng, shape, np.float32))
    for algorithm in treadle.algorithms("reduce_sum", **on):
        assert treadle.reduce_sum(x, algorithm=algorithm, **on) == x.sum(), algorithm


def test_arrays_of_any_strides(on, rng):
    a, b = small_integers(rng, (40, 70), np.float32).T, small_integers(rng, (40, 272), np.float32)[:, ::-2]
    whole = np.zeros((70, 140), np.float32)
    treadle.sgemm(a, b, whole[:, 2:138], **on)
    np.testing.assert_array_equal(whole, np.pad(product(a, b), [(0, 0), (2, 2)]))


@pytest.mark.devices("cpu", "cuda")
def test_tensors_are_used_in_place_with_their_leading_dimensions(on):
    torch = pytest.importorskip("torch")
    a, b = (torch.randint(-2, 3, (50, 60), dtype=torch.float32, **on) for _ in range(2))
    whole = torch.ones(40, 64, **on)
    expected = whole.clone()
    expected[:30, 1:41] += a[3:33, 1:21] @ b[:40, :20].T
    treadle.sgemm(a[3:33, 1:21], b[:40, :20].T, whole[:30, 1:41], beta=1)
    assert torch.equal(whole, expected)
    treadle.gemv(a[:40], b[0], whole[:, 5])
    assert torch.equal(whole[:, 5], a[:40] @ b[0])
    assert treadle.reduce_sum(a[:, ::2]) == a[:, ::2].sum()
    with pytest.raises(ValueError, match="no gradient"):
        treadle.reduce_sum(a.requires_grad_())


@pytest.mark.devices("cpu", "cuda")
def test_a_result_may_lie_between_the_rows_of_an_input_but_not_on_them(on, rng):
    torch = pytest.importorskip("torch")
    outcomes = set()
    for _ in range(200):
        memory, marks = torch.ones(64, **on), torch.zeros(64, dtype=torch.int32)
        m, n, k = rng.integers(1, 4, 3).tolist()
        places = [((m, width), (int(rng.integers(6, 9)), 1), int(rng.integers(16))) for width in (k, n)]
        for place in places:
            marks.as_strided(*place).add_(1)
        a, c = (memory.as_strided(*place) for place in places)
        outcomes.add(overlaps := bool(marks.max() > 1))
        if overlaps:
            with pytest.raises(ValueError, match="cannot overwrite an input"):
                treadle.sgemm(a, torch.ones(k, n, **on), c)
        else:
            assert (treadle.sgemm(a, torch.ones(k, n, **on), c) == k).all()
    assert outcomes == {False, True}


@pytest.mark.devices("cpu", "cuda")
def test_lazy_negation_and_saved_tensors_are_respected(on):
    torch = pytest.importorskip("torch")
    a, c, weight = (torch.ones(2, 2, **on) for _ in range(3))
    loss = (weight.requires_grad_() * c).sum()
    assert (treadle.sgemm(a._neg_view(), a, c) == -2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_threads_and_more_sizes_than_are_remembered(on):
    def total(n):
        return treadle.reduce_sum(np.ones(n, np.float32), **on)

    sizes = range(4100, 4100 + 4 * 300, 4)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(total, sizes)) == list(sizes)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"algorithm": "nave"}, ValueError, "sgemm has no algorithm 'nave' on .*; it has .*production, fastest"),
        ({"algorithm": "tf32_mma"}, ValueError, "no algorithm 'tf32_mma'"),
        ({"b": np.ones((4, 5), np.float32)}, ValueError, r"b has the shape \[4, 5\], but must have \[3, any\]"),
        ({"c": np.ones((2, 4), np.float32)}, ValueError, r"c has the shape \[2, 4\], but must have \[2, 5\]"),
        ({"a": np.ones((2, 3))}, TypeError, "a must be a ndarray of float32, but is a ndarray of float64"),
        ({"a": [[1, 2, 3]]}, TypeError, "but is a list"),
        ({"beta": 1}, ValueError, "beta is 1, but there is no c"),
    ],
)
def test_a_bad_argument_is_named(on, change, error, message):
    with pytest.raises(error, match=message):
        treadle.sgemm(**{"a": np.ones((2, 3), np.float32), "b": np.ones((3, 5), np.float32)} | on | change)


@pytest.mark.devices("emulated", "cuda")
def test_the_devices_are_listed(device):
    first, reported = treadle.query_devices()[0], treadle.environment()["devices"][0]
    assert (first.device, first.name, first.sm_count) == (0, reported["name"], reported["sm_count"])
    assert first.memory_bytes > first.l2_bytes > first.shared_bytes_per_block and first.name in repr(first)
