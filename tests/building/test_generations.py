"""The setting that picks CUDA 12 or 13, and the refusal of a toolchain that does not match."""

import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from aot_build import wheel_metadata
from aot_build.errors import BuildError
from aot_build.generations import CHECKOUT, GENERATIONS

from .projects import family, reverse

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A build that wants another compiler than the installed one, though every version is as pinned.
WANTING = """
import dataclasses, sys
from aot_build.__main__ import GENERATIONS, main

usual = GENERATIONS["12"]
toolchain = dataclasses.replace(usual.toolchain, cuda=sys.argv[1])
GENERATIONS["12"] = dataclasses.replace(usual, toolchain=toolchain)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    return pytest.importorskip("scikit_build_core.build")


def test_pip_and_the_builder_group_install_the_same():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))
    assert project["build-system"]["requires"] == project["dependency-groups"]["builder"]


@pytest.mark.parametrize("major", GENERATIONS)
def test_every_part_of_a_toolchain_is_pinned(major):
    toolchain = GENERATIONS[major].toolchain
    pins = dict(requirement.split("==") for requirement in GENERATIONS[major].requirements())
    files = (toolchain.nvrtc, toolchain.ptxas, *toolchain.includes)
    assert {*toolchain.dsl, *(distribution for distribution, _ in files)} <= pins.keys()
    for compiler, _ in (toolchain.nvrtc, toolchain.ptxas):
        assert pins[compiler].startswith(f"{toolchain.cuda}.")
    assert toolchain.oldest_driver == int(major) * 1000


@pytest.mark.parametrize(
    ("settings", "nvrtc", "label", "needs"),
    [
        ({}, "nvidia-cuda-nvrtc-cu12", "", "CUDA 12, NVIDIA driver 525"),
        ({"kernels.cuda": "12"}, "nvidia-cuda-nvrtc-cu12", "", "CUDA 12, NVIDIA driver 525"),
        ({"kernels.cuda": "13"}, "nvidia-cuda-nvrtc", "cu13", "CUDA 13, NVIDIA driver 580"),
    ],
)
def test_one_setting_picks_compilers_and_version(backend, tmp_path, settings, nvrtc, label, needs):
    names = [line.partition("==")[0] for line in backend.get_requires_for_build_wheel(settings)]
    assert [name for name in names if "nvrtc" in name] == [nvrtc]
    assert ("nvidia-cutlass-dsl-libs-cu13" in names) == bool(label)
    folder = backend.prepare_metadata_for_build_wheel(str(tmp_path), settings)
    wheel = metadata.Distribution.at(tmp_path / folder)
    assert wheel.version.partition("+")[2] == label
    assert needs in wheel.metadata["Summary"]


@pytest.mark.parametrize("value", ["11", "12.9", "cu13", ""])
def test_a_wrong_setting_is_refused_before_any_download(backend, value):
    with pytest.raises(SystemExit, match=r"kernels\.cuda: .* must be 12 or 13"):
        backend.get_requires_for_build_wheel({"kernels.cuda": value})


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        ("sys", "version_info", (3, 15, 0), r"Python 3\.14 or older.*pip wheel"),
        ("sysconfig", "get_config_var", {"Py_GIL_DISABLED": 1}.get, "free-threaded"),
    ],
)
def test_a_python_that_cannot_build_is_told_so(monkeypatch, module, name, value, message):
    monkeypatch.setattr(wheel_metadata, module, SimpleNamespace(**{name: value}))
    with pytest.raises(SystemExit, match=message):
        wheel_metadata.get_requires_for_dynamic_metadata({})


def test_the_other_generation_is_refused_even_with_a_warm_cache(warm):
    message = warm.fail(reverse(), "--cuda=13")
    assert "libs-cu13 is not installed" in message and "--group cuda13" in message
    assert not warm.output.exists()


def test_another_version_of_one_package_is_refused(monkeypatch):
    installed = dict(requirement.split("==") for requirement in GENERATIONS["12"].requirements())
    monkeypatch.setattr(metadata, "version", installed.get)
    GENERATIONS["12"].check_installed()
    installed["nvidia-cuda-nvrtc-cu12"] = "12.4.127"
    with pytest.raises(BuildError, match=r"CUDA 12: nvidia-cuda-nvrtc-cu12 is 12\.4\.127, but"):
        GENERATIONS["12"].check_installed()


@pytest.mark.parametrize(
    ("wanted", "tables", "message"),
    [
        ("13.4", family("fill", ["sm_80"], "{offset = 1}"), "driver is too old"),
        ("11.8", family("fill", ["sm_80"], "{offset = 1}"), "without nvidia-cutlass-dsl-libs-cu12"),
        ("13.4", reverse(), "CUDA 12.9 assembled it, but this build is for CUDA 13.4"),
    ],
    ids=["older DSL", "newer DSL", "assembler"],
)
def test_a_compiler_of_another_version_is_refused(project, wanted, tables, message):
    assert message in project.run(tables, python=("-c", WANTING, wanted), status=1)
    assert not project.output.exists()
