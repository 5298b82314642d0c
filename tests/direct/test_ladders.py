"""Every rung, on sizes around its tiles, with guard bands and with NaN in every gap."""

import numpy as np
import pytest
from products import assert_equal, on_gpu, product, small_integers

import treadle

pytestmark = on_gpu
GEMM_RUNGS = {
    np.float32: ["naive", "shared_tiles", "register_blocks", "double_buffering", "tf32_mma"],
    np.float16: ["fp16_mma", "tma_wgmma"],
}
SUM_RUNGS = 8


def with_gaps(rng, rows, columns, gap, dtype):
    return small_integers(rng, (1, rows, columns + gap), dtype)[:, :, :columns]


def gemm_graph(device, rng, m, n, k, dtype, gap=0, offset=0):
    a, b = with_gaps(rng, m, k, gap, dtype), with_gaps(rng, k, n, gap, dtype)
    g = device.graph()
    c = g.matmul(g.input(a, offset=offset), g.input(b, offset=offset))
    return g, g.output(c, like=with_gaps(rng, m, n, gap, np.float32), offset=offset), product(a, b)


@pytest.mark.parametrize("dtype", GEMM_RUNGS)
@pytest.mark.parametrize(
    "m, n, k, gap, offset",
    [
        (1, 1, 1, 0, 0),
        (128, 256, 64, 0, 0),
        (131, 261, 37, 3, 0),
        (9, 35, 333, 0, 1),
        (33, 1, 20, 0, 0),
        (5, 7, 0, 0, 0),
        pytest.param(1000, 520, 1100, 4, 0, marks=pytest.mark.slow),
    ],
)
def test_every_gemm_rung(device, rng, m, n, k, gap, offset, dtype):
    if m >= 1000 and device.name == "emulated":
        pytest.skip("too large to emulate")
    g, c, expected = gemm_graph(device, rng, m, n, k, dtype, gap, offset)
    g.select_engines(["ladder"])
    ran = []
    for notes in ([], [treadle.numerical_note.DOWN_CONVERT_INPUTS]):
        g.select_numeric_notes(notes)
        for name, result in g.run_every_plan(c):
            assert_equal(result, expected, name)
            ran.append(name.removeprefix("ladder_"))
    assert set(ran) == set(GEMM_RUNGS[dtype])


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("count", [2, 255, 513, 4099, 70001, pytest.param(500_003, marks=pytest.mark.slow)])
def test_every_sum_rung(device, rng, count, offset):
    x = small_integers(rng, (1, 1, count), np.float32) + 1
    g = device.graph()
    total = g.reduction(g.input(x, offset=offset), mode=treadle.reduction_mode.ADD)
    g.output(total, np.float32, dim=[1, 1, 1])
    results = dict(g.select_engines(["ladder"]).run_every_plan(total))
    assert len(results) == SUM_RUNGS
    for name, result in results.items():
        assert result.item() == x.sum(dtype=np.float64), name


def test_no_rung_is_ranked_unless_it_is_named(device, rng):
    g, _, _ = gemm_graph(device, rng, 64, 64, 64, np.float32)
    g.create_execution_plans()
    names = [g.get_plan_name_at_index(index) for index in range(g.get_execution_plan_count())]
    assert names and not [name for name in names if "ladder" in name]


def test_only_hopper_has_the_last_rung(device, monkeypatch):
    on = treadle.get_device(device.handle)
    assert treadle.algorithms("hgemm", on) == ["fp16_mma", "tma_wgmma", "production", "fastest"]
    monkeypatch.setenv("TREADLE_ARCH", "80")
    assert treadle.algorithms("hgemm", on) == ["fp16_mma", "production", "fastest"]
