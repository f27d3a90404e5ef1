"""python -m aot_attention selftest."""

import json
import re
from fnmatch import fnmatch

import pytest

from aot_attention.__main__ import main
from aot_attention._launch import driver as _driver
from checking import PUBLIC_FUNCTIONS

FORWARD = "forward_hopper-sm_90-bfloat16-head_dim96-*"
FORWARD_HELPERS = ("sequence_table-*", "copy-*", "merge-*")


@pytest.fixture
def selftest_of(driver, testbed, tmp_path, capsys):
    """Runs it on a build of the variants that match. Returns the status, and lines by outcome."""

    def run(*patterns, edit=lambda entry: entry):
        index = json.loads((testbed.kernels / "index.json").read_text())
        kept = [k for k in index["kernels"] if any(fnmatch(k["name"], p) for p in patterns)]
        for entry in kept:
            cubin = f"{entry['name']}.cubin"
            (tmp_path / cubin).symlink_to((testbed.kernels / cubin).resolve())
        (tmp_path / "index.json").write_text(json.dumps(index | {"kernels": list(map(edit, kept))}))
        with _driver.override(catalog=tmp_path):
            status = main(["selftest"])
        output = capsys.readouterr().out
        outcomes = ("passed", "skipped", "FAILED")
        return status, {word: re.findall(rf"^{word} +(.*)", output, re.M) for word in outcomes}

    return run


@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "sm_86"], indirect=True)
def test_it_checks_every_function_and_variant(arch, testbed, capsys, monkeypatch):
    if testbed.driver:  # The variants' own tests, not this, must show that each one is tested.
        monkeypatch.setattr(testbed.driver, "executed", set())
    status, output = main(["selftest"]), capsys.readouterr().out
    assert status == 0, output
    assert "skipped" not in output
    assert set(re.findall(r"^passed +([\w.]+),", output, re.M)) == PUBLIC_FUNCTIONS
    gpu = _driver.device(0)
    own = [kernel for kernel in gpu.catalog.kernels if kernel.arch == gpu.arch]
    fitting = {kernel.name for kernel in own if kernel.shared_bytes <= gpu.shared_bytes}
    assert f"Launched {len(fitting)} of {len(fitting)} kernels" in output
    if testbed.driver:
        assert testbed.driver.executed == fitting


def test_a_filtered_build_passes(selftest_of):
    status, lines = selftest_of(FORWARD, *FORWARD_HELPERS, "backward_prepare-*")
    assert (status, lines["FAILED"]) == (0, [])
    assert len(lines["passed"]) > 6
    *calls, helper = lines["skipped"]
    assert all("this build has no" in call for call in calls)
    assert re.match("backward_prepare.*none of the kernels it serves", helper)


def test_a_helper_whose_call_this_build_lacks_is_skipped(selftest_of):
    status, lines = selftest_of(FORWARD, *FORWARD_HELPERS, "work_order-*")
    assert (status, lines["FAILED"]) == (0, [])
    assert re.match("work_order.*a call that was skipped", lines["skipped"][-1])


def test_a_variant_that_lacks_its_helper_fails(selftest_of):
    status, lines = selftest_of("rotary-*", "backward_hopper-sm_90-float16-head_dim64")
    (failed,) = lines["FAILED"]
    assert status == 1
    assert re.match("backward_hopper.*no call launched it", failed)
    assert "no backward_prepare kernel" in lines["skipped"][0]


def test_a_family_with_no_recipe_fails(selftest_of):
    def renamed(entry):
        return entry | {"family": entry["family"].replace("append", "novel")}

    status, lines = selftest_of("rotary-*", "append-*", edit=renamed)
    assert (status, lines["FAILED"]) == (1, ["append-sm_90: no call launched it"])


@pytest.mark.parametrize(
    "patterns",
    [
        [FORWARD],
        ["decode-sm_90-float16-head_dim64", "decode_combine-*"],
        ["backward_hopper-sm_90-bfloat16-head_dim64", "backward_[pft]*"],
        ["mla_hopper-sm_90-bfloat16-cluster1", "mla_combine-*"],
        ["sparse_attend-sm_90-bfloat16-head_dim64-*"],
    ],
    ids=lambda patterns: patterns[0].partition("-")[0],
)
def test_a_wrong_exponential_fails(selftest_of, driver, patterns):
    """Every 2^x becomes 2^(0.9 x): the results stay finite and plausible."""
    exponential = re.compile(r"ex2\.approx(?:\.ftz)?\.f32\s+([^,\s]+),\s*([^;\s]+);")
    driver.edit_ptx = lambda ptx: exponential.sub(
        r"mul.f32 \1, \2, 0f3F666666; ex2.approx.ftz.f32 \1, \1;", ptx
    )
    status, lines = selftest_of(*patterns, "rotary-*")
    assert status == 1
    error = re.search(rf"\({patterns[0].rstrip('*')}.*\): largest error (\S+),", lines["FAILED"][0])
    assert float(error[1]) < 10
    assert all(line.startswith("apply_rotary") for line in lines["passed"])
