"""The accuracy rule and the guards must catch planted faults."""

import numpy as np
import pytest

import aot_attention
from aot_attention import reference
from checking import FP8, Result, guarded, judge, normal, upload


def operands(dtype):
    rng = np.random.default_rng(0)
    return [normal(rng, (1, rows, 2, 64), dtype) for rows in (40, 300, 300)]


def rounded(arrays, **options):
    out, lse = reference.attention(*arrays, return_lse=True, **options)
    dtype = "bfloat16" if arrays[0].dtype == FP8 else arrays[0].dtype
    return Result(out.astype(dtype), lse.astype(np.float32))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", FP8])
def test_one_key_too_many_fails_both_the_output_and_the_lse(dtype):
    arrays = operands(dtype)
    right, wrong = rounded(arrays, causal=True), rounded(arrays, window=(None, 1))
    judge(right, "attention", *arrays, causal=True)
    with pytest.raises(AssertionError, match="output values are wrong"):
        judge(Result(wrong.out, right.lse), "attention", *arrays, causal=True)
    with pytest.raises(AssertionError, match="LSE values are wrong"):
        judge(Result(right.out, wrong.lse), "attention", *arrays, causal=True)


@pytest.mark.parametrize(("field", "value"), [("out", np.nan), ("out", 1e-6), ("lse", -1e30)])
def test_a_row_with_no_key_must_be_exact(field, value):
    arrays, bias = operands("bfloat16"), np.arange(40)[:, None] > 0
    result = rounded(arrays, bias=bias)
    getattr(result, field).flat[0] = value
    with pytest.raises(AssertionError, match="1 of"):
        judge(result, "attention", *arrays, bias=bias)


def test_a_write_past_an_output_is_seen(arch):
    out = upload(guarded((4, 1, 64), "float16"))
    assert np.isnan(out.numpy()).all()
    out.shape = (5, 1, 64)
    parts, lses = np.ones((1, 5, 1, 64), np.float16), np.zeros((1, 1, 5), np.float32)
    aot_attention.merge_states(upload(parts), upload(lses), out=out)
    out.shape = (4, 1, 64)
    with pytest.raises(AssertionError, match="wrote outside"):
        out.numpy()
