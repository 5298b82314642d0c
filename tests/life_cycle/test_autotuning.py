"""Autotuning: what it leaves in the buffers, and what it remembers."""

import shutil
import stat

import layer
import numpy as np
import pytest

import treadle

on_gpus = pytest.mark.devices("emulated", "cuda")
# Two plans whose kernels other tests compile anyway.
RIVALS = ["generic_matmul", "hopper_matmul_64x"]


def planned(device, rows=24, rivals=RIVALS):
    g = layer.declare(rows, handle=device.handle)
    g.select_engines(rivals if device.is_gpu else []).create_execution_plans(layer.A)
    return g


def tuned(device, **settings):
    g = planned(device, **settings)
    layer.check(g, device.handle, execute=g.autotune, workspace_bytes=g.get_autotune_workspace_size())
    return g


def records(folder):
    return sorted(folder.glob("treadle-tuning-*"))


def test_the_next_graph_and_the_next_process_start_with_the_winner(device, tuning_dir):
    assert not planned(device).is_tuned()
    g = tuned(device)
    layer.check(g, device.handle)
    assert g.is_tuned() and g.get_plan_name() == layer.plan_names(planned(device))[0]
    assert f"tuned: {g.get_plan_name()} won" in planned(device).explain()
    code = f"""g = layer.declare(handle=treadle.create_handle("{"cuda" if device.is_gpu else "cpu"}"))
g.select_engines({RIVALS if device.is_gpu else []}).build(layer.A)
print(g.is_tuned(), g.get_plan_name())"""
    assert layer.python(code)[0] == f"True {g.get_plan_name()}"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tuning_dir, *records(tuning_dir))] == [0o700, 0o600]


@on_gpus
def test_a_winner_counts_only_for_its_shape_filters_and_device(device, monkeypatch):
    tuned(device, rivals=RIVALS[:1])
    assert planned(device, rivals=RIVALS[:1]).is_tuned()
    assert not planned(device, 25, RIVALS[:1]).is_tuned() and not planned(device).is_tuned()
    monkeypatch.setenv("TREADLE_ARCH", "80")
    assert not planned(device, rivals=RIVALS[:1]).is_tuned()


def test_running_statistics_and_other_shared_buffers_are_left_as_they_were(device, rng):
    x, mean, variance = (rng.uniform(1, 2, shape).astype(np.float32) for shape in [(4, 8, 2, 2), *[(1, 8, 1, 1)] * 2])
    g = device.graph(io_data_type=np.float32)
    inputs = [g.tensor(array.shape) for array in (x, mean, variance, mean)]
    y, *statistics = g.batchnorm(inputs[0], inputs[3], inputs[3], *inputs[1:3], 1e-5, 0.5)
    for output in (y, *statistics):
        g.output(output, np.float32)
    g.build(layer.A)
    memories = [layer.upload(device.handle, array) for array in (x, mean, variance, mean, mean, mean)]
    tensors = [*inputs, *statistics[:2], y, *statistics[2:]]
    pack = {tensor: memory.address for tensor, memory in zip(tensors, memories + memories[:3], strict=True)}
    workspace = layer.upload(device.handle, np.zeros(g.get_autotune_workspace_size(), np.uint8))

    def are_unchanged():
        now = [np.empty_like(array) for array in (x, mean, variance)]
        for memory, array in zip(memories, now, strict=False):
            memory.read(array)
        return list(map(np.array_equal, now, (x, mean, variance)))

    g.autotune(pack, workspace.address)
    assert are_unchanged() == [True] * 3
    g.execute(pack, workspace.address)
    assert are_unchanged() == [False] * 3


@pytest.mark.devices("cpu")
def test_memory_behind_pointers_is_not_accumulated_into_by_trials(device):
    total = np.ones(8, np.float32)
    g = device.graph(io_data_type=np.float32)
    pointers = g.tensor([1], data_type=np.int64)
    old = g.stack_pointers(pointers).set_dim([1, 8]).set_stride([8, 1]).set_data_type(np.float32)
    g.unstack_pointers(g.add(old, old), pointers)
    g.build(layer.A)
    workspace = np.empty(g.get_autotune_workspace_size(), np.uint8)
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match="cannot be autotuned"):
        g.autotune({pointers: np.array([total.ctypes.data])}, workspace)
    g.execute({pointers: np.array([total.ctypes.data])}, workspace)
    assert np.all(total == 2)


def test_a_bad_call_is_refused_and_stores_nothing(device, tuning_dir):
    g = planned(device, rivals=RIVALS[:1])
    with pytest.raises(ValueError, match="tensor 'x' is null"):
        g.autotune(dict.fromkeys([layer.X, layer.W, layer.BIAS, layer.Y], 0), None)
    assert not g.is_tuned() and records(tuning_dir) == []


@pytest.mark.devices("cpu")
def test_a_damaged_or_shared_store_only_costs_the_tuning(device, tuning_dir):
    tuned(device)
    (record,) = records(tuning_dir)
    tuning_dir.chmod(0o777)
    assert not planned(device).is_tuned()
    tuning_dir.chmod(0o700)
    record.write_bytes(record.read_bytes()[:-1])
    assert not planned(device).is_tuned()
    tuned(device)
    assert planned(device).is_tuned()


@pytest.mark.devices("cpu")
def test_the_store_is_bounded_and_can_be_cleared(device, tuning_dir, tmp_path, monkeypatch):
    tuning_dir.mkdir(0o700, parents=True)
    for name in ("treadle-tuning-old", "notes"):
        (tuning_dir / name).write_bytes(bytes(1 << 20))
    tuned(device)
    assert len(records(tuning_dir)) == treadle.cache_info()["tunings"]["entries"] == 1 and planned(device).is_tuned()
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    treadle.clear_cache()
    assert [path.name for path in tuning_dir.iterdir()] == ["notes"]


@pytest.mark.devices("cpu")
def test_a_record_of_the_first_format_is_still_found_and_read(device, tuning_dir):
    shutil.copytree(layer.TESTS / "life_cycle" / "stored" / "tunings_v1", tuning_dir)
    tuning_dir.chmod(0o700)
    # In a later release, the line goes on to say that the versions differ.
    assert "tuned: cpu_matmul_tiles won" in planned(device).explain()


@pytest.mark.devices("cpu")
def test_the_wrapper_tunes_at_its_first_call_unless_that_was_done_before(device, tuning_dir, rng):
    a, b = rng.integers(-2, 3, (2, 1, 8, 8)).astype(np.float32)

    def made():
        with treadle.Graph(
            handle="auto", inputs=[a, b], outputs=["mm::C"], io_data_type=np.float32, autotune=True
        ) as g:
            g.matmul(a, b, name="mm").set_output(True)
        return g

    g = made()
    assert not g.is_tuned()
    assert np.array_equal(g(a, b), a @ b) and g.is_tuned()
    (record,) = records(tuning_dir)
    written = record.stat().st_ino
    assert np.array_equal(made()(a, b), a @ b) and record.stat().st_ino == written


@on_gpus
def test_a_plan_of_several_steps_is_filtered_by_its_whole_name(device):
    def two_products():
        g = treadle.pygraph("two", np.float16, np.float16, np.float32, handle=device.handle)
        a = g.tensor([1, 64, 64])
        g.matmul(g.matmul(a, a), a).set_output(True)
        g.create_execution_plans(layer.A)
        return g

    first, *others = layer.plan_names(two_products())
    assert first.endswith("_of_2") and layer.plan_names(two_products().deselect_engines([first])) == others
    generic = next(name for name in others if name.startswith("generic"))
    assert two_products().select_engines([generic]).get_plan_name().startswith("generic")
