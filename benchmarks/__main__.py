"""Prints replaymem's figures beside its rivals', as a Markdown table."""

from __future__ import annotations

import argparse
import itertools
import platform
from pathlib import Path

import numpy as np

from . import chart
from .groups import GROUPS, LONG, measure
from .timing import Row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"any of {', '.join(GROUPS)} (default: all but {', '.join(LONG)})"
    )
    parser.add_argument("--chart", type=Path, help="also draw the ratios to this image")
    parser.add_argument("--runs", type=int, default=1, help="give the median run, and the range")
    options = parser.parse_args()
    groups, rows = options.groups or [name for name in GROUPS if name not in LONG], []
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(sorted(unknown))}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.machine()}\n")
    print("| Workload | replaymem | Against | Its figure | Ratio |")
    print("| --- | --- | --- | --- | --- |")
    for group in groups:
        runs: dict[tuple[str, str], list[Row]] = {}
        for row in itertools.chain(*(measure(group) for _ in range(options.runs))):
            runs.setdefault((row.workload, row.rival_name), []).append(row)
        for alike in runs.values():
            ranked = sorted(alike, key=lambda row: row.ratio)
            rows.append(ranked[len(ranked) // 2])
            spread = f"x ({ranked[0].ratio:.3g} to {ranked[-1].ratio:.3g}) |"
            line = rows[-1].line()
            print(line.removesuffix("x |") + spread if len(ranked) > 1 else line, flush=True)
    if options.chart:
        chart.draw(rows, options.chart)


if __name__ == "__main__":
    main()
