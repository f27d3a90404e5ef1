"""No argument of any operation is dropped between the call and its kernels."""

import dataclasses
from operator import attrgetter
from types import SimpleNamespace

import pytest

import aot_attention
from aot_attention import InvalidArgument, Unsupported, explain
from aot_attention._plan import Address, ArraySpec, Scalar, TensorMap
from aot_attention._planning.core.builder import PlanBuilder
from aot_compare import corpus

CARDS = ("sm_90", "sm_80")
EVERY_FUNCTION = pytest.mark.parametrize("function", corpus.FUNCTIONS)
CALLS = list(corpus.calls())


def shaped(*shape, dtype="bfloat16"):
    return SimpleNamespace(shape=shape, dtype=dtype)


def plan(function, arguments, card, empty=None):
    """`empty` is a size that becomes 0 wherever it occurs."""
    given = {
        name: shaped(*(0 if n == empty else n for n in value.shape), dtype=value.dtype)
        if isinstance(value, corpus.Array)
        else value
        for name, value in arguments.items()
    }
    return explain(attrgetter(function)(aot_attention), device=card, **given)


def served_calls(function, count):
    """Pairs of arguments and a card, for calls that launch something and have no empty array."""
    found = []
    for call in reversed([call for call in CALLS if call.function == function]):
        arrays = [value for value in call.arguments.values() if isinstance(value, corpus.Array)]
        card = CARDS[len(found) % 2]
        try:
            if all(0 not in a.shape for a in arrays) and plan(*call, card).kernels:
                found.append((call.arguments, card))
        except (InvalidArgument, Unsupported) as error:
            assert "would ignore" not in str(error)
        if len(found) == count:
            break
    assert len(found) >= 2
    return found


def add_to_calls(monkeypatch, arrays=(), options=(), scalars=()):
    """As if the function had gained these parameters."""
    start = PlanBuilder.__init__

    def extended(builder, call):
        more = {
            "arrays": {**call.arrays, **dict(arrays)},
            "options": {**call.options, **dict(options)},
            "scalars": call.scalars | set(scalars),
        }
        start(builder, call._replace(**more))

    monkeypatch.setattr(PlanBuilder, "__init__", extended)


def undeclare(monkeypatch, is_dropped):
    """As if no kernel declared the parameters that `is_dropped(kernel, name, value)` picks."""
    launch = PlanBuilder.launch

    def without(builder, kernel, grid, arguments, *rest, **more):
        declared = kernel.parameters.items()
        kept = {n: kind for n, kind in declared if not is_dropped(kernel, n, arguments[n])}
        launch(
            builder, dataclasses.replace(kernel, parameters=kept), grid, arguments, *rest, **more
        )

    monkeypatch.setattr(PlanBuilder, "launch", without)


def source_of(value):
    value = value.base if isinstance(value, TensorMap) else value
    return value[0] if isinstance(value, Address | Scalar) else None


@EVERY_FUNCTION
@pytest.mark.parametrize(
    "added",
    [
        {"arrays": {"novel": ArraySpec((4,), (1,), "int32")}},
        {"options": {"novel": 3}},
        {"scalars": ["novel"]},
    ],
    ids=["array", "option", "scalar"],
)
def test_a_new_argument_that_no_kernel_takes_is_refused(monkeypatch, function, added):
    calls = served_calls(function, 4)
    add_to_calls(monkeypatch, **added)
    for arguments, card in calls:
        with pytest.raises(Unsupported, match="would ignore novel:"):
            plan(function, arguments, card)


@EVERY_FUNCTION
def test_an_array_or_scalar_that_the_kernels_stop_declaring_is_refused(monkeypatch, function):
    for arguments, card in served_calls(function, 10):
        given = [n for n, v in arguments.items() if isinstance(v, corpus.Array | float)]
        for name in (n for n in given if n != "dropout"):  # That float is an option.
            with monkeypatch.context() as patch:
                undeclare(patch, lambda _, __, value, name=name: source_of(value) == name)
                with pytest.raises(Unsupported, match=rf"would ignore {name}\b"):
                    plan(function, arguments, card)


@EVERY_FUNCTION
def test_empty_axes_leave_nothing_unexplained(function):
    for arguments, card in served_calls(function, 12):
        arrays = [value for value in arguments.values() if isinstance(value, corpus.Array)]
        for size in {n for array in arrays for n in array.shape}:
            try:
                plan(function, arguments, card, empty=size)
            except (InvalidArgument, Unsupported) as error:
                assert "would ignore" not in str(error), (arguments, size)


@pytest.mark.parametrize("card", CARDS)
def test_a_bias_given_to_the_cache_function_is_applied_or_refused(monkeypatch, card):
    """The forward kernel, which takes long queries, has a bias. The decode kernel has none."""
    add_to_calls(monkeypatch, arrays={"bias": ArraySpec((256,), (1,), "bool")})
    function, cache = aot_attention.attention_with_kvcache, shaped(1, 256, 2, 64)
    assert explain(function, shaped(1, 70, 2, 64), cache, cache, device=card).kernels
    with pytest.raises(Unsupported, match=r"would ignore bias: .*decode"):
        explain(function, shaped(1, 4, 2, 64), cache, cache, device=card)


@pytest.mark.parametrize(
    ("parameter", "given"),
    [
        ("bias_map", {"bias": shaped(9, 9)}),  # Its rows are misaligned, so it is copied first.
        ("sequence_table", {"seqused_k": shaped(1, dtype="int32")}),
        ("window_left", {"window": (3, None)}),
        ("window_right", {"causal": True}),
        ("bottom_right", {"align": "top_left"}),
    ],
)
def test_it_is_the_attention_kernel_that_must_take_an_argument(monkeypatch, parameter, given):
    q = shaped(1, 9, 2, 64)
    undeclare(monkeypatch, lambda k, name, _: (k.family, name) == ("forward_hopper", parameter))
    assert explain(aot_attention.attention, q, q, q, device="sm_90").kernels
    with pytest.raises(Unsupported, match=f"would ignore {next(iter(given))}:"):
        explain(aot_attention.attention, q, q, q, device="sm_90", **given)


def test_an_option_that_the_kernel_has_but_the_planner_never_reads_is_refused(monkeypatch):
    [(arguments, card), _] = served_calls("selected_attention_backward", 2)
    add_to_calls(monkeypatch, options={"window": (8, 0)})
    with pytest.raises(Unsupported, match="would ignore window:"):
        plan("selected_attention_backward", arguments, card)
