"""The kernel cache on disk, seen from fresh processes."""

import os
import shutil
import stat

import layer
import pytest

pytestmark = pytest.mark.devices("emulated", "cuda")

NEGATE = """
import harness, numpy as np
for dtype in {}:
    g = harness.Device.named("cuda").graph()
    assert g.run(g.neg(g.input(np.ones(8, dtype)))).tolist() == [-1] * 8
"""
ONE_KERNEL = NEGATE.format(["float32"])


def counts(cache, code=ONE_KERNEL, **environment):
    """How many kernels the process compiled, and how many it read."""
    info = layer.python(code, TREADLE_CACHE_DIR=cache, **environment)[1]
    return info["compiled"], info["read_from_disk"]


def entries(cache):
    return sorted((cache / "kernels").glob("treadle-kernel-*"))


def test_a_kernel_is_compiled_once_and_kept_private(device, tmp_path):
    assert [counts(tmp_path), counts(tmp_path)] == [(1, 0), (0, 1)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "kernels", *entries(tmp_path))] == [0o700, 0o600]


def test_a_damaged_entry_is_replaced(device, tmp_path):
    counts(tmp_path)
    (entry,) = entries(tmp_path)
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:-900] + bytes([whole[-900] ^ 1]) + whole[-899:]):
        entry.write_bytes(damaged)
        assert counts(tmp_path) == (1, 0)
    assert counts(tmp_path) == (0, 1)


def test_an_edited_kernel_is_noticed_whatever_its_file_times(device, tmp_path):
    edited = shutil.copytree(layer.TESTS.parent / "kernels", tmp_path / "edited")
    assert counts(tmp_path, TREADLE_KERNEL_DIR=edited) == (1, 0)
    header, times = edited / "types.h", (edited / "types.h").stat()
    header.write_text(header.read_text().replace("The types", "Our types"))
    os.utime(header, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert counts(tmp_path, TREADLE_KERNEL_DIR=edited) == (1, 0)


def test_processes_fill_an_empty_cache_together_while_one_is_killed(device, slow, tmp_path):
    code = "print('compiling', flush=True)" + ONE_KERNEL
    victim, *others = (
        layer.start_python(code, TREADLE_CACHE_DIR=tmp_path, TMPDIR=tmp_path) for _ in range(16 if slow else 4)
    )
    victim.stdout.readline()
    victim.kill()
    victim.communicate()
    for process in others:
        layer.finish(process)
    assert counts(tmp_path) == (0, 1)


def test_the_least_recently_used_entries_go_and_other_files_stay(device, tmp_path):
    counts(tmp_path)
    (used,) = entries(tmp_path)
    old, recent, foreign = (tmp_path / "kernels" / name for name in ("treadle-kernel-a", "treadle-kernel-b", "notes"))
    for age, path in enumerate([used, foreign, old, recent], 1):
        if path != used:
            path.write_bytes(bytes(600_000))
        os.utime(path, (age, age))
    assert counts(tmp_path, NEGATE.format(["float32", "float16"]), TREADLE_CACHE_LIMIT_MB=1) == (1, 1)
    assert [path.exists() for path in (used, foreign, old, recent)] == [True, True, False, True]


def test_a_folder_that_others_can_write_is_not_trusted(device, tmp_path):
    counts(tmp_path)
    (tmp_path / "kernels").chmod(0o777)
    assert counts(tmp_path) == (1, 0)


def test_a_cache_that_cannot_be_written_only_costs_time(device, tmp_path):
    (tmp_path / "file").touch()
    assert counts(tmp_path / "file") == (1, 0)
