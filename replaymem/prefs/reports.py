"""Tables that describe votes: a row for each pair, or for each worker."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .aggregation import aggregate

_DIGITS = 4


class PairRow(NamedTuple):
    left: str
    right: str
    choice: str
    p_left: float | None
    p_tie: float | None
    p_right: float | None
    votes: int
    skips: int


class WorkerRow(NamedTuple):
    """`agreement` is with the other votes on the same pairs, and None if there are none."""

    worker: str
    votes: int
    skips: int
    agreement: float | None
    reliability: float | None


class PairedVotes(NamedTuple):
    """Votes in an order, and with sides, that do not depend on how they were listed."""

    pairs: list[tuple[str, str]]
    query: NDArray[Any]
    worker: NDArray[Any]
    label: NDArray[np.float64]


def _naturally(name: str) -> tuple[list[Any], str]:
    """Sorts c9 before c10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], name


def by_pair(
    left: Sequence[str], right: Sequence[str], worker: Sequence[str], label: Any
) -> PairedVotes:
    clips = sorted({*left, *right}, key=_naturally)
    ranks = {clip: rank for rank, clip in enumerate(clips)}
    first, second = (np.array([ranks[clip] for clip in side], np.int64) for side in [left, right])
    labels = np.where(first < second, label, 1 - np.asarray(label, np.float64))
    codes = np.minimum(first, second) * len(clips) + np.maximum(first, second)
    distinct, query = np.unique(codes, return_inverse=True)
    pairs = [(clips[code // len(clips)], clips[code % len(clips)]) for code in distinct.tolist()]
    workers = np.array(worker, str)
    order = np.lexsort((labels, workers, query))
    return PairedVotes(pairs, query[order], workers[order], labels[order])


def pair_report(votes: PairedVotes, method: str) -> list[PairRow]:
    answered = ~np.isnan(votes.label)
    found = aggregate(votes.query[answered], votes.worker[answered], votes.label[answered], method)
    chances = dict(
        zip(found.queries.tolist(), found.probabilities.round(_DIGITS).tolist(), strict=True)
    )
    count = functools.partial(np.bincount, minlength=len(votes.pairs))
    given, skips = count(votes.query[answered]).tolist(), count(votes.query[~answered]).tolist()
    rows = []
    for query, (left, right) in enumerate(votes.pairs):
        row = chances.get(query)
        p_left, p_tie, p_right = row or [None] * 3
        choice = _likeliest(row) if row else "skip"
        rows.append(
            PairRow(left, right, choice, p_left, p_tie, p_right, given[query], skips[query])
        )
    return rows


def _likeliest(chances: list[float]) -> str:
    best = max(chances)
    return (
        ["left", "tie", "right"][chances.index(best)] if chances.count(best) == 1 else "undecided"
    )


def worker_report(
    query: NDArray[Any], worker: NDArray[Any], label: NDArray[Any], method: str = "dawid-skene"
) -> list[WorkerRow]:
    names, by = np.unique(worker, return_inverse=True)
    answered = ~np.isnan(label)
    skips = np.bincount(by[~answered], minlength=len(names))
    query, by, label = query[answered], by[answered], label[answered]
    found = aggregate(query, by, label, method)
    reliability = dict(zip(found.workers.tolist(), found.reliability.tolist(), strict=True))

    def others(groups: NDArray[Any]) -> NDArray[Any]:
        """For each worker, how many votes by anyone else share a group with one of its own."""
        return np.bincount(by, _sizes(groups) - _sizes(groups * len(names) + by), len(names))

    met, alike = others(query), others(3 * query + (2 * label).astype(np.int64))
    given = np.bincount(by, minlength=len(names))
    rows = []
    for n, name in sorted(enumerate(names.tolist()), key=lambda entry: _naturally(entry[1])):
        scores = [float(alike[n] / met[n]), reliability[n]] if met[n] else []
        agreement, trust = [round(score, _DIGITS) for score in scores] or [None, None]
        rows.append(WorkerRow(name, int(given[n]), int(skips[n]), agreement, trust))
    return rows


def _sizes(groups: NDArray[Any]) -> NDArray[Any]:
    _, places, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return counts[places]
