"""The plan list, its filters and notes, other shapes, and several threads."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import layer
import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import treadle
from treadle import behavior_note, numerical_note

on_gpus = pytest.mark.devices("emulated", "cuda")
without_a_device = pytest.mark.devices("cpu")


def planned(*args, **settings):
    """For an H100, which need not be there."""
    g = layer.declare(*args, sm_version=90, **settings)
    g.validate()
    g.create_execution_plans(layer.A)
    return g


def notes_of(g):
    return [g.get_numeric_notes_for_plan_at_index(index) for index in range(g.get_execution_plan_count())]


def workspaces_of(g):
    return [g.get_workspace_size_plan_at_index(index) for index in range(g.get_execution_plan_count())]


def test_engines_and_knobs_reach_every_plan():
    listed, made = planned(512, 4096), layer.declare(512, 4096, sm_version=90)
    made.build()
    for engine in range(made.get_engine_count()):
        (knob,) = made.get_knobs_for_engine(engine)
        for value in range(knob.min_value, knob.max_value + 1, knob.stride):
            made.create_execution_plan(engine, {knob.type: value})
    assert sorted(layer.plan_names(made)) == sorted(layer.plan_names(listed))
    with pytest.raises(Exception, match="there is no configuration 0 of engine 99"):
        made.create_execution_plan(99, {})
    with pytest.raises(Exception, match="there is no plan 99"):
        made.build_plan_at_index(99)


def test_a_note_is_selected_or_deselected():
    every = dict(zip(layer.plan_names(planned()), notes_of(planned()), strict=True))
    on_tensor_cores = [name for name, notes in every.items() if numerical_note.TENSOR_CORE in notes]
    assert on_tensor_cores == [name for name in every if "generic" not in name]
    assert layer.plan_names(planned().select_numeric_notes([numerical_note.TENSOR_CORE])) == on_tensor_cores
    rest = layer.plan_names(planned().deselect_numeric_notes([numerical_note.TENSOR_CORE]))
    assert rest and rest == [name for name in every if name not in on_tensor_cores]


def test_an_engine_is_selected_by_name():
    generic = [name for name in layer.plan_names(planned()) if "generic" in name]
    assert generic and layer.plan_names(planned().select_engines(["absent", "generic"])) == generic
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match="no engine whose name contains 'absent'"):
        planned().select_engines(["absent"]).check_support()


@on_gpus
def test_a_gpu_stands_in_for_an_earlier_one(device, monkeypatch):
    monkeypatch.setenv("TREADLE_ARCH", "80")
    g = layer.built(handle=device.handle)
    assert "as sm_80" in g.explain() and "hopper" not in g.explain()
    layer.check(g, device.handle)
    monkeypatch.setenv("TREADLE_ARCH", "70")
    with pytest.raises(Exception, match="TREADLE_ARCH is 70"):
        layer.built(handle=device.handle)


def test_the_workspace_limit_holds():
    largest = max(workspaces_of(planned(16, 65536)))
    assert largest > 0
    for limit in (largest - 1, 0):
        assert max(workspaces_of(planned(16, 65536).deselect_workspace_greater_than(limit))) <= limit


@on_gpus
def test_the_shared_memory_limit_holds(device):
    g = layer.declare(handle=device.handle)
    g.deselect_shared_mem_greater_than(48 << 10).build(layer.A)
    assert max(map(int, re.findall(r"(\d+) bytes of shared memory\n", g.explain()))) <= 48 << 10


@pytest.mark.parametrize(
    ("narrow", "reason"),
    [
        (lambda g: g.deselect_engines(["matmul"]), "names containing 'matmul' were deselected"),
        (lambda g: g.select_numeric_notes([numerical_note.WINOGRAD]), "lacks the selected note WINOGRAD"),
        (
            lambda g: g.deselect_behavior_notes([behavior_note.RUNTIME_COMPILATION]),
            "RUNTIME_COMPILATION was deselected",
        ),
    ],
)
def test_a_filter_that_leaves_nothing_is_named(narrow, reason):
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match=reason):
        narrow(planned()).check_support()


def test_a_filter_after_a_build_applies_to_the_next_build(device):
    g = layer.built(handle=device.handle)
    first = g.get_plan_name()
    g.deselect_engines(["hopper"])
    layer.check(g, device.handle)
    assert g.get_plan_name() == first
    g.build_plans()
    layer.check(g, device.handle)
    assert "hopper" not in g.get_plan_name()


@on_gpus
@pytest.mark.parametrize("allowed_by", [None, "note", "environment"])
def test_fp32_is_rounded_only_when_allowed_and_noted(device, monkeypatch, allowed_by):
    a = np.full((1, 512, 128), 1 + 2**-20, np.float32)
    g = device.graph()
    if allowed_by == "note":
        g.select_numeric_notes([numerical_note.DOWN_CONVERT_INPUTS])
    monkeypatch.setenv("TREADLE_ALLOW_TF32", str(int(allowed_by == "environment")))
    result = g.run(g.matmul(g.input(a), g.input(np.eye(128, dtype=np.float32)[None].swapaxes(1, 2))))
    is_noted = numerical_note.DOWN_CONVERT_INPUTS in notes_of(g)[0]
    assert np.all(result == (1 if is_noted else a))
    assert any(numerical_note.DOWN_CONVERT_INPUTS in notes for notes in notes_of(g)) == bool(allowed_by)


@on_gpus
def test_sm_count_bounds_a_persistent_kernel(device):
    g = layer.built(2000, handle=device.handle, sm_count=3)
    layer.check(g, device.handle, 2000)
    assert 0 < int(re.search(r"kernel hopper_matmul: (\d+) blocks", g.explain())[1]) <= 3


@pytest.mark.slow
@on_gpus
@pytest.mark.usefixtures("device")
def test_compiling_ahead_gives_the_runner_up_too(tmp_path):
    planned = "g = layer.declare(handle=treadle.create_handle()); g.build(); g.create_execution_plans(layer.A)\n"
    environment = {"TREADLE_CACHE_DIR": tmp_path, "TREADLE_NUM_THREADS": 2, "TREADLE_COMPILE_AHEAD": 1}
    assert layer.python(planned + "g.compile_ahead()", **environment)[1]["compiled"] in (2, 3)
    assert layer.python(planned + "g.build_plans(); g.build_plan_at_index(1)", **environment)[1]["compiled"] == 0


def test_all_plans_build_at_once_and_autotuning_selects_one(device, slow):
    g = layer.declare(handle=device.handle)
    g.build()
    g.create_execution_plans(layer.A)
    if not slow:
        g.deselect_engines(["128x"] if device.is_gpu else [])
    g.build_plans(treadle.build_plan_policy.ALL)
    g.warmup()
    size = g.get_autotune_workspace_size()
    for index in range(g.get_execution_plan_count()):
        layer.check(g, device.handle, execute=partial(g.execute_plan_at_index, index=index), workspace_bytes=size)
    layer.check(g, device.handle, execute=g.autotune, workspace_bytes=size)
    layer.check(g, device.handle)


@on_gpus
def test_a_plan_runs_only_when_built_and_only_on_its_device(device):
    g = layer.built(handle=device.handle)
    with pytest.raises(RuntimeError, match="has not been built"):
        layer.check(g, device.handle, execute=partial(g.execute_plan_at_index, index=1))
    with pytest.raises(RuntimeError, match="built for an sm_90 GPU, but the handle is on the CPU"):
        layer.check(g, treadle.create_handle("cpu"))


def test_one_graph_runs_smaller_and_larger_shapes(device):
    g = layer.built(handle=device.handle)
    for rows in (1, 300, 0, 24, 300):
        layer.check(g, device.handle, rows, **layer.shapes(rows))
    layer.check(g, device.handle)


def test_overrides_that_disagree_are_named(device):
    g = layer.built(handle=device.handle)
    with pytest.raises(Exception, match=r"pointwise '#3'.*\[1, 30, 32\].*\[1, 24, 32\]"):
        g.get_workspace_size(device.handle, [layer.X], [[1, 30, 64]], [[1920, 64, 1]])
    layer.check(g, device.handle)


def test_a_larger_shape_runs_with_or_without_a_workspace_of_its_size(device, rng):
    def square_twice(size):
        g = device.graph()
        x = g.tensor([1, size, size], data_type=np.float32, uid=1)
        g.output(g.matmul(g.matmul(x, x), x), np.float32).set_uid(2)
        g.build(layer.A)
        return g

    g, x = square_twice(8), rng.integers(-2, 3, (40, 40)).astype(np.float32)
    overrides = device.handle, [1, 2], [[1, 40, 40]] * 2, [[1600, 40, 1]] * 2
    y, source, result = np.zeros_like(x), layer.upload(device.handle, x), layer.upload(device.handle, x)
    assert g.get_workspace_size(device.handle, [1, 2], [[1, 50, 50]] * 2, [[2500, 50, 1]] * 2) > g.get_workspace_size()
    for query in ((), overrides):
        size = g.get_workspace_size(*query)
        guarded = np.full(size + 2**16, 7, np.uint8)
        workspace = layer.upload(device.handle, guarded)
        result.write(np.zeros_like(x))
        g.execute({1: source.address, 2: result.address}, workspace.address, *overrides)
        result.read(y)
        workspace.read(guarded)
        assert np.array_equal(y, x @ x @ x) and np.all(guarded[size:] == 7)
        assert np.any(guarded != 7) == bool(query)


@on_gpus
def test_shapes_remembered_before_a_filter_are_planned_again(device):
    g = planned(16, 65536, handle=device.handle)
    g.build_plan_at_index(int(np.argmax(workspaces_of(g))))
    overrides = device.handle, [layer.X, layer.Y], [[1, 8, 65536], [1, 8, 32]], [[8 * 65536, 65536, 1], [256, 32, 1]]
    assert g.get_workspace_size(*overrides) > 0
    g.deselect_workspace_greater_than(0).build_plans()
    assert g.get_workspace_size(*overrides) == 0


def test_graphs_that_differ_only_in_layout_or_type_do_not_share_a_plan(device, rng):
    q, pairs = rng.standard_normal((2, 8, 64, 128)), rng.standard_normal((2, 8, 128, 2, 128))
    for dtype, is_interleaved in [(ml_dtypes.bfloat16, False), (ml_dtypes.bfloat16, True), (np.float16, True)]:
        k, v = (x if is_interleaved else x.copy() for x in np.moveaxis(pairs.astype(dtype), 3, 0))
        g = device.graph()
        o, _ = g.sdpa(g.input(q.astype(dtype)), g.input(k), g.input(v), generate_stats=False, attn_scale=0.1)
        weights = np.exp(0.1 * q.astype(dtype).astype(float) @ k.astype(float).swapaxes(2, 3))
        expected = weights / weights.sum(3, keepdims=True) @ v.astype(float)
        assert np.abs(g.run(g.output(o, dtype)) - expected).max() < 2 * float(ml_dtypes.finfo(dtype).eps)


def test_threads_build_and_run_with_handles_of_their_own(device, rng):
    channels, runs = (64, 100) if device.name == "cuda" else (8, 2)
    x, w = (rng.integers(-2, 3, shape).astype(np.float32) for shape in [(4, channels, 32, 32), (8, channels, 3, 3)])
    expected = np.einsum("nchwrs,kcrs->nkhw", sliding_window_view(x, (3, 3), (2, 3)), w, optimize=True)

    def work(_):
        g = type(device)(device.name, treadle.create_handle("cuda" if device.is_gpu else "cpu")).graph()
        y = g.conv_fprop(g.input(x), g.input(w), [0, 0], [1, 1], [1, 1])
        return all(np.array_equal(g.run(y), expected) for _ in range(runs))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


def test_threads_share_a_graph_across_shapes(device):
    g = layer.built(handle=device.handle)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda rows: layer.check(g, device.handle, rows, **layer.shapes(rows)), range(1, 300)))


@without_a_device
def test_a_graph_of_ten_thousand_nodes(device):
    g = device.graph()
    x, swap = g.input(np.array([[[0, 1]]], np.float32)), g.input(np.array([[[0, 1], [1, 0]]], np.float32))
    for _ in range(2000):
        x = g.matmul(g.neg(g.sub(g.neg(g.relu(x)), g.tensor_scalar(1.0))), swap)
    assert np.array_equal(g.run(x), [[[2000, 2001]]])
