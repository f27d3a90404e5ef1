"""The release check, on a made-up wheel with one planted fault at a time."""

import json
import zipfile
from pathlib import Path

import pytest

from aot_attention import _native
from aot_build import wheel_audit

from .projects import BOTH

NAME = "aot_attention-1.0-cp310-abi3-linux_x86_64.whl"
KERNELS = "aot_attention/_kernels/"
EXTENSION = "aot_attention/_native.abi3.so"
NOTICE = "aot_attention-1.0.dist-info/licenses/NOTICE"


@pytest.fixture
def files(built):
    shipped = {name: data for name, data in built.files().items() if "/" not in name}
    return {
        **{KERNELS + name: data for name, data in shipped.items() if not name.endswith(".ptx")},
        EXTENSION: Path(_native.__file__).read_bytes(),
        "aot_attention/__init__.py": b"import numpy\n",
        NOTICE: b"",
    }


@pytest.fixture
def audit(tmp_path):
    def run(files, name=NAME):
        with zipfile.ZipFile(tmp_path / name, "w") as wheel:
            for path, data in files.items():
                if data is not None:
                    wheel.writestr(path, data)
        return list(wheel_audit.faults(tmp_path / name))

    return run


def test_a_sound_wheel_passes(audit, files):
    assert audit(files) == []


@pytest.mark.parametrize(
    ("path", "data", "message"),
    [
        ("aot_attention.libs/libcudart.so.12", b"", "must not hold"),
        ("aot_attention/libcute_dsl_runtime.so", b"", "must not hold"),
        ("cutlass/__init__.py", b"", "must not hold"),
        (KERNELS + "fill-sm_80-offset1.ptx", b"", "must not hold"),
        (KERNELS + "unlisted.cubin", b"", "must not hold"),
        ("aot_attention/kernel.py", b"from cutlass import cute\n", "imports the DSL"),
        (KERNELS + "fill-sm_80-offset1.cubin", b"other", "not the one in the index"),
        (KERNELS + "fill-sm_80-offset1.cubin", None, "is missing"),
        (KERNELS + "index.json", None, "lacks"),
        (NOTICE, None, "lacks the NOTICE"),
    ],
)
def test_a_wrong_file_is_named(audit, files, path, data, message):
    [fault] = audit({**files, path: data})
    assert message in fault


def test_a_link_to_cuda_is_found(audit, files):
    files[EXTENSION] = files[EXTENSION].replace(b"libgcc_s.so.1\0", b"libcuda.so.1\0\0")
    assert audit(files) == ["its extension links libcuda.so.1"]


def test_stand_ins_are_found(audit, files, built):
    for name, data in built.files().items():
        if name.startswith("stand_ins/") and not name.endswith(".ptx"):
            files[KERNELS + name.removeprefix("stand_ins/")] = data
    assert "the cubin of reverse-sm_80-float is for sm_90, not sm_80" in audit(files)


def test_an_extra_architectures_cubins_are_checked_too(audit, files, warm):
    warm.run(BOTH, "--extra-arch=sm_120")
    files |= {KERNELS + name: data for name, data in warm.files().items()}
    assert audit(files) == []
    misplaced = {name.replace("sm_120/", "sm_100/"): data for name, data in files.items()}
    assert "the cubin of sm_100/reverse-sm_80-float is for sm_120, not sm_100" in audit(misplaced)


def test_the_version_the_index_and_the_cubins_must_agree(audit, files):
    labelled = NAME.replace("1.0", "1.0+cu13")
    assert audit(files, labelled) == ["its version is 1.0+cu13, but its kernels are for CUDA 12.9"]
    index = json.loads(files[KERNELS + "index.json"])
    files[KERNELS + "index.json"] = json.dumps({**index, "toolchain": {"cuda": "13.4"}})
    assert "the cubin of reverse-sm_80-float is from CUDA 12.9, not 13.4" in audit(files, labelled)


def test_the_tag_and_the_size_are_held(audit, files):
    assert audit(files, NAME.replace("abi3", "cp310")) == ["its tag is not cp310-abi3"]
    [fault] = audit({**files, "aot_attention/large.py": b"#" * 12_000_000})
    assert "the limit is 12000000" in fault
