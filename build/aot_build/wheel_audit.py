"""`python -m aot_build.wheel_audit WHEEL...`: checks what a wheel holds before it is released."""

import argparse
import hashlib
import io
import json
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from .cubin import read_cubin
from .generations import GENERATIONS
from .variant import EXTRA_TARGETS, TARGETS

MOST_BYTES = 12_000_000  # and half as much again for each extra architecture
_EXTENSION = "aot_attention/_native.abi3.so"
_KERNELS = "aot_attention/_kernels"
_INDEX = f"{_KERNELS}/index.json"
# Beside the extension and the kernels, only the project's own Python and metadata may be there.
_ALLOWED = re.compile(
    r"aot_attention/((\w+/)*\w+\.pyi?|py\.typed)"
    r"|_aot_attention_vllm/__init__\.py"
    r"|aot_attention-[^/]+\.dist-info/"
    r"(METADATA|RECORD|WHEEL|entry_points\.txt|licenses/(.+/)?(LICENSE|NOTICE))"
)
_BUILD_IMPORT = re.compile(rb"^\s*(from|import) (cutlass|aot_build)\b", re.MULTILINE)
_SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|pthread|rt|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so\.\d+")


def faults(path: Path) -> Iterator[str]:
    with zipfile.ZipFile(path) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist() if not name.endswith("/")}
    extras = [target for target in EXTRA_TARGETS if f"{_KERNELS}/{target}/index.json" in files]
    if (size := path.stat().st_size) > (limit := MOST_BYTES * (2 + len(extras)) // 2):
        yield f"it has {size} bytes, and the limit is {limit}"
    if "-cp310-abi3-" not in path.name:
        yield "its tag is not cp310-abi3"
    if not any(name.endswith(".dist-info/licenses/NOTICE") for name in files):
        yield "it lacks the NOTICE"
    if missing := [name for name in (_EXTENSION, _INDEX) if name not in files]:
        yield f"it lacks {' and '.join(missing)}"
        return
    for library in _linked_libraries(files.pop(_EXTENSION)):
        if not _SYSTEM_LIBRARY.fullmatch(library):
            yield f"its extension links {library}"
    cuda, version = json.loads(files[_INDEX])["toolchain"]["cuda"], path.name.split("-")[1]
    label = GENERATIONS[cuda.partition(".")[0]].version_label
    if version != version.partition("+")[0] + label:
        yield f"its version is {version}, but its kernels are for CUDA {cuda}"
    for extra in (None, *extras):
        prefix = f"{extra}/" if extra else ""
        for kernel in json.loads(files.pop(f"{_KERNELS}/{prefix}index.json"))["kernels"]:
            cubin = files.pop(f"{_KERNELS}/{prefix}{kernel['name']}.cubin", b"")
            if fault := _kernel_fault(kernel, cubin, extra or TARGETS[kernel["arch"]], cuda):
                yield f"the cubin of {prefix}{kernel['name']} {fault}"
    for name, data in files.items():
        if not _ALLOWED.fullmatch(name):
            yield f"it must not hold {name}"
        elif name.endswith(".py") and _BUILD_IMPORT.search(data):
            yield f"{name} imports the DSL or the build"


def _kernel_fault(kernel: dict[str, Any], cubin: bytes, target: str, cuda: str) -> str | None:
    if hashlib.sha256(cubin).hexdigest() != kernel["sha256"]:
        return "is missing, or not the one in the index"
    if kernel["target"] != target:
        return f"is for {kernel['target']}, not {target}"
    if (found := read_cubin(cubin).cuda) != cuda:
        return f"is from CUDA {found}, not {cuda}"
    return None


def _linked_libraries(extension: bytes) -> list[str]:
    dynamic = ELFFile(io.BytesIO(extension)).get_section_by_name(".dynamic")
    return [tag.needed for tag in dynamic.iter_tags("DT_NEEDED")]


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m aot_build.wheel_audit", description="Check the size and contents of wheels."
    )
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL")
    failed = False
    for path in parser.parse_args().wheels:
        try:
            found = list(faults(path))
        except (OSError, zipfile.BadZipFile) as error:
            found = [f"cannot read it: {error}"]
        for line in found or [f"passed, {path.stat().st_size / 1e6:.2f} MB"]:
            print(f"{path.name}: {line}")
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
