"""Prints replaymem's figures beside its rivals', as a Markdown table."""

from __future__ import annotations

import argparse
import platform
from pathlib import Path

import numpy as np

from . import chart
from .groups import GROUPS, measure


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
            print(row.line(), flush=True)
            rows.append(row)
    if options.chart:
        chart.draw(rows, options.chart)


if __name__ == "__main__":
    main()
