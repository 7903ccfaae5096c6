"""Draws each workload's ratio to its best rival."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from .timing import Row


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    groups = groupby(rows, attrgetter("workload"))
    rows = [min(group, key=attrgetter("rival")) for _, group in groups]
    ratios = [row.rival / row.ours for row in rows]
    colours = ["#2563eb" if ratio >= 1 else "#d97706" for ratio in ratios]
    figure = Figure(figsize=(10, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    axes.barh(places, [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    for place, ratio in zip(places, ratios, strict=True):
        axes.text(1.01, place, f"{ratio:.3g}x", va="center", transform=axes.get_yaxis_transform())
    labels = [f"{row.workload}, against {row.rival_name}".replace("`", "") for row in rows]
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5), xlabel="times better than the rival")
    axes.set_yticks(places, labels, fontsize=9)
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50, 100], [f"{tick}x" for tick in ticks])
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.minorticks_off()
    figure.savefig(path, dpi=100)
