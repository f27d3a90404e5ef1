"""Unchanged programs under `run`. Each compares its results with torch's own arithmetic."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
PROFILED = """
import os, runpy, sys, torch
sys.path.insert(0, os.path.dirname(sys.argv[1]))
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    runpy.run_path(sys.argv[1], run_name="__main__")
print("kernels:", *{event.name() for event in profile.profiler.kineto_results.events()}, sep="\\n")
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "library"),
    [
        ("llama", "transformers"),
        ("falcon", "transformers"),
        ("vit", "timm"),
        ("flux", "diffusers"),
        ("ring", "ring_flash_attn"),
    ],
)
def test_a_program_runs_on_our_kernels_and_on_no_others(program, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    command = ["-m", "aot_attention", "run", "--force", "-c", PROFILED, PROGRAMS / f"{program}.py"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    errors, kernels = done.stdout.split("kernels:")
    ours = re.findall(r"^\w+_sm_\d+\w*$", kernels, re.MULTILINE)
    print(errors, done.stderr, *sorted(ours), sep="\n")
    assert "relative error" in errors
    assert {"forward", "backward"} <= {name.partition("_")[0] for name in ours}
    assert not re.search("flash_fwd|fmha|sdpa", kernels)
    reasons = set(re.findall(r"^  \d+: (.*)$", done.stderr, re.MULTILINE))
    assert reasons <= {"the program has turned torch's fused kernels off"}
