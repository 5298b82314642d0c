"""Plans and descriptions that are stored and read again."""

import json
import shutil
from pathlib import Path

import layer
import numpy as np
import pytest

import treadle

STORED = Path(__file__).parent / "stored"
on_gpus = pytest.mark.devices("emulated", "cuda")


def restored(saved, handle):
    g = treadle.pygraph(handle=handle)
    g.deserialize(saved)
    return g


def restore_elsewhere(saved, folder, **environment):
    """Runs the stored layer in a process with an empty cache. Returns the plan's name and the count of compiles."""
    (folder / "plan").write_bytes(bytes(saved))
    code = (
        "handle = treadle.create_handle(); g = treadle.pygraph(handle=handle)\n"
        f"g.deserialize(open({str(folder / 'plan')!r}, 'rb').read()); layer.check(g, handle); print(g.get_plan_name())"
    )
    name, info = layer.python(code, TREADLE_CACHE_DIR=folder, **environment)
    return name, info["compiled"]


@on_gpus
def test_the_selected_plan_runs_in_a_new_process_without_a_compiler(device, tmp_path):
    g = layer.built(handle=device.handle)
    g.build_plan_at_index(g.get_execution_plan_count() - 1)
    assert restore_elsewhere(g.serialize(), tmp_path, TREADLE_NVRTC_LIBRARY="none") == (g.get_plan_name(), 0)


@pytest.mark.devices("cuda")
def test_a_plan_built_without_a_device_compiles_nothing_on_it(device, tmp_path):
    code = (
        f"properties = treadle.create_device_properties({treadle.create_device_properties(0).serialize()!r})\n"
        "print(bytes(layer.built(device_property=properties).serialize()).hex())"
    )
    saved, _ = layer.python(code, TREADLE_DRIVER_LIBRARY="none")
    assert restore_elsewhere(bytes.fromhex(saved), tmp_path)[1] == 0


@on_gpus
def test_changed_kernels_are_compiled_again(device, tmp_path):
    edited = shutil.copytree(layer.TESTS.parent / "kernels", tmp_path / "edited")
    with (edited / "types.h").open("a") as file:
        file.write("// Edited.\n")
    g = layer.built(handle=device.handle)
    name, compiled = restore_elsewhere(g.serialize(), tmp_path, TREADLE_KERNEL_DIR=edited)
    assert name == g.get_plan_name() and compiled > 0


@pytest.mark.parametrize("sm_version", [80, 90])
def test_a_plan_for_another_device_is_planned_again(device, sm_version):
    g = layer.declare(sm_version=sm_version)
    g.deselect_engines(["cpu"]).build(layer.A)
    layer.check(restored(g.serialize(), device.handle), device.handle)


@on_gpus
def test_a_restored_plan_keeps_its_filters_and_takes_other_shapes(device):
    g = layer.declare(handle=device.handle)
    g.deselect_engines(["hopper"]).build(layer.A)
    again = restored(g.serialize(), device.handle)
    assert layer.plan_names(again) == layer.plan_names(g)
    layer.check(again, device.handle, 70, **layer.shapes(70))


def test_version_1_plans_still_run(device):
    layer.check(restored((STORED / "layer_v1.plan").read_bytes(), device.handle), device.handle)


def test_version_1_descriptions_still_run(device):
    g = restored((STORED / "layer_v1.json").read_text(), device.handle)
    g.build(layer.A)
    layer.check(g, device.handle)


def test_a_description_needs_only_what_a_program_would_set():
    tensors = [{"dim": [3], "uid": 7}, {"uid": 9}]
    nodes = [{"op": "pointwise", "attributes": {"mode": "NEG"}, "inputs": {"IN_0": [0]}, "outputs": {"OUT_0": 1}}]
    description = {"format": "treadle.graph", "version": 1, "io_data_type": "FLOAT", "tensors": tensors, "nodes": nodes}
    g = restored(json.dumps(description), treadle.create_handle("cpu"))
    g.build(layer.A)
    x, y = np.arange(3, dtype=np.float32), np.empty(3, np.float32)
    g.execute({7: x, 9: y}, None)
    assert np.array_equal(y, -x)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -0.0, 1e-45, 0.1])
def test_a_description_keeps_every_bit_of_a_scalar(value):
    handle = treadle.create_handle("cpu")
    g = treadle.pygraph("", *[np.float64] * 3, handle)
    y = g.mul(g.tensor([2], uid=1), g.tensor_scalar(value)).set_output(True).set_uid(2)
    g.validate()
    again, result = restored(repr(g), handle), np.empty(2)
    again.build(layer.A)
    again.execute({1: np.ones(2), y.get_uid(): result}, None)
    assert str(result[0]) == str(np.float64(np.float32(value)))


def key_after(edit):
    description = json.loads((STORED / "layer_v1.json").read_text())
    edit(description)
    g = restored(json.dumps(description), None)
    g.validate()
    return g.key()


def test_the_key_ignores_names_and_nothing_else():
    def rename(description):
        for record in [description, *description["tensors"], *description["nodes"]]:
            record["name"] = "other"

    def tensor(name, **fields):
        return lambda description: next(t for t in description["tensors"] if t["name"] == name).update(fields)

    edits = [
        tensor("x", stride=[1, 1, 24]),
        tensor("x", data_type="BFLOAT16"),
        tensor("x", alignment=2),
        tensor("x", uid=77),
        tensor("bias", dim=[1, 24, 32]),
        lambda description: next(t for t in description["tensors"] if "real" in t).update(real=0.25),
        lambda description: description["nodes"][1]["attributes"].update(mode="SUB"),
        lambda description: description["nodes"][1].update(compute_data_type="DOUBLE"),
    ]
    assert key_after(rename) == key_after(lambda description: None)
    assert len({key_after(edit) for edit in [rename, *edits]}) == 1 + len(edits)


def test_a_scalar_that_carries_its_value_keeps_its_rank(device):
    tensors = [{"dim": [1, 1, 1], "real": 3}, {"dim": [1, 1, 2], "uid": 1}, {"uid": 2}]
    nodes = [{"op": "matmul", "inputs": {"A": [0], "B": [1]}, "outputs": {"C": 2}}]
    description = {"format": "treadle.graph", "version": 1, "io_data_type": "FLOAT", "tensors": tensors, "nodes": nodes}
    g, result = restored(json.dumps(description), device.handle), np.array([1, 2], np.float32)
    g.build(layer.A)
    b, c, workspace = (layer.upload(device.handle, x) for x in (result, result, np.zeros(g.get_workspace_size())))
    g.execute({1: b.address, 2: c.address}, workspace.address)
    c.read(result)
    assert result.tolist() == [3, 6]
