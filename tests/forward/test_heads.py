"""Grouped queries and head dims."""

import pytest

from checking import check, normal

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
    operands = Heads(2, 2, dim, value_dim).batched(rng, 21, 140)
    result = check("attention", *operands, causal=True)
    copied = "copy" in [kernel.family for kernel in result.kernels]
    assert copied == bool(dim % 8 or value_dim % 8)


@pytest.mark.parametrize("arch", ["sm_86", "sm_89"], indirect=True)
def test_the_widest_heads_fit_small_shared_memory(arch, rng):
    result = check("attention", *Heads(dim=256).batched(rng, 21, 70))
    assert max(kernel.shared_bytes for kernel in result.kernels) <= 99 * 1024
