"""Scores each method of aggregation on real votes: python -m benchmarks.real_crowds FILE...

A file is CSV of either kind:

- Yes/no answers, with the columns worker, task, label and gold. Yes is read as left, and then the
  sides of a random half of the tasks are swapped.
- A Mechanical Turk export of comparisons with a query. A pair's answer is known if one of its sides
  is the query itself.
"""

from __future__ import annotations

import csv
import sys
from pathlib import Path

import numpy as np

from replaymem.prefs import aggregate
from replaymem.prefs.aggregation import METHODS

Rows = list[dict[str, str]]
Votes = list[tuple[str, str, float]]


def _yes_or_no(rows: Rows) -> tuple[Votes, dict[str, float]]:
    tasks = sorted({row["task"] for row in rows})
    swapped = dict(zip(tasks, np.random.default_rng(0).random(len(tasks)) < 0.5, strict=True))

    def label(row: dict[str, str], column: str) -> float:
        return float(int(row[column]) != swapped[row["task"]])

    votes = [(row["task"], row["worker"], label(row, "label")) for row in rows]
    return votes, {row["task"]: label(row, "gold") for row in rows}


def _comparisons(rows: Rows) -> tuple[Votes, dict[str, float]]:
    labels = {"a": 1.0, "s": 0.5, "b": 0.0}
    votes = [
        (row["HITId"], row["WorkerId"], labels[row["Answer.radio"]])
        for row in rows
        if row["Answer.radio"]
    ]
    known = {
        row["HITId"]: float(row["Input.query"] == row["Input.docA"])
        for row in rows
        if row["Input.query"] in (row["Input.docA"], row["Input.docB"])
    }
    return votes, known


def main(*paths: str) -> None:
    print("| File | Method | Right | Brier score |\n| --- | --- | --- | --- |")
    for path in map(Path, paths):
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        votes, known = (_yes_or_no if "gold" in rows[0] else _comparisons)(rows)
        truth = np.array(list(known.values()))
        for method in METHODS:
            found = aggregate(*zip(*votes, strict=True), method)
            places = np.searchsorted(found.queries, list(known))
            right = f"{(found.labels[places] == truth).sum()} of {len(truth)}"
            brier = np.mean((found.soft_labels[places] - truth) ** 2)
            print(f"| {path.name} | {method} | {right} | {brier:.3f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
