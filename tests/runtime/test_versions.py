"""Old frameworks: the oldest that work, and what an older one is told."""

import importlib
import sys
from types import ModuleType

import pytest

from aot_attention import Unsupported
from aot_attention._arrays import frameworks
from aot_attention._arrays.dtypes import PACKED
from aot_attention._versions import OLDEST, check_version


def framework(name, version):
    module = ModuleType(name)
    module.__version__ = version
    return module


@pytest.mark.parametrize(
    ("name", "version"), [("torch", "2.3.1+cu121"), ("jax", "0.8.0"), ("transformers", "4.57.6")]
)
def test_an_adapter_refuses_an_older_framework_before_it_uses_any_of_it(monkeypatch, name, version):
    monkeypatch.setitem(sys.modules, name, framework(name, version))
    monkeypatch.delitem(sys.modules, f"aot_attention.{name}", raising=False)
    with pytest.raises(ImportError, match=f"needs {name} {OLDEST[name]} or newer") as raised:
        importlib.import_module(f"aot_attention.{name}")
    assert isinstance(raised.value, Unsupported) and version in str(raised.value)


@pytest.mark.parametrize(("name", "kind"), [("torch", "_Torch"), ("cupy", "_CuPy")])
def test_so_does_the_plain_api(monkeypatch, name, kind):
    monkeypatch.setitem(sys.modules, name, framework(name, "1.13.1"))
    with pytest.raises(Unsupported, match=f"needs {name} {OLDEST[name]} or newer"):
        getattr(frameworks, kind)()


@pytest.mark.parametrize("version", ["2.4.0", "2.4.0a0+f70bd71a48.nv24.06", "2.10.0+cpu", "10.0"])
def test_versions_compare_as_numbers(version):
    check_version(framework("torch", version))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool"])
def test_a_tensor_is_read_without_torchs_dlpack(dtype):
    torch = pytest.importorskip("torch")
    members = {"is_cuda": True, "get_device": lambda self: 0, "__dlpack__": None}
    whole = torch.zeros(4, 6, 8).to(getattr(torch, dtype))
    tensor = whole[1:, ::2].as_subclass(type("OnGpu", (torch.Tensor,), members))
    address = whole.data_ptr() + 48 * whole.itemsize
    assert frameworks.peek("k", tensor) == ((3, 3, 8), (48, 16, 1), PACKED[dtype], address)
