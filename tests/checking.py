"""Runs a public function on host arrays, and judges it against the float64 reference.

    q, k, v = (normal(rng, (2, 70, 4, 64), "bfloat16") for _ in "qkv")
    result = check("attention", q, transposed(k), v, causal=True, seqused_k=ints(70, 3))

Every NumPy argument is mirrored on the device with its strides and offset (see device_views).
The output, LSE and workspace start as NaN, between guard bytes.

The rule: an output's error may be twice the largest error of plain attention in the query's dtype
(three times with softcap), plus one rounding step. That baseline rounds its scores, weights and
output; for an FP8 query it is bfloat16 with weights of e4m3's precision. It never overflows or
underflows, which would only loosen the rule.
In float32 the error may be 1e-5 of the largest output.
"""

import math
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import aot_attention
from aot_attention import nsa, reference
from aot_attention.reference import _softmax
from device_views import DeviceView, poisoned

FP8 = "float8_e4m3fn"
# Those that launch kernels, by their names under aot_attention.
PUBLIC_FUNCTIONS = {
    *(f"nsa.{name}" for name in nsa.__all__),
    *(
        name
        for name, value in vars(aot_attention).items()
        if callable(value) and not isinstance(value, type) and "._api." in value.__module__
    ),
}
HUGE_PAGE = 2**30 + 12345  # for unused page-table entries
_GUARD_BYTES, _GUARD = 512, 0x5A
# (absolute, relative). The LSE is float32 throughout, but the hardware's tanh has 11 bits, and
# its FP8 products are summed with about 14.
_LSE_TOLERANCE, _COARSE_LSE_TOLERANCE = (5e-4, 1e-5), (4e-3, 1e-3)
_FLOAT32_ERROR = 1e-5


class Result(NamedTuple):
    out: np.ndarray
    lse: np.ndarray | None
    plan: object = None  # what `explain` says of the call

    @property
    def kernels(self):
        """The kernels that were launched, in order."""
        return [step.kernel for step in self.plan._steps if hasattr(step, "kernel")]


def ints(*values):
    return np.array(values, np.int32)


def offsets(*lengths):
    """cu_seqlens for these lengths."""
    return np.cumsum([0, *lengths]).astype(np.int32)


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def paged(rng, sequences, page_size, *, spare_entries=1):
    """Shuffled caches and their page table, with NaN and huge numbers in all that is unused.

    `sequences` has a list for each cache, of each request's rows. Returns (*caches, page_table).
    """
    counts = [-(-len(rows) // page_size) for rows in sequences[0]]
    order = rng.permutation(sum(counts) + 1).astype(np.int32)
    table = np.full((len(counts), max(counts) + spare_entries), HUGE_PAGE, np.int32)
    for row, pages in zip(table, np.split(order, np.cumsum(counts)), strict=False):
        row[: len(pages)] = pages
    caches = []
    for requests in sequences:
        cache = poisoned((len(order), page_size, *requests[0].shape[1:]), requests[0].dtype)
        for pages, rows in zip(table, requests, strict=True):
            entry, slot = np.divmod(np.arange(len(rows)), page_size)
            cache[pages[entry], slot] = rows
        caches.append(cache)
    return (*caches, table)


def guarded(shape, dtype):
    """A host array of NaN between guard bytes, for `upload` to turn into an output."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    storage = np.full(size + 2 * _GUARD_BYTES, _GUARD, np.uint8)
    storage[_GUARD_BYTES:-_GUARD_BYTES] = 0xFF
    return storage[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).reshape(shape)


def upload(value):
    """A NumPy array's mirror on the device. Anything else is returned as it is."""
    return DeviceView(value) if isinstance(value, np.ndarray) else value


def output_dtype(query):
    return np.dtype("bfloat16") if query.dtype == FP8 else query.dtype


class Prepared:
    """A call of an attention function with its arguments on the device. It may be run again."""

    def __init__(self, name, *args, **kwargs):
        self.function = getattr(aot_attention, name)
        *outer, queries, heads, _ = args[0].shape
        shape = (*args[0].shape[:-1], args[2].shape[-1])
        kwargs.setdefault("return_lse", True)
        if "out" not in kwargs:
            kwargs["out"] = guarded(shape, output_dtype(args[0]))
        if kwargs["return_lse"] and "lse" not in kwargs:
            kwargs["lse"] = guarded((*outer, heads, queries), "float32")
        self.args = [upload(value) for value in args]
        self.kwargs = {key: upload(value) for key, value in kwargs.items()}
        self.plan = aot_attention.explain(self.function, *self.args, **self.kwargs)
        if "workspace" not in kwargs and self.plan.workspace_bytes:
            self.kwargs["workspace"] = upload(guarded((self.plan.workspace_bytes,), "uint8"))

    def run(self):
        returned = self.function(*self.args, **self.kwargs)
        out, lse = returned if self.kwargs["return_lse"] else (returned, self.kwargs.get("lse"))
        if self.kwargs.get("workspace") is not None:
            self.kwargs["workspace"].numpy()  # checks its guards
        return Result(out.numpy(), None if lse is None else lse.numpy(), self.plan)


def run(name, *args, **kwargs):
    """Calls the public function of that name. `out=None` and the like let it allocate."""
    return Prepared(name, *args, **kwargs).run()


def check(name, *args, **kwargs):
    """`run`, then `judge`. Returns the result."""
    result = run(name, *args, **kwargs)
    judge(result, name, *args, **kwargs)
    return result


def judge(result, name, *args, **kwargs):
    """Holds a result to the accuracy rule, for the call that these host arguments describe."""
    function, kwargs = getattr(reference, name), {**kwargs, "return_lse": True}
    expected, expected_lse = function(*args, **kwargs)
    assert np.isfinite(expected).all(), "the test's own inputs give no finite result"
    dtype, capped = output_dtype(args[0]), kwargs.get("softcap") is not None
    if dtype == np.float32:
        allowance = float32_allowance(expected)
    else:
        baseline = _plain_attention(function, args, kwargs)
        allowance = (3 if capped else 2) * np.abs(baseline - expected).max(initial=0)
    assert_close(result.out, expected, dtype, allowance)
    if result.lse is not None and dtype == np.float32:
        sizes = np.where(np.isfinite(expected_lse), np.maximum(np.abs(expected_lse), 1), 0)
        _compare("LSE", result.lse, expected_lse, _FLOAT32_ERROR * sizes)
    elif result.lse is not None:
        coarse = capped or args[0].dtype == FP8
        assert_lse_close(result.lse, expected_lse, coarse=coarse)


def float32_allowance(expected):
    """For a float32 result or gradient. A product in TF32 is 50 times as far off."""
    return _FLOAT32_ERROR * np.abs(expected).max(initial=0)


def assert_close(actual, expected, dtype, allowance=0.0):
    """Within `allowance` plus one step of `dtype` at each row's largest value.

    A row that should be all zeros must be exactly that.
    """
    info = ml_dtypes.finfo(dtype)
    largest = np.abs(expected).max(axis=-1, keepdims=True, initial=0)
    step = np.maximum(np.ldexp(float(info.eps), np.frexp(largest)[1] - 1), info.smallest_subnormal)
    _compare("output", actual, expected, np.where(largest == 0, 0.0, allowance + step))


def assert_lse_close(actual, expected, *, coarse=False):
    absolute, relative = _COARSE_LSE_TOLERANCE if coarse else _LSE_TOLERANCE
    tolerance = np.where(np.isfinite(expected), absolute + relative * np.abs(expected), 0.0)
    _compare("LSE", actual, expected, tolerance)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.dtype.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def _compare(what, actual, expected, tolerance):
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    with np.errstate(invalid="ignore"):
        actual = actual.astype(np.float64)
        error = np.where(actual == expected, 0.0, np.abs(actual - expected))
    wrong = ~(error <= tolerance)
    if wrong.any():
        worst = np.where(wrong, np.nan_to_num(error, nan=np.inf), -1).argmax()
        place = tuple(int(i) for i in np.unravel_index(worst, error.shape))
        spans = ", ".join(f"{axis.min()}..{axis.max()}" for axis in np.nonzero(wrong))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} {what} values are wrong ({np.isnan(actual).sum()} NaN),"
            f" within [{spans}]. At {place}: {actual[place]:.6g}, not {expected[place]:.6g} "
            f"± {np.broadcast_to(tolerance, error.shape)[place]:.3g}"
        )


def _to_precision(values, dtype):
    bits = ml_dtypes.finfo(dtype).nmant + 1
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 2.0**bits), exponent - bits)


def _plain_attention(function, args, kwargs):
    dtype, weight_dtype = output_dtype(args[0]), args[0].dtype
    exact_products = _softmax.dot_products
    with mock.patch.multiple(
        _softmax,
        dot_products=lambda q, k: _to_precision(exact_products(q, k), dtype),
        weighted_sum=lambda w, v: _to_precision(_to_precision(w, weight_dtype) @ v, dtype),
    ):
        return function(*args, **kwargs)[0]
