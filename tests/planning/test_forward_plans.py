"""Properties of the plans of `attention` and `attention_varlen`."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aot_attention import attention, attention_varlen, explain
from aot_attention._launch import driver as _driver
from aot_attention._launch.encoding import encode
from aot_attention._plan import ITEM_BYTES, WORKSPACE, ArraySpec, Call

from .calls import OPERATIONS, forward_calls
from .rules import check_plan, launches, names_read

seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(scope="module", params=["sm_90", "sm_80", "sm_86"])
def device(request):
    return _driver.named_device(request.param)


def plan_of(call):
    return OPERATIONS[call.function].plan(call)


def forward_launches(plan):
    families = ("forward_hopper", "forward_ampere", "forward_mma")
    return [each for each in launches(plan) if each.kernel.family in families]


@seeded
@given(data=st.data())
def test_every_valid_call_gets_a_lawful_plan(device, data):
    call = data.draw(forward_calls(device))
    plan = plan_of(call)
    check_plan(plan, call)
    buffers = dict.fromkeys([*call.arrays, *plan.results, WORKSPACE], 0)
    assert encode(plan, buffers, dict.fromkeys(call.scalars, 0), {"seed": "uint64"})
    check_nothing_is_ignored(plan, call)
    check_results_fit_their_scratch(plan, call)
    check_workspace_is_linear(plan, call)


def check_nothing_is_ignored(plan, call):
    has_rows = 0 not in call.arrays["q"].shape
    if any(each.kernel.family == "decode" for each in launches(plan)):
        assert "page_table" in call.arrays and len(forward_launches(plan)) <= 1
    else:
        assert len(forward_launches(plan)) == has_rows
    has_sequences = call.function == "attention" or call.arrays["cu_seqlens_q"].shape != (1,)
    if has_sequences and all(0 not in spec.shape for spec in call.arrays.values()):
        assert names_read(plan) >= {*call.arrays, *call.scalars, *plan.results}


def check_results_fit_their_scratch(plan, call):
    """The forward kernel's writes to the workspace end inside it, and never meet."""
    *outer, rows, heads, _ = call.arrays["q"].shape
    for launch in forward_launches(plan):
        values = launch.arguments
        sizes = {"batch": math.prod(outer), "row": rows, "head": heads}
        ranges = [(plan.workspace_bytes, math.inf)]
        for name, run in (("out", values["out_dim"] * 2), ("lse", 4)):
            if values[name] and values[name].buffer == WORKSPACE:
                item = run // values["out_dim"] if name == "out" else 4
                last = sum(values[f"{name}_{axis}_stride"] * (n - 1) for axis, n in sizes.items())
                ranges.append((values[name].offset, values[name].offset + last * item + run))
        extents = dict.fromkeys(("sequence_table", "split_table"), 32 * (1 + values["records"]))
        if values["split_table"]:
            (table,) = (each for each in launches(plan) if each.kernel.family == "split_table")
            lse_bytes = table.arguments["slots"] * heads * 4
            extents |= {"partial_lses": lse_bytes, "partial_outs": lse_bytes * values["out_dim"]}
        for name, size in extents.items():
            if values[name]:
                ranges.append((values[name].offset, values[name].offset + size))
        ranges.sort()
        assert all(ranges[i][1] <= ranges[i + 1][0] for i in range(len(ranges) - 1)), ranges


def check_workspace_is_linear(plan, call):
    """At most a padded copy of what each input stores, float32 results for each split, tables."""

    def copy_bytes(spec):
        sizes = zip(spec.shape[:-1], spec.strides, strict=False)
        width = spec.shape[-1] + 15 if spec.strides[-1] else 256
        return math.prod(n for n, stride in sizes if stride) * width * ITEM_BYTES[spec.dtype]

    q, v = call.arrays["q"], call.arrays["v"]
    copies = sum(copy_bytes(call.arrays[x]) for x in ("q", "k", "v", "bias") if x in call.arrays)
    results = math.prod(q.shape[:-1]) * (v.shape[-1] + 16) * 4
    table = 64 * call.arrays.get("cu_seqlens_q", q).shape[0]
    parts = call.options.get("num_splits") or 0
    # With no number, the partial results hold a few float32 tiles for each multiprocessor.
    waves = 0 if parts else call.device.multiprocessors * 2**20
    assert plan.workspace_bytes <= copies + (1 + parts) * results + waves + table + 4096


@settings(seeded, max_examples=30)
@given(data=st.data())
def test_a_plan_depends_on_its_call_alone(device, data):
    call, other = data.draw(forward_calls(device)), data.draw(forward_calls(device))
    first = plan_of(call)
    plan_of(other)
    assert plan_of(call) == first


def shaped(*shape):
    return SimpleNamespace(shape=shape, dtype="bfloat16")


def test_a_plan_depends_on_no_hint():
    q, offsets = shaped(999, 8, 128), SimpleNamespace(shape=(4,), dtype="int32")
    plain, hinted = (
        explain(attention_varlen, q, q, q, offsets, offsets, device="sm_90", **hints)
        for hints in ({}, {"max_seqlen_q": 1, "max_seqlen_k": 5000})
    )
    assert plain._steps == hinted._steps


@pytest.mark.parametrize("card", ["sm_90", "sm_80"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_plain_call_is_one_launch_whatever_its_length(card, causal):
    for length in (1, 257, 4096, 2**20):
        q = shaped(2, length, 8, 128)
        plan = explain(attention, q, q, q, causal=causal, device=card)
        assert len(plan.kernels) == 1
        assert plan.workspace_bytes <= 256


@pytest.mark.parametrize("card", ["sm_90", "sm_80"])
@pytest.mark.parametrize("shape", [(1, 8, 4096, 4096), (4, 1, 1, 4096), (4096, 4096)])
def test_a_broadcast_bias_is_not_copied(card, shape):
    q = shaped(4, 4096, 8, 128)
    plan = explain(attention, q, q, q, bias=shaped(*shape), device=card)
    assert len(plan.kernels) == 1
    assert plan.workspace_bytes <= 256


@pytest.mark.parametrize("card", ["sm_90", "sm_80"])
@pytest.mark.parametrize("group", [2, 3, 7, 71])
def test_pack_gqa_is_obeyed_and_is_the_default_for_one_query(card, group):
    def packed_heads(queries, pack_gqa):
        q, k = shaped(1, queries, 2 * group, 128), shaped(1, 999, 2, 128)
        return explain(attention, q, k, k, pack_gqa=pack_gqa, device=card).packed_heads

    assert packed_heads(1, False) == 1
    assert packed_heads(1, None) > 1
    assert packed_heads(4096, True) > 1


def test_staged_rows_outside_every_sequence_lie_in_the_workspace(device):
    rows, offsets = ArraySpec((90, 1, 20), (20, 0, 1), "bfloat16"), ArraySpec((1,), (0,), "int32")
    arrays = {**dict.fromkeys("qkv", rows), "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    options = {"causal": False, "align": "bottom_right", "window": (None, None)}
    options |= {"pack_gqa": None, "return_lse": False, "num_splits": None}
    options |= {"chunk": None, "dropout": 0.0}
    call = Call(
        "attention_varlen",
        arrays | {"v": rows._replace(shape=(90, 1, 8))},
        options,
        frozenset(),
        device,
    )
    check_plan(plan_of(call), call)


def test_a_margin_stays_free_of_short_sequences_too():
    q = shaped(500, 16, 8, 64)
    [step] = explain(attention, q, q, q, sm_margin=12, device="sm_90")._steps
    assert step.grid == (120, 1, 1)
