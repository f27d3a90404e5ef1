"""The suite's plugins, each on a small suite of its own in another process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
AS_A_REAL_GPU = """
import stand_in
stand_in.install("kernels")
stand_in.real_gpu_present = lambda: True
"""


def copy_merge_kernels(source, target):
    index = json.loads((source / "index.json").read_text())
    index["kernels"] = [
        kernel
        for kernel in index["kernels"]
        if kernel["family"] == "merge"
        and (kernel["config"]["item_bytes"], kernel["config"]["many_parts"]) == (4, False)
    ]
    target.mkdir()
    (target / "index.json").write_text(json.dumps(index))
    for kernel in index["kernels"]:
        for suffix in ("cubin", "ptx"):
            shutil.copy(source / f"{kernel['name']}.{suffix}", target)


@pytest.fixture
def small_suite(testbed, driver, tmp_path):
    """Runs pytest on one test that merges states, with an index of that kernel's two variants."""
    tests, kernels = tmp_path / "tests", tmp_path / "kernels"
    shutil.copytree(SUITE / "plugins", tests / "plugins")
    shutil.copy(SUITE / "conftest.py", tests)
    copy_merge_kernels(testbed.kernels, kernels)
    (tmp_path / "as_a_real_gpu.py").write_text(AS_A_REAL_GPU)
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


def test_on_an_h100_the_ampere_kernels_run_as_their_stand_ins(small_suite, testbed, tmp_path):
    as_real = ("-p", "as_a_real_gpu")
    assert "no sm_90 build of the sm_80 kernels" in small_suite(*as_real).stdout
    if not testbed.ampere_on_hopper:
        pytest.skip("this build has no stand_ins folder")
    copy_merge_kernels(testbed.kernels / "stand_ins", tmp_path / "kernels" / "stand_ins")
    assert "3 passed" in small_suite(*as_real).stdout
    assert "these variants:\nmerge-sm_80" in small_suite(*as_real, archs=["sm_90"]).stdout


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


def test_a_wheel_must_have_the_cubins_under_test(small_suite, tmp_path):
    package = tmp_path / "aot_attention"
    source = package.resolve()
    package.unlink()
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("_kernels"))
    shutil.copytree(tmp_path / "kernels", package / "_kernels")
    (tmp_path / "aot_attention-1.dist-info").mkdir()
    assert "3 passed" in small_suite().stdout
    cubin = next((package / "_kernels").glob("*.cubin"))
    cubin.write_bytes(cubin.read_bytes() + b"\0")
    assert f"the installed wheel differ in {cubin.name}:" in small_suite().stderr
