"""The benchmark's plot, and the tables that it writes into the docs."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("matplotlib")

from benchmarks import plot, publish


def results(path, card="H100", **groups):
    """Each group is a list of a shape, its times and our ratio."""
    figures = {
        name: {
            "summary": {"ours": None},
            "cases": [{"shape": s, "microseconds": t, "ratios": {"ours": r}} for s, t, r in cases],
        }
        for name, cases in groups.items()
    }
    path.write_text(json.dumps({"card": card, "groups": figures}))
    return str(path)


def test_the_plot_names_each_rival_and_takes_the_latest_figure(tmp_path):
    times = {"cuDNN": 4, "FA3": 2, "ours": 1}
    first = results(tmp_path / "a", prefill=[("x", times, 2), ("y", times, 2), ("z", {}, None)])
    second = results(
        tmp_path / "b",
        prefill=[("y", {"cuDNN": 1, "FA3": 3, "ours": 2}, 0.5)],
        window=[("w", {**times, "ours baseline": 6}, 6)],
    )
    plot.main([first, second, "-o", str(tmp_path / "plot.svg")])
    texts = [text.strip() for text in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()]
    assert [text for text in texts if "×" in text] == [
        "2.00 × FA3",
        "0.50 × cuDNN",
        "6.00 × baseline",
    ]
    assert {"prefill: geometric mean 1.00", "no comparison"} <= set(texts)


def test_two_cards_do_not_share_a_plot(tmp_path, capsys):
    files = [results(tmp_path / card, card, prefill=[("x", {}, None)]) for card in ("H100", "H200")]
    with pytest.raises(SystemExit):
        plot.main([*files, "-o", str(tmp_path / "plot.svg")])
    assert "different cards: H100, H200" in capsys.readouterr().err


HEADLINE = ("prefill", "fp8", "decode", "mla", "backward", "serving")


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/benchmarks.md"):
        (tmp_path / page).write_text((Path(__file__).parents[1] / page).read_text())
    return tmp_path


def publish_run(checkout, groups=HEADLINE, **changes):
    case = {
        "shape": "x",
        "flops": 4e9,
        "memory_bound": False,
        "microseconds": {"FA3": 10.0, "ours": 8.0},
        "ratios": {"ours": 1.25},
        "not_timed": {"cuDNN": "it has no paging"},
    }
    summary = {"ours": {"geometric_mean": 1.25, "worst": 1.25, "cases": 1}}
    run = dict.fromkeys(("torch", "cuDNN", "fa3-fwd", "xformers", "sgl-flash-mla"), "1")
    run |= {"card": "H100", "rounds": 9, "rest_seconds": 0.05}
    run["groups"] = {name: {"summary": summary, "cases": [case | changes]} for name in groups}
    (checkout / "run.json").write_text(json.dumps(run))
    publish.main([str(checkout / "run.json"), "--checkout", str(checkout)])


def test_publishing_rewrites_the_tables_that_were_measured_and_no_others(checkout):
    page = checkout / "docs/benchmarks.md"
    before = page.read_text()
    publish_run(checkout)
    after = page.read_text()
    assert after.count("| x | 10.0 | 8.0 | 500 TFLOP/s | 1.250 |") == len(HEADLINE)
    assert after.partition("figures: nsa")[2] == before.partition("figures: nsa")[2] != ""
    assert "| Worst shape |" + " 1.25× |" * len(HEADLINE) in (checkout / "README.md").read_text()
    assert "1.25 × FA3" in (checkout / "docs/benchmarks.svg").read_text()


def test_the_sweep_is_published_by_itself(checkout):
    (checkout / "sweep.json").write_text(json.dumps({"card": "H100", "sweep": "One.\nTwo."}))
    publish.main([str(checkout / "sweep.json"), "--checkout", str(checkout)])
    page = (checkout / "docs/benchmarks.md").read_text()
    assert "<!-- figures: sweep -->\n- One.\n- Two.\n<!-- end -->" in page


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": HEADLINE[:-1]}, "also needs the groups serving"),
        ({"groups": ["ragged"]}, "also needs bias, sustained"),
        ({"not_timed": {"FA3": "xformers is not installed"}}, "xformers is not installed"),
        ({"microseconds": {"FA3": 1.0}}, "x has no time for 'ours'"),
    ],
)
def test_incomplete_results_are_not_published(checkout, capsys, changes, message):
    before = (checkout / "README.md").read_text()
    with pytest.raises(SystemExit):
        publish_run(checkout, **changes)
    assert message in capsys.readouterr().err
    assert (checkout / "README.md").read_text() == before
