"""PyTorch tensors as buffers, streams and CUDA graphs, and the benchmark frame."""

import ctypes
import json

import pytest

import treadle

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.devices("cpu", "cuda")


def negation(device, like):
    graph = device.graph()
    x = graph.tensor_like(like, "x")
    y = graph.neg(x).set_output(True)
    graph.build([treadle.heur_mode.A])
    return graph, x, y


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "int64", "bool", "float8_e4m3fn", "uint8"])
def test_types_map_both_ways(device, name):
    dtype = getattr(torch, name)
    found = device.graph().tensor_like(torch.zeros(2, device=device.name).to(dtype)).get_data_type()
    assert found == device.graph().tensor([2], data_type=dtype).get_data_type()
    assert treadle.datatypes._cudnn_to_torch_data_type(found) is dtype


def test_parameters_and_views_are_buffers(device):
    source = torch.nn.Parameter(torch.arange(32.0, device=device.name).view(4, 8))
    graph, x, y = negation(device, source[2:])
    result = torch.zeros(32, device=device.name)
    graph.execute({x: source[2:], y: result[16:17]}, None)  # The view marks where a larger tensor starts.
    assert torch.equal(result, torch.cat([torch.zeros(16), -torch.arange(16.0, 32)]).to(device.name))
    with pytest.raises(ValueError, match="64"):
        graph.execute({x: source[2:], y: result[20:]}, None)


def test_the_wrapper_allocates_the_declared_layout_on_the_current_stream(device):
    a = torch.randn(2, 3, 4, 5, device=device.name).to(memory_format=torch.channels_last)
    with treadle.Graph(handle="auto", compute_data_type=torch.float32, inputs=[a], outputs=["n::OUT_0"]) as graph:
        graph.neg(a, name="n").set_output(True)
    result = graph(a)
    assert result.stride() == a.stride() and torch.equal(result, -a)
    if device.is_gpu:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            result = graph(a)
        a += 1
        captured.replay()
        assert torch.equal(result, -a)


@pytest.mark.devices("cpu", "cuda")
def test_a_tensor_of_an_older_pytorch_is_read_without_touching_a_stream(device):
    waits = []

    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

        def __dlpack__(self, **options):
            waits.append(options)
            return super().__dlpack__(**options)

    a, result = (torch.randn(64, device=device.name).as_subclass(Older) for _ in range(2))
    graph, x, y = negation(device, a)
    graph.execute({x: a, y: result}, None, device.handle)
    assert torch.equal(result, -a) and waits == []


@pytest.mark.devices("cuda")
def test_a_cuda_graph_is_populated_and_given_other_buffers(device):
    driver = ctypes.CDLL("libcuda.so.1")
    a, b, result = torch.randn(3, 64, device="cuda")
    graph, x, y = negation(device, a)
    cuda_graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuGraphCreate(ctypes.byref(cuda_graph), 0) == 0
    parent, child = ctypes.c_void_p(), ctypes.c_void_p()

    def pack(source):
        return {x.get_uid(): source.data_ptr(), y.get_uid(): result.data_ptr()}

    graph.populate_cuda_graph(device.handle, pack(a), 0, cuda_graph.value)
    assert driver.cuGraphCreate(ctypes.byref(parent), 0) == 0
    assert driver.cuGraphAddChildGraphNode(ctypes.byref(child), parent, None, ctypes.c_size_t(0), cuda_graph) == 0
    assert driver.cuGraphDestroy(cuda_graph) == 0
    assert driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), parent, ctypes.c_uint64(0)) == 0
    assert driver.cuGraphLaunch(executable, None) == 0
    assert torch.equal(result, -a)

    assert driver.cuGraphChildGraphNodeGetGraph(child, ctypes.byref(cuda_graph)) == 0
    graph.update_cuda_graph(device.handle, pack(b), 0, cuda_graph.value)
    assert driver.cuGraphExecChildGraphNodeSetParams(executable, child, cuda_graph) == 0
    assert driver.cuGraphLaunch(executable, None) == 0
    assert torch.equal(result, -b)
    assert driver.cuGraphExecDestroy(executable) == 0
    assert driver.cuGraphDestroy(parent) == 0


@pytest.mark.parametrize("operation, status", [("neg", 0), ("abs", 1)])
def test_the_benchmark_checks_what_it_times(monkeypatch, tmp_path, operation, status):
    from treadle.__main__ import make_parser
    from treadle.bench import frame

    def negate(size):
        x = frame.randn(1, 1, size)
        providers = frame.graphs(lambda api, graph, bind: {getattr(graph, operation)(bind(x)): torch.empty_like(x)})
        return frame.Case(providers | {"torch": frame.eager(torch.neg, x)}, lambda: -x, 0, bytes=2 * x.nbytes)

    monkeypatch.setitem(frame.WORKLOADS, "negate", frame.Workload(negate, [], None))
    report = tmp_path / "report.json"
    command = ["bench", "negate", "size=1000", "--providers=^t", f"--json={report}"]
    arguments = make_parser().parse_args(command)
    assert arguments.run(arguments) == status
    rows = json.loads(report.read_text())["rows"]
    assert [(row["provider"], "failure" in row) for row in rows] == [("treadle", bool(status)), ("torch", False)]


def test_a_run_is_summed_up_and_drawn_beside_the_fastest_peer_that_was_right(tmp_path):
    from treadle.bench.summary import plot_ratios, summary

    times = {"a": {"treadle": 1, "treadle.tuned": 0.5, "x": 8, "y": 9}, "b": {"treadle": 4, "x": 1, "y": 2}}
    rows = [{"case": c, "provider": p, "us": us, "count": 1} for c in times for p, us in times[c].items()]
    rows[-2]["failure"] = "WRONG RESULT"
    assert summary(rows).endswith("10.0 us in all; time / treadle's: total 2.00, geometric mean 2.00, least 0.50 (b)")
    pytest.importorskip("matplotlib")
    plot_ratios(rows, "title", str(tmp_path / "ratios.svg"))
    assert "8.00  x" in (tmp_path / "ratios.svg").read_text()
