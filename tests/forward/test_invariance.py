"""A row's bits depend on no other row, and with `num_splits=1` on no chunking or paging either."""

import numpy as np
import pytest

from checking import FP8, HUGE_PAGE, assert_same_bits, check, ints, offsets, paged, run

from .operands import Heads, slopes


def with_sink(q, k, height=9.0):
    """Every query scores key 0 at about `height` above the rest."""
    q[..., 0], k[..., 0] = 4, 0
    k[..., 0, :, 0] = height * q.shape[-1] ** 0.5 / 4


def peaked(q):
    """Scores have a standard deviation of 4."""
    return (q.astype(np.float32) * 4).astype(q.dtype)


def skip_fp8_on_ampere(arch, shape):
    if arch == "sm_80" and shape.dtype == FP8:
        pytest.skip("Ampere has no FP8 arithmetic")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", FP8])
@pytest.mark.parametrize("other", [20, 400, -400, np.nan])
def test_the_next_sequences_query_changes_no_bit(arch, rng, dtype, other):
    skip_fp8_on_ampere(arch, Heads(dtype=dtype))
    q, k, v, *starts = Heads(dtype=dtype).packed(rng, [1, 1], [256, 0])
    with_sink(q, k)
    q[1] = 0
    before = run("attention_varlen", q, k, v, *starts)
    q[1, 0, 0] = other
    after = run("attention_varlen", q, k, v, *starts)
    assert_same_bits(after.out, before.out)
    assert_same_bits(after.lse, before.lse)


@pytest.mark.parametrize("dtype", ["bfloat16", FP8])
@pytest.mark.parametrize("factor", [0, 5, 300])
def test_other_queries_of_the_sequence_change_no_bit(arch, rng, dtype, factor):
    """At a factor of 300 the other rows' maxima are huge, and take the exact subtraction."""
    skip_fp8_on_ampere(arch, Heads(dtype=dtype))
    q, k, v = Heads(dtype=dtype).batched(rng, 32, 520)
    with_sink(q, k)
    q[0, ::4] = peaked(q[0, ::4])
    k[0, 100:, 0, 1] = np.linspace(448, -448, 420)
    q[0, :, 0, 1] = 0
    before = run("attention", q, k, v)
    q[0, 1::2, 0, 1] = factor
    after = check("attention", q, k, v)
    assert_same_bits(after.out[:, ::2], before.out[:, ::2])
    assert_same_bits(after.lse[..., ::2], before.lse[..., ::2])


@pytest.mark.parametrize("group", [3, 5, 6, 7])
def test_leftover_shared_memory_changes_no_bit(arch, driver, rng, group):
    q, k, v = Heads(group, 1, 128).batched(rng, 60, 360)
    with_sink(q, k)
    results = []
    for byte in (0x00, 0xFF, 0x45):
        with driver.configured(shared_fill=byte):
            results.append(run("attention", q, k, v, causal=True))
    for result in results[1:]:
        assert_same_bits(result.out, results[0].out)
        assert_same_bits(result.lse, results[0].lse)


def in_chunks(rng, q, k, v, cuts, page_size, **options):
    """One batch whose requests are the chunks of a prompt, each against all its earlier keys."""
    ends = [*cuts, len(q)]
    starts = offsets(*np.diff([0, *ends]))
    sequences = [[array[:end] for end in ends] for array in (k, v)]
    if page_size is None:
        arrays = (*map(np.concatenate, sequences), starts, offsets(*ends))
        return run("attention_varlen", q, *arrays, **options)
    k, v, table = paged(rng, sequences, page_size)
    if "window" in options:
        for pages, start in zip(table, starts, strict=False):
            freed = max(start - options["window"][0], 0) // page_size
            k[pages[:freed]] = v[pages[:freed]] = np.nan
            pages[: freed // 2] = HUGE_PAGE
    lengths = {"seqused_k": ints(*ends), "page_table": table}
    return run("attention_varlen", q, k, v, starts, None, **lengths, **options)


def assert_chunking_changes_no_bit(rng, shape, tokens, cuts, options):
    q, k, v, *starts = shape.packed(rng, [tokens], [tokens])
    q, options = peaked(q), {"causal": True, "num_splits": 1, **options}
    with_sink(q, k)
    whole = run("attention_varlen", q, k, v, *starts, **options)
    assert np.isfinite(whole.out.astype(np.float32)).all()
    for page_size, pack_gqa, own_cuts in zip([None, 32, 3], [False, True, None], cuts, strict=True):
        chunked = in_chunks(rng, q, k, v, own_cuts, page_size, pack_gqa=pack_gqa, **options)
        assert_same_bits(chunked.out, whole.out)
        assert_same_bits(chunked.lse, whole.lse)


SHAPES = [
    Heads(),
    Heads(3, 1, 128, dtype="float16"),
    Heads(dim=96),
    Heads(dim=192),
    Heads(dim=256),
    Heads(2, 1, 128, kv_dtype=FP8),
    Heads(dtype=FP8),
    Heads(dim=128, dtype=FP8),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape)))
@pytest.mark.parametrize("options", [{}, {"window": (270, 0)}], ids=str)
def test_chunks_and_pages_change_no_bit(arch, rng, shape, options):
    skip_fp8_on_ampere(arch, shape)
    cuts = [[77, 300], [1, 399], [130, 397]]
    assert_chunking_changes_no_bit(rng, shape, 400, cuts, options)


def test_chunks_change_no_bit_under_a_chunk_mask(arch, rng):
    cuts = [[77, 300], [1, 399], [130, 271]]
    assert_chunking_changes_no_bit(rng, Heads(), 400, cuts, {"chunk": 270})


def test_chunks_change_no_bit_under_score_modifiers(arch, rng):
    options = {"softcap": 30.0, "alibi_slopes": slopes(rng, 2), "sinks": slopes(rng, 2)}
    assert_chunking_changes_no_bit(rng, Heads(2), 300, [[77], [299], [130]], options)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape)))
@pytest.mark.parametrize(
    "options", [{}, {"window": (1023, 0)}, {"window": (60, 0), "softcap": 30.0}], ids=str
)
@pytest.mark.gpu
def test_chunks_of_a_long_prompt_change_no_bit(arch, rng, shape, options):
    skip_fp8_on_ampere(arch, shape)
    cuts = [[1300, 2777], [2048, 3998, 3999], [7, 3900]]
    shape = shape._replace(heads=7, kv_heads=1)
    assert_chunking_changes_no_bit(rng, shape, 4000, cuts, options)
