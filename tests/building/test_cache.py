"""What the cache reuses, and that nothing poisons it."""

import signal

import pytest

from aot_attention._catalog import Catalog

from .projects import BOTH, Project, compiled, reverse

# The build, killed with its workers when half of its Nth file is on the disk.
KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys
from aot_build.__main__ import main

remaining, write = int(sys.argv[1]), pathlib.Path.write_bytes

def write_or_die(path, data):
    global remaining
    remaining -= 1
    if not remaining:
        write(path, data[: len(data) // 2])
        os.killpg(0, signal.SIGKILL)
    write(path, data)

pathlib.Path.write_bytes = write_or_die
main(sys.argv[2:])
"""


def test_two_cold_builds_at_once_in_another_folder_give_the_same_bytes(project, built):
    processes = [project.start(BOTH, "--development") for _ in range(2)]
    for process in processes:
        _, log = process.communicate()
        assert process.returncode == 0, log
    assert project.files() == built.files()


def test_a_rebuild_compiles_nothing_and_never_imports_the_dsl(warm, built):
    log = warm.run(BOTH, "--development", python=("-X", "importtime", "-m", "aot_build"))
    assert compiled(log) == []
    assert "aot_build.pipeline" in log and " cutlass" not in log
    assert warm.files() == built.files()


def test_an_edit_to_an_imported_module_rebuilds_only_its_family(warm):
    warm.edit("sizes.py", "128", "256")
    assert compiled(warm.run(BOTH)) == ["fill-sm_80-offset1", "fill-sm_90-offset1"]
    assert Catalog(warm.output).kernels[0].threads == 256


def test_an_edit_to_an_included_header_rebuilds_only_its_family(warm, built):
    warm.edit("mirror.cuh", "- 1 -", "- 2 -")
    assert compiled(warm.run(BOTH)) == ["reverse-sm_80-float"]
    assert warm.files()["reverse-sm_80-float.cubin"] != built.files()["reverse-sm_80-float.cubin"]


def test_a_setting_outside_the_name_is_in_the_cache_key(warm):
    assert compiled(warm.run(reverse() + "settings = {length = 96}")) == ["reverse-sm_80-float"]


def test_an_edit_during_a_build_does_not_poison_the_cache(project, built):
    process = project.start(BOTH, "--jobs=1")
    assert "3 to compile" in process.stderr.readline()
    project.edit("mirror.cuh", "- 1 -", "- 2 -")
    assert process.wait() == 0, process.stderr.read()
    process.stderr.close()
    assert (
        project.files()["reverse-sm_80-float.cubin"] == built.files()["reverse-sm_80-float.cubin"]
    )
    assert compiled(project.run(BOTH)) == ["reverse-sm_80-float"]


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_cache_entry_is_compiled_again(project, damage):
    project.run(reverse())
    before = project.files()
    for path in project.cache.rglob("*.zip"):
        data = bytearray(path.read_bytes())
        data[60] ^= 0xFF
        path.write_bytes(data[:50] if damage == "truncated" else data)
    assert compiled(project.run(reverse())) == ["reverse-sm_80-float"]
    assert project.files() == before


def test_an_interrupted_build_leaves_no_output_and_the_next_one_succeeds(project, built):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may ignore it
    process = project.start(BOTH, "--development", "--jobs=1")
    signal.signal(signal.SIGINT, previous)
    assert "3 to compile" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    _, log = process.communicate()
    assert process.returncode == 130 and "Traceback" not in log, log
    assert not project.output.exists()
    project.run(BOTH, "--development")
    assert project.files() == built.files()


@pytest.mark.parametrize(("writes", "folder"), [(1, "cache"), (2, "cache"), (3, "out")])
def test_a_build_killed_in_a_write_leaves_no_half_file_in_use(project, built, writes, folder):
    """It writes the description, its worker the cubin's entry, and then it writes the output."""
    project.run(reverse(), python=("-c", KILLED_WHILE_WRITING, str(writes)), status=-signal.SIGKILL)
    assert len(list((project.root / folder).rglob("*.partial"))) == 1
    assert len(list(project.cache.rglob("*.zip"))) == writes - 1
    project.run(reverse())
    name = "reverse-sm_80-float.cubin"
    assert project.files()[name] == built.files()[name]


def test_two_builds_at_once_of_different_sources_keep_their_own_entries(project, built):
    other = Project(project.root / "other")
    other.cache = project.cache
    other.edit("mirror.cuh", "- 1 -", "- 2 -")
    for process in [each.start(reverse()) for each in (project, other)]:
        _, log = process.communicate()
        assert process.returncode == 0, log
    name = "reverse-sm_80-float.cubin"
    edited = other.files()[name]
    assert compiled(project.run(reverse())) == compiled(other.run(reverse())) == []
    assert project.files()[name] == built.files()[name] != edited == other.files()[name]
