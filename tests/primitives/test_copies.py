"""TMA, bulk copies, cp.async, ldmatrix and stmatrix, and plain loads and stores."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from raw_device import DTYPES, DeviceError, TensorMap, small_integers

pytestmark = pytest.mark.devices("emulated", "cuda")

LOAD, STORE, ADD = range(3)


def numbered(shape, dtype=np.uint16):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def move_box(gpu, direction, tensor_map, at, image, offset=0):
    buffer = gpu.upload(image)
    params = [tensor_map, buffer, image.nbytes, offset, direction, *reversed(at)]
    gpu.launch("copies.cu", f"TmaBox<{len(at)}>", params, threads=32, shared=2048 + image.nbytes)
    return buffer.numpy()


def window(at, box):
    return tuple(slice(start, start + size) for start, size in zip(at, box, strict=True))


@pytest.mark.parametrize("offset", [0, 384])
@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
def test_tma_swizzles_by_shared_address(gpu, swizzle, offset):
    box = (24, swizzle // 2)
    tensor = numbered(box)
    image = move_box(gpu, LOAD, TensorMap(gpu.upload(tensor), box, swizzle), (0, 0), np.zeros_like(tensor), offset)
    chunks = np.arange(tensor.size // 8)
    lines = chunks // 8 + offset // 128
    assert_array_equal(image.reshape(-1, 8)[chunks ^ (lines % (swizzle // 16))], tensor.reshape(-1, 8))


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_tma_loads_fill_both_sides_with_zeros(gpu, rank):
    shape, box, at = (3, 2, 4, 5, 19)[-rank:], (2, 3, 2, 7, 32)[-rank:], (2, -1, 1, -1, -8)[-rank:]
    tensor = numbered((*shape[:-1], 24))
    image = move_box(gpu, LOAD, TensorMap(gpu.upload(tensor), box, shape=shape), at, numbered(box))
    assert_array_equal(image, np.pad(tensor[..., :19], 8)[window(np.add(at, 8), box)])


def test_tma_loads_can_fill_with_nan(gpu):
    tensor = numbered((3, 8), np.float16)
    tensor_map = TensorMap(gpu.upload(tensor), (4, 16), fill_with_nan=True)
    image = move_box(gpu, LOAD, tensor_map, (0, 0), np.zeros((4, 16), np.float16))
    assert_array_equal(image, np.pad(tensor, [(0, 1), (0, 8)], constant_values=np.nan))


def test_tma_loads_can_round_to_tf32(gpu):
    bits = np.array([0x3F800FFF, 0x3F801000, 0x3F801001, 0xBF803000, 0x3001, 0x7F800000, 0x7F7FF001, 0], np.uint32)
    tensor_map = TensorMap(gpu.upload(bits), (8,), element="tf32")
    expected = [0x3F800000, 0x3F800000, 0x3F802000, 0xBF804000, 0x4000, 0x7F800000, 0x7F800000, 0]
    assert move_box(gpu, LOAD, tensor_map, (0,), np.zeros_like(bits)).tolist() == expected


def test_tma_loads_can_skip_rows(gpu):
    tensor = numbered((20, 8))
    image = move_box(gpu, LOAD, TensorMap(gpu.upload(tensor), (10, 8), steps=(3, 1)), (2, 0), numbered((4, 8)))
    assert_array_equal(image, tensor[2:12:3])


def test_tma_loads_that_skip_fill_both_sides_with_zeros(gpu):
    tensor = numbered((5, 6, 8))
    tensor_map = TensorMap(gpu.upload(tensor), (8, 12, 8), steps=(2, 3, 1))
    image = move_box(gpu, LOAD, tensor_map, (-1, -2, 0), numbered((4, 4, 8)))
    assert_array_equal(image, np.pad(tensor, [(1, 2), (2, 4), (0, 0)])[::2, ::3])


@pytest.mark.parametrize("columns", [24, 19])
@pytest.mark.parametrize("rank", [1, 2, 5])
def test_tma_stores_clip_rows_at_a_multiple_of_16_bytes(gpu, rank, columns):
    shape, box, at = (3, 2, 4, 5, columns)[-rank:], (2, 3, 2, 7, 32)[-rank:], (2, 0, 1, 1, 8)[-rank:]
    expected = np.zeros((*shape[:-1], 48), np.uint16)
    tensor, image = gpu.upload(expected), numbered(box)
    move_box(gpu, STORE, TensorMap(tensor, box, shape=shape), at, image)
    written = expected[..., :24][window(at, box)]
    written[...] = image[window([0] * rank, written.shape)]
    assert_array_equal(tensor.numpy(), expected)


@pytest.mark.parametrize("name", ["float", "Float16", "BFloat16", "int32_t"])
def test_tma_adds(gpu, name):
    before, image = (100 * np.random.default_rng(0).standard_normal((2, 5, 16))).astype(DTYPES[name])
    tensor = gpu.upload(before)
    move_box(gpu, ADD, TensorMap(tensor, image.shape), (0, 0), image)
    assert_array_equal(tensor.numpy(), before + image)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 12), {"box": (8, 8)}),
        ((8, 64), {"box": (8, 4)}),
        ((300, 8), {"box": (257, 8)}),
        ((8, 64), {"box": (8, 64), "swizzle": 64}),
        ((8, 8), {"box": (8, 8), "shape": (0, 8)}),
        ((8, 8), {"box": (8, 8), "steps": (9, 1)}),
        ((8, 8), {"box": (8, 8), "fill_with_nan": True}),
    ],
    ids=str,
)
def test_a_bad_tensor_map_is_refused(gpu, shape, options):
    with pytest.raises(DeviceError, match="cuTensorMapEncodeTiled"):
        TensorMap(gpu.poisoned(shape, np.uint16), **options)


def test_bulk_copies_between_global_shared_and_cluster(gpu):
    rows = small_integers((2, 100), np.float32)
    swapped, total = gpu.poisoned((2, 100), np.float32), gpu.upload(np.ones(100, np.float32))
    params = [gpu.upload(rows), swapped, total]
    gpu.launch("copies.cu", "BulkCopies", params, threads=32, blocks=2, cluster=2, shared=1024)
    assert_array_equal(swapped.numpy(), rows[::-1])
    assert_array_equal(total.numpy(), rows.sum(0) + 1)


@pytest.mark.parametrize(("size", "through_mbarrier"), [(4, 0), (8, 1), (16, 0), (16, 1)])
def test_cp_async_fills_the_rest_with_zeros(gpu, size, through_mbarrier):
    source = numbered((32, size), np.uint8)
    copied = gpu.poisoned(source.shape, np.uint8)
    params = [gpu.upload(source), copied]
    gpu.launch("copies.cu", f"CopyAsync<{size}, {through_mbarrier}>", params, threads=32, shared=1024)
    assert_array_equal(copied.numpy(), source * (np.arange(size) < np.arange(32)[:, None] % (size + 1)))


def test_cp_async_may_ignore_its_source(gpu):
    source = numbered((32, 16), np.uint8)
    copied = gpu.poisoned(source.shape, np.uint8)
    gpu.launch("copies.cu", "CopyOrZeros", [gpu.upload(source), copied], threads=32, shared=1024)
    assert_array_equal(copied.numpy(), source * (np.arange(32)[:, None] % 3 != 0))


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_and_stmatrix(gpu, count, transposed):
    matrices = numbered((count, 8, 8))
    registers, stored = gpu.poisoned(matrices.shape, np.uint16), gpu.poisoned(matrices.shape, np.uint16)
    params = [gpu.upload(matrices), registers, stored]
    gpu.launch("copies.cu", f"Matrices<{count}, {transposed}>", params, threads=32, shared=512)
    assert_array_equal(registers.numpy(), matrices.swapaxes(1, 2) if transposed else matrices)
    assert_array_equal(stored.numpy(), matrices.swapaxes(1, 2))


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_plain_loads_and_stores_of_every_size(gpu, size):
    source = np.random.default_rng(0).integers(0, 256, (6, 64, size), np.uint8)
    copied = gpu.poisoned(source.shape, np.uint8)
    params = [gpu.upload(source), copied]
    gpu.launch("copies.cu", f"PlainCopies<{size}>", params, threads=32, blocks=2, cluster=2, shared=1024)
    assert_array_equal(copied.numpy(), source)
