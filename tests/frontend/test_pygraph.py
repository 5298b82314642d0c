"""pygraph and tensor: declaring, the life cycle, and bad calls."""

import json

import ml_dtypes
import numpy as np
import pytest

import treadle
from treadle import data_type, heur_mode

FLOAT = data_type.FLOAT
X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def cpu():
    handle = treadle.create_handle("cpu")
    yield handle
    treadle.destroy_handle(handle)


@pytest.fixture
def graph(cpu):
    return treadle.pygraph("test", FLOAT, FLOAT, FLOAT, cpu)


def negation(graph, dim=X.shape):
    x = graph.tensor(dim, name="x")
    y = graph.neg(x, name="negate").set_output(True).set_name("y")
    graph.build([heur_mode.A])
    return x, y


def test_enums_convert_like_the_originals():
    assert (int(data_type.HALF), data_type.HALF.value, data_type(3).name) == (3, 3, "HALF")
    assert data_type.NOT_SET and data_type.FLOAT != heur_mode.B


def test_setters_chain_and_take_array_types(graph):
    x = graph.tensor([2, 3], (3, 1))
    assert x.set_name("x").set_uid(0).set_data_type(ml_dtypes.bfloat16).set_ragged_offset(None) is x
    assert (x.get_stride(), x.get_data_type(), json.loads(repr(x))["name"]) == ([3, 1], data_type.BFLOAT16, "x")
    with pytest.raises(TypeError, match="int16"):
        x.set_data_type(np.int16)


@pytest.mark.parametrize(
    "dtype, expected",
    [
        (np.uint8, "UINT8"),
        (np.float16, "HALF"),
        (bool, "BOOLEAN"),
        (ml_dtypes.float8_e5m2, "FP8_E5M2"),
        ("i2", "NOT_SET"),
    ],
)
def test_tensor_like_reads_an_array(graph, dtype, expected):
    x = graph.tensor_like(np.zeros((3, 10), dtype)[:, ::2].T)
    assert (x.get_dim(), x.get_stride(), x.get_data_type().name) == ([5, 3], [2, 10], expected)


def test_host_arrays_are_by_value_on_a_gpu_but_only_single_elements_on_the_cpu(device):
    graph = device.graph()
    assert graph.tensor_like(np.ones((1, 1))).get_is_pass_by_value()
    assert graph.tensor_like(np.ones((2, 1))).get_is_pass_by_value() == device.is_gpu


def test_results_are_named_and_filled_in_by_validation(graph):
    x = graph.tensor([1, 2, 3], uid=1)
    y = graph.matmul(x, graph.tensor([1, 3, 5]), name="mm")
    assert (y.get_name(), y.get_dim(), y.get_is_virtual()) == ("mm::C", [], True)
    y.set_output(True)
    graph.validate()
    assert (y.get_dim(), y.get_stride(), y.get_uid()) == ([1, 2, 5], [10, 5, 1], 0)
    graph.build()
    assert y.get_uid() > 1 and graph.get_execution_plan_count() == 0
    assert graph.query_tensor_attributes_of_uid(y.get_uid()).get_name() == "mm::C"


def test_a_tensor_may_change_after_validation(device):
    graph = device.graph()
    y = graph.output(graph.neg(graph.input(X)))
    graph.validate()
    y.set_stride([1, 2])
    result = graph.run(y)
    assert result.flags.f_contiguous and np.array_equal(result, -X)


def test_looking_at_a_built_graph_after_a_change_keeps_its_plan(graph):
    x, y = negation(graph)
    y.set_name("renamed")
    assert graph.explain() and graph.key() and repr(graph)
    result = np.empty_like(X)
    graph.execute({x: X, y: result}, None)
    assert np.array_equal(result, -X)


def test_scalars_by_value_are_read_at_each_call(device):
    graph = device.graph()
    factor = graph.scalar(2, rank=2)
    y = graph.add(graph.mul(graph.input(X), factor), graph.tensor_scalar(0.5, treadle.scalar_type.RUNTIME_PARAM))
    assert np.array_equal(graph.run(y), 2 * X + 0.5)
    graph.scalars[factor][0] = 3
    assert np.array_equal(graph.run(y), 3 * X + 0.5)


def test_a_pack_mixes_keys_and_buffers_and_may_have_extra_entries(graph):
    x, y = negation(graph)
    result = np.empty_like(X)
    graph.execute({x: X, np.int64(y.get_uid()): result.ctypes.data, None: X, 99: "ignored", graph.tensor([1]): 0}, None)
    assert np.array_equal(result, -X)


def test_private_fast_paths_take_buffers_in_uid_order(graph, cpu):
    x, y = negation(graph)
    first, second = np.empty_like(X), np.empty_like(X)
    assert graph._get_variant_pack_uids_sorted() == [x.get_uid(), y.get_uid()]
    graph._execute_with_ptrs([X.ctypes.data, first.ctypes.data], 0, cpu)
    pointers = np.array([first.ctypes.data, second.ctypes.data])
    graph._execute_with_raw_ptrs(pointers.ctypes.data, 2, 0, cpu)
    assert np.array_equal(first, -X) and np.array_equal(second, X)


@pytest.mark.parametrize(
    "buffer, words",
    [(None, "'x'.*no buffer"), (X[:1].copy(), "'x'.*32"), ([1.0], "'x'.*list"), (0, "'x'")],
    ids=["missing", "small", "list", "null"],
)
def test_a_bad_buffer_is_named_and_nothing_runs(graph, buffer, words):
    x, y = negation(graph)
    result = np.zeros_like(X)
    with pytest.raises(ValueError, match=words):
        graph.execute({x: buffer, y: result}, None)
    assert not result.any() and "'x'" in treadle.get_last_error_string()


@pytest.mark.devices("emulated", "cuda")
def test_a_host_buffer_is_refused_on_a_gpu(device):
    graph = device.graph(io_data_type=FLOAT)
    x, y = negation(graph)
    with pytest.raises(ValueError, match=r"'x'.*on cpu.*cuda:0"):
        graph.execute({x: X, y: X.copy()}, None)


def test_mismatched_sizes_name_the_node_and_the_tensor(graph):
    graph.matmul(graph.tensor([1, 2, 3]), graph.tensor([1, 4, 5], name="weights"), name="mm").set_output(True)
    with pytest.raises(RuntimeError, match=r"'mm'.*weights"):
        graph.build([heur_mode.A])
    assert "weights" in repr(graph)


def test_other_errors_have_the_originals_types(graph):
    x = graph.tensor([4], name="x", uid=1)
    y = graph.neg(x).set_output(True).set_uid(1)
    with pytest.raises(RuntimeError, match="uid"):
        graph.validate()
    y.set_uid(2)
    x.set_dim([])
    with pytest.raises(ValueError, match="'x'"):
        graph.validate()
    x.set_dim([4])
    with pytest.raises(treadle.cudnnGraphNotSupportedError):
        graph.deselect_engines([""]).build([heur_mode.A])


def test_a_refused_operation_leaves_the_graph_as_it_was(graph):
    q = graph.tensor([1, 1, 4, 8])
    with pytest.raises(TypeError, match=r"'mm': B must be a tensor, but is a .*ndarray"):
        graph.matmul(q, X, name="mm")
    with pytest.raises(TypeError, match="diagonal_alignment"):
        graph.sdpa(q, q, q, generate_stats=False, diagonal_alignment=heur_mode.A)
    with pytest.raises(RuntimeError, match="causal"):
        graph.sdpa(q, q, q, generate_stats=False, use_causal_mask=True, use_causal_mask_bottom_right=True)
    with pytest.raises(RuntimeError, match="dropout must be"):
        graph.sdpa(q, q, q, generate_stats=False, dropout=(0.5, q))
    negation(graph)
    assert len(json.loads(repr(graph))["nodes"]) == 1


def test_a_callback_is_traced_once_on_the_graph_itself(graph):
    seen = []

    def score_mod(given, score):
        seen.append(given)
        return given.neg(score)

    q = graph.tensor([1, 1, 4, 8])
    o, stats = graph.sdpa(q, q, q, generate_stats=False, score_mod=score_mod)
    o.set_output(True).set_dim(q.get_dim())
    assert stats is None and not seen
    graph.validate()
    graph.build([heur_mode.A])
    assert seen == [graph]


def test_a_callback_that_returns_no_tensor_is_an_error(graph):
    q = graph.tensor([1, 1, 4, 8])
    graph.sdpa(q, q, q, generate_stats=False, score_mod=lambda graph, score: None)
    with pytest.raises(TypeError, match="must return a tensor"):
        graph.validate()


def test_handles_are_checked():
    handle = treadle.create_handle("cpu")
    treadle.set_stream(handle=handle, stream=64)
    assert (treadle.get_stream(handle), treadle.get_device(handle)) == (64, "cpu")
    treadle.destroy_handle(handle)
    with pytest.raises(RuntimeError, match="destroyed"):
        treadle.pygraph(handle=handle)
    with pytest.raises(ValueError, match="tpu"):
        treadle.create_handle("tpu")


def test_an_engine_and_its_knobs_make_the_same_plan_again(device):
    first, second = device.graph(), device.graph()
    assert np.array_equal(first.run(first.neg(first.input(X))), -X)
    engine, knobs = first.get_engine_and_knobs_at_index(0)
    y = second.output(second.neg(second.input(X)))
    (knob,) = second.get_knobs_for_engine(engine)
    assert engine < second.get_engine_count() and knob.min_value <= knobs[knob.type] <= knob.max_value
    second.create_execution_plan(engine, knobs)
    assert np.array_equal(second.run(y), -X)
    assert (second.get_execution_plan_count(), second.get_plan_name()) == (1, first.get_plan_name())


@pytest.mark.parametrize("save", [treadle.pygraph.serialize, lambda graph: bytes(graph.serialize()), repr])
def test_a_restored_graph_runs_by_uid(graph, cpu, save):
    x, y = negation(graph)
    restored = treadle.pygraph(handle=cpu)
    restored.deserialize(save(graph))
    if save is repr:
        restored.build([heur_mode.A])
    result = np.empty_like(X)
    restored.execute({x.get_uid(): X, y.get_uid(): result}, None)
    assert np.array_equal(result, -X) and restored.key() == graph.key()


def test_jit_builds_a_cached_graph_once(cpu):
    made = []

    @treadle.jit(heur_modes=heur_mode.A)
    @treadle.graph_cache(key_fn=lambda size: size, maxsize=2)
    def make(size):
        made.append(size)
        with treadle.graph(cpu) as (graph, _):
            x = graph.tensor([size])
            return graph, [x, graph.neg(x).set_output(True)]

    graph, uids = make(1)
    assert uids == [1, 2] and graph.get_execution_plan_count() > 0
    assert [make(size)[0] is graph for size in (2, 1, 3, 1)] == [False, True, False, False]
    assert made == [1, 2, 3, 1]


def test_a_notebook_shows_a_picture_with_names_as_text(graph):
    pytest.importorskip("graphviz")
    graph.neg(graph.tensor([4], name='<b>"x\\')).set_output(True)
    graph.build([heur_mode.A])
    assert "&lt;b&gt;&quot;x\\" in graph._repr_svg_()
