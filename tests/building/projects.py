"""Runs the build's command line on a copy of the small kernels in samples/."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build"
SAMPLES = Path(__file__).parent / "samples"


def family(name, arch, cases):
    return f'[kernels.{name}]\nsource = "{name}.py"\narch = {arch!r}\ncases = [{cases}]\n'


def reverse(cases='{element = "float"}', arch="sm_80"):
    return family("reverse", [arch], cases)


BOTH = family("fill", ["sm_80", "sm_90"], "{offset = 1}") + reverse()


class Project:
    """A copy of the samples with a manifest, an output folder and a cache of its own."""

    def __init__(self, root):
        pytest.importorskip("nvidia_cutlass_dsl", reason="needs the build's toolchain")
        self.root, self.sources, self.output = root, root / "kernels", root / "out"
        self.cache = root / "cache"
        shutil.copytree(SAMPLES, self.sources)

    def start(self, tables, *arguments, python=("-m", "aot_build")):
        manifest = self.root / f"{hashlib.sha256(tables.encode()).hexdigest()[:8]}.toml"
        if not manifest.exists():
            manifest.write_text(f"format = 1\n{tables}")
        paths = [f"--manifest={manifest}", f"--sources={self.sources}", f"--output={self.output}"]
        return subprocess.Popen(
            [sys.executable, *python, *paths, "--jobs=2", *arguments],
            cwd=BUILD,
            env={**os.environ, "AOT_ATTENTION_CACHE": str(self.cache)},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,  # so that a test can kill it with its workers
        )

    def run(self, tables, *arguments, status=0, **options):
        process = self.start(tables, *arguments, **options)
        _, log = process.communicate()
        assert process.returncode == status, log
        return log

    def fail(self, tables, *arguments):
        """The error message of a build that must fail."""
        return self.run(tables, *arguments, status=1).partition("error: ")[2]

    def edit(self, name, old, new):
        path = self.sources / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def files(self):
        paths = (path for path in self.output.rglob("*") if path.is_file())
        return {str(path.relative_to(self.output)): path.read_bytes() for path in paths}


def compiled(log):
    return sorted(re.findall(r"^\[ *\d+/\d+\] (\S+):", log, re.MULTILINE))
