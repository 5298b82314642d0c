"""Each way of getting treadle, followed to a working program elsewhere. The slow ones need the package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.devices("cpu"), pytest.mark.usefixtures("device", "as_a_new_user")]


@pytest.fixture
def as_a_new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "TREADLE_LIBRARY", "TREADLE_NVRTC_LIBRARY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TREADLE_DRIVER_LIBRARY", "none")


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def check_cmake_project(*options):
    run("cmake", "-S", ROOT / "examples/cmake", "-B", "project", *options)
    run("cmake", "--build", "project", "--parallel", str(os.cpu_count()))
    run("project/matmul_bias")


def test_find_package_after_cmake_install(build_dir):
    if not shutil.which("cmake") or not (build_dir / "cmake_install.cmake").exists():
        pytest.skip("needs CMake and its build folder")
    run("cmake", "--install", build_dir, "--prefix", "installed")
    check_cmake_project(f"-DCMAKE_PREFIX_PATH={Path('installed').resolve()}")


@pytest.mark.slow
def test_add_subdirectory():
    check_cmake_project(f"-DTREADLE_SOURCE={ROOT}", f"-DPython_EXECUTABLE={sys.executable}")


def wheel_from_sdist(python, clone):
    run(python, "-m", "pip", "install", "build")
    run(python, "-m", "build", clone, "--outdir", "dist")
    (wheel,) = Path("dist").glob("*.whl")
    assert ("cp312-abi3" in wheel.name) == (sys.version_info >= (3, 12))
    return [wheel]


SOURCES = {
    "wheel_from_sdist": wheel_from_sdist,
    "git": lambda _, clone: [f"git+{clone.as_uri()}"],
    "editable": lambda _, clone: ["--editable", clone],
}


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_pip_install(source, tmp_path):
    python, clone = tmp_path / "environment/bin/python", tmp_path / "clone"
    run("git", "clone", ROOT, clone)
    run(sys.executable, "-m", "venv", "environment")
    run(python, "-m", "pip", "install", *SOURCES[source](python, clone))
    assert run(python, "-m", "treadle", "demo").count(": ok") == 2
    check_cmake_project("-Dtreadle_ROOT=" + run(python, "-c", "import treadle; print(treadle.get_prefix(), end='')"))
