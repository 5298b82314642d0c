"""What the emulator cannot see: with the real compilers, tuned kernels must not spill registers or serialise wgmma."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import compiled_graphs
import machine_code
import pytest

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.usefixtures("device")]
each_compiler = pytest.mark.parametrize("major", [13, 12], ids=["nvrtc13", "nvrtc12"])


def find_nvrtc(major):
    """From pip, or else from the CUDA toolkit."""
    name, toolkit = f"libnvrtc.so.{major}", Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    found = [path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")]
    found += toolkit.glob(f"lib*/{name}")
    return str(found[0]) if found else pytest.skip(f"NVRTC {major} is not installed")


def explain(graph, major, *options):
    """In a process of its own, since one process has one compiler."""
    environment = os.environ | {"TREADLE_NVRTC_LIBRARY": find_nvrtc(major), "TREADLE_DRIVER_LIBRARY": "none"}
    command = [sys.executable, compiled_graphs.__file__, graph, *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return re.split(r"^(?=plan )", done.stdout, flags=re.MULTILINE)[1:]


def complaints(plan):
    """ptxas's words about the plan's tuned kernels."""
    kernels = re.findall(r"^kernel (\w+):.*\n((?:    .*\n)+)", plan, re.MULTILINE)
    assert kernels and all("spill stores" in report for _, report in kernels), plan
    return [
        f"{plan.split()[1]}: {name}: {line.strip()}"
        for name, report in kernels
        for line in report.splitlines()
        if not name.startswith("generic") and re.search(r"\(C75\d\d\)|[1-9]\d* bytes spill", line)
    ]


SLOW_GRAPHS = ["linear_kda", "linear_kda_bwd", "linear_mamba2", "linear_mamba2_bwd"]
SLOW_GRAPHS += ["depthwise_seven", "depthwise_strided", "causal_conv1d_channels", "narrow_weights_int8"]
SLOW_GRAPHS += [
    "convolution_halo",
    "convolution_statistics_boxes",
    "convolution_data_gradient_boxes",
    "integer_matmul_uint8",
]


@each_compiler
@pytest.mark.parametrize(
    "graph", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_GRAPHS)) for name in compiled_graphs.GRAPHS]
)
def test_tuned_kernels_compile_cleanly(graph, major, slow):
    plans = explain(graph, major, *["--every-plan"] * slow)
    assert not re.search(r"^step .* runs on generic_(matmul|attention)", plans[0], re.MULTILINE), plans[0]
    assert not [complaint for plan in plans for complaint in complaints(plan)]


@pytest.fixture
def listings(graph, major, tmp_path, monkeypatch):
    """The machine code of the kernels of all the graph's plans."""
    found = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm")]
    nvdisasm = found[0] if found else pytest.skip("nvdisasm is not installed")
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    explain(graph, major, "--every-plan")
    entries = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and b"\x7fELF" in path.read_bytes()]
    assert entries
    return [machine_code.disassemble(nvdisasm, entry, tmp_path / "kernel.cubin") for entry in entries]


@pytest.mark.slow
@each_compiler
@pytest.mark.parametrize("graph", [name for name in compiled_graphs.GRAPHS if re.search("attention|sparse|hstu", name)])
def test_ptxas_overwrites_no_operand_that_stays_in_registers(listings):
    for text in listings:
        assert not machine_code.overwritten_operands(text), re.search(r"\.text\.(\w+)", text)[1]


@each_compiler
@pytest.mark.parametrize("graph", ["attention_decode", pytest.param("fp8_cache_decode", marks=pytest.mark.slow)])
def test_ptxas_makes_legal_copies_of_those_with_a_cache_hint(listings):
    [text] = [text for text in listings if ".text.hopper_decode" in text]
    assert "LDGSTS" in text and not machine_code.illegal_copies(text)


QUICK_PORTABLE_GRAPHS = ["matmul_large", "attention_causal", "attention_backward_causal"]
SLOW_PORTABLE_GRAPHS = [
    *("matmul_fp32", "matmul_fp8", "epilogue_bias_gelu", "epilogue_swiglu", "moe_forward", "gemm_ladder_fp32"),
    *("attention_d64", "attention_d256", "attention_decode", "attention_backward_d64", "gemm_ladder_fp16"),
    *("gemm_ladder_tf32", "sum_ladder_fp32", "convolution_data_gradient_folding", "depthwise_three"),
    *("causal_conv1d_rows", "causal_conv1d_channels"),
]
PORTABLE_KERNELS = "(portable|ladder|folding|depthwise|causal)_"


@pytest.mark.parametrize("arch", [80, 89, 100, 120])
@pytest.mark.parametrize(
    "graph", [*QUICK_PORTABLE_GRAPHS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_PORTABLE_GRAPHS)]
)
def test_portable_kernels_compile_and_fit(graph, arch, slow):
    """Attention's largest tiles fill the registers, and leave up to eight of its loop's scalars in local memory."""
    plans = explain(graph, 13, f"--sm={arch}", *["--every-plan"] * slow)
    # In fp32, FFMA is faster than six products on small tensor cores.
    best = "".join(plans) if graph == "matmul_fp32" else plans[0]
    assert re.search(f"^step .* runs on {PORTABLE_KERNELS}", best, re.MULTILINE), plans[0]
    for complaint in (complaint for plan in plans for complaint in complaints(plan)):
        if not re.search(f": {PORTABLE_KERNELS}", complaint):
            continue
        assert "portable_attention" in complaint and int(re.search(r"(\d+) bytes spill stores", complaint)[1]) <= 32
    shared_bytes = re.findall(r"(\d+) bytes of shared memory", "".join(plans))
    assert max(map(int, shared_bytes)) <= {80: 163, 89: 99, 100: 227, 120: 99}[arch] * 1024


def test_no_kernel_has_a_load_that_may_pass_the_wait_for_its_predecessor():
    files = list((Path(__file__).parent.parent / "kernels").rglob("*.cuh"))
    assert files and not [path.name for path in files if re.search(r"\.nc\b|__ldg|__restrict__", path.read_text())]


@each_compiler
def test_the_first_compiler_on_the_path_is_used_and_shown(major):
    folders = [str(Path(find_nvrtc(version)).parent) for version in (major, 12, 13)]
    settings = {
        "TREADLE_LIBRARY_PATH": ":".join(folders),
        "TREADLE_NVRTC_LIBRARY": "",
        "TREADLE_DRIVER_LIBRARY": "none",
    }
    report = subprocess.check_output([sys.executable, "-m", "treadle", "info", "--json"], env=os.environ | settings)
    assert json.loads(report)["libraries"]["nvrtc"]["version"].startswith(f"{major}.")
