"""The Graph wrapper, on NumPy arrays."""

import ml_dtypes
import numpy as np
import pytest

import treadle

FLOAT = treadle.data_type.FLOAT
TYPES = {"intermediate_data_type": FLOAT, "compute_data_type": FLOAT}
A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.full((1, 3), 10, np.float32)


def addition(handle="auto", **settings):
    with treadle.Graph(handle=handle, **TYPES, **settings) as graph:
        total = graph.add(A, b=B).set_output(True)
    return graph, total


def test_an_untyped_output_takes_the_type_of_the_first_input(rng):
    a, b, d = (
        rng.integers(-2, 3, shape).astype(ml_dtypes.bfloat16)
        for shape in [(16, 128, 512), (16, 512, 128), (1, 128, 128)]
    )
    with treadle.Graph(**TYPES, inputs=["mm::A", "mm::B", "bias::bias"], outputs=["bias::OUT_0"]) as graph:
        graph.bias(name="bias", input=graph.matmul(name="mm", A=a, B=b), bias=d).set_output(True)
    result = graph(a, b, d, handle=treadle.create_handle("cpu"))
    assert result.dtype == a.dtype
    assert np.array_equal(result, (a.astype(float) @ b.astype(float) + d.astype(float)).astype(a.dtype))


def test_tensors_go_by_port_name_uid_tensor_or_array():
    with treadle.Graph(handle="auto", **TYPES) as graph:
        total = graph.add(A, B).set_output(True).set_name("total").set_uid(40)
        negated = graph.neg(total).set_output(True)
    for inputs, outputs in [(["add.0::0", B], ["total", negated]), ([A, "add.0::1"], [40, "neg.0::OUT_0"])]:
        graph.set_io_tuples(inputs, outputs)
        results = graph(A, 2 * B)
        assert isinstance(results, list) and np.array_equal(results, [A + 20, -A - 20])


def test_a_dict_gains_the_outputs_that_it_lacks():
    graph, total = addition()
    given = {"add.0::0": A, "add.0::b": B}
    assert graph(given) is given and np.array_equal(given["add.0::OUT_0"], A + B)
    in_place = {"add.0::0": A, "add.0::b": -B, total: np.empty_like(A)}
    assert len(graph(in_place)) == 3 and np.array_equal(in_place[total], A - B)
    with pytest.raises(RuntimeError, match=r"add\.0::b"):
        graph({"add.0::0": A})


def test_the_same_array_is_one_tensor():
    with treadle.Graph(handle="auto", **TYPES, inputs=[A], outputs=["mul.0::OUT_0"]) as graph:
        graph.mul(A, A).set_output(True)
    assert np.array_equal(graph(A + 1), (A + 1) ** 2)


def test_a_view_need_not_be_aligned():
    view = A[:, 1:]
    with treadle.Graph(handle="auto", **TYPES, inputs=[view], outputs=["neg.0::OUT_0"]) as graph:
        graph.neg(view).set_output(True)
    assert np.array_equal(graph(view), -view)


@pytest.mark.parametrize(
    "inputs, outputs, words",
    [
        ([A, "add.0::c"], ["add.0::OUT_0"], "no input 'add.0::c'"),
        ([A, B, "add.0::0"], ["add.0::OUT_0"], "twice"),
        ([A], ["add.0::OUT_0"], "add.0::b"),
        ([A, B], [], "add.0::OUT_0"),
    ],
)
def test_bad_inputs_and_outputs_are_refused(inputs, outputs, words):
    with pytest.raises(ValueError, match=words):
        addition(inputs=inputs, outputs=outputs)


def test_misuse_is_refused():
    ports = {"inputs": [A, B], "outputs": ["add.0::OUT_0"]}
    graph, _ = addition(handle=None, **ports)
    for error, words, misuse in [
        (RuntimeError, "needs a handle", lambda: graph(A, B)),
        (ValueError, "2 inputs, but got 1", lambda: graph(A)),
        (RuntimeError, "already been entered", graph.__enter__),
        (RuntimeError, "builds and runs itself", lambda: graph.validate()),
        (ValueError, "already has a node", lambda: graph.neg(A, name="add.0")),
        (RuntimeError, "needs a workspace", lambda: addition(workspace_alloc=False, **ports)[0](A, B)),
    ]:
        with pytest.raises(error, match=words):
            misuse()


@pytest.mark.parametrize("as_bits", [False, True])
def test_a_norms_mask_comes_as_its_first_call_passes_it(rng, as_bits):
    x, scale = rng.standard_normal((4, 16), np.float32), np.ones((1, 16), np.float32)
    mask = x > -0.5
    with treadle.Graph(handle="auto", **TYPES) as graph:
        tiny = graph.tensor_scalar(1e-9, treadle.scalar_type.COMPILE_TIME_CONST)
        y, *_ = graph.rmsnorm(treadle.norm_forward_phase.INFERENCE, graph.mul(x, mask), scale, epsilon=tiny)
        graph.set_io_tuples([x, mask, scale], [y.set_output(True)])
    forms = [mask, np.packbits(mask, axis=1, bitorder="little")]
    kept = x * mask
    expected = kept / np.sqrt((kept**2).mean(1, keepdims=True))
    np.testing.assert_allclose(graph(x, forms[as_bits], scale), expected, rtol=1e-4)
    with pytest.raises(ValueError, match="as bits in one call and as bytes in another"):
        graph(x, forms[not as_bits], scale)


@pytest.mark.parametrize("declares_array", [False, True])
def test_a_mask_that_one_graph_returns_is_right_in_the_next(rng, declares_array):
    x, scale = rng.standard_normal((4, 16), np.float32), np.ones((1, 16), np.float32)
    inference, boolean = treadle.norm_forward_phase.INFERENCE, treadle.data_type.BOOLEAN
    with treadle.Graph(handle="auto", **TYPES) as first:
        y, *_ = first.rmsnorm(inference, x, scale, epsilon=first.tensor_scalar(1e-9))
        first.set_io_tuples(
            [x, scale], [first.cmp_gt(y, first.tensor_scalar(0.0)).set_data_type(boolean).set_output(True)]
        )
    mask = first(x, scale)
    np.testing.assert_array_equal(mask, x > 0)

    with treadle.Graph(handle="auto", **TYPES) as second:
        declared = mask if declares_array else second.tensor([4, 16], [16, 1], boolean)
        y, *_ = second.rmsnorm(inference, second.mul(x, declared), scale, epsilon=second.tensor_scalar(1e-9))
        second.set_io_tuples([x, declared, scale], [y.set_output(True)])
    with pytest.raises(Exception, match="bytes"):  # A refused call settles nothing.
        second(x, np.zeros(1, np.uint8), scale)
    kept = np.maximum(x, 0)
    np.testing.assert_allclose(second(x, mask, scale), kept / np.sqrt((kept**2).mean(1, keepdims=True)), rtol=1e-4)
