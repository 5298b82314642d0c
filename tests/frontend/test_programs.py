"""Whole programs: the examples, the C and C++ tests, the command line and the generator."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from programs import LINK, NO_GPU, PACKAGE, ROOT, compile_program, environment_for, python, run

import treadle

HERE = Path(__file__).parent
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def examples(*patterns):
    paths = sorted(path for pattern in patterns for path in (ROOT / "examples").rglob(pattern))
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


@examples("*.py")
@pytest.mark.devices("cpu", "cuda")
def test_python_example(device, path):
    if "import torch" in path.read_text() and not treadle.datatypes.is_torch_available():
        pytest.skip("needs PyTorch")
    python(path, **environment_for(device))


@examples("*.ipynb")
@pytest.mark.devices("cpu", "cuda")
def test_notebook(device, path, tmp_path):
    pytest.importorskip("torch")
    script = tmp_path / "cells.py"
    cells = json.loads(path.read_text())["cells"]
    script.write_text("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"))
    python(script, **environment_for(device), TREADLE_NVRTC_LIBRARY="")


@examples("*.c", "*.cpp")
@pytest.mark.devices("cpu", "cuda")
def test_native_example(device, path, tmp_path):
    if "<cudnn_frontend.h>" not in path.read_text():
        run(compile_program(path, tmp_path, *LINK), **environment_for(device))
        return
    places = [CUDA, *(Path(folder, "nvidia/cudnn") for folder in sys.path)]
    cudnn = next((place for place in places if (place / "include/cudnn.h").exists()), None)
    if cudnn is None or not CUDA.exists():
        pytest.skip(f"needs the CUDA toolkit in {CUDA}, and cuDNN there or from pip")
    libraries = [folder for place in (CUDA, cudnn) for folder in place.glob("lib*")]
    cuda = [f"-isystem{CUDA}/include", f"-isystem{cudnn}/include", "-l:libcudnn.so.9", "-lcudart"]
    cuda += [option for folder in libraries for option in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    program = compile_program(path, tmp_path, f"-I{ROOT}/include/compat", *cuda)
    if device.is_gpu:
        run(program, TREADLE_LIBRARY=str(PACKAGE / "libtreadle.so"))


def test_c_interface(tmp_path):
    run(compile_program(HERE / "interface_test.c", tmp_path, *LINK))


def test_cpp_interface(tmp_path):
    if subprocess.run(["pkg-config", "--exists", "gtest_main"]).returncode != 0:
        pytest.skip("needs GoogleTest")
    program = compile_program(HERE / "graph_test.cpp", tmp_path, *run("pkg-config", "--libs", "gtest_main").split())
    run(program, TREADLE_LIBRARY=str(PACKAGE / "libtreadle.so"))
    missing = run(program, "--gtest_filter=*Validation*Uids", status=1, TREADLE_LIBRARY=str(tmp_path / "absent.so"))
    assert "absent.so" in missing and "set TREADLE_LIBRARY" in missing


def test_generated_files_are_current():
    python(ROOT / "tools/generate.py", "--check", "--library", PACKAGE / "libtreadle.so")


def test_import_needs_no_array_library_and_no_gpu():
    python("-c", "import sys, treadle; treadle.pygraph(); assert not {'torch', 'numpy'} & set(sys.modules)", **NO_GPU)


def test_importing_treadle_first_leaves_the_choice_of_libstdcxx_to_pytorch(build_dir):
    if "TREADLE_HAS_STATIC_LIBSTDCXX:INTERNAL=1" not in (build_dir / "CMakeCache.txt").read_text():
        pytest.skip("this toolchain has no static libstdc++")
    python("-c", "import treadle; assert 'libstdc++' not in open('/proc/self/maps').read()", **NO_GPU)


def test_as_cudnn_runs_a_script_with_its_arguments(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, cudnn, treadle\n"
        "from cudnn.datatypes import is_torch_available\n"
        "assert cudnn.pygraph is treadle.pygraph and cudnn.graph is treadle.graph\n"
        "print(__name__, sys.argv[1:], cudnn.__version__, cudnn.backend_version_string())\n"
    )
    assert python("-m", "treadle.as_cudnn", script, "-x").strip() == "__main__ ['-x'] 1.25.0 9.24.0"


@pytest.mark.devices("cpu", "cuda")
def test_demo_checks_both_results(device):
    assert python("-m", "treadle", "demo", **environment_for(device)).count(": ok") == 2


def test_demo_says_why_there_is_no_gpu():
    assert "Traceback" not in python("-m", "treadle", "demo", "--device=cuda", status=1, **NO_GPU)


def test_info_lists_the_device(device):
    report = json.loads(python("-m", "treadle", "info", "--json", **environment_for(device)))
    assert bool(report["devices"]) == report["libraries"]["driver"]["found"] == device.is_gpu


@pytest.mark.devices("emulated", "cuda")
def test_cache_is_shown_and_cleared(device, tmp_path):
    def entries(action):
        return json.loads(python("-m", "treadle", "cache", action, "--json", TREADLE_CACHE_DIR=str(tmp_path)))[
            "entries"
        ]

    build = "import treadle as t; g = t.pygraph('', *[t.data_type.FLOAT] * 3); g.neg(g.tensor([8])).set_output(True)"
    python("-c", f"{build}; g.build([t.heur_mode.A])", TREADLE_CACHE_DIR=str(tmp_path))
    assert [entries("show"), entries("clear")] == [1, 0]
