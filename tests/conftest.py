"""Options and fixtures for all the tests. docs/testing.md describes them."""

import os
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=["cpu", "emulated", "cuda"],
        help="where graphs run; may be repeated (default: cpu and emulated)",
    )
    parser.addoption("--slow", action="store_true", help="also run the sweeps (implied by --device=cuda)")
    parser.addoption("--build-dir", type=Path, default=ROOT / "build", help="the CMake build folder")


def devices(config):
    return config.getoption("device") or ["cpu", "emulated"]


def pytest_configure(config):
    config.addinivalue_line("markers", "devices(*names): run only on these of cpu, emulated and cuda")
    # The tests are of treadle's own kernels. Those in tests/vendor turn the libraries on.
    os.environ["TREADLE_VENDOR_ENGINES"] = "off"
    os.environ.setdefault("TREADLE_COMPILE_AHEAD", "0")  # Few tests would use what it compiles.
    if "emulated" not in devices(config):
        return
    if "cuda" in devices(config):
        raise pytest.UsageError("the emulator takes the place of the CUDA driver, so one run cannot have both")
    emulator = config.getoption("build_dir").resolve() / "libtreadle_emulator.so"
    if not emulator.exists():
        raise pytest.UsageError(f"{emulator} is missing; build with -DTREADLE_BUILD_TESTS=ON, or pass --device=cpu")
    os.environ["TREADLE_DRIVER_LIBRARY"] = os.environ["TREADLE_NVRTC_LIBRARY"] = str(emulator)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("devices")
        names = [name for name in devices(metafunc.config) if only is None or name in only.args]
        metafunc.parametrize("device", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if not is_slow_run(config):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def is_slow_run(config):
    return config.getoption("slow") or "cuda" in devices(config)


@pytest.fixture(autouse=True)
def tuning_dir(tmp_path_factory, monkeypatch):
    """Where this test's autotuning is stored, so that it reorders no other test's plans. It does not exist yet."""
    folder = tmp_path_factory.getbasetemp() / "tunings" / uuid.uuid4().hex
    monkeypatch.setenv("TREADLE_TUNING_DIR", str(folder))
    return folder


@pytest.fixture
def device(request):
    """Each device of this run."""
    from harness import Device

    return Device.named(request.param)


@pytest.fixture
def slow(pytestconfig):
    """Whether this run includes the sweeps, for a test that scales itself."""
    return is_slow_run(pytestconfig)


@pytest.fixture
def rng():
    """A random generator with a fixed seed."""
    import numpy

    return numpy.random.default_rng(0)


@pytest.fixture
def build_dir(pytestconfig):
    return pytestconfig.getoption("build_dir").resolve()
