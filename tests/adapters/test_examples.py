"""The adapters' examples run, and print what they claim."""

import ast
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
_RANK = """
import runpy, sys
import stand_in, torch.distributed, aot_attention.torch
from adapters.host_memory import torch_on_stand_in

example, store, rank = sys.argv[1:]
torch.distributed.init_process_group("gloo", init_method=store, rank=int(rank), world_size=2)
with torch_on_stand_in(stand_in.install()):
    print(runpy.run_path(example)["compare"]("cpu", piece=40))
torch.distributed.destroy_process_group()
"""


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def differences(capsys):
    return [float(text) for text in re.findall(r"differ by (\S+)", capsys.readouterr().out)]


def test_the_readmes_first_example(capsys):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    shown = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert (ROOT / "examples/first_call.py").read_text(encoding="utf-8").endswith(shown)
    exec(shown, {})
    assert 0 < float(capsys.readouterr().out) < 0.02


def test_torch_compile(device, capsys):
    main_of("torch_compile")(device, "inductor" if device == "cuda" else "aot_eager")
    assert differences(capsys) == pytest.approx([0, 0], abs=0.04)


def test_flash_attn_migration(device, capsys):
    main_of("flash_attn_migration")(device)
    assert differences(capsys) == pytest.approx([0, 0], abs=0.002)


def test_transformers_generate(device, capsys):
    main_of("transformers_generate")(device)
    assert np.shape(ast.literal_eval(capsys.readouterr().out)) == (2, 13)


def test_jax_sharded(xla, capsys):
    main_of("jax_sharded")()
    assert re.fullmatch(r"loss 0\.\d+ on .*\nTrue\n", capsys.readouterr().out)


def test_training_follows_torchs_attention(device):
    settings = {} if device == "cuda" else {"steps": 12, "batch": 4}
    theirs, ours = np.transpose(main_of("train_transformer")(device, **settings))
    np.testing.assert_allclose(ours, theirs, atol=0.02)
    assert settings or ours[-1] < 0.05 * ours[0]


def test_context_parallel_with_two_processes(driver, python_on_stand_in, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = (
        "-c",
        _RANK,
        str(ROOT / "examples/context_parallel.py"),
        (tmp_path / "store").as_uri(),
    )
    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(lambda rank: python_on_stand_in(*arguments, rank), "01"))
    for rank in ranks:
        assert rank.returncode == 0, rank.stderr
        assert float(rank.stdout.split()[-1]) < 0.04
