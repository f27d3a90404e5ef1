"""Expanding the manifest, and what its mistakes are told."""

import pytest

from aot_build.errors import BuildError
from aot_build.manifest import read_manifest, select

HEAD = 'format = 1\n[kernels.scan]\nsource = "scan/scan.py"\narch = ["sm_90"]\n'
FULL = """\
format = 1
[kernels.scan]
source = "scan/scan.py"
arch = ["sm_80", "sm_90"]
key = ["dtype", "width", "causal"]
settings = { stages = 2 }
axes = { dtype = ["float16", "bfloat16"], causal = [false, true] }
cases = [
  { width = 64, arch = "sm_90" },
  { width = 128, stages = 3, dtype = ["bfloat16"], causal = true },
]
[kernels.table]
source = "table.py"
arch = ["sm_80"]
"""
FULL_NAMES = [
    "scan-sm_90-float16-width64",
    "scan-sm_90-float16-width64-causal",
    "scan-sm_90-bfloat16-width64",
    "scan-sm_90-bfloat16-width64-causal",
    "scan-sm_80-bfloat16-width128-causal",
    "scan-sm_90-bfloat16-width128-causal",
    "table-sm_80",
]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "manifest.toml"
        path.write_bytes(text.encode(encoding))
        return read_manifest(path)

    return read


def names(variants):
    return [variant.name for variant in variants]


def test_cases_cross_and_narrow_the_axes(read):
    variants = read(FULL)
    assert names(variants) == FULL_NAMES
    assert variants[0].settings == {"stages": 2, "dtype": "float16", "causal": False, "width": 64}
    assert variants[4].settings == {"stages": 3, "dtype": "bfloat16", "causal": True, "width": 128}
    assert [variant.target for variant in variants[4:6]] == ["sm_80", "sm_90a"]


def test_the_default_key_is_all_that_varies(read):
    text = HEAD + "settings = {a = 1, b = 2}\naxes = {c = [0.5]}\ncases = [{a = 3}, {d = true}]"
    assert names(read(text)) == ["scan-sm_90-c0.5-a3", "scan-sm_90-c0.5-a1-d"]


@pytest.mark.parametrize("text", ["\ufeff" + FULL, FULL.replace("\n", "\r\n")], ids=["bom", "crlf"])
def test_files_saved_on_windows(read, text):
    assert read(text) == read(FULL)


def test_utf16_is_refused_by_name(read):
    with pytest.raises(BuildError, match="save it as UTF-8"):
        read(FULL, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lacks the key 'format'"),
        ("format = 2\nnew = 1", "format is 2"),
        ("format = true", "format is True"),
        ("format = 1", "lacks the key 'kernels'"),
        ("format = 1\n[kernel.a]", "unknown key 'kernel'; did you mean 'kernels'"),
        ("format = 1\n[kernels]", "kernels is empty"),
        ("format = 1\n[[kernels.a]]", "kernels.a must be a table"),
        ("format = 1\n[kernels.a-b]", "kernels.a-b: name a family"),
        ("format = 1\n[kernels.a]\narch = ['sm_90']", "kernels.a lacks the key 'source'"),
        ("format = 1\n[kernels.a]\nsource = 'a.py'", "kernels.a lacks the key 'arch'"),
        (HEAD + "axes = {", "not valid TOML"),
        (HEAD + "key =\xa0[]\n", r"(at line 5, column 6) 'key =\xa0[]'"),
        (HEAD + "axis = {}", "unknown key 'axis'; did you mean 'axes'"),
        (HEAD.replace("scan/scan.py", "scan.cu"), "kernels.scan.source must be a Python module"),
        (HEAD.replace("scan/scan.py", "../a.py"), "kernels.scan.source must be a Python module"),
        (HEAD.replace("sm_90", "sm_90a"), "kernels.scan.arch has 'sm_90a'"),
        (HEAD.replace('["sm_90"]', '"sm_90"'), "kernels.scan.arch must be a list"),
        (HEAD + "axes = {a = 1}", "kernels.scan.axes.a must be a list"),
        (HEAD + "axes = {a = []}", "kernels.scan.axes.a must be a list with at least one"),
        (HEAD + "axes = {a = [1, 1]}", "kernels.scan.axes.a lists a value twice"),
        (HEAD + "axes = {a = ['x/y']}", "a = 'x/y' cannot be part of"),
        (HEAD + "axes = {arch = ['sm_80']}", "axes.arch belongs in kernels.scan.arch"),
        (HEAD + "axes = {a = [1]}\nsettings = {a = 1}", "axes.a is also in kernels.scan.settings"),
        (HEAD + "settings = {a = [1]}", "kernels.scan.settings.a must be one"),
        (HEAD + "settings = {a = nan}", "kernels.scan.settings.a must be finite"),
        (HEAD + "cases = []", "kernels.scan.cases must be a list with at least one"),
        (HEAD + "cases = [1]", "kernels.scan.cases[0] must be a table"),
        (HEAD + "cases = [{}, {a = [1, 2]}]", "kernels.scan.cases[1].a must be one"),
        (HEAD + "cases = [{arch = 'sm_70'}]", "kernels.scan.cases[0].arch has 'sm_70'"),
        (HEAD + "key = 'a'", "kernels.scan.key must be a list"),
        (HEAD + "axes = {width = [1]}\nkey = ['widht']", "key has the unknown key 'widht'"),
        (
            HEAD + "key = ['a']\ncases = [{a = 1, b = 1}, {a = 1, b = 2}]",
            "cases[1] repeats the variant scan-sm_90-a1 of kernels.scan.cases[0]",
        ),
    ],
)
def test_a_mistake_names_its_file_and_key(read, text, message):
    with pytest.raises(BuildError) as caught:
        read(text)
    assert message in str(caught.value)
    assert "manifest.toml" in str(caught.value)


def test_a_missing_manifest(tmp_path):
    with pytest.raises(BuildError, match=r"cannot read the manifest .*absent\.toml"):
        read_manifest(tmp_path / "absent.toml")


def test_filters_take_globs_and_families_and_keep_the_order(read):
    variants = read(FULL)
    assert names(select(variants, [])) == FULL_NAMES
    assert names(select(variants, ["table", "*width128*", "*-sm_80*"])) == FULL_NAMES[4:]
    with pytest.raises(BuildError, match="'tabel' matches no variant"):
        select(variants, ["scan", "tabel"])
