#!/usr/bin/env python3
"""Writes the operations of the C++ and Python interfaces, and their reference pages, from the library's op table.

Run it after building a change to an OpDef. It needs clang-format and ruff.
"""

import argparse
import ctypes
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from generator import cpp, docs, python
from generator.model import Family, read_families

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = (cpp.FOLDER, python.FOLDER, docs.FOLDER)
REPORT_OPS = 0


def load_families(library: Path) -> list[Family]:
    """Goes around the Python package, which does not import while its generated part is stale."""
    report = ctypes.c_char_p()
    if ctypes.CDLL(str(library.resolve())).treadle_report(REPORT_OPS, ctypes.byref(report)) or not report.value:
        sys.exit(f"{library} did not report its ops")
    return read_families(json.loads(report.value))


def formatted(files: dict[str, str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        for settings in (".clang-format", "pyproject.toml"):
            shutil.copy(ROOT / settings, folder)
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        subprocess.run(["clang-format", "-i", *(n for n in files if n.endswith(".hpp"))], cwd=folder, check=True)
        subprocess.run(["ruff", "check", "--quiet", "--fix-only", python.FOLDER], cwd=folder, check=True)
        subprocess.run(["ruff", "format", "--quiet", python.FOLDER], cwd=folder, check=True)
        return {name: Path(folder, name).read_text() for name in files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    parser.add_argument("--library", type=Path, default=ROOT / "python/treadle/libtreadle.so")
    arguments = parser.parse_args()

    families = load_families(arguments.library)
    wanted = formatted(cpp.files(families) | python.files(families) | docs.files(families))
    present = {
        str(path.relative_to(ROOT)): path.read_text()
        for pattern in (*(f"{folder}/*.*" for folder in FOLDERS), docs.INDEX)
        for path in ROOT.glob(pattern)
    }
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if arguments.check and stale:
        sys.exit(f"out of date; run tools/generate.py: {', '.join(stale)}")
    for name in stale:
        print(name)
        if name in wanted:
            (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (ROOT / name).write_text(wanted[name])
        else:
            (ROOT / name).unlink()


if __name__ == "__main__":
    main()
