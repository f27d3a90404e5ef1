"""Which calls share a plan, and what is checked even when they do."""

import sys
import weakref
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from probing import Sliceable, zeros

from aot_attention import InvalidArgument, _native, attention
from aot_attention._launch import driver as _driver
from aot_attention._plan import ArraySpec


def test_one_plan_serves_other_addresses_and_scalars(probe, driver):
    arrays = [zeros(2, 8) for _ in range(3)]
    for scale, x in enumerate(arrays):
        probe(x, scale=scale)
    assert len(probe.planned) == 1
    seen = [(launch.arguments["scale"], launch.arguments["x"]) for launch in driver.launches]
    assert seen == [(scale, x._address) for scale, x in enumerate(arrays)]


def test_each_part_of_an_arrays_signature_counts(probe):
    buffer = Sliceable(4, 32)
    specs = {
        ArraySpec((2, 8), (32, 1), "float16", 0): buffer[:2, :8],
        ArraySpec((2, 8), (32, 1), "float16", 2): buffer[:2, 1:9],
        ArraySpec((2, 8), (-32, 2), "float16", 0): buffer[1::-1, :16:2],
        ArraySpec((2, 9), (32, 1), "float16", 0): buffer[:2, :9],
        ArraySpec((1, 2, 8), (0, 32, 1), "float16", 0): buffer[None, :2, :8],
        ArraySpec((1, 8), (0, 1), "float16", 0): buffer[:1, :8],
        ArraySpec((2, 8), (32, 1), "bfloat16", 0): buffer[:2, :8]._as_dtype("bfloat16"),
        ArraySpec((), (), "float64", 0): zeros(dtype="float64"),
    }
    for x in [*specs.values()] * 2:
        probe(x)
    assert [call.arrays["x"] for call in probe.planned] == list(specs)


def test_which_arguments_are_present_counts(probe):
    x, other = zeros(8), zeros(8)
    calls = [{}, {"y": other}, {"factor": other}, {"factor": 2.0}, {"scale": 2.0}]
    for named in calls * 2:
        probe(x, **named)
    seen = [(sorted(call.arrays), sorted(call.scalars)) for call in probe.planned]
    assert seen == [
        (["x"], []),
        (["x", "y"], []),
        (["factor", "x"], []),
        (["x"], ["factor"]),
        (["x"], ["scale"]),
    ]


def test_equal_options_of_different_types_are_not_confused(probe):
    options = [
        *(None, False, 0, 0.0, True, 1, 1.0, np.int64(1), np.int32(1), np.True_, -1, -2),
        *("", "a", "a\0", "top_left", "top_left_", (), [], (1, 2), [1, 2], (1, 2.0), ((1,), 2)),
        *(((1, 2),), (None, 1), (1, None)),
    ]
    x, out = zeros(8), zeros(8)
    for option in options * 2:
        probe(x, out=out, option=option)
    assert len(probe.planned) == len(options)
    assert all(c.options["option"] is o for c, o in zip(probe.planned, options, strict=True))


def test_a_changed_list_is_planned_again(probe):
    x, window = zeros(8), [1, 2]
    probe(x, option=window)
    window[1] = 3
    probe(x, option=window)
    assert len(probe.planned) == 2


def test_options_with_no_faithful_key_always_reach_the_planner(probe):
    endless = []
    endless.append(endless)
    options = [2**64, {}, object(), np.arange(2), endless, "\ud800", "x" * 5000, (0,) * 600]
    x, out = zeros(8), zeros(8)
    for option in options * 2:
        probe(x, out=out, option=option)
    assert len(probe.planned) == 2 * len(options)


@pytest.mark.parametrize(
    "value", [0.5, np.float16(0.5), np.float64(0.5), ml_dtypes.bfloat16(0.5), Fraction(1, 2)]
)
def test_any_real_number_is_a_scalar(probe, driver, value):
    probe(zeros(8), scale=value, factor=value)
    assert [driver.launches[0].arguments[name] for name in ("scale", "factor")] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *(("scale", value, "finite in float32") for value in (np.nan, -np.inf, 1e39, 10**400)),
        *(("scale", value, "a real number") for value in ("1", 1j, True, [1.0], np.ones(1))),
        *(("softcap", value, "None or above zero") for value in (0, 0.0, -1.0, 1e-50)),
        ("factor", np.complex64(1), "a real number"),
        ("factor", np.float32("inf"), "finite"),
    ],
)
def test_scalars_are_checked_on_every_call(probe, driver, name, value, message):
    x = zeros(8)
    probe(x, **{name: 1.0})
    with pytest.raises(InvalidArgument, match=f"{name} must be {message}"):
        probe(x, **{name: value})
    assert len(driver.launches) == 1


def test_the_cache_is_bounded_and_keeps_what_is_in_use(probe):
    probe.steps = lambda call: []
    x, out = zeros(8), zeros(8)
    with _driver.context(0):
        for option in range(4200):
            probe(x, out=out, option=option)
            if not option % 1000:
                probe(x, out=out, option="in use")
    assert (_native.cached_plans(), len(probe.planned)) == (4096, 4201)
    probe(x, out=out, option="in use")
    probe(x, out=out, option=0)
    assert [call.options["option"] for call in probe.planned[4201:]] == [0]


def test_overrides_nest_and_no_plan_outlives_one(probe):
    x = zeros(8)
    probe(x)
    with _driver.override(arch="sm_80", multiprocessors=7):
        probe(x)
        with _driver.override(shared_bytes=1000):
            probe(x)
    probe(x)
    real = probe.planned[0].device
    outer = real._replace(arch="sm_80", multiprocessors=7)
    devices = [call.device for call in probe.planned]
    assert devices == [real, outer, outer._replace(shared_bytes=1000), real]


def test_a_plan_begun_before_the_cache_was_emptied_is_not_reused(probe):
    probe.steps = lambda call: [] if len(probe.planned) > 1 else _native.forget_plans() or []
    x = zeros(8)
    for _ in range(3):
        probe(x)
    assert len(probe.planned) == 2


def test_calls_keep_no_references(probe, driver):
    probe.workspace_bytes = 64
    x, scale = zeros(8), float("2.5")
    watched = (x, x._memory, scale)
    counts, allocations = [sys.getrefcount(item) for item in watched], set(driver.allocations)
    for _ in range(3):
        result = weakref.ref(probe(x, scale=scale))
        assert result() is None
        with pytest.raises(InvalidArgument):
            probe(x, scale=scale, out=x)
    assert [sys.getrefcount(item) for item in watched] == counts
    assert set(driver.allocations) <= allocations


def test_a_new_seed_needs_no_new_plan():
    q = zeros(1, 3, 1, 64, dtype="bfloat16")
    attention(q, q, q, dropout=0.1, seed=0)
    plans = _native.cached_plans()
    for seed in (1, 2**63, 2**64 - 1):
        attention(q, q, q, dropout=0.1, seed=seed)
    assert _native.cached_plans() == plans > 0
