"""Causal masks, windows, alignments and used lengths."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import check, ints, normal

from .operands import Heads, slopes


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (140, 270, {"window": (100, 9)}),
        (140, 200, {"causal": True, "align": "top_left", "window": (3, 50)}),
        (10, 700, {"window": (130, None)}),
        (257, 257, {}),
        (256, 256, {"causal": True}),
        (1, 1000, {"causal": True}),
        (1, 1000, {"causal": True, "align": "top_left"}),
        (700, 130, {"causal": True, "align": "top_left"}),
        (700, 130, {"window": (20, 20), "align": "top_left"}),
        (700, 130, {"window": (None, 200)}),
        (400, 400, {"window": (0, 0)}),
        (400, 900, {"window": (127, 0)}),
        (400, 900, {"window": (128, 128)}),
        (400, 900, {"window": (2**31 - 1, 2**40)}),
        (900, 400, {"window": (2**30 - 1, 2**30 - 1)}),
        (300, 300, {"chunk": 1}),
        (300, 600, {"chunk": 256}),
        (400, 500, {"chunk": 150, "causal": True}),
        (400, 170, {"chunk": 77}),
        (400, 170, {"chunk": 2**40}),
        (400, 170, {"chunk": 100, "align": "top_left", "window": (30, 50)}),
    ],
    ids=str,
)
def test_masks(arch, rng, queries, keys, options):
    check("attention", *Heads(dtype="float16").batched(rng, queries, keys), **options)


@pytest.mark.parametrize(("queries", "keys"), [(270, 70), (2048, 1024)])
def test_causal_rows_before_the_first_key_are_zeros(arch, rng, queries, keys):
    out, lse, _ = check("attention", *Heads().batched(rng, queries, keys), causal=True)
    assert not out[:, : queries - keys].any()
    assert np.isneginf(lse[..., : queries - keys]).all()


@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_lengths_on_both_sides_of_every_tile_edge(arch, rng, dim, causal):
    edges = [edge + step for edge in (64, 80, 96, 128, 176, 192, 256) for step in (-1, 0, 1)]
    operands = Heads(dim=dim, dtype="float16").packed(rng, rng.permutation(edges), edges)
    check("attention_varlen", *operands, causal=causal)


@pytest.mark.parametrize("options", [{"causal": True}, {}, {"window": (30, 4)}])
def test_used_lengths_hide_the_padding(arch, rng, options):
    q, k, v = Heads(2).batched(rng, 40, 150, batch=4)
    seqused_q, seqused_k = ints(40, 7, 0, 33), ints(32, 141, 96, 0)
    bias = normal(rng, (4, 1, 40, 150), "float32")
    for i, (queries, keys) in enumerate(zip(seqused_q, seqused_k, strict=True)):
        q[i, queries:] = k[i, keys:] = v[i, keys:] = np.nan
        bias[i, :, queries:] = bias[i, :, :, keys:] = np.nan
    extras = {"bias": bias, "alibi_slopes": slopes(rng, 4, 2), "sinks": normal(rng, 2, "float32")}
    check("attention", q, k, v, seqused_q=seqused_q, seqused_k=seqused_k, **extras, **options)


def test_wrong_used_lengths_are_clamped(arch, rng):
    used = {"seqused_q": ints(2**31 - 1, -(2**31), 21), "seqused_k": ints(2**31 - 1, 31, -1)}
    check("attention", *Heads().batched(rng, 20, 30, batch=3), causal=True, **used)


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("heads", "multiprocessors"), [(6, 6), (7, 5), (10, 8)])
def test_the_causal_tail_is_a_round_shorter_when_l2_is_small(arch, rng, heads, multiprocessors):
    operands, rounds = Heads(heads, heads, 128).batched(rng, 300, 300), []
    for l2_bytes in (2**26, 2**16):
        with _driver.override(multiprocessors=multiprocessors, l2_bytes=l2_bytes):
            plan = check("attention", *operands, causal=True).plan
        rounds.append(plan._steps[0].arguments["paired_rounds"])
    assert rounds == [0, 1]


@pytest.mark.parametrize("options", [{"causal": True}, {}])
def test_one_block_works_through_every_tile(arch, rng, options):
    with _driver.override(multiprocessors=1):
        check("attention", *Heads(2, 2).batched(rng, 9, 140, batch=2), **options)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 5, 5, 2), (2, 0, 5, 2), (2, 5, 0, 2), (2, 5, 5, 0)]
)
def test_empty_axes(arch, rng, batch, queries, keys, heads):
    operands = Heads(heads).batched(rng, queries, keys, batch)
    assert not check("attention", *operands, causal=True).out.any()
