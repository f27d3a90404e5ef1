"""Grouped queries and head dims."""

import numpy as np
import pytest

from checking import Prepared, check, normal

from .operands import Heads, slopes


@pytest.mark.parametrize("group", [1, 2, 3, 7, 8, 71, 128, 200])
@pytest.mark.parametrize("pack_gqa", [None, True, False])
def test_groups(arch, rng, group, pack_gqa):
    heads = 2 * group
    operands = Heads(heads, 2).batched(rng, 2 + 130 // group, 60)
    sinks = normal(rng, heads, "float32")
    check("attention", *operands, causal=True, sinks=sinks, pack_gqa=pack_gqa)


@pytest.mark.parametrize("group", [3, 7, 71])
@pytest.mark.parametrize("pack_gqa", [None, True, False])
def test_groups_of_packed_sequences(arch, rng, group, pack_gqa):
    operands = Heads(group).packed(rng, [1, 45, 0, 20], [300, 45, 9, 140])
    options = {"alibi_slopes": slopes(rng, 4, group), "window": (150, 0), "pack_gqa": pack_gqa}
    check("attention_varlen", *operands, **options)


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [
        (136, 40),
        (5, 19),
        *((dim, dim) for dim in (1, 2, 7, 63, 65, 100, 129, 255)),
        *((dim, dim) for dim in range(8, 257, 8)),
        *[(192, 128), (64, 256), (256, 8), (128, 64), (160, 136)],
    ],
)
def test_head_dims(arch, rng, dim, value_dim):
    """A neighbouring head follows each row, so a read or write past its end shows."""
    operands = Heads(2, 2, dim, value_dim).batched(rng, 70, 140)
    result = check("attention", *operands, causal=True)
    copied = "copy" in [kernel.family for kernel in result.kernels]
    assert copied == bool(dim % 8 or value_dim % 8)


@pytest.mark.parametrize("arch", ["sm_86", "sm_89"], indirect=True)
def test_the_widest_heads_fit_small_shared_memory(arch, rng):
    result = check("attention", *Heads(dim=256).batched(rng, 21, 70))
    assert max(kernel.shared_bytes for kernel in result.kernels) <= 99 * 1024


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
@pytest.mark.parametrize(
    ("queries", "group", "dim", "rows"),
    [
        *[(1, 1, 24, 64), (64, 1, 72, 64), (16, 4, 192, 64), (160, 1, 128, 64)],
        *[(65, 1, 128, 128), (17, 4, 128, 128), (160, 1, 192, 128), (257, 1, 128, 128)],
        *[(160, 1, 120, 128), (128, 1, 72, 128), (160, 1, 72, 192)],
    ],
)
def test_the_tile_follows_the_number_of_queries(arch, rng, queries, group, dim, rows):
    operands = Heads(group, 1, dim).batched(rng, queries, 70)
    [kernel] = check("attention", *operands, causal=True).kernels
    assert kernel.size("tile_rows") == rows


@pytest.mark.parametrize("dim", [24, 72])
@pytest.mark.parametrize("page_size", [3, 64])
def test_heads_narrower_than_their_boxes_in_pages(arch, rng, dim, page_size):
    operands, table = Heads(2, 2, dim).paged(rng, [40, 9], [210, 9], page_size)
    check("attention_varlen", *operands, page_table=table, causal=True, num_splits=1)


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("dim", "queries"), [(72, 70), (120, 9), (248, 70)])
def test_heads_that_start_inside_a_sector_ignore_their_neighbours(arch, rng, dim, queries):
    q, k, v = Heads(4, 2, dim).batched(rng, queries, 70)
    expected = check("attention", q, k, v, causal=True).out[:, :, 2:]
    q[:, :, :2] = k[:, :, 0] = v[:, :, 0] = np.nan
    call = Prepared("attention", q, k, v, causal=True)
    assert call.plan._steps[0].arguments["odd_head_skew"] == 8
    assert call.run().out[:, :, 2:].tobytes() == expected.tobytes()


@pytest.mark.parametrize("num_splits", [None, 2])
def test_splits_of_heads_that_start_inside_a_sector(arch, eager_splits, rng, num_splits):
    operands, table = Heads(2, 2, 104).paged(rng, [40, 3], [1100, 9], 64)
    result = check("attention_varlen", *operands, page_table=table, num_splits=num_splits)
    assert result.kernels[-1].family.endswith("combine")
