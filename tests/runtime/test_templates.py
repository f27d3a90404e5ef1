"""A template gives the planner's own result for new sizes, or none."""

import math
import random
import struct
from functools import cache, partial
from operator import attrgetter

import pytest
from probing import launch

import aot_attention
from aot_attention import Error, InvalidArgument, Unsupported, _native
from aot_attention._arrays.frameworks import peek
from aot_attention._launch import call as _call
from aot_attention._launch import driver as _driver
from aot_attention._launch.binding import binding_of
from aot_attention._launch.templates import Encoded, as_replayed, trace_planner
from aot_attention._launch.tracing import Trace
from aot_compare.corpus import FUNCTIONS, Array, calls
from aot_compare.placed import Placed


@cache
def remembered(number):
    return number, number + 1


def caught(a, b):
    try:
        return 100 // (a - b)
    except ZeroDivisionError:
        return -1


PROGRAMS = [
    lambda a, b: (-(-a // 3), 7 - a, a * b, 1 << abs(a), a % 4, a >> 1, a & b, a | 2, 5 ^ b),
    lambda a, b: (min(a, b), max(a, 3), a or b, *sorted([a, b, 2])),
    lambda a, b: (math.prod([a, 2, b]), sum([a, b]), *divmod(a, 3), *divmod(9, b * b + 1)),
    lambda a, b: (a / 4, int(a / 4), math.ceil(b * 0.3), math.floor(a / 3), min(a, math.inf)),
    lambda a, b: (math.gcd(a, 4), len(range(b // 3)), len([0] * a), (a - 1).bit_length()),
    lambda a, b: ({0: 5, 1: 6}.get(a // 2, b), a in (1, 2), (a, b) == (b, a), len(f"{b // 2:b}")),
    lambda a, b: (*remembered(a % 3), b + 1 if isinstance(b, int) else 0),
    lambda a, b: (caught(a, b), (a % 2) ** 2, 2 ** (b // 3)),
    lambda a, b: (a // -2, b % -3, a % (2 * b + 1), a // (2 * b + 1), (a - 3).bit_length(), -a),
    lambda a, b: (a // 2 / 4 // 0.3, a // 2 * 0.7 % 2, b < 2**63 - 1, (a // 3 + 2**60) % 7),
    lambda a, b: (-(-(1 << 90 + a) // (b + 3)) % 1000, (a << 62) * (b << 62) % 7),
    lambda a, b: (((abs(a) << 51) + b) % 5, abs(a / 8), a > b, a >= 2, b <= 1.5),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_trace_repeats_its_program_or_gives_up(program):
    pairs, repeated = [(a, b) for a in range(-2, 7) for b in range(-2, 7)], 0
    for pair in pairs:
        trace = Trace(pair, {0, 1})
        template = trace.encode(program(*trace.inputs))
        trace.is_open = False
        for other in pairs:
            if outcome := _native.replay_template(template, other):
                assert outcome[1] == program(*other)
                repeated += other != pair
    assert repeated


@pytest.mark.parametrize("code", "HiIqQf")
def test_a_field_is_packed_as_python_does_or_not_at_all(code):
    layout = struct.Struct(f"<B2x{code}B")

    def planner(sizes, pack):
        return Encoded([b"start", pack(layout, 1, sizes[0] * sizes[1], 2)], (), ())

    template = trace_planner(planner, (3, 5), frozenset({0}))
    assert _native.replay_template(template, (3, 6)) is None
    for size in (0, -1, 2**13, 2**14, 2**28 + 1, 2**29, 2**30, -(2**29), 2**50):
        try:
            expected = as_replayed(planner((size, 5), struct.Struct.pack))
        except struct.error:
            expected = None
        assert _native.replay_template(template, (size, 5)) == expected


@cache
def corpus():
    return list(calls())


def placed(arguments):
    return {
        name: Placed(value, 2**56 + i * 2**44, 0) if isinstance(value, Array) else value
        for i, (name, value) in enumerate(arguments.items())
    }


def read(function, arguments):
    """The call's operation, layouts, options and scalars, as the extension would pass them."""
    operation, arrays, options, scalars, _ = binding_of(function).match((), placed(arguments))
    given = zip(operation.arrays, arrays, strict=True)
    layouts = {name: peek(name, array) for name, array in given if isinstance(array, Placed)}
    bits = sum(1 << i for i, x in enumerate(scalars) if isinstance(x, int | float))
    return operation, layouts, options, bits


def nearby_sizes(draw, function, arguments):
    """Mostly those of a valid call, with one length changed in every array that has it."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
    old = draw.choice([n for array in arrays.values() for n in array.shape[:2]])
    new = draw.choice([old + 1, max(old - 1, 0), old * 2, draw.randrange(2 * old + 2), 2**29])
    for name, array in arrays.items():
        arrays[name] = array._replace(shape=tuple(new if n == old else n for n in array.shape))
    if any(math.prod(array.shape) >= 2**60 for array in arrays.values()):
        arrays = {}
    sizes = list(_call.sizes_in(read(function, arguments | arrays)[1]))
    if draw.random() < 0.2:
        sizes[draw.randrange(len(sizes))] += draw.choice([1, 8])
    return tuple(sizes)


def check_template(draw, function, arguments, device):
    """Traces the call with every size as an input. Returns how many other calls that served."""
    operation, layouts, options, bits = read(function, arguments)

    def planner(sizes, pack):
        resized = _call.with_sizes(layouts, sizes)
        return _call.plan_signature(operation, resized, options, bits, device, True, pack)

    sizes = _call.sizes_in(layouts)
    try:
        planned = as_replayed(planner(sizes, struct.Struct.pack))
    except Error:
        return 0
    template, served = trace_planner(planner, sizes, frozenset(range(len(sizes)))), 0
    assert _native.replay_template(template, sizes) == planned
    for other in {nearby_sizes(draw, function, arguments) for _ in range(12)} - {sizes}:
        if outcome := _native.replay_template(template, other):
            assert outcome == as_replayed(planner(other, struct.Struct.pack)), (arguments, other)
            served += 1
    return served


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_template_gives_the_planners_result_or_none(name, monkeypatch):
    monkeypatch.setattr(_driver, "register_for_launch", lambda *_: None)
    draw, function = random.Random(name), attrgetter(name)(aot_attention)
    own = [call.arguments for call in corpus() if call.function == name]
    devices = [_driver.named_device(card) for card in ("sm_90", "sm_80")]
    chosen = draw.sample(own, min(len(own), 24))
    assert sum(check_template(draw, function, each, draw.choice(devices)) for each in chosen)


CACHE = Array((4000, 16, 8, 128), "bfloat16")


def attend(tokens, batch, **options):
    q = Array((tokens, 32, 128), "bfloat16")
    arguments = {"q": q, "k": CACHE, "v": CACHE, "out": q, "cu_seqlens_q": Array((batch + 1,))}
    arguments |= {"seqused_k": Array((batch,)), "page_table": Array((batch, 512))}
    arguments |= {"lse": Array((32, tokens), "float32"), "workspace": Array((2**30,), "uint8")}
    aot_attention.attention_varlen(**placed(arguments | options), cu_seqlens_k=None, causal=True)


def store(tokens, _, **options):
    new = Array((tokens, 8, 128), "bfloat16")
    arguments = {"k": new, "v": new, "k_cache": CACHE, "v_cache": CACHE}
    aot_attention.store_kv(**placed(arguments | {"slots": Array((tokens,), "int64")} | options))


@pytest.fixture
def plans_made(driver, monkeypatch):
    """Each call that reaches a planner, whether or not it is traced."""
    made, make_plan = [], _call.make_plan
    monkeypatch.setattr(_call, "make_plan", lambda *call: made.append(call) or make_plan(*call))
    driver.execute = False
    _native.forget_plans()
    return made


def launches_of(driver, call):
    driver.forget_calls()
    call()
    return [
        (each.name, each.grid, {name: repr(value) for name, value in each.arguments.items()})
        for each in driver.launches
    ]


@pytest.mark.parametrize("step", [attend, store])
def test_an_engines_steps_seldom_reach_the_planner(arch, driver, plans_made, step):
    draw, steps = random.Random(0), []
    for tokens in draw.sample(range(1, 4096), 300):
        steps.append(partial(step, tokens, min(int(2 ** draw.uniform(0, 8)), tokens)))
    seen = [launches_of(driver, each) for each in steps[:200]]
    plans_made.clear()
    seen += [launches_of(driver, each) for each in steps[200:]]
    assert len(plans_made) <= 10
    for each, launches in list(zip(steps, seen, strict=True))[::6]:
        _native.forget_plans()
        assert launches_of(driver, each) == launches != []


def test_errors_are_the_planners_own_once_there_is_a_template(driver, plans_made):
    for tokens in range(100, 120):
        store(tokens, 1)
    assert len(plans_made) == 9  # eight plans and one trace
    with pytest.raises(InvalidArgument, match="slots has 51 entries, but k has only 50"):
        store(50, 1, slots=Array((51,), "int64"))
    with pytest.raises(Unsupported, match="each axis must be under 2"):
        store(2**30, 1)


def test_allocated_results_follow_the_sizes(driver, plans_made):
    for tokens in range(2, 20):
        states = {
            "outs": Array((2, tokens, 3, 8), "float16"),
            "lses": Array((2, 3, tokens), "float32"),
        }
        out, lse = aot_attention.merge_states(**placed(states))
        assert (out.shape, lse.shape) == ((tokens, 3, 8), (3, tokens))
    assert len(plans_made) == 9


def test_a_planner_that_fixes_its_sizes_is_seldom_traced(probe):
    probe.steps = lambda call: [launch(call, count=math.isqrt(call.arrays["x"].shape[0]))]
    for length in range(2, 202):
        probe(**placed({"x": Array((length,)), "out": Array((4,))}))
    assert 200 < len(probe.planned) <= 205
