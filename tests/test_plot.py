"""The benchmark's plot."""

import json
from xml.etree import ElementTree

import pytest

pytest.importorskip("matplotlib")

from benchmarks import plot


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
