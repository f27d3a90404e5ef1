"""The sm_80 kernels, assembled for the cards that the default build leaves out."""

import subprocess
import sys

import pytest

import stand_in
from aot_build.generations import CHECKOUT
from aot_build.variant import EXTRA_TARGETS

from .projects import BOTH

DEMOS_KERNEL = "--only=forward_ampere-sm_80-bfloat16-head_dim128-value_dim128"


@pytest.mark.timeout(600)
def test_each_card_loads_its_own_cubins_and_gets_the_right_result(tmp_path):
    pytest.importorskip("nvidia_cutlass_dsl", reason="needs the build's toolchain")
    extras = [f"--extra-arch={target}" for target in EXTRA_TARGETS]
    options = ["--development", "--no-stand-ins", f"--output={tmp_path}", DEMOS_KERNEL]
    subprocess.run(
        [sys.executable, "-m", "aot_build", *options, *extras], cwd=CHECKOUT / "build", check=True
    )
    for target in EXTRA_TARGETS:
        command = [*stand_in.command(tmp_path, gpus=[target]), "-m", "aot_attention"]
        shown, checked = (
            subprocess.check_output([*command, name], text=True) for name in ("info", "demo")
        )
        assert f"assembled for {target}, where they have never run" in shown
        assert "forward_ampere-sm_80" in checked and "The result matches" in checked


def test_a_later_build_without_them_removes_them(warm):
    warm.run(BOTH, "--extra-arch=sm_100")
    assert {"sm_100/fill-sm_80-offset1.cubin", "sm_100/index.json"} < warm.files().keys()
    warm.run(BOTH)
    assert not (warm.output / "sm_100").exists()


def test_they_need_an_sm_80_kernel(warm):
    assert "none is selected" in warm.fail(BOTH, "--extra-arch=sm_100", "--only=*sm_90*")
