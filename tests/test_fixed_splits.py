"""`num_splits` is only an upper bound in the decode and MLA kernels: no split is short."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import Prepared, assert_same_bits, check, run
from decode.batches import FUNCTION, Batch, keys_by_piece
from mla.operands import Batch as LatentBatch


@pytest.mark.parametrize(("num_splits", "expected"), [(2, [512] * 2 + [1024] * 2), (64, [512] * 6)])
def test_a_request_is_cut_only_into_long_splits(arch, rng, num_splits, expected):
    (q, k, v), where = Batch((900, 1024, 40, 2048), heads=1, dim=8).draw(rng)
    call = Prepared(FUNCTION, np.zeros_like(q), k, v, **where, num_splits=num_splits)
    call.run()
    assert sorted(keys_by_piece(call)) == expected


def test_a_decode_has_the_same_bits_in_any_batch_and_capacity(arch, rng):
    (q, k, v), where = Batch((70, 2700, 1300, 1000), dtype="float16").draw(rng)
    with _driver.override(multiprocessors=2):
        together = check(FUNCTION, q, k, v, **where, num_splits=32)
    for request, length in enumerate(where["cache_seqlens"]):
        own = slice(request, request + 1)
        alone = run(FUNCTION, q[own], k[own, :length], v[own, :length], num_splits=32)
        assert_same_bits(alone.out, together.out[own])


def test_mla_has_the_same_bits_in_any_batch_and_capacity(arch, rng):
    batch = LatentBatch.random(rng, [700, 1600, 1], heads=4)
    together = batch.check(num_splits=32, capacity=3000)
    for request, kernels in enumerate((1, 2, 1)):
        own = slice(request, request + 1)
        alone = LatentBatch(batch.q[own], batch.keys[own]).prepare(num_splits=32).run()
        assert len(alone.kernels) == kernels
        assert_same_bits(alone.out, together.out[own])
