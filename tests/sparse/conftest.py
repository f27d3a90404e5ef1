import pytest

import aot_attention


@pytest.fixture(autouse=True)
def _check_finds_compressed_attention(monkeypatch):
    """`checking.check` looks a function and its reference up by one name."""
    for module in (aot_attention, aot_attention.reference):
        function = module.nsa.compressed_attention
        monkeypatch.setattr(module, "compressed_attention", function, raising=False)
