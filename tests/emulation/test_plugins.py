"""The suite's plugins, each on a small suite of its own in another process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from plugins.testbed import differing_cubins

SUITE = Path(__file__).parents[1]
MERGING_TEST = """
import numpy as np, pytest, aot_attention

def merge():
    arrays = np.zeros((2, 1, 1, 1, 8), np.float32), np.zeros((2, 1, 1, 1), np.float32)
    aot_attention.merge_states(*map(aot_attention.to_device, arrays))

@pytest.mark.parametrize("arch", ARCHS, indirect=True)
def test_merge(arch, request):
    BODY
"""


@pytest.fixture
def small_suite(testbed, driver, tmp_path):
    """Runs pytest on one test that merges states, with an index of that kernel's two variants."""
    tests, kernels = tmp_path / "tests", tmp_path / "kernels"
    shutil.copytree(SUITE / "plugins", tests / "plugins")
    shutil.copy(SUITE / "conftest.py", tests)
    index = json.loads((testbed.kernels / "index.json").read_text())
    index["kernels"] = [
        kernel
        for kernel in index["kernels"]
        if kernel["family"] == "merge"
        and (kernel["config"]["item_bytes"], kernel["config"]["many_parts"]) == (4, False)
    ]
    kernels.mkdir()
    (kernels / "index.json").write_text(json.dumps(index))
    for kernel in index["kernels"]:
        for suffix in ("cubin", "ptx"):
            shutil.copy(testbed.kernels / f"{kernel['name']}.{suffix}", kernels)
    # Away from its dist-info the package is no wheel, so it takes kernels that are not its own.
    (tmp_path / "aot_attention").symlink_to(Path(sys.modules["aot_attention"].__file__).parent)

    def run(*options, archs=("sm_90", "sm_80"), body="merge()"):
        source = MERGING_TEST.replace("ARCHS", repr(archs)).replace("BODY", body)
        (tests / "test_small.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "tests", "--kernels=kernels", "-ra", *options]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        environment["PYTHONPATH"] = str(SUITE)
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_a_full_run_that_launches_every_variant_passes_across_workers(small_suite):
    result = small_suite("--numprocesses=2")
    assert (result.returncode, "3 passed" in result.stdout) == (0, True), result.stdout


def test_a_full_run_names_the_variant_that_was_never_launched(small_suite):
    result = small_suite(archs=["sm_90"])
    assert result.returncode == 1
    assert "no test launched these variants:\nmerge-sm_80" in result.stdout


def test_a_launch_that_is_only_recorded_does_not_count(small_suite):
    result = small_suite(body="request.getfixturevalue('driver').execute = False; merge()")
    assert "1 failed, 2 passed" in result.stdout


def test_a_partial_run_skips_the_check(small_suite):
    result = small_suite("-k", "sm_90")
    assert (result.returncode, "only a run of the whole suite" in result.stdout) == (0, True)


def test_a_fault_fails_a_test_that_swallows_the_drivers_error(small_suite):
    body = (
        "request.getfixturevalue('driver').edit_ptx = lambda ptx: ptx.replace('ret;', 'trap;')\n"
        "    pytest.raises(aot_attention.DriverError, merge)"
    )
    result = small_suite("-k", "sm_90", body=body)
    assert result.returncode == 1
    assert "EmulationError: the kernel trapped" in result.stdout


def test_cubins_that_differ_from_the_wheels_are_found(tmp_path):
    contents = {"built": {"a": "1", "b": "2", "c": "3"}, "wheel": {"a": "1", "b": "9", "d": "4"}}
    for folder, cubins in contents.items():
        (tmp_path / folder).mkdir()
        for name, text in cubins.items():
            (tmp_path / folder / f"{name}.cubin").write_text(text)
    found = differing_cubins(tmp_path / "built", tmp_path / "wheel")
    assert found == ["b.cubin", "c.cubin", "d.cubin"]
