"""Logs, pictures, and what is said when a GPU or its compiler will not do."""

import json
import shutil
import subprocess

import layer
import numpy as np
import pytest

import treadle

RUN_ON_THE_CPU = "handle = treadle.create_handle('cpu'); layer.check(layer.built(handle=handle), handle)"


@pytest.mark.parametrize(("level", "file", "logs"), [(1, "stdout", True), (0, "stdout", False), (1, "", False)])
def test_logging_needs_both_variables(level, file, logs):
    printed, _ = layer.python(RUN_ON_THE_CPU, CUDNN_FRONTEND_LOG_INFO=level, CUDNN_FRONTEND_LOG_FILE=file)
    assert ("[treadle] built plan" in printed and "[treadle] executing" in printed) if logs else not printed


def test_a_log_file_is_appended_to(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    assert not layer.python(RUN_ON_THE_CPU, CUDNN_FRONTEND_LOG_INFO=1, CUDNN_FRONTEND_LOG_FILE=log)[0]
    assert log.read_text().startswith("earlier\n[treadle] ")


def test_an_old_gpu_is_named_with_the_one_needed():
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match=r"sm_75, but .* need sm_80 or later"):
        layer.built(sm_version=75)


def test_more_experts_than_a_kernel_can_count_are_refused():
    g = treadle.pygraph("", np.float16, sm_version=90)
    offsets = g.tensor([2**32, 1, 1], data_type=np.int32)
    g.moe_grouped_matmul(g.tensor([1, 16, 8]), g.tensor([2**32, 8, 8]), offsets).set_output(True)
    with pytest.raises(treadle.cudnnGraphNotSupportedError, match=r"2\^31 or more"):
        g.build(layer.A)


def test_a_missing_compiler_is_named_with_where_it_was_sought(tmp_path):
    code = "try: layer.built(sm_version=90)\nexcept Exception as error: print(error)"
    printed, _ = layer.python(code, TREADLE_NVRTC_LIBRARY=tmp_path / "absent.so")
    assert "NVRTC" in printed and str(tmp_path / "absent.so") in printed


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize(
    "name",
    ['"]; evil [label="', "back\\", "\\N \\G \\l", "<b>&amp;</b>", "{a|b} // c", "名前", "long" * 9000],
    ids=lambda name: name[:12],
)
def test_names_stay_text_in_a_picture(name):
    g = treadle.pygraph(name, np.float32, handle=treadle.create_handle("cpu"))
    g.neg(g.tensor([4], name=name), name=name).set_output(True).set_name("y")
    g.build(layer.A)
    drawn = subprocess.run(["dot", "-Tjson"], input=g.to_dot(), capture_output=True, text=True, check=True).stdout
    objects = json.loads(drawn)["objects"]
    lines = [step["text"] for item in objects for step in item["_ldraw_"] if step["op"] == "T"]
    assert len(objects) == 4 and sum(line.startswith(name[:100]) for line in lines) == 2


@pytest.mark.devices("emulated")
def test_names_never_reach_generated_code(device):
    code = (
        "g = treadle.pygraph('secret', treadle.data_type.FLOAT)\n"
        "g.neg(g.tensor([4], name='secret'), name='secret').set_output(True).set_name('secret'); g.build(layer.A)"
    )
    log, _ = layer.python(code, CUDNN_FRONTEND_LOG_INFO=1, CUDNN_FRONTEND_LOG_FILE="stdout")
    sources = [entry for entry in log.split("[treadle] ") if "TREADLE_KERNEL(" in entry]
    assert sources and not any("secret" in source for source in sources)
