"""The released manifest, its tuning file and its docs' examples still describe valid kernels.

The files in `manifests` are verbatim copies, which stand for users' own. Never edit them.
"""

import re
from pathlib import Path

import pytest

from aot_build.configuration import describe, make_config
from aot_build.errors import BuildError
from aot_build.generations import CHECKOUT
from aot_build.manifest import read_manifest, read_untuned
from aot_build.sources import snapshot
from aot_build.tuning_spaces import with_candidates

COPIES = Path(__file__).with_name("manifests")
# Hopper variants that have other settings today.
RETUNED = [
    ("head_dim=128, block_keys=16, stages=12,", "head_dim=128, block_keys=32, stages=8,"),
    (
        r"(value_dim=192, tile_rows=128), tile_keys=112(.*)query_stages=1",
        r"\1, tile_keys=64\2query_stages=2",
    ),
    (r"(value_dim=128, .* tile_keys=128, .* fp8_cache=True, .* early_keys)=16", r"\1=48"),
]


def declare(variants, folder=CHECKOUT / "kernels"):
    """All that a build does before it compiles: each source must accept its variant's settings."""
    with snapshot(folder) as sources:
        for variant in variants:
            assert sources.digests(variant.source)
            assert describe(variant, sources).declaration.parameters


def test_the_manifest_with_its_tuning_and_its_candidates():
    tuned = read_manifest(COPIES / "manifest.toml")
    untuned = read_untuned(COPIES / "manifest.toml")
    candidates = with_candidates(untuned.variants, untuned.spaces)
    assert (len(tuned), len(untuned.variants), len(candidates)) == (167, 165, 236)
    assert any(variant.costs for variant in tuned)
    declare([*tuned, *candidates])


def test_the_released_files_give_todays_sources_and_settings():
    """Their winners are in today's manifest, under other names. Later variants may be added."""

    def kernels(path):
        with snapshot(CHECKOUT / "kernels") as sources:
            return {
                (v.family, v.arch, v.source, repr(make_config(v, sources)))
                for v in read_manifest(path)
            }

    released = kernels(COPIES / "manifest.toml")
    assert len(released) == 167
    for before, after in RETUNED:
        released = {(*names, re.sub(before, after, config)) for *names, config in released}
    assert released <= kernels(CHECKOUT / "manifest.toml")


def test_a_key_may_not_have_both_its_names(tmp_path):
    path = tmp_path / "manifest.toml"
    path.write_text((COPIES / "manifest.toml").read_text() + "[tuning_spaces]\n")
    with pytest.raises(BuildError, match="contests is the former name of tuning_spaces"):
        read_untuned(path)


def test_the_example_of_a_smaller_wheel():
    variants = read_manifest(COPIES / "mine.toml")
    assert [variant.family for variant in variants] == ["forward_hopper", "sequence_table", "copy"]
    declare(variants)


def test_the_example_of_the_format():
    names = [variant.name for variant in read_manifest(COPIES / "scan.toml")]
    assert len(names) == 6 and "scan-sm_90-bfloat16-head_dim128-causal" in names


def test_the_example_of_a_new_kernel(tmp_path):
    path = tmp_path / "manifest.toml"
    path.write_text("format = 1\n" + (COPIES / "scale.toml").read_text())
    variants = read_manifest(path)
    assert [variant.name for variant in variants] == ["scale-sm_80", "scale-sm_90"]
    declare(variants, COPIES)


def test_the_example_of_a_contest(tmp_path):
    """It is a part of a manifest, so it is given the released families."""
    released = (COPIES / "manifest.toml").read_text()
    families = released[released.index("[kernels.") : released.index("[contests.")]
    path = tmp_path / "manifest.toml"
    path.write_text((COPIES / "contest.toml").read_text() + families)
    manifest = read_untuned(path)
    candidates = with_candidates(manifest.variants, manifest.spaces)
    assert len(candidates) > len(manifest.variants)
    declare([variant for variant in candidates if variant not in manifest.variants])
