"""The benchmark's cases, arguments, check and arithmetic, on the CPU."""

import gc
from unittest.mock import Mock

import pytest

from aot_attention import reference

torch = pytest.importorskip("torch")

from benchmarks import backward, contenders, inputs, masks, measure, peers, report, suite, timing  # noqa: E402

RAGGED = [{"b": 1, "sq": 1, "sk": 70}, {"b": 2, "sq": 1, "sk": 9}]
SMALL = {
    "prefill": {"b": 2, "sq": 40, "h": 4, "hk": 2, "d": 48, "dv": 32, "causal": True},
    "fp8": {"b": 1, "sq": 20, "h": 2, "d": 32, "dtype": "e4m3"},
    "decode": {"b": 3, "sq": 2, "sk": 30, "h": 4, "hk": 1, "d": 32},
    "mla": {"b": 2, "sq": 2, "sk": 30, "h": 3},
    "mla_fp8": {"b": 2, "sq": 1, "sk": 30, "h": 3, "page": 4, "row_scales": True},
    "sparse_mla": {"b": 3, "sk": 9, "h": 3, "pool": 20},
    "serving": {"b": 3, "sq": 2, "sk": [5, 30], "h": 2, "d": 32, "page": 4, "num_splits": 2},
    "ragged": {"lengths": [9, 1, 20], "h": 2, "d": 32, "causal": True},
    "bias": {"b": 2, "sq": 20, "h": 2, "d": 32, "bias": True},
    "window": {"b": 1, "sq": 40, "h": 2, "d": 32, "causal": True, "window": 5},
    "blocks": {"b": 2, "sq": 384, "h": 4, "hk": 2, "d": 32, "kept_blocks": 2},
    "prefix": {"b": 1, "sq": 40, "h": 2, "d": 32, "prefix": 9},
    "documents": {"lengths": [9, 1, 20], "as_ranges": True, "h": 2, "d": 32, "causal": True},
    "ragged_decode": {"requests": RAGGED, "h": 2, "d": 32, "page": 16, "kv_dtype": "e4m3"},
    "mixed": {"requests": [{"b": 1, "sq": 8, "sk": 20}, *RAGGED], "h": 2, "d": 32, "page": 4},
}


@pytest.mark.parametrize("group", SMALL)
def test_the_check_accepts_the_reference_of_our_call_and_nothing_else(group):
    def host(value):
        is_float = torch.is_tensor(value) and value.is_floating_point()
        return value.float() if is_float else value

    torch.manual_seed(0)
    case = suite.parse(group, SMALL[group])
    given = inputs.make_inputs(case, "cpu")
    args, options = contenders.arguments(case, given)
    function = getattr(reference, case.function)
    out = function(*map(host, args), **{name: host(value) for name, value in options.items()})
    out, expected = torch.from_numpy(out).bfloat16(), inputs.Expected(case, given)
    assert expected.fault(out) is None
    assert "off by" in expected.fault(out * 1.2)
    out[(0,) * out.ndim] = torch.nan
    assert expected.fault(out) == "it is not finite"


@pytest.mark.parametrize("group", ["blocks", "prefix", "documents"])
def test_flex_attention_is_given_the_same_mask(group):
    case = suite.parse(group, SMALL[group])
    pattern, (sq, sk) = masks.draw_pattern(case, "cpu"), case.longest
    flex, rows, keys = masks.flex_block_mask(case, pattern), torch.arange(sq), torch.arange(sk)
    if group == "blocks":
        assert torch.equal(flex.to_dense()[0].bool(), pattern.block_mask)
    else:
        kept = pattern.keeps(rows, sk) & ((keys <= rows[:, None]) | (not case.causal))
        assert torch.equal(flex.mask_mod(0, 0, rows[:, None], keys), kept)


@pytest.mark.parametrize("function", ["attention", "attention_backward"])
@pytest.mark.parametrize("rate", [0.0, 0.1, 0.4])
def test_the_check_of_dropout_wants_its_rate(function, rate, monkeypatch):
    monkeypatch.setattr(contenders, "aot_attention", reference)
    torch.manual_seed(0)
    shape = {"b": 1, "sq": 200, "h": 2, "d": 32, "dtype": "fp32", "function": function}
    case, run = suite.parse("dropout", shape), suite.parse("dropout", shape | {"dropout": rate})
    given = inputs.make_inputs(case, "cpu")
    if case.is_backward:
        flow = torch.randn_like(given.q)
        gradients = map(torch.from_numpy, contenders.our_backward(run, given)(flow))
        fault = backward.fault(case, gradients, backward.expected_gradients(case, given, flow))
    else:
        fault = inputs.Expected(case, given).fault(torch.from_numpy(contenders.ours(run, given)()))
    assert (fault is None) == (rate == case.dropout)


def test_work_is_counted_as_the_suite_says():
    causal = suite.parse("prefill", SMALL["prefill"])
    assert causal.flops == 2 * 2 * 4 * 40 * 40 * (48 + 32) / 2
    assert suite.parse("window", SMALL["window"]).flops == 2 * 2 * 64 * (1 + 2 + 3 + 4 + 36 * 5)
    assert suite.parse("mla", SMALL["mla"]).bytes == 2 * 2 * (30 * 576 + 2 * 3 * (576 + 512))


def test_the_suite_has_distinct_shapes_and_baselines():
    cases = suite.load()
    assert len({(case.group, case.label) for case in cases}) == len(cases)
    assert all(other.label != case.label for case in cases for other in case.against)


def test_a_cache_is_timed_with_shuffled_pages_and_lengths():
    for case in suite.load():
        if case.group in ("decode", "mla"):
            _, options = contenders.arguments(case, inputs.make_inputs(case, "meta"))
            assert {"page_table", "cache_seqlens"} <= options.keys(), case.label


def test_a_pair_of_lengths_is_spread_evenly():
    case = suite.parse("decode", {"b": 4, "sq": 1, "sk": [10, 40], "h": 2, "d": 32})
    assert sorted(request.sk for request in case.requests) == [10, 20, 30, 40]
    assert case.label == "b=4 sq=1 sk=10..40 h=2 d=32"


def test_each_group_gets_the_build_of_fa3_that_can_run_it():
    cases = suite.load()
    groups = ("prefill", "fp8", "decode", "mla", "backward", "serving")
    builds = [peers.choose_fa3([case for case in cases if case.group == g]) for g in groups]
    assert builds == ["fa3-fwd"] * 2 + ["xformers"] * 4


def test_only_a_peer_that_is_far_behind_is_timed_less():
    times = {"cuDNN": 1.1, "FA2": 2.0, "FA3": 1.0, "ours": 3.0}
    recordings = {name: Mock(**{"call_seconds.return_value": t}) for name, t in times.items()}
    assert timing.rested(recordings, timing.Method(9, 0, 0), peers.NAMES) == times
    assert [each.call_seconds.call_count for each in recordings.values()] == [9, 3, 9, 9]


def test_ratios_leave_out_what_was_not_timed():
    case = suite.parse("prefill", SMALL["prefill"])
    table = report.Table([case], ["ours"], ["cuDNN", "FA3"])
    table.add(measure.Row(case, {"ours": 1.0, "cuDNN": 4.0, "FA3": 2.0}))
    table.add(measure.Row(case, {"ours": 8.0, "cuDNN": 1.0}, {"FA3": "it has no bias"}))
    line = table.add(measure.Row(case, {"cuDNN": 1.0}, {"ours": "it is off"}, {"ours"}))
    assert "WRONG (2)" in line
    assert report.summarize(table.rows, "ours") == pytest.approx((0.5, 0.125, 2))
    assert "1. it has no bias" in table.finish()


def test_a_patterns_cost_is_over_its_visible_share_of_the_baseline():
    entry = {"b": 1, "sq": 1024, "h": 1, "d": 64, "kept_blocks": 2, "against": [{"kept_blocks": 0}]}
    row = measure.Row(suite.parse("masks", entry), {"ours": 3.0, "ours baseline": 8.0})
    assert row.cost("ours") == 1.5
    assert report.Table([row.case], ["ours"], []).add(row).endswith("| 1.500 |")


def test_a_contender_that_is_wrong_or_refuses_is_excused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    row = measure.Row(suite.parse("prefill", SMALL["prefill"]))
    with row.excusing("ours"):
        raise measure.WrongResult("it is off")
    with row.excusing("FA3"):
        raise RuntimeError("no bias\nand a long story")
    assert (row.excuses, row.wrong) == ({"ours": "it is off", "FA3": "no bias"}, {"ours"})


@pytest.mark.gpu
def test_a_dead_graph_is_not_collected_during_a_capture():
    x = torch.zeros(4, device="cuda")

    def work():
        garbage = [[] for _ in range(200_000)]  # enough to start every kind of collection
        return x + len(garbage)

    with torch.cuda.stream(torch.cuda.Stream()):
        gc.collect()
        cycle = [timing.capture(lambda: x + 1)]
        cycle.append(cycle)
        del cycle
        graph, out = timing.capture(work)
        graph.replay()
        assert out.tolist() == [200_000] * 4
    assert gc.isenabled()
