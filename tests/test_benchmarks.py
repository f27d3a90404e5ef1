"""The benchmark's cases, arguments, check and arithmetic, on the CPU."""

import gc

import pytest

from aot_attention import reference

torch = pytest.importorskip("torch")

from benchmarks import contenders, inputs, measure, report, suite, timing  # noqa: E402

RAGGED = [{"b": 1, "sq": 1, "sk": 70}, {"b": 2, "sq": 1, "sk": 9}]
SMALL = {
    "prefill": {"b": 2, "sq": 40, "h": 4, "hk": 2, "d": 48, "dv": 32, "causal": True},
    "fp8": {"b": 1, "sq": 20, "h": 2, "d": 32, "dtype": "e4m3"},
    "decode": {"b": 3, "sq": 2, "sk": 30, "h": 4, "hk": 1, "d": 32},
    "mla": {"b": 2, "sq": 2, "sk": 30, "h": 3},
    "ragged": {"lengths": [9, 1, 20], "h": 2, "d": 32, "causal": True},
    "bias": {"b": 2, "sq": 20, "h": 2, "d": 32, "bias": True},
    "window": {"b": 1, "sq": 40, "h": 2, "d": 32, "causal": True, "window": 5},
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


def test_work_is_counted_as_the_suite_says():
    causal = suite.parse("prefill", SMALL["prefill"])
    assert causal.flops == 2 * 2 * 4 * 40 * 40 * (48 + 32) / 2
    assert suite.parse("window", SMALL["window"]).flops == 2 * 2 * 64 * (1 + 2 + 3 + 4 + 36 * 5)
    assert suite.parse("mla", SMALL["mla"]).bytes == 2 * 2 * (30 * 576 + 2 * 3 * (576 + 512))


def test_the_suite_has_distinct_shapes_and_baselines():
    cases = suite.load()
    assert len({(case.group, case.label) for case in cases}) == len(cases)
    assert all(other.label != case.label for case in cases for other in case.against)


def test_ratios_leave_out_what_was_not_timed():
    case = suite.parse("prefill", SMALL["prefill"])
    table = report.Table([case], ["ours"], ["cuDNN", "FA3"])
    table.add(measure.Row(case, {"ours": 1.0, "cuDNN": 4.0, "FA3": 2.0}))
    table.add(measure.Row(case, {"ours": 8.0, "cuDNN": 1.0}, {"FA3": "it has no bias"}))
    line = table.add(measure.Row(case, {"cuDNN": 1.0}, {"ours": "it is off"}, {"ours"}))
    assert "WRONG (2)" in line
    assert report.summarize(table.rows, "ours") == pytest.approx((0.5, 0.125, 2))
    assert "1. it has no bias" in table.finish()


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
