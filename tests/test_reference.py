"""The reference against torch, plain scalar loops and values worked out by hand."""

import inspect
import itertools
import math
from operator import attrgetter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aot_attention
from aot_attention import reference
from checking import FP8, ints, normal, offsets, paged


def by_loops(q, k, v, *, scale, window, align, softcap, slopes, bias, sinks):
    """One sequence, one number at a time."""
    (queries, heads, _), (keys, kv_heads, _) = q.shape, k.shape
    out, lse = np.zeros((queries, heads, v.shape[2])), np.zeros((heads, queries))
    for i, head in itertools.product(range(queries), range(heads)):
        kv_head = head // (heads // kv_heads)
        position = i if align == "top_left" else i + keys - queries
        total = math.exp(sinks[head])
        for j in range(max(0, position - window[0]), min(keys, position + window[1] + 1)):
            score = scale * sum(a * b for a, b in zip(q[i, head], k[j, kv_head], strict=True))
            score = softcap * math.tanh(score / softcap)
            weight = math.exp(score + bias[head, i, j] - slopes[head] * abs(position - j))
            total += weight
            out[i, head] += weight * v[j, kv_head]
        out[i, head] /= total
        lse[head, i] = math.log(total)
    return out, lse


FUNCTIONS = [name for name in reference.__all__ if name != "nsa"]
FUNCTIONS += [f"nsa.{name}" for name in aot_attention.nsa.__all__]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_takes_the_arguments_of_the_public_function(name):
    def described(module):
        parameters = inspect.signature(attrgetter(name)(module)).parameters.values()
        return {(each.name, each.kind, each.default) for each in parameters}

    assert described(reference) == described(aot_attention)


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "additive"])
def test_agrees_with_torch(rng, mask, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(reference._softmax, "_SCORES_AT_ONCE", 200)
    q, k, v = (rng.normal(size=shape) for shape in [(2, 7, 6, 8), (2, 11, 2, 8), (2, 11, 2, 5)])
    bias = {"bool": rng.random((2, 1, 7, 11)) < 0.7, "additive": rng.normal(size=(6, 7, 11))}
    bias = bias.get(mask)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.from_numpy(array).transpose(1, 2) for array in (q, k, v)),
        attn_mask=None if bias is None else torch.from_numpy(bias),
        is_causal=mask == "causal",
        enable_gqa=True,
    )
    out = reference.attention(q, k, v, bias=bias, causal=mask == "causal", align="top_left")
    assert_allclose(out, expected.transpose(1, 2).numpy(), atol=1e-12)


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize("causal", [False, True])
def test_every_option_at_once_agrees_with_loops(rng, align, causal):
    q, k, v = (rng.normal(size=shape) for shape in [(3, 6, 4, 3), (3, 9, 2, 3), (3, 9, 2, 2)])
    bias, slopes, sinks = rng.normal(size=(3, 4, 6, 9)), rng.random((3, 4)), rng.normal(size=4)
    k_scale, v_scale = rng.normal(size=(3, 2)), rng.normal(size=2)
    used = [(6, 9), (5, 2), (3, 7)]
    for entry, (queries, keys) in enumerate(used):
        q[entry, queries:] = k[entry, keys:] = v[entry, keys:] = np.nan
        bias[entry, :, queries:] = bias[entry, :, :, keys:] = np.nan
    shared = {"align": align, "softcap": 1.5, "sinks": sinks}
    out, lse = reference.attention(
        q, k, v, bias=bias, seqused_q=ints(99, 5, 3), seqused_k=ints(99, 2, 7), scale=-0.7,
        causal=causal, window=(2, 1), alibi_slopes=slopes, q_scale=0.5, k_scale=k_scale,
        v_scale=v_scale, return_lse=True, **shared,
    )  # fmt: skip
    for entry, (queries, keys) in enumerate(used):
        expected, expected_lse = by_loops(
            0.5 * q[entry, :queries],
            k[entry, :keys] * k_scale[entry, :, None],
            v[entry, :keys] * v_scale[:, None],
            scale=-0.7,
            window=(2, 0 if causal else 1),
            slopes=slopes[entry],
            bias=bias[entry],
            **shared,
        )
        assert_allclose(out[entry, :queries], expected, atol=1e-12)
        assert_allclose(lse[entry, :, :queries], expected_lse, atol=1e-12)
        assert not out[entry, queries:].any()
        assert (lse[entry, :, queries:] == sinks[:, None]).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", FP8])
def test_narrow_types_are_widened_first(rng, dtype):
    q, k, v = (normal(rng, (1, 5, 2, 8), dtype) for _ in "qkv")
    widened = (array.astype(np.float64) for array in (q, k, v))
    assert_array_equal(reference.attention(q, k, v), reference.attention(*widened))


def test_rows_that_see_no_key(rng):
    q, k = rng.normal(size=(1, 4, 1, 2)), rng.normal(size=(1, 1, 1, 2))
    out, lse = reference.attention(q, k, k, causal=True, return_lse=True)
    assert_array_equal(out[0, :, 0], [[0, 0], [0, 0], [0, 0], k[0, 0, 0]])
    assert_array_equal(lse[0, 0, :3], -np.inf)


@pytest.mark.parametrize("page_size", [None, 1, 3])
def test_packed_sequences_are_separate_calls(rng, page_size):
    q = rng.normal(size=(12, 4, 8))
    q[0] = q[10:] = np.nan
    keys, values = ([rng.normal(size=(n, 2, 8)) for n in (0, 7, 4)] for _ in "kv")
    k, v, table = np.concatenate(keys), np.concatenate(values), None
    if page_size:
        k, v, table = paged(rng, (keys, values), page_size)
    slopes, starts = rng.random((3, 4)), offsets(2, 3, 4) + 1
    shared = {"causal": True, "return_lse": True}
    out, lse = reference.attention_varlen(
        q, k, v, starts, offsets(0, 7, 4), seqused_k=ints(9, 5, 9), page_table=table,
        alibi_slopes=slopes, **shared,
    )  # fmt: skip
    for i, used in enumerate([0, 5, 4]):
        rows = slice(starts[i], starts[i + 1])
        one = (q[None, rows], keys[i][None, :used], values[i][None, :used])
        expected, expected_lse = reference.attention(*one, alibi_slopes=slopes[i], **shared)
        assert_allclose(out[rows], expected[0], atol=1e-12)
        assert_allclose(lse[:, rows], expected_lse[0], atol=1e-12)
    assert not out[[0, 10, 11]].any()
    assert_array_equal(lse[:, [0, 10, 11]], -np.inf)


def test_a_cache_is_read_from_leftpad_to_its_clamped_length(rng):
    q, cache = rng.normal(size=(2, 2, 2, 4)), rng.normal(size=(3, 8, 1, 4))
    cache[1] = cache[2, :3] = cache[0, 5:] = np.nan
    out = reference.attention_with_kvcache(
        q, cache, cache, cache_seqlens=ints(1000, 5), cache_batch_idx=ints(77, -1),
        cache_leftpad=ints(3, -4), causal=True,
    )  # fmt: skip
    keys = np.stack([cache[2, 3:], cache[0, :5]])
    assert_allclose(out, reference.attention(q, keys, keys, causal=True), atol=1e-12)


def test_pages_before_the_window_are_not_read(rng):
    q, keys = rng.normal(size=(1, 1, 1, 4)), rng.normal(size=(13, 1, 4))
    cache, table = paged(rng, [[keys]], 4)
    cache[table[0, :2]] = np.nan
    out = reference.attention_with_kvcache(
        q, cache, cache, cache_seqlens=ints(13), page_table=table, window=(3, 0)
    )
    assert_allclose(out, reference.attention(q, keys[None, 9:], keys[None, 9:]), atol=1e-12)


def test_mla_scores_both_parts_and_mixes_the_latents(rng):
    q, rows = rng.normal(size=(1, 2, 3, 576)), rng.normal(size=(13, 576))
    cache, table = paged(rng, [[rows]], 4)
    out = reference.mla_decode(
        q[..., :512], q[..., 512:], cache[..., :512], cache[..., 512:],
        scale=0.04, cache_seqlens=ints(13), page_table=table, causal=True,
    )  # fmt: skip
    for token, seen in enumerate([12, 13]):
        weights = np.exp(0.04 * q[0, token] @ rows[:seen].T)
        expected = weights @ rows[:seen, :512] / weights.sum(axis=1, keepdims=True)
        assert_allclose(out[0, token], expected, atol=1e-12)


def test_merged_parts_are_the_whole(rng):
    q, k, v = (rng.normal(size=(2, 9, 3, 4)) for _ in "qkv")
    cuts = [slice(0, 4), slice(4, 4), slice(4, 9)]
    parts = [reference.attention(q, k[:, cut], v[:, cut], return_lse=True) for cut in cuts]
    outs, lses = (np.stack(each) for each in zip(*parts, strict=True))
    outs[1] = np.nan
    out, lse = reference.attention(q, k, v, return_lse=True)
    for entry in (slice(None), 0):  # batched, then packed
        merged, merged_lse = reference.merge_states(outs[:, entry], lses[:, entry])
        assert_allclose(merged, out[entry], atol=1e-12)
        assert_allclose(merged_lse, lse[entry], atol=1e-12)
    nothing, nothing_lse = reference.merge_states(outs[1:2], lses[1:2])
    assert not nothing.any()
    assert_array_equal(nothing_lse, -np.inf)


def test_append_drops_writes_out_of_range():
    new, cache = np.arange(1.0, 7).reshape(6, 1, 1), np.zeros((3, 2, 1, 1))
    k, v = reference.append_kv(
        new, -new, cache, cache, cache_seqlens=ints(1, 2), cu_seqlens=offsets(3, 3),
        page_table=np.array([[2, -1], [1, 0]]),
    )  # fmt: skip
    assert_array_equal(k[..., 0, 0], [[4, 5], [0, 0], [0, 1]])
    assert_array_equal(v, -k)
    assert not cache.any()


def test_append_quantises_as_ml_dtypes_does_but_saturates(rng):
    new = rng.normal(size=(1, 1, 1, 999)) * 10.0 ** rng.uniform(-4, 4, 999)
    cache = np.zeros((2, 2, 1, 999), FP8)
    k, _ = reference.append_kv(
        new, new, cache, cache, cache_seqlens=ints(1), cache_batch_idx=ints(1), k_scale=0.5
    )
    assert_array_equal(k[1, 1], np.clip(2 * new[0, 0], -448, 448).astype(FP8).astype(float))
    assert not k[0].any()


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_is_a_complex_product(rng, interleaved):
    x, angles = rng.normal(size=(2, 3, 2, 6)), rng.normal(size=(6, 2))
    tables = (np.cos(angles), np.sin(angles))
    options = {"offsets": ints(1, 4), "interleaved": interleaved}
    out = reference.apply_rotary(x, *tables, **options)
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turns = np.exp(1j * angles[[[1, 2, 3], [4, 5, 5]]])[:, :, None]
    expected = (x[..., real] + 1j * x[..., imaginary]) * turns
    assert_allclose(out[..., real] + 1j * out[..., imaginary], expected, atol=1e-12)
    assert_array_equal(out[..., 4:], x[..., 4:])
    flat = reference.apply_rotary(x.reshape(6, 2, 6), *tables, cu_seqlens=offsets(3, 3), **options)
    assert_array_equal(flat, out.reshape(6, 2, 6))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"q": np.zeros((2, 4, 8))}, "q must have 4 axes"),
        ({"q": np.zeros((1, 2, 3, 8))}, "no multiple"),
        ({"bias": np.zeros((3, 3))}, "bias has shape"),
        ({"align": "left"}, "align must be"),
    ],
)
def test_bad_input_is_named(wrong, message):
    arguments = dict.fromkeys("qkv", np.zeros((1, 2, 2, 8)))
    with pytest.raises(aot_attention.InvalidArgument, match=message):
        reference.attention(**arguments | wrong)


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 130), (130, 70)])
def test_chunks_ranges_and_blocks_are_these_boolean_masks(align, queries, keys):
    rng = np.random.default_rng(0)
    q, (k, v) = rng.standard_normal((2, queries, 4, 8)), rng.standard_normal((2, 2, keys, 2, 8))
    ranges = rng.integers(-20, 150, (2, queries, 2))
    blocks = rng.random((4, -(-queries // 64), -(-keys // 64))) < 0.7
    first = keys - queries if align == "bottom_right" else 0
    kept = np.zeros((3, 2, 4, queries, keys), bool)
    for i, j in np.ndindex(queries, keys):
        kept[0, :, :, i, j] = j // 48 == (first + i) // 48
        kept[1, :, :, i, j] = [[start <= j < end] for start, end in ranges[:, i]]
        kept[2, :, :, i, j] = blocks[:, i // 64, j // 64]
    rules = [{"chunk": 48}, {"key_ranges": ranges}, {"block_mask": blocks, "mask_block": 64}]
    together = rules[0] | rules[1] | rules[2]
    for rule, mask in zip([*rules, together], [*kept, kept.all(axis=0)], strict=True):
        actual = reference.attention(q, k, v, align=align, **rule)
        np.testing.assert_array_equal(actual, reference.attention(q, k, v, bias=mask))
