import dataclasses

import pytest

from aot_attention._launch import driver as _driver
from aot_attention._planning.core.heuristics import HEURISTICS


@pytest.fixture(autouse=True)
def decode_takes_all_it_can(monkeypatch):
    """Hopper would leave it over 32 rows only with `num_splits`, or with a small workspace."""
    changed = dataclasses.replace(HEURISTICS["sm_90"], decode_faster_rows=2**30)
    monkeypatch.setitem(HEURISTICS, "sm_90", changed)


@pytest.fixture(autouse=True)
def _as_many_multiprocessors_as_an_h100():
    """The stand-in has three, which would leave most requests uncut."""
    with _driver.override(multiprocessors=132):
        yield


@pytest.fixture(autouse=True)
def _cut_short_requests(short_fixed_splits):
    """tests/test_fixed_splits.py has the usual least length."""
