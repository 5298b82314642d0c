"""DDP, FSDP2 and DTensor."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.devices("cpu")
def test_two_ranks_give_the_results_of_one(device, tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path / "store"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
