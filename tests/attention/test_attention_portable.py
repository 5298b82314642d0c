"""The mma.sync kernels, on a GPU that stands in for earlier ones. With TREADLE_ARCH set, all the other tests of this
folder run on them too."""

import pytest
from attention_graphs import check_backward, check_forward
from attention_problem import FP16, Problem
from attention_score_mods import SOFT_CAP

pytestmark = pytest.mark.devices("emulated", "cuda")
slow = pytest.mark.slow
LENGTHS = {"queries": [0, 300, 5, 130], "keys": [1, 333, 0, 129]}
CAUSAL = {"right": 0, "bottom_right": True}
# The two sizes of shared memory, with each class of head size. Between them they have every shape of tile.
TILES = [
    (80, 128, 128),
    (89, 128, 128),
    *(
        pytest.param(arch, *sizes, marks=slow)
        for arch in (80, 89)
        for sizes in [(64, 64), (80, 40), (192, 128), (256, 256), (250, 3)]
    ),
]


@pytest.fixture(autouse=True)
def earlier_gpu(monkeypatch):
    monkeypatch.setenv("TREADLE_ARCH", "80")


@pytest.mark.parametrize("arch, size, v_size", TILES)
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_each_tile(device, monkeypatch, check, arch, size, v_size):
    monkeypatch.setenv("TREADLE_ARCH", str(arch))
    check(device, Problem(**LENGTHS, **CAUSAL, k_heads=1, size=size, v_size=v_size), "portable")


def test_paged_decode_is_split(device):
    lengths = {"queries": [1, 1, 0, 2], "keys": [45, 4500, 7, 0]}
    check_forward(device, Problem(**lengths, heads=8, k_heads=2, page=48, sink=True), "split")


@slow
@pytest.mark.parametrize("check", [check_forward, check_backward])
@pytest.mark.parametrize("options", [{"blocks": (64, 64), "mask_mod": True}, {"bounds": 3, "hstu": True, "bias": "qk"}])
def test_sparse_and_hstu(device, check, options):
    check(device, Problem(**LENGTHS, k_heads=1, size=128, **options), "portable")


def test_options_together_in_a_fixed_order(device):
    options = {"score_mod": SOFT_CAP, "bias": "hqk", "dropout": 0.25, "sink": True, "deterministic": True}
    problem = Problem([140, 33], [264, 70], heads=4, k_heads=2, left=100, right=60, dtype=FP16, **options)
    check_backward(device, problem, "portable")  # With dropout, this checks the forward pass too.
