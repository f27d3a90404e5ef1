"""What the wheel and the sdist hold."""

import re
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest

import aot_attention
from aot_attention._catalog import Catalog
from aot_attention._versions import OLDEST

CHECKOUT = Path(__file__).parents[2]
PACKAGE = Path(aot_attention.__file__).parent


@pytest.fixture
def wheel():
    installed = list(PACKAGE.parent.glob("aot_attention-*.dist-info"))
    if not installed:
        pytest.skip("aot_attention was not installed from a wheel")
    return metadata.Distribution.at(installed[0])


def test_the_sdist_has_the_builds_source_and_none_of_its_output(tmp_path, monkeypatch):
    backend = pytest.importorskip("scikit_build_core.build")
    monkeypatch.chdir(CHECKOUT)
    with tarfile.open(tmp_path / backend.build_sdist(str(tmp_path))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {
        "build/aot_build/__main__.py",
        "runtime/native/python/module.cpp",
        "manifest.toml",
        "tuning.json",
        "NOTICE",
    } <= names
    assert [name for name in names if name.endswith((".so", ".cubin", ".pyc"))] == []


def test_the_wheel_serves_every_python_and_needs_two_packages(wheel):
    assert re.search(r"^Tag: cp310-abi3-", wheel.read_text("WHEEL"), re.MULTILINE)
    assert {re.match(r"[\w-]+", line)[0] for line in wheel.requires if "extra ==" not in line} == {
        "cuda-bindings",
        "numpy",
    }


def test_the_wheel_holds_python_one_extension_and_the_indexed_cubins(wheel):
    files = {
        str(path.relative_to("aot_attention"))
        for path in wheel.files
        if path.name != "aot-attention"  # the console command, which pip writes
        if not path.parts[0].endswith(".dist-info") and path.suffix not in (".py", ".pyi", ".pyc")
    }
    kernels = Catalog(PACKAGE / "_kernels").kernels
    cubins = {f"_kernels/{kernel.name}.cubin" for kernel in kernels}
    assert files == {"py.typed", "_native.abi3.so", "_kernels/index.json", *cubins}
    assert {kernel.target for kernel in kernels} <= {"sm_80", "sm_90a"}


def test_the_console_command_is_installed(wheel):
    [command] = wheel.entry_points.select(group="console_scripts")
    assert command.name == "aot-attention" and command.load()(["info"]) == 0


def test_a_clone_does_not_hide_an_installed_package_named_kernels(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("installed = True")
    code = f"import sys; sys.path.append({str(tmp_path)!r}); from kernels import installed"
    subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, check=True)


def test_the_oldest_frameworks_that_are_accepted_are_those_that_are_tested():
    text = (CHECKOUT / "pyproject.toml").read_text(encoding="utf-8")
    group = re.search(r"^oldest = \[(.*?)^\]", text, re.MULTILINE | re.DOTALL)[1]
    pins = dict(re.findall(r'"(\w+)[\w-]*==([\d.]+?)(?:\.0)?"', group))
    assert {name: pins[name] for name in OLDEST} == OLDEST


def test_the_notice_credits_every_vendored_header():
    notice = (CHECKOUT / "NOTICE").read_text(encoding="utf-8")
    vendored = [
        path for licence in CHECKOUT.glob("runtime/**/LICENSE") for path in licence.parent.iterdir()
    ]
    assert vendored
    assert [path for path in vendored if str(path.relative_to(CHECKOUT)) not in notice] == []
