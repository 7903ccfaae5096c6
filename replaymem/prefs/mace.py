"""MACE (Hovy, Berg-Kirkpatrick, Vaswani and Hovy, 2013), for votes of left, tie and right.

A worker either knows a query's answer, or else answers by a habit of their own. So one who always
gives the same answer earns no trust, however many others share that habit. Answers are numbered
0, 1 and 2 here, for left, tie and right.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_LEFT, _TIE, _RIGHT = range(3)
_SMOOTHING = 4.0  # each worker starts with so many imagined votes, like the crowd's
_DOUBT = 1.0  # the weight, in nats of evidence, that each query gives to how common labels are
_NOTICEABLE, _CLEAR = 2.0, 3.0  # in standard errors
_ROUNDS, _TOLERANCE = 60, 1e-4


class _Fit(NamedTuple):
    evidence: Floats  # by query and answer: the log of how much likelier it makes the votes
    prior: Floats  # by query and answer
    reliability: Floats


class _Votes:
    """The votes, as indexes into a table of queries by answers and one of workers by answers."""

    def __init__(
        self,
        asked: NDArray[Any],
        by: NDArray[Any],
        said: NDArray[Any],
        swapped: NDArray[np.bool_],
        known: NDArray[Any],
    ) -> None:
        self.known = known
        self.asked, self.by, self.said, self.swapped = asked, by, said, swapped
        self.queries, self.workers = asked.max() + 1, by.max() + 1
        self.shown = np.where(swapped, _RIGHT - said, said)  # a habit is of the sides as seen
        self.query_cells, self.worker_cells = 3 * asked + said, 3 * by + self.shown
        self.counts, self.records = self.by_query(None), self.by_worker(None)
        self.checked = ((self.counts.sum(axis=1) > 1) | (known >= 0))[asked]
        self.sides_matter = _favours_a_side(self.records)
        # 1 where a query was mostly shown as it is listed, and -1 where mostly the other way.
        self.facing = np.sign(np.bincount(asked, np.where(swapped, -1.0, 1.0)))

    def by_query(self, weights: Floats | None) -> NDArray[Any]:
        return np.bincount(self.query_cells, weights, 3 * self.queries).reshape(-1, 3)

    def by_worker(self, weights: Floats | None) -> NDArray[Any]:
        return np.bincount(self.worker_cells, weights, 3 * self.workers).reshape(-1, 3)

    def as_habit(self, table: NDArray[Any]) -> NDArray[Any]:
        """Without a sign that sides matter they are pooled, so that they change no result."""
        return table if self.sides_matter else (table + table[:, ::-1]) / 2


def mace(
    asked: NDArray[Any], by: NDArray[Any], said: NDArray[Any], swapped: Any, known: NDArray[Any]
) -> tuple[Floats, Floats]:
    """Each query's probabilities, and each worker's reliability. Both are numbered from 0.

    `known` has each query's answer, or -1.
    """
    votes = _Votes(asked, by, said, np.full(len(said), swapped, bool), known)
    # From equal trust, the fit can end at "every pair is a tie, and those who always say so know".
    trust = _agreement_beyond_habit(votes)
    if (known >= 0).any():
        trust = _record_on_known_answers(votes, 0.5 if trust is None else trust)
    if trust is not None:
        fit = _fit(votes, trust, _ROUNDS)
    else:  # the votes are few, or the answer is the same throughout: a fit would only drift
        given = votes.records.sum(axis=1)
        varies = votes.as_habit(votes.records).max(axis=1) < given
        fit = _fit(votes, np.where(varies, 1, _SMOOTHING / (given + _SMOOTHING)), 1)
    return anchored(_weighted_shares(votes.counts, fit), known), fit.reliability


def anchored(beliefs: Floats, known: NDArray[Any]) -> Floats:
    """With certainty written in where the answer is known."""
    beliefs[known >= 0] = np.eye(3)[known[known >= 0]]
    return beliefs


def _record_on_known_answers(votes: _Votes, guess: Floats | float) -> Floats:
    """How far each worker beats their habit there. The guess counts for as much as one check."""
    answers = votes.known[votes.asked]
    habits = normalized(votes.as_habit(votes.records))
    by_habit = habits[votes.by, np.where(votes.swapped, _RIGHT - answers, answers) % 3]
    gained = np.bincount(votes.by, (answers >= 0) * ((votes.said == answers) - by_habit))
    possible = np.bincount(votes.by, (answers >= 0) * (1 - by_habit))
    return np.asarray(np.clip((gained + guess / 2) / (possible + 0.5), 1e-3, 1))


def _favours_a_side(records: NDArray[Any]) -> bool:
    """Whether one worker, or all together, stray further from half and half than chance would."""
    sided = records[records[:, _LEFT] + records[:, _RIGHT] > 0]
    squares = (sided[:, _LEFT] - sided[:, _RIGHT]) ** 2 / (sided[:, _LEFT] + sided[:, _RIGHT])
    count = len(sided)
    return bool(
        squares.max(initial=0) > 2 * math.log(1000 * count + 1)
        or squares.sum() > count + 5 * math.sqrt(2 * count) + 5
    )


def _agreement_beyond_habit(votes: _Votes) -> Floats | None:
    """How clearly each worker leaves their habit where others do. None if the crowd does not."""
    habits = normalized(votes.as_habit(votes.records))[votes.by]
    departures = np.eye(3)[votes.said] - np.where(votes.swapped[:, None], habits[:, ::-1], habits)
    together = np.stack([np.bincount(votes.asked, column) for column in departures.T], axis=1)
    agreement = (departures * (together[votes.asked] - departures)).sum(axis=1)
    by_query = np.bincount(votes.asked, agreement)
    if by_query.sum() <= _NOTICEABLE * np.linalg.norm(by_query) + 1e-9:
        return None
    errors = np.sqrt(np.bincount(votes.by, agreement**2) + 1e-9)
    return np.asarray(np.clip(np.bincount(votes.by, agreement) / errors / _CLEAR, 0, 1))


def _fit(votes: _Votes, trust: Floats, rounds: int) -> _Fit:
    """Expectation and maximization, from a first guess at whom to trust."""
    by, given = votes.by, votes.records.sum(axis=1)
    knew = 0.01 + 0.7 * trust[by] / trust.max()  # the chance that a vote's worker knew the answer
    beliefs = anchored(normalized(votes.by_query(knew)), votes.known)
    pooled = 1.0 if votes.sides_matter else np.where(votes.shown == _TIE, 1.0, 0.5)
    for _ in range(rounds):
        guessed = 1 - knew
        guesses = votes.as_habit(votes.by_worker(guessed))
        usual = normalized(guesses.sum(axis=0, keepdims=True) + 1)
        habits = guesses + _SMOOTHING * usual
        crowd = (knew[votes.checked].sum() + 2) / (votes.checked.sum() + 3)
        known = given - guesses.sum(axis=1) + _SMOOTHING * crowd
        # A vote is left out of its own worker's record, or a lone vote would vouch for itself.
        knows = (known[by] - knew) / (given + _SMOOTHING - 1)[by]
        habit = habits.reshape(-1)[votes.worker_cells] - pooled * guessed
        by_habit = (1 - knows) * habit / (habits.sum(axis=1)[by] - guessed)

        evidence, prior = votes.by_query(np.log1p(knows / by_habit)), _prior(votes, beliefs, knows)
        updated = normalized(prior * np.exp(evidence - evidence.max(axis=1, keepdims=True)))
        change, beliefs = abs(anchored(updated, votes.known) - beliefs).mean(), updated
        right = beliefs.reshape(-1)[votes.query_cells]
        knew = right * knows / (knows + by_habit)
        if change < _TOLERANCE:
            break
    typical = (right[votes.checked].sum() + 3) / (votes.checked.sum() + 4)
    reliability = (np.bincount(by, right) + _SMOOTHING * typical) / (given + _SMOOTHING)
    return _Fit(evidence, prior, reliability)


def _prior(votes: _Votes, beliefs: Floats, knows: Floats) -> Floats:
    """How common each label is. Some tables list the better clip first more often than not.

    A common label and a common habit explain the votes almost equally well. So the estimate is
    tied to what the trusted workers said, or it would drift.
    """
    said = votes.by_query(knows)
    tied = min(
        (beliefs[:, _TIE].sum() + 0.5) / (len(beliefs) + 1.5),
        (said[:, _TIE].sum() + 0.5) / (said.sum() + 1.5),
    )
    lefts, rights = said[:, _LEFT], said[:, _RIGHT]
    sided = abs(votes.facing) @ (lefts + rights) + 2 * _SMOOTHING
    lean = votes.facing @ (lefts - rights) / sided if votes.sides_matter else 0
    left = (1 + lean * votes.facing) / 2
    return np.stack([left * (1 - tied), np.full(len(left), tied), (1 - left) * (1 - tied)], axis=1)


def _weighted_shares(counts: NDArray[Any], fit: _Fit) -> Floats:
    """Each answer's share of the evidence.

    The model's own probabilities would multiply the votes as if they were independent. People
    make the same mistakes on the same pairs, so those come out far too sure.
    """
    unanimous = counts == counts.sum(axis=1, keepdims=True)  # a rare label that nobody disputes
    commonest = fit.prior.max(axis=1, keepdims=True)
    prior = np.where(unanimous, commonest, fit.prior)
    support = np.maximum(fit.evidence + np.log(prior / commonest), 0)
    return normalized(support + _DOUBT * normalized(prior))


def normalized(table: NDArray[Any]) -> Floats:
    return np.asarray(table / table.sum(axis=1, keepdims=True))
