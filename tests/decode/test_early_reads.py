"""What kernels read before their wait may be anything, and must change no result."""

import re

import numpy as np
import pytest

import aot_attention
from checking import Prepared, assert_same_bits, check, ints, upload

from .batches import FUNCTION, Batch, families

on_hopper = pytest.mark.parametrize("arch", ["sm_90"], indirect=True)


@pytest.mark.parametrize("num_splits", [None, 6])
@pytest.mark.parametrize(
    "record",
    [
        (3 + (1 << 16), 1, 0, 1),
        (2 + (2 << 16), 0, 0, 2**30),
        (0xFFFF + (1 << 16), -9, 2**31 - 1, 1),
    ],
    ids=["likely", "too many tokens", "too many splits"],
)
def test_a_workspace_full_of_wrong_records(arch, rng, record, num_splits):
    operands, where = Batch((2500, 10, 900), page_size=16).draw(rng)
    clean = check(FUNCTION, *operands, **where, num_splits=num_splits)
    assert families(clean) == ["decode", "decode_combine"]
    dirt = np.resize(ints(*record), clean.plan.workspace_bytes // 4)
    call = Prepared(FUNCTION, *operands, **where, num_splits=num_splits, workspace=upload(dirt))
    assert_same_bits(call.run().out, clean.out)


def test_a_workspace_with_the_records_of_other_lengths(arch, rng):
    operands, where = Batch((2000,) * 3, page_size=16, spare=0).draw(rng)
    workspace = Prepared(FUNCTION, *operands, **where).kwargs["workspace"]
    for lengths in ((2000, 3, 700), (3, 700, 2000), (0, 0, 0), (1000, 2000, 1999)):
        where["cache_seqlens"] = ints(*lengths)
        reused = Prepared(FUNCTION, *operands, **where, workspace=workspace).run()
        assert_same_bits(reused.out, check(FUNCTION, *operands, **where).out)


@on_hopper
def test_a_combine_that_trusts_its_guess_is_caught(arch, driver, rng):
    """The emulator garbles early reads. Here every vote finds the guess right."""
    vote = re.compile(r"vote\.sync\.ballot\.b32\s+(%\w+),[^;]*;")
    driver.edit_ptx = lambda ptx: (
        vote.sub(r"mov.b32 \1, 0;", ptx) if "decode_combine" in ptx else ptx
    )
    with pytest.raises((AssertionError, aot_attention.DriverError)):
        Batch((2500, 10, 900)).check(rng)
    driver.faults.clear()


@on_hopper
def test_a_prefetch_outside_the_cache_is_caught(arch, driver, rng):
    moved = re.compile(r"(prefetch\.global\.L2 \[%\w+)\]")
    driver.edit_ptx = lambda ptx: moved.sub(r"\1+1000000000]", ptx)
    with pytest.raises(aot_attention.DriverError, match="out-of-bounds"):
        Batch((300,), page_size=16).check(rng)
    driver.faults.clear()


@pytest.mark.parametrize(
    ("options", "is_prefetched"),
    [
        ({"causal": True}, True),
        ({"window": (100, 0)}, False),
        ({"chunk": 128}, False),
        ({"cache_leftpad": ints(300, 0)}, False),
        ({"cache_batch_idx": ints(1, 0)}, False),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else None,
)
def test_only_keys_that_will_be_read_are_prefetched(arch, rng, options, is_prefetched):
    operands, where = Batch((900, 500), page_size=16).draw(rng)
    arguments = Prepared(FUNCTION, *operands, **where, **options).plan._steps[0].arguments
    assert (arguments["warm_keys"] > 0) == is_prefetched
