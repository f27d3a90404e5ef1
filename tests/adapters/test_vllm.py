"""The plugin as any vLLM finds it. The backend's own tests are in tests/vllm_backend."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
REGISTRY = """
import sys, types
registry = sys.modules["vllm.v1.attention.backends.registry"] = types.ModuleType("registry")
"""
LOAD = """
from importlib.metadata import entry_points
(plugin,) = entry_points(group="vllm.general_plugins", name="aot_attention")
plugin.load()()
plugin.load()()
assert not {"aot_attention", "torch", "numpy", "cuda"} & set(sys.modules)
"""


def load_plugin(vllm):
    script = REGISTRY + vllm + LOAD
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_the_plugin_gives_its_name_once_and_imports_nothing():
    result = load_plugin("""
class Members(dict):
    __members__ = property(lambda self: self)
registry.AttentionBackendEnum = members = Members()
def register_backend(name, path):
    members[name] = types.SimpleNamespace()
    print(name)
registry.register_backend = register_backend
""")
    assert (result.stdout, result.stderr) == ("AOT_ATTENTION\n", "")


def test_a_vllm_with_another_registry_is_told_the_versions_and_goes_on():
    assert "AOT_ATTENTION supports vLLM 0.35.x" in load_plugin("").stderr


@pytest.mark.skipif(not find_spec("vllm"), reason="needs the group vllm, and Python 3.11")
@pytest.mark.timeout(900)
def test_the_backend_through_vllms_classes(testbed):
    command = [sys.executable, "-m", "pytest", "-q", f"--kernels={testbed.kernels}"]
    result = subprocess.run([*command, TESTS / "vllm_backend"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
