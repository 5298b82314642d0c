import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]


@pytest.fixture
def make(device):
    """Leaves in the type that each device is tuned for. On the emulator they are on the CPU, and the graphs are not."""
    import torch
    from torch_cases import Maker
    from torch_emulation import OnEmulator

    if device.name == "emulated":
        with OnEmulator(device.handle):
            yield Maker("cpu", torch.bfloat16)
    else:
        yield Maker(device.name, torch.bfloat16 if device.is_gpu else torch.float32)
