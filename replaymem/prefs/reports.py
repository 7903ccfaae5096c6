"""Tables that describe votes: a row for each pair, or for each worker."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .aggregation import METHODS, Consensus, aggregate_as_shown
from .names import name_array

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


class CastVotes(NamedTuple):
    """One entry a vote. `worker` is a place in `names`, and a label of NaN is "can't tell"."""

    query: NDArray[Any]
    worker: NDArray[Any]
    label: NDArray[np.float64]
    swapped: NDArray[np.bool_]
    names: list[str]

    def select(self, which: NDArray[Any]) -> CastVotes:
        query, worker, label, swapped = (column[which] for column in self[:4])
        return CastVotes(query, worker, label, swapped, self.names)

    def aggregate(self, method: str) -> Consensus:
        """With workers by their places."""
        answered = self.select(~np.isnan(self.label))
        return aggregate_as_shown(*answered[:4], method)

    def consensus(self, method: str) -> Consensus:
        found = self.aggregate(method)
        return found._replace(workers=name_array([self.names[n] for n in found.workers.tolist()]))


def _naturally(name: str) -> tuple[list[Any], str]:
    """Sorts c9 before c10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], name


def by_pair(
    left: Sequence[str], right: Sequence[str], votes: CastVotes
) -> tuple[list[tuple[str, str]], CastVotes]:
    """Votes on these clips, in an order and with sides that do not depend on how they were listed.

    Each query is a place in the list of pairs.
    """
    clips = sorted({*left, *right}, key=_naturally)
    ranks = {clip: rank for rank, clip in enumerate(clips)}
    first, second = (
        np.array([ranks[clip] for clip in side], np.int64)[votes.query] for side in [left, right]
    )
    codes = np.minimum(first, second) * len(clips) + np.maximum(first, second)
    distinct, query = np.unique(codes, return_inverse=True)
    pairs = [(clips[code // len(clips)], clips[code % len(clips)]) for code in distinct.tolist()]
    label = np.where(first < second, votes.label, 1 - votes.label)
    paired = votes._replace(query=query, label=label, swapped=votes.swapped ^ (first > second))
    return pairs, paired.select(np.lexsort((label, votes.worker, query)))


def pair_report(pairs: list[tuple[str, str]], votes: CastVotes, method: str) -> list[PairRow]:
    answered, found = ~np.isnan(votes.label), votes.aggregate(method)
    chances = dict(
        zip(found.queries.tolist(), found.probabilities.round(_DIGITS).tolist(), strict=True)
    )
    count = functools.partial(np.bincount, minlength=len(pairs))
    given, skips = count(votes.query[answered]).tolist(), count(votes.query[~answered]).tolist()
    rows = []
    for query, (left, right) in enumerate(pairs):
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


def worker_report(votes: CastVotes, method: str = METHODS[0]) -> list[WorkerRow]:
    names, answered, found = votes.names, ~np.isnan(votes.label), votes.aggregate(method)
    skips = np.bincount(votes.worker[~answered], minlength=len(names))
    query, by, label = votes.select(answered)[:3]
    reliability = dict(zip(found.workers.tolist(), found.reliability.tolist(), strict=True))

    def others(groups: NDArray[Any]) -> NDArray[Any]:
        """For each worker, how many votes by anyone else share a group with one of its own."""
        return np.bincount(by, _sizes(groups) - _sizes(groups * len(names) + by), len(names))

    met, alike = others(query), others(3 * query + (2 * label).astype(np.int64))
    given = np.bincount(by, minlength=len(names))
    rows = []
    for n in sorted(np.unique(votes.worker).tolist(), key=lambda n: _naturally(names[n])):
        scores = [float(alike[n] / met[n]), reliability[n]] if met[n] else []
        agreement, trust = [round(score, _DIGITS) for score in scores] or [None, None]
        rows.append(WorkerRow(names[n], int(given[n]), int(skips[n]), agreement, trust))
    return rows


def _sizes(groups: NDArray[Any]) -> NDArray[Any]:
    _, places, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return counts[places]
