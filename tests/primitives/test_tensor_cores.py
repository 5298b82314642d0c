"""wgmma and mma.sync, with the tiles, fragments and pipeline around them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from raw_device import DTYPES, TensorMap, small_integers

pytestmark = pytest.mark.devices("emulated", "cuda")


def tile_map(buffer, rows=None, swizzle=128):
    return TensorMap(buffer, [rows or buffer.shape[0], swizzle // buffer.dtype.itemsize], swizzle)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).T


def run_wgmma(gpu, a, b, types, swizzle=128, sources=("kShared", "kShared")):
    (n, k), sum_type = b.shape, "int32_t" if "int8_t" in types[0] else "float"
    stored = [x.T if "Transposed" in source else x for x, source in zip((a, b), sources, strict=True)]
    maps = [tile_map(gpu.upload(x), swizzle=swizzle) for x in stored]
    d = gpu.poisoned((64, n), DTYPES[sum_type])
    kernel = f"Wgmma<{', '.join(types)}, {sum_type}, {n}, {k}, {swizzle}, {', '.join(sources)}>"
    gpu.launch("products.cu", kernel, [*maps, d], threads=128, shared=a.nbytes + b.nbytes + 16)
    return d.numpy()


def check_wgmma(gpu, n, k, types=("BFloat16", "BFloat16"), **layout):
    a, b = small_integers((64, k), DTYPES[types[0]], 1), small_integers((n, k), DTYPES[types[1]], 2)
    assert_array_equal(run_wgmma(gpu, a, b, types, **layout), product(a, b))


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize("sources", [("kShared", "kShared"), ("kSharedTransposed", "kSharedTransposed")], ids=str)
def test_wgmma_reads_every_swizzle_in_both_majors(gpu, swizzle, sources):
    check_wgmma(gpu, 128, 128, swizzle=swizzle, sources=sources)


@pytest.mark.parametrize(
    "sources",
    [("kSharedTransposed", "kShared"), ("kRegisters", "kSharedTransposed"), ("kRegistersTransposed", "kShared")],
    ids=str,
)
def test_wgmma_mixes_operand_sources(gpu, sources):
    check_wgmma(gpu, 64, 64, ("Float16", "Float16"), sources=sources)


@pytest.mark.parametrize("n", [8, 24, 176, 256])
def test_wgmma_takes_any_width(gpu, n):
    check_wgmma(gpu, n, 64)


@pytest.mark.parametrize(
    ("types", "source"),
    [
        (("float", "float"), "kShared"),
        (("float", "float"), "kRegisters"),
        (("int8_t", "int8_t"), "kShared"),
        (("uint8_t", "uint8_t"), "kShared"),
        (("uint8_t", "int8_t"), "kShared"),
        (("int8_t", "uint8_t"), "kShared"),
        (("Float8E4M3", "Float8E4M3"), "kRegisters"),
        (("Float8E4M3", "Float8E5M2"), "kShared"),
        (("Float8E5M2", "Float8E4M3"), "kShared"),
    ],
    ids=str,
)
def test_wgmma_takes_every_type(gpu, types, source):
    check_wgmma(gpu, 48, 128, types, sources=(source, "kShared"))


def test_wgmma_truncates_to_tf32(gpu):
    a = np.random.default_rng(0).standard_normal((64, 128), np.float32)
    d = run_wgmma(gpu, a, np.eye(48, 128, dtype=np.float32), ("float", "float"))
    assert_array_equal(d.view(np.int32), a[:, :48].view(np.int32) & ~0x1FFF)


@pytest.mark.parametrize("through_shared", ["false", "true"])
def test_one_product_feeds_the_next(gpu, through_shared):
    q, k, v = (small_integers(shape, np.float16, sum(shape)) for shape in [(64, 64), (80, 64), (80, 128)])
    o = gpu.poisoned((64, 128), np.float32)
    maps = [tile_map(x) for x in (*map(gpu.upload, (q, k, v)), o)]
    gpu.launch("products.cu", f"ChainedWgmma<{through_shared}>", maps, threads=128, shared=96 << 10)
    assert_array_equal(o.numpy(), product(product(q, k), v.T))


@pytest.mark.parametrize(
    ("name", "columns", "swizzle", "transposed"),
    [
        ("BFloat16", 128, 128, False),
        ("Float16", 32, 64, False),
        ("Float16", 24, 16, False),
        ("Float8E4M3", 96, 32, False),
        ("BFloat16", 48, 128, True),
    ],
)
def test_fragments_are_stored_in_tma_layout(gpu, name, columns, swizzle, transposed):
    values = np.random.default_rng(0).standard_normal((64, 128), np.float32)
    expected = (values[:, -columns:].T if transposed else values[:, -columns:]).astype(DTYPES[name])
    stored = gpu.poisoned(expected.shape, expected.dtype)
    kernel = f"StoreFragment<{name}, {columns}, {int(transposed)}>"
    params = [tile_map(stored, swizzle=swizzle), gpu.upload(values)]
    gpu.launch("products.cu", kernel, params, threads=128, shared=expected.nbytes)
    assert_array_equal(stored.numpy(), expected)


@pytest.mark.parametrize("name", ["Float16", "BFloat16", "float", "int8_t"])
def test_mma_sync(gpu, name):
    sum_type, k = "int32_t" if name == "int8_t" else "float", 32 // np.dtype(DTYPES[name]).itemsize
    a, b = small_integers((16, k), DTYPES[name], 1), small_integers((8, k), DTYPES[name], 2)
    c = small_integers((16, 8), DTYPES[sum_type], 3)
    d = gpu.upload(c)
    gpu.launch("products.cu", f"Mma<{name}, {sum_type}>", [gpu.upload(a), gpu.upload(b), d], threads=32)
    assert_array_equal(d.numpy(), product(a, b) + c)


@pytest.mark.parametrize("cluster", [1, 2])
def test_pipelined_matmul_with_overhanging_tiles(gpu, cluster):
    m, n, k = 400, 328, 296
    a, b = small_integers((m, k), DTYPES["BFloat16"], 1), small_integers((n, k), DTYPES["BFloat16"], 2)
    c = gpu.poisoned((m, n), a.dtype)
    params = [tile_map(gpu.upload(a), 128), tile_map(gpu.upload(b), 256 // cluster), tile_map(c, 64), 4, 2, 5]
    launch = {"threads": 384, "blocks": 6, "cluster": cluster, "shared": 209 << 10, "early": True}
    gpu.launch("pipelined_matmul.cu", f"PipelinedMatmul<{cluster}>", params, **launch)
    assert_array_equal(c.numpy(), product(a, b).astype(a.dtype))
