"""Prints replaymem's figures beside its rivals', as a Markdown table."""

from __future__ import annotations

import argparse
import platform
from pathlib import Path

import numpy as np

from . import chart
from .groups import GROUPS, measure
from .timing import Row


def _line(row: Row) -> str:
    ratio = row.rival / row.ours
    ours, rival = (
        f"{value:,.0f} {row.unit}" if value >= 100 else f"{value:.3g} {row.unit}"
        for value in (row.ours, row.rival)
    )
    return f"| {row.workload} | {ours} | {row.rival_name} | {rival} | {ratio:.3g}x |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--chart", type=Path, help="also draw the ratios to this image")
    options = parser.parse_args()
    groups, rows = options.groups or list(GROUPS), []
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(sorted(unknown))}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.machine()}\n")
    print("| Workload | replaymem | Against | Its figure | Ratio |")
    print("| --- | --- | --- | --- | --- |")
    for group in groups:
        for row in measure(group):
            print(_line(row), flush=True)
            rows.append(row)
    if options.chart:
        chart.draw(rows, options.chart)


if __name__ == "__main__":
    main()
