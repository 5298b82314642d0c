"""Compiles and runs whole programs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import treadle

ROOT = Path(__file__).parent.parent
PACKAGE = Path(treadle.__file__).parent
LINK = ["-DTREADLE_LINKED", f"-L{PACKAGE}", f"-Wl,-rpath,{PACKAGE}", "-ltreadle"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "TREADLE_DRIVER_LIBRARY": "none"}


def run(*command, status=0, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    if done.returncode != status:
        pytest.fail(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}", pytrace=False)
    return done.stdout + done.stderr


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def compile_program(source, folder, *flags):
    compiler = ["cc", "-std=c11"] if source.suffix == ".c" else ["c++", "-std=c++17"]
    program = folder / source.stem
    run(*compiler, "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{ROOT}/include", source, "-o", program, *flags)
    return program


def environment_for(device):
    return {} if device.is_gpu else NO_GPU
