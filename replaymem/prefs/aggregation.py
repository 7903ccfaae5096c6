"""Turns several workers' votes into one soft label a query."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.coerce import to_reals
from .mace import anchored, mace, normalized
from .names import number_values

Gold = Mapping[Any, float]
METHODS = ("mace", "dawid-skene", "majority")

_LEFT, _TIE, _RIGHT = range(3)
_SMOOTHING = 4.0  # each worker starts with so many imagined votes, as good as the crowd's
_ROUNDS, _TOLERANCE = 60, 1e-5


class Consensus(NamedTuple):
    """What `aggregate` finds.

    Attributes
    ----------
    queries, workers
        The distinct values given, sorted.
    probabilities : shape (queries, 3)
        That left is better, that they tie, and that right is better.
    reliability : shape (workers,)
        The chance that each worker gives the true label.
    """

    queries: NDArray[Any]
    probabilities: NDArray[np.float64]
    workers: NDArray[Any]
    reliability: NDArray[np.float64]

    @property
    def soft_labels(self) -> NDArray[np.float64]:
        """The probability that left is better, with a tie counted as half."""
        return self.probabilities[:, _LEFT] + self.probabilities[:, _TIE] / 2

    @property
    def labels(self) -> NDArray[np.float64]:
        """The likeliest label of each query: 1, 0.5 or 0. A tie if the sides are level."""
        level = np.isclose(self.probabilities[:, _LEFT], self.probabilities[:, _RIGHT], 0, 1e-12)
        return np.where(level, 0.5, 1 - self.probabilities.argmax(axis=1) / 2)


def aggregate(
    query: ArrayLike,
    worker: ArrayLike,
    label: ArrayLike,
    method: str = "mace",
    *,
    gold: Gold | None = None,
) -> Consensus:
    """Combine votes, given one to a row.

    With the first two methods, a worker's reliability starts from the crowd's mean, so a few votes
    cannot make one look perfect. If no query has two votes or a known label, the votes stand as
    given. With "mace", an answer that no vote disputes is always the likeliest, and which clip is
    listed first changes no result, unless some workers clearly favour a side. With "dawid-skene", a
    lone tie can come out undecided where ties are rare.

    Parameters
    ----------
    query, worker : array_like
        Numbers or strings.
    label : array_like
        1 for left, 0.5 for a tie and 0 for right.
    method : "mace", "dawid-skene" or "majority"
        With "mace", a worker either knows the answer or answers by a habit of their own, and each
        vote counts for as much as habit does not explain it. "dawid-skene" learns one reliability
        a worker, and is misled by workers who share a habit. "majority" gives the shares of the
        votes, and how often a worker is with the most.
    gold : dict, optional
        The known labels of some queries. Those stand whatever the votes say, and they anchor the
        reliabilities: a worker who gets them wrong loses trust, however many others agree.

    Examples
    --------
    >>> found = aggregate([7, 7, 7, 8], ["a", "b", "c", "a"], [1, 1, 0, 0.5], "majority")
    >>> found.labels.tolist(), found.reliability.tolist()
    ([1.0, 0.5], [1.0, 1.0, 0.0])
    """
    return aggregate_as_shown(query, worker, label, False, method, gold)


def aggregate_as_shown(
    query: ArrayLike,
    worker: ArrayLike,
    label: ArrayLike,
    swapped: ArrayLike,
    method: str,
    gold: Gold | None = None,
) -> Consensus:
    """`swapped` marks the votes whose workers saw the query's left clip on the right."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    labels = to_reals("label", label)
    if labels.ndim != 1:
        raise ValueError(f"label must have one entry a vote, and has shape {labels.shape}")
    if not (known := np.isin(labels, [0, 0.5, 1])).all():
        row = int(known.argmin())
        raise ValueError(f"label must be 1, 0.5 or 0, and row {row} holds {labels[row]}")
    queries, asked = number_values("query", query, len(labels))
    workers, by = number_values("worker", worker, len(labels))
    # Each vote's cell in a table of queries by labels.
    said = (2 - 2 * labels).astype(np.int64)
    cells = 3 * asked + said
    counts = np.bincount(cells, minlength=3 * len(queries)).reshape(-1, 3)
    answers = _known_answers(gold, queries)
    shares = anchored(normalized(counts), answers)
    are_lone = len(labels) == len(queries) and (answers < 0).all()  # and so cannot be checked
    if method == "majority" or are_lone:
        most = shares == shares.max(axis=1, keepdims=True)
        right = normalized(most).reshape(-1)[cells]
        return Consensus(queries, shares, workers, np.bincount(by, right) / np.bincount(by))
    if method == "mace":
        probabilities, reliability = mace(asked, by, said, swapped, answers)
    else:
        probabilities, reliability = _dawid_skene(counts, cells, by, answers)
    return Consensus(queries, probabilities, workers, reliability)


def _known_answers(gold: Gold | None, queries: NDArray[Any]) -> NDArray[np.intp]:
    """For each query its answer's column, or -1."""
    if not isinstance(gold, Mapping | None):
        raise TypeError(f"gold must map queries to their labels, got {type(gold).__name__}")
    known, are_numbers = np.full(len(queries), -1), queries.dtype.kind in "biuf"
    places = {query: place for place, query in enumerate(queries.tolist())} if gold else {}
    for query, label in (gold or {}).items():
        if isinstance(label, str) or label not in (0, 0.5, 1):
            raise ValueError(f"gold must be 1, 0.5 or 0, and has {label!r} for {query!r}")
        if are_numbers and places and isinstance(query, str):
            raise ValueError(f"the queries are numbers, and gold names the string {query!r}")
        if (place := places.get(query if are_numbers else str(query))) is not None:
            known[place] = round(2 - 2 * label)
    return known


def _dawid_skene(
    counts: NDArray[Any], cells: NDArray[Any], by: NDArray[Any], known: NDArray[Any]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Expectation and maximization, from the shares of the votes.

    A worker is right with a chance of its own, and otherwise gives either other label. Where ties
    are too rare for that they count for less, or a guesser who never ties would look informed.
    """
    given, checked = np.bincount(by), ((counts.sum(axis=1) > 1) | (known >= 0))[cells // 3]
    answers = known[cells // 3]
    passed = (np.bincount(by, answers == cells % 3) + 1) / (np.bincount(by, answers >= 0) + 1)
    start = np.bincount(cells, passed[by] ** 4, counts.size)  # `counts`, with no gold
    beliefs = anchored(normalized(start.reshape(-1, 3)), known)
    for _ in range(_ROUNDS):
        right = beliefs.reshape(-1)[cells]
        crowd = (right[checked].sum() + 3) / (checked.sum() + 4)
        hits = np.bincount(by, right) + _SMOOTHING * crowd
        # A vote is left out of its own worker's record, or a lone vote would vouch for itself.
        trust = (hits[by] - right) / (given + _SMOOTHING - 1)[by]
        tie_share = min(0.5, (counts[:, _TIE].sum() + 0.5) / (len(cells) + 1) / (1 - crowd))
        slips = np.array(
            [[1, tie_share, 1 - tie_share], [0.5, 1, 0.5], [1 - tie_share, tie_share, 1]]
        )
        # Which clip is left is arbitrary, so the two sides share a prior.
        tied = (beliefs[:, _TIE].sum() + 0.5) / (len(beliefs) + 1.5)
        scores = np.bincount(cells, np.log(trust / (1 - trust)), counts.size).reshape(-1, 3)
        scores += counts @ np.log(slips).T + np.log([(1 - tied) / 2, tied, (1 - tied) / 2])
        updated = np.exp(scores - scores.max(axis=1, keepdims=True))
        updated = anchored(normalized(updated), known)
        change, beliefs = abs(updated - beliefs).mean(), updated
        if change < _TOLERANCE:
            break
    return beliefs, hits / (given + _SMOOTHING)
