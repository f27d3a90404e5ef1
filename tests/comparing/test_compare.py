"""aot_compare: planted changes must show in its report, and nothing else."""

import json
import shutil
from pathlib import Path

import pytest

import aot_attention
from aot_attention import _native
from aot_build.generations import CHECKOUT
from aot_compare import corpus, cubins, plans, revision
from aot_compare.__main__ import main


def test_the_corpus_calls_every_function_that_launches():
    launching = {
        prefix + name
        for prefix, module in (("", aot_attention), ("nsa.", aot_attention.nsa))
        for name in module.__all__
        if "stream" in getattr(getattr(module, name), "__annotations__", {})
    }
    assert {call.function for call in corpus.calls()} == launching


@pytest.fixture
def compare(testbed, tmp_path, monkeypatch, capsys):
    """Runs the tool on this checkout and on a copy of it in `tmp_path`, with built kernels."""
    package = Path(aot_attention.__file__).parent
    skipped = shutil.ignore_patterns("_kernels", "*.so", "__pycache__")
    shutil.copytree(package, tmp_path / "runtime/aot_attention", ignore=skipped)
    (tmp_path / "tests").symlink_to(CHECKOUT / "tests")
    monkeypatch.setattr(revision, "check_out", lambda name, _: CHECKOUT if name else tmp_path)
    monkeypatch.setattr(revision, "build_extension", lambda _: Path(_native.__file__))

    def run(*options, kernels=testbed.kernels):
        folders = f"--old-kernels={testbed.kernels}", f"--new-kernels={kernels}"
        return main(["HEAD", *folders, *options]), capsys.readouterr().out.splitlines()

    return run


def test_a_changed_planner_shows_and_an_unchanged_one_does_not(compare, tmp_path):
    status, report = compare("--function=append_kv")
    assert status == 0 and len(report) == 2 and report[1].endswith(" 0 differ")

    for path in (tmp_path / "runtime").rglob("*.py"):
        path.write_text(
            path.read_text().replace('"dtype": DTYPE_CODES', '"dtype": 2 + DTYPE_CODES')
        )
    status, report = compare("--function=append_kv", "--plans-only")
    assert status == 1 and len(report) == 3
    assert report[1].startswith("  append: argument dtype: ")
    assert report[1].endswith("calls on sm_80, sm_86, sm_90")


def test_cubins_that_are_changed_renamed_added_and_gone(compare, testbed, tmp_path):
    folder, entries = tmp_path / "kernels", []
    folder.mkdir()
    built = cubins.read_variants(testbed.kernels, [])
    sources = {
        "copy-sm_80": "copy-sm_80",
        "copy-sm_90": "rotary-sm_90",
        "append-sm_80-renamed": "append-sm_80",
        "append-sm_90-new": "sequence_table-sm_90",
    }
    for name, source in sources.items():
        entries.append(built[source].entry | {"name": name, "family": name.partition("-")[0]})
        (folder / f"{name}.cubin").write_bytes(built[source].cubin)
    (folder / "index.json").write_text(json.dumps({"kernels": entries}))
    status, report = compare("--cubins-only", "--only=copy", "--only=append-*", kernels=folder)
    sizes = (len(built[name].code) for name in ("copy-sm_90", "rotary-sm_90"))
    assert status == 1 and report[0] == "cubins: 4 before, 4 after, 1 with the same bytes"
    assert report[1].startswith("  copy-sm_90: other instructions; registers ")
    assert report[1].endswith("code bytes {} -> {}".format(*sizes))
    assert report[2:] == [
        "  append-sm_80 -> append-sm_80-renamed: renamed, with the same instructions",
        "  append-sm_90: gone",
        "  append-sm_90-new: added",
    ]
    assert compare("--only=nothing") == (2, [])


def test_an_unknown_revision_is_an_error_and_no_difference(capsys):
    assert main(["no-such-revision"]) == 2
    assert "no-such-revision" in capsys.readouterr().err


def record(n, kernel="scan-a", grid=1, **arguments):
    step = {"kernel": kernel, "launch": {"grid": grid}, "arguments": arguments}
    return {"card": "sm_90", "call": f"f({n})", "workspace": 0, "results": [], "steps": [step]}


OLD = [record(n, rows=n, stride=2 * n) for n in (1, 2)]


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda n: record(n, pitch=2 * n, rows=n), ["parameter stride is renamed pitch, in scan"]),
        (
            lambda n: record(n, rows=n, pitch=2),
            ["scan: parameters added (pitch)", "scan: parameters gone (stride)"],
        ),
        (lambda n: record(n, rows=n, stride=2), ["scan: argument stride: 1 calls"]),
        (lambda n: record(n, grid=5, rows=n, stride=2 * n), ["scan: grid: 2 calls"]),
        (lambda n: record(n, "scan-b", rows=0, stride=0), ["scan: variant: 2 calls"]),
        (lambda n: OLD[n - 1] | {"workspace": 8, "steps": []}, ["f: steps", "f: workspace"]),
        (lambda n: OLD[n - 1] | {"error": "Unsupported"}, ["f: a plan -> Unsupported: 2 calls"]),
    ],
)
def test_each_kind_of_difference_is_reported_once(changed, expected):
    _, lines = plans.compare(OLD, [changed(n) for n in (1, 2)], {})
    for line, start in zip(lines, expected, strict=True):
        assert line.startswith(start)


def test_sides_that_refuse_every_call_are_not_called_the_same():
    refused = [each | {"error": "Unsupported"} for each in OLD]
    with pytest.raises(ValueError, match="no call of the corpus can run"):
        plans.compare(refused, refused, {})
