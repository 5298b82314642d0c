"""The emulated device turns mistakes that hardware would forgive, or hang on, into reports or wrong results."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from raw_device import DTYPES, DeviceError, TensorMap, small_integers

pytestmark = pytest.mark.devices("emulated")

SOURCE = (Path(__file__).parent / "kernels" / "mistakes.cu").read_text()
A, B = (small_integers((64, 128), DTYPES["BFloat16"], seed) for seed in (1, 2))
PRODUCT = A.astype(np.float32) @ B.astype(np.float32).T
VALUES = np.arange(64, dtype=np.float32)


def mistake_number(kernel, mistake):
    enumerators = re.search(rf"struct {kernel} .*?enum Mistake {{(.*?)}}", SOURCE, re.DOTALL)[1]
    return re.findall(r"\w+", enumerators).index(mistake)


def run_matmul(gpu, mistake="kNone", swizzle_of_a=128):
    d = gpu.poisoned((64, 64), np.float32)
    a, b = TensorMap(gpu.upload(A), (64, 64), swizzle_of_a), TensorMap(gpu.upload(B), (64, 64), 128)
    params = [a, b, TensorMap(d, (64, 32), 128), mistake_number("FlawedMatmul", mistake)]
    gpu.launch("mistakes.cu", "FlawedMatmul", params, threads=256, shared=33 << 10)
    return d.numpy()


def run_reversal(gpu, mistake="kNone", **launch):
    reversed_values = gpu.poisoned(64, np.float32)
    params = [gpu.upload(VALUES), reversed_values, mistake_number("FlawedReversal", mistake)]
    gpu.launch("mistakes.cu", "FlawedReversal", params, **{"threads": 64, "shared": 256, "early": True, **launch})
    return reversed_values.numpy()


def test_a_wrong_swizzle_gives_a_wrong_result(gpu):
    assert_array_equal(run_matmul(gpu), PRODUCT)
    assert (run_matmul(gpu, swizzle_of_a=16) != PRODUCT).mean() > 0.5


def test_an_accumulator_is_nan_until_its_wait(gpu):
    assert np.isnan(run_matmul(gpu, "kNoWaitForProduct")).all()


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("kNoWaitForLoad", "a wgmma .* races with an asynchronous copy"),
        ("kEarlyRelease", "a wgmma .* races with an asynchronous copy"),
        ("kTooFewBytes", "a wgmma .* races with an asynchronous copy"),
        ("kWriteAccumulator", "an accumulator was written.* while its wgmma was in flight"),
        ("kNoProxyFence", r"a TMA store reads .* thread \d+ of block 0 wrote with no fence_proxy_async"),
        ("kNoBarrierBeforeStore", "was written by .* while a TMA store that reads it was in flight"),
        ("kBarrierTooSmall", "was written by .* while a TMA store that reads it was in flight"),
        ("kRewriteDuringStore", "was written by .* while a TMA store that reads it was in flight"),
        ("kNoWaitForStore", "exits while a TMA store of thread 128"),
        ("kTooManyArrivals", "(?s)deadlock.*threads 128-255 wait for phase 0 .* lacks 1 of 2 arrivals and 0 bytes"),
        ("kTooManyBytes", "(?s)deadlock.*threads 128-255 wait for phase 0 .* lacks 0 of 1 arrivals and 8192 bytes"),
        ("kBarrierTooLarge", "(?s)deadlock.*threads 128-255 wait for barrier 1, where 128 of 160 threads"),
        ("kNoBarrierInit", "the mbarrier .* is not initialised"),
        ("kCopiedMap", "the tensor map is a copy"),
    ],
)
def test_a_mistake_in_a_pipeline_is_reported_and_the_device_lives(gpu, mistake, report):
    with pytest.raises(DeviceError, match=report):
        run_matmul(gpu, mistake)
    assert_array_equal(run_matmul(gpu), PRODUCT)


def test_a_report_names_the_line_of_the_kernel(gpu):
    line = SOURCE[: SOURCE.index("pipe.wait()")].count("\n") + 1
    with pytest.raises(DeviceError, match=rf"mistakes\.cu:{line}\b"):
        run_matmul(gpu, "kTooManyBytes")


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("kReadPastGlobal", "thread 63 of block 0: a read of 4 bytes at offset 256 is outside the allocation of 256"),
        ("kWriteBeforeGlobal", "thread 0 of block 0: a write of 4 bytes at offset -4 is outside the allocation"),
        ("kMisaligned", "a read at offset 4 .* is not aligned to 8 bytes"),
        ("kPastShared", "at shared offset 256 is outside the block's 256 bytes"),
        ("kDivergentShuffle", "the warp has diverged"),
        ("kDivisionByZero", "division by zero"),
        ("kNoWaitForPriorGrid", "call wait_for_prior_grid first"),
    ],
)
def test_a_bad_access_is_reported_and_the_device_lives(gpu, mistake, report):
    with pytest.raises(DeviceError, match=report):
        run_reversal(gpu, mistake)
    assert_array_equal(run_reversal(gpu), VALUES[::-1])


@pytest.mark.parametrize("mistake", ["kNoWaitForCopy", "kNoBarrier", "kUnwrittenShared"])
def test_shared_memory_that_is_not_yet_written_reads_as_nan(gpu, mistake):
    assert np.isnan(run_reversal(gpu, mistake)).any()


@pytest.mark.parametrize(
    ("launch", "report"),
    [
        ({"shared": 49 << 10, "opt_in": False}, "has opted in to only 49152"),
        ({"shared": 228 << 10}, "at most 232448 bytes"),
        ({"threads": 96}, "its bound is 64"),
        ({"blocks": 3, "cluster": 2}, "do not make whole clusters"),
        ({"blocks": 16, "cluster": 16}, "at most 8 blocks"),
    ],
)
def test_a_bad_launch_is_refused(gpu, launch, report):
    with pytest.raises(DeviceError, match=report):
        run_reversal(gpu, **launch)


def test_waiting_for_a_block_that_cannot_start_is_a_deadlock(gpu, monkeypatch):
    monkeypatch.setenv("TREADLE_EMULATED_SMS", "5")
    state = gpu.upload(np.zeros(2, np.int32))
    with pytest.raises(DeviceError, match=r"deadlock in test; 1 more blocks cannot start"):
        gpu.launch("threads.cu", "BlocksInReverse", [state], threads=32, blocks=6)


def test_reading_a_block_that_has_exited_is_reported(gpu):
    with pytest.raises(DeviceError, match="block 0, which has exited"):
        gpu.launch("mistakes.cu", "EarlyExit", [], threads=32, blocks=2, cluster=2, shared=16)


def test_asking_for_more_registers_than_the_block_has_is_a_deadlock(gpu):
    with pytest.raises(DeviceError, match="wait for 72 more registers"):
        gpu.launch("mistakes.cu", "TooManyRegisters", [], threads=384)
