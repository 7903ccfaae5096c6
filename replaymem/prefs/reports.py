"""Tables that describe votes: a row for each pair, each worker or each clip.

A pair's ids are in sorted order, and simulated votes that do not count are left out of its `votes`
and `skips`. A worker's agreement is with the others' votes on the same pairs. Scores weigh the
workers, unless the method is "majority".
"""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .aggregation import METHODS, Consensus, Gold, aggregate_as_shown
from .names import name_array
from .scores import score_clips

ANONYMOUS = "anonymous table "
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


class ScoreRow(NamedTuple):
    clip: str
    score: float
    error: float
    votes: int


class WorkerRow(NamedTuple):
    """`agreement` is with the other votes on the same pairs, and None if there are none."""

    worker: str
    votes: int
    skips: int
    agreement: float | None
    reliability: float | None


class CheckScore(NamedTuple):
    """How many pairs with known answers a worker met, and got right. "Can't tell" is not right."""

    checks: int
    checks_passed: int


class CastVotes(NamedTuple):
    """One entry a vote. `worker` is a place in `names`, and a label of NaN is "can't tell"."""

    query: NDArray[Any]
    worker: NDArray[Any]
    label: NDArray[np.float64]
    swapped: NDArray[np.bool_]
    simulated: NDArray[np.bool_]
    names: list[str]

    def select(self, which: NDArray[Any]) -> CastVotes:
        query, worker, label, swapped, simulated = (column[which] for column in self[:5])
        return CastVotes(query, worker, label, swapped, simulated, self.names)

    def counted(self) -> CastVotes:
        """Without the simulated votes on queries that have real answers."""
        answered = self.query[~self.simulated & ~np.isnan(self.label)]
        return self.select(~(self.simulated & np.isin(self.query, answered)))

    def aggregate(self, method: str, gold: Gold | None = None) -> Consensus:
        """With workers by their places. Real and simulated ones are never judged by each other."""
        if self.simulated.all() or not self.simulated.any():
            return self._aggregate_alike(method, gold)
        real, simulated = (
            self.select(kind)._aggregate_alike(method, gold)
            for kind in (~self.simulated, self.simulated)
        )
        stands = ~np.isin(simulated.queries, real.queries)
        added = simulated.queries[stands], simulated.probabilities[stands], *simulated[2:]
        queries, chances, workers, reliability = map(np.concatenate, zip(real, added, strict=True))
        rows, by = queries.argsort(), workers.argsort()
        return Consensus(queries[rows], chances[rows], workers[by], reliability[by])

    def _aggregate_alike(self, method: str, gold: Gold | None) -> Consensus:
        answered = self.select(~np.isnan(self.label))
        if not (unnamed := answered.anonymous()).any():
            return aggregate_as_shown(*answered[:4], method, gold)
        # Each such vote may be anyone's, so none tells of another.
        apart = np.where(unnamed, len(self.names) + np.arange(len(unnamed)), answered.worker)
        method = "majority" if unnamed.all() and method in METHODS else method
        found = aggregate_as_shown(answered.query, apart, *answered[2:4], method, gold)
        workers, by = np.unique(answered.worker, return_inverse=True)
        each = found.reliability[found.workers.searchsorted(apart)]
        return found._replace(workers=workers, reliability=np.bincount(by, each) / np.bincount(by))

    def anonymous(self) -> NDArray[np.bool_]:
        """Which votes came from a table with no workers."""
        unnamed = [not name or name.startswith(ANONYMOUS) for name in self.names]
        return np.array(unnamed, bool).take(self.worker)

    def consensus(self, method: str, gold: Gold | None = None) -> Consensus:
        found = self.aggregate(method, gold)
        return found._replace(workers=name_array([self.names[n] for n in found.workers.tolist()]))


def _naturally(name: str) -> tuple[list[Any], str]:
    """Sorts c9 before c10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], name


Pair = tuple[str, str, str]
"""A context, and two clips."""


def by_pair(listed: Sequence[Sequence[str]], votes: CastVotes) -> tuple[list[Pair], CastVotes]:
    """Votes in an order and with sides that do not depend on how they were listed.

    `listed` is a list of the queries' contexts, one of their left clips and one of their right.
    Each query of the result is a place in the list of pairs.
    """
    names = sorted({name for column in listed for name in column}, key=_naturally)
    ranks = {name: rank for rank, name in enumerate(names)}
    context, first, second = (
        np.array([ranks[name] for name in column], np.int64)[votes.query] for column in listed
    )
    codes = np.minimum(first, second) * len(names) + np.maximum(first, second)
    distinct, pair = np.unique(codes, return_inverse=True)
    asked, query = np.unique(context * len(distinct) + pair, return_inverse=True)
    contexts, places = np.divmod(asked, len(distinct) or 1)
    columns = contexts, *np.divmod(distinct[places], len(names) or 1)
    pairs = [(names[c], names[a], names[b]) for c, a, b in np.transpose(columns).tolist()]
    label = np.where(first < second, votes.label, 1 - votes.label)
    paired = votes._replace(query=query, label=label, swapped=votes.swapped ^ (first > second))
    return pairs, paired.select(np.lexsort((label, votes.worker, query)))


def pair_report(
    pairs: list[Pair], votes: CastVotes, method: str, gold: Gold | None = None
) -> list[PairRow]:
    found, votes = votes.aggregate(method, gold), votes.counted()
    answered = ~np.isnan(votes.label)
    chances = dict(
        zip(found.queries.tolist(), found.probabilities.round(_DIGITS).tolist(), strict=True)
    )
    count = functools.partial(np.bincount, minlength=len(pairs))
    given, skips = count(votes.query[answered]).tolist(), count(votes.query[~answered]).tolist()
    rows = []
    for query, (_, left, right) in enumerate(pairs):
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
    votes: CastVotes, method: str = METHODS[0], gold: Gold | None = None
) -> list[WorkerRow]:
    names, answered, found = votes.names, ~np.isnan(votes.label), votes.aggregate(method, gold)
    skips = np.bincount(votes.worker[~answered], minlength=len(names))
    query, by, label, _, simulated, _ = votes.select(answered)
    reliability = dict(zip(found.workers.tolist(), found.reliability.tolist(), strict=True))

    def others(groups: NDArray[Any]) -> NDArray[Any]:
        """For each worker, how many votes by anyone else share a group with one of its own."""
        return np.bincount(by, _sizes(groups) - _sizes(groups * len(names) + by), len(names))

    peers = 2 * query + simulated  # agreeing with simulated votes would give rewards away
    met, alike = others(peers), others(3 * peers + (2 * label).astype(np.int64))
    given = np.bincount(by, minlength=len(names))
    checked, rows = np.bincount(by, np.isin(query, list(gold or {})), len(names)), []
    for n in sorted(np.unique(votes.worker).tolist(), key=lambda n: _naturally(names[n])):
        agreement = round(float(alike[n] / met[n]), _DIGITS) if met[n] else None
        trust = round(reliability[n], _DIGITS) if met[n] or checked[n] else None
        rows.append(WorkerRow(names[n], int(given[n]), int(skips[n]), agreement, trust))
    return rows


def check_scores(votes: CastVotes, gold: Gold) -> dict[str, CheckScore]:
    checks = votes.select(np.isin(votes.query, list(gold)))
    passed = checks.label == [gold[query] for query in checks.query.tolist()]
    tallies = (
        np.bincount(by, minlength=len(votes.names)).tolist()
        for by in [checks.worker, checks.worker[passed]]
    )
    return dict(zip(votes.names, map(CheckScore, *tallies), strict=True))


def score_report(
    pairs: list[Pair], votes: CastVotes, by_worker: bool, penalty: float, gold: Gold
) -> Iterator[tuple[str, ScoreRow]]:
    """The clips of each context, the best first."""
    votes = votes.counted()
    answered, listed = votes.select(~np.isnan(votes.label)), np.array(pairs, object).reshape(-1, 3)
    known = [
        gold.get(query, label)
        for query, label in zip(answered.query.tolist(), answered.label, strict=True)
    ]
    answered = answered._replace(label=np.array(known))
    contexts = listed[answered.query, 0].tolist()
    for context, rows in itertools.groupby(range(len(contexts)), contexts.__getitem__):
        own = answered.select(np.array(list(rows)))
        _, left, right = listed[own.query].T
        workers = own.worker if by_worker and not own.anonymous().all() else None
        found = score_clips(left, right, own.label, worker=workers, penalty=penalty)
        counts = collections.Counter([*left, *right])
        numbers = ((part.round(_DIGITS) + 0).tolist() for part in found[1:])
        scored = zip(found.clips.tolist(), *numbers, strict=True)
        for clip, score, error in sorted(scored, key=lambda row: (-row[1], _naturally(row[0]))):
            yield context, ScoreRow(clip, score, error, counts[clip])


def _sizes(groups: NDArray[Any]) -> NDArray[Any]:
    _, places, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return counts[places]
