"""`compat.install()` and `python -m aot_attention run`."""

import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils
from transformers.utils import import_utils

from aot_attention import Error
from aot_attention.compat import flash_attn, flash_attn_3, flash_mla

from .tensors import close


def test_the_originals_names_give_our_modules(install):
    install(force=True)
    install()
    names = ["flash_attn", "flash_attn_interface", "flash_mla"]
    assert list(map(importlib.import_module, names)) == [flash_attn, flash_attn_3, flash_mla]
    for rest in ("bert_padding", "layers.rotary", "ops.triton.rotary", "flash_attn_interface"):
        module = importlib.import_module(f"flash_attn.{rest}")
        assert module.__spec__.name == f"aot_attention.compat.flash_attn.{rest}"
    newer = importlib.import_module("flash_attn_3.flash_attn_interface")
    assert newer.flash_attn_func is flash_attn_3.flash_attn_func
    assert importlib.metadata.version("Flash-Attn") == flash_attn.__version__ == "2.8.3"
    assert importlib.metadata.packages_distributions()["flash_attn_3"][0] == "flash_attn_3"
    assert importlib.util.find_spec("flash_attn_3._C") is None
    with pytest.raises(ModuleNotFoundError, match=r"'flash_attn\.cute'"):
        importlib.import_module("flash_attn.cute")


def test_a_real_installation_is_hidden_only_by_force(install, tmp_path, monkeypatch):
    (tmp_path / "flash_mla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    real = importlib.import_module("flash_mla")
    with pytest.raises(Error, match=r"flash_mla can be imported already.*force=True"):
        install()
    assert importlib.import_module("flash_mla") is real
    install(force=True)
    assert importlib.import_module("flash_mla") is flash_mla


@pytest.mark.parametrize("version", [2, 3])
def test_transformers_runs_its_flash_attention_path(device, install, monkeypatch, version):
    if device == "cpu":  # transformers asks for a GPU, and the emulator is not one to torch.
        monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        entry = modeling_flash_attention_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX[version]
        monkeypatch.setitem(entry, "supported_devices", ((lambda: True, "cuda"),))
    install(force=True)
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=1, num_key_value_heads=1, initializer_range=0.08, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation=f"flash_attention_{version}"
    ).to(device)
    tokens = torch.randint(50, (2, 9), device=device)
    mask = torch.arange(9, device=device) >= torch.tensor([[0], [4]], device=device)

    def results():
        padded = model(tokens, attention_mask=mask).logits[mask]
        weight = model.model.layers[0].self_attn.k_proj.weight
        (gradient,) = torch.autograd.grad(padded.float().square().mean(), weight)
        return padded, gradient / gradient.abs().max(), model(tokens).logits

    actual = results()
    assert modeling_flash_attention_utils._flash_fn.__module__.startswith("aot_attention.")
    model.set_attn_implementation("eager")
    for pair in zip(actual, results(), strict=True):
        close(*pair, 4e-2)


def run(*arguments, folder):
    """`folder` is the working directory, and is on the path."""
    paths = [str(folder), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    path = os.pathsep.join(str(Path(each).resolve()) for each in paths if each)
    return subprocess.run(
        [sys.executable, "-m", "aot_attention", "run", *arguments],
        capture_output=True, text=True, cwd=folder, env={**os.environ, "PYTHONPATH": path},
    )  # fmt: skip


PARENT = """
import importlib.metadata, subprocess, sys
assert "torch" not in sys.modules and sys.is_customised
print(sys.argv[1:], importlib.metadata.packages_distributions()["flash_attn"][0], flush=True)
sys.exit(subprocess.call([sys.executable, "-c", sys.argv[1]]))
"""
CHILD = """
from flash_attn import flash_attn_func
import torch
q = torch.ones(1, 1, 2, 8)
torch.nn.functional.scaled_dot_product_attention(q, q, q)
print(flash_attn_func.__module__)
raise SystemExit(7)
"""


def test_run_switches_a_program_and_its_children(tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.is_customised = True")
    done = run("--force", "parent.py", CHILD, "--force", "-h", folder=tmp_path)
    assert done.returncode == 7, done.stderr
    assert done.stdout.splitlines() == [
        f"{[CHILD, '--force', '-h']} flash_attn",
        "aot_attention.compat.flash_attn.flash_attn_interface",
    ]
    report = "0 served, 1 left with torch\n  1: the tensors are on cpu"
    assert (report if torch.__version__ >= "2.9" else "needs torch 2.9") in done.stderr


def test_run_takes_a_module_and_refuses_what_it_must(tmp_path):
    (tmp_path / "flash_mla.py").write_text("raise ImportError")
    (tmp_path / "program.py").write_text("import sys; print(__name__, sys.argv[1:])")
    done = run("-m", "program", folder=tmp_path)
    assert (done.returncode, done.stdout) == (1, "") and "--force" in done.stderr
    assert run("--force", "-m", "program", "-x", folder=tmp_path).stdout == "__main__ ['-x']\n"
    assert "give a script, or -m MODULE" in run(folder=tmp_path).stderr
