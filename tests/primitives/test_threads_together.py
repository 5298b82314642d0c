"""Warp exchanges, barriers, clusters and atomics."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from raw_device import small_integers

pytestmark = pytest.mark.devices("emulated", "cuda")


def test_warp_exchanges(gpu):
    x, lanes = small_integers(32, np.int32), np.arange(32)
    expected = [
        x[(5 * lanes + 3) % 32],
        x[lanes ^ 5].astype(np.int64) * 2**33 + 1,
        np.concatenate([x[:3], x[:-3]]),
        np.concatenate([x[7:], x[-7:]]),
        (x > 0) @ 2**lanes,
        2,
        0,
        (x[:, None] == x) @ 2**lanes,
        x.sum(),
        x.min(),
        x.view(np.uint32).max(),
        x.reshape(8, 4).sum(1).repeat(4),
        1,
    ]
    results = gpu.poisoned((len(expected), 32), np.int64)
    gpu.launch("threads.cu", "WarpExchanges", [gpu.upload(x), results], threads=32)
    assert_array_equal(results.numpy(), np.broadcast_arrays(*expected))


def test_named_barriers_order_warps(gpu):
    digits = gpu.poisoned(2, np.int32)
    gpu.launch("threads.cu", "NamedBarriers", [digits], threads=96, blocks=2, shared=16)
    assert_array_equal(digits.numpy(), 121212)


def test_blocks_of_a_cluster_write_to_each_other(gpu):
    gathered = gpu.poisoned((3, 8, 4), np.int32)
    gpu.launch("threads.cu", "ClusterGather", [gathered], threads=32, blocks=12, cluster=4, shared=64)
    assert_array_equal(gathered.numpy(), np.arange(12).reshape(3, 1, 4).repeat(8, 1))


def test_resident_blocks_can_wait_for_later_ones(gpu, monkeypatch):
    monkeypatch.setenv("TREADLE_EMULATED_SMS", "6")
    state = gpu.upload(np.zeros(2, np.int32))
    gpu.launch("threads.cu", "BlocksInReverse", [state], threads=32, blocks=6)
    assert_array_equal(state.numpy(), [6, 543210])


def test_atomics(gpu):
    x = 10 * small_integers(7 * 32, np.int32) + 1
    integers = gpu.upload(np.array([0, -99, 99, 0, -1], np.int32))
    floats = gpu.upload(np.array([0] * 7 + [-np.inf] * 2, np.float32))
    lock = gpu.upload(np.zeros(2, np.uint32))
    gpu.launch("threads.cu", "Atomics", [gpu.upload(x), integers, floats, lock], threads=32, blocks=7, shared=16)
    bitwise = [np.bitwise_or.reduce(x & 0x55), np.bitwise_and.reduce(x | 0x55)]
    assert_array_equal(integers.numpy(), [x.sum(), x.max(), x.min(), *bitwise])
    assert_array_equal(floats.numpy(), [*(x.sum() * np.arange(1, 8)), x.max(), x.max() - 1000])
    assert_array_equal(lock.numpy(), [0, 7])
