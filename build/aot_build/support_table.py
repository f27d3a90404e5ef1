"""`python -m aot_build.support_table`: writes docs/support.md from the manifest."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from .errors import BuildError
from .generations import CHECKOUT
from .manifest import read_manifest
from .variant import Setting, Variant

COMMAND = "cd build && python -m aot_build.support_table"
_INTRODUCTION = f"""\
# Compiled kernels

<!-- Generated from manifest.toml by `{COMMAND}`. -->

The wheel's {{count}} kernels, by family. A row stands for every combination of its cells. `sm_80`
kernels run on compute capability 8.0, 8.6 and 8.9, and `sm_90` kernels on 9.0 (Hopper).

Only choices made at compile time appear here. Other options are arguments of these kernels, and a
head dim that is not listed can use a wider kernel: [the API](api.md) says what each function takes,
and `explain` shows which kernels a call runs. [Building](building.md) shows how to change the list.
Where [the tuner](tuning.md) kept several winners, one row may stand for them all.
"""
Row: TypeAlias = tuple[tuple[str, ...], ...]  # each cell's values


def render(variants: Sequence[Variant]) -> str:
    families: dict[str, list[Variant]] = {}
    for variant in variants:
        families.setdefault(variant.family, []).append(variant)
    sections = [_INTRODUCTION.format(count=len(variants)), *map(_section, families.values())]
    return "\n".join(sections)


def merge_rows(rows: Iterable[Row]) -> list[Row]:
    """Joins rows that differ in one cell only, so the combinations stay exactly the same."""
    merged = list(dict.fromkeys(rows))
    for column in range(len(merged[0])):
        order = [row[column] for row in merged]  # so that cells with the same values are equal
        cells: dict[tuple[Row, Row], list[tuple[str, ...]]] = {}
        for row in merged:
            others = (row[:column], row[column + 1 :])
            cells.setdefault(others, []).append(row[column])
        merged = [
            (*before, tuple(chain(*sorted(parts, key=order.index))), *after)
            for (before, after), parts in cells.items()
        ]
    return merged


def _section(variants: Sequence[Variant]) -> str:
    first = variants[0]
    rows = merge_rows(
        ((variant.arch,), *((_text(variant.settings.get(name)),) for name in first.key))
        for variant in variants
    )
    table = [
        ["arch", *first.key],
        ["---"] * (1 + len(first.key)),
        *([", ".join(cell) for cell in row] for row in rows),
    ]
    source = f"kernels/{first.source}"
    lines = [f"## {first.family}", "", f"{len(variants)} from [`{source}`](../{source}).", ""]
    return "\n".join([*lines, *(f"| {' | '.join(cells)} |" for cells in table), ""])


def _text(value: Setting | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "default" if value in (None, "") else str(value)


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m aot_build.support_table", description="Write a manifest's support table."
    )
    parser.add_argument("--manifest", type=Path, default=CHECKOUT / "manifest.toml", metavar="FILE")
    parser.add_argument("--output", type=Path, default=CHECKOUT / "docs/support.md", metavar="FILE")
    arguments = parser.parse_args()
    try:
        arguments.output.write_text(render(read_manifest(arguments.manifest)), encoding="utf-8")
    except (BuildError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
