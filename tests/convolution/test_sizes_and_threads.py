"""Many sizes, many threads, and empty batches."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from convolution_layers import PASSES, Layer, laid_out
from products import BF16, small_integers

import treadle
from harness import Device
from treadle import data_type

SAME = {"padding": [1, 1], "stride": [1, 1], "dilation": [1, 1]}


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("layer", [Layer((0, 3, 8, 8), 4, (3, 3)), Layer((0, 8, 8), 8, (3,), groups=8)], ids=str)
def test_an_empty_batch(device, slow, rng, layer, which):
    layer.check(device, slow, rng, which, "")


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.devices("emulated", "cuda")
def test_memory_and_kernels_level_off_over_twenty_thousand_widths(device, slow):
    def build(widths):
        for width in widths:
            g = treadle.pygraph("", data_type.BFLOAT16, data_type.FLOAT, data_type.FLOAT, handle=device.handle)
            x = g.tensor([1, 64, 8, width], [512 * width, 1, 64 * width, 64])
            g.conv_fprop(x, g.tensor([64, 64, 3, 3], [576, 1, 192, 64]), **SAME).set_output(True)
            g.build([treadle.heur_mode.OPENSOURCE])

    def build_on_passing_threads(widths):
        for share in np.array_split(widths, 20):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(build, share.tolist()).result()

    def kernels():
        return sum(treadle.cache_info()[count] for count in ("compiled", "read_from_disk"))

    widths, first = np.arange(1, 20001 if slow else 4001), kernels()
    build_on_passing_threads(widths[::5])
    before = resident_bytes()
    build_on_passing_threads(widths)
    assert resident_bytes() - before < 4 << 20
    assert kernels() - first <= 7


def test_threads_with_their_own_handles_agree_with_one(device, slow, rng):
    is_small = device.name != "cuda"
    x = laid_out(small_integers(rng, (1, 64, 8, 8) if is_small else (4, 64, 32, 32)), "nhwc")
    w = laid_out(small_integers(rng, (64, 64, 3, 3)), "nhwc")

    def run(times):
        own = Device(device.name, treadle.create_handle("cuda" if device.is_gpu else "cpu"))
        if device.name == "cuda":
            stream = pytest.importorskip("torch").cuda.Stream()
            treadle.set_stream(own.handle, stream.cuda_stream)
        results = []
        for _ in range(times):
            g = own.graph()
            results.append(g.run(g.output(g.conv_fprop(g.input(x), g.input(w), **SAME), BF16)).tobytes())
        return set(results)

    alone = run(1)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(run, [3 if is_small else 1000] * 8)) == [alone] * 8
