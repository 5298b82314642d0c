"""The harness sees what it is there to see."""

import ml_dtypes
import numpy as np
import pytest

from harness import Buffer, Layout


def test_strides_offsets_and_shared_buffers(device, rng):
    x = rng.standard_normal((6, 10)).astype(np.float32)[::2, 1:8].T
    graph = device.graph()
    source = graph.input(x, offset=1)
    spread = graph.output(graph.neg(source), np.float32, stride=[2, 20], offset=3)
    in_place = graph.output(graph.add(source, source), like=x, offset=1, in_place_of=source)
    assert np.array_equal(graph.run(spread, in_place), [-x, 2 * x])


@pytest.mark.parametrize("byte", [-1, 4, 12], ids=["before", "gap", "after"])
@pytest.mark.devices("cpu", "cuda")  # The emulator checks bounds itself, and gets no guard bands.
def test_a_stray_write_is_caught(device, byte):
    layout = Layout([2], [2], np.float32)
    buffer = Buffer(device, layout)
    stray = buffer.image.copy()
    stray[layout.start + byte] = 0
    buffer.memory.write(stray)
    with pytest.raises(AssertionError, match=f"first at byte {byte}"):
        buffer.fetch("y", [layout])


@pytest.mark.parametrize(
    "values, is_bits, packed",
    [(np.array([1, -2, 3], ml_dtypes.int4), False, [0xE1, 0xF3]), (np.array([1, 0, 0, 1], bool), True, [0xF9])],
)
def test_narrow_types_are_packed_lowest_first(values, is_bits, packed):
    layout = Layout(values.shape, [1], values.dtype, is_bits=is_bits)
    image = layout.blank()
    layout.write(image, values)
    assert image[layout.start : layout.end].tolist() == packed and np.array_equal(layout.read(image), values)
