"""A simulated crowd: workers of differing reliability, each with a quota of votes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Draws
from .._util.coerce import to_count, to_indexes, to_real, to_reals
from .._util.errors import ContractError
from .database import Seed

_MIXING_ROUNDS = 8  # swaps that are tried for each vote


class Votes(NamedTuple):
    """One simulated vote an entry, in order of query. Label 1 is left, 0.5 a tie and 0 right."""

    query: NDArray[np.int64]
    worker: NDArray[np.int64]
    label: NDArray[np.float64]


class Crowd:
    """Simulated workers. Each gives the true label with a chance equal to its reliability, and
    otherwise either of the other two.

    Parameters
    ----------
    reliability : array_like
        From 0 to 1, one for each worker.
    quota : int or array_like, optional
        The most votes that each worker gives in one call of `vote`.

    Examples
    --------
    >>> votes = Crowd([1.0, 1.0, 1.0], quota=2).vote([1, 0.5, 0], votes_per_query=2, seed=0)
    >>> votes.label.tolist(), np.bincount(votes.worker).tolist()
    ([1.0, 1.0, 0.5, 0.5, 0.0, 0.0], [2, 2, 2])
    """

    def __init__(self, reliability: ArrayLike, quota: ArrayLike | None = None) -> None:
        self.reliability = to_reals("reliability", reliability).astype(np.float64)
        valid = (self.reliability >= 0) & (self.reliability <= 1)
        if self.reliability.ndim != 1 or not len(self.reliability) or not valid.all():
            raise ValueError("reliability must list a number from 0 to 1 for each worker")
        self.quota = None if quota is None else to_indexes("quota", quota)
        if self.quota is not None and (
            self.quota.shape not in [(), self.reliability.shape] or self.quota.min() < 0
        ):
            raise ValueError("quota must be a count, or list one for each worker")

    @classmethod
    def from_beta(
        cls, alpha: float, beta: float, workers: int, quota: int | None = None, *, seed: Seed = None
    ) -> Crowd:
        """Workers with Beta(alpha, beta) reliabilities, or perfect ones if both are 0."""
        alpha, beta = to_real("alpha", alpha), to_real("beta", beta)
        workers = to_count("the number of workers", workers, 1)
        if alpha == beta == 0:
            return cls(np.ones(workers), quota)
        if alpha == 0 or beta == 0:
            raise ValueError(f"alpha and beta must both be above 0, or both 0, got {alpha}, {beta}")
        return cls(Draws(seed).generator.beta(alpha, beta, workers), quota)

    def vote(self, labels: ArrayLike, votes_per_query: int = 1, *, seed: Seed = None) -> Votes:
        """Vote on queries with the given true labels. One labelled NaN gets no vote.

        A query's workers are all different whenever the quotas allow it.
        """
        truth = to_reals("labels", labels).astype(np.float64)
        if truth.ndim != 1 or not (np.isin(truth, [0, 0.5, 1]) | np.isnan(truth)).all():
            raise ValueError("labels must list 1, 0.5, 0 or NaN for each query")
        each = to_count("votes_per_query", votes_per_query, 1)
        asked, draws = np.flatnonzero(~np.isnan(truth)), Draws(seed)
        query = asked.repeat(each)
        worker = self._assign(len(asked), each, draws).reshape(-1)
        wrong = draws.generator.random(len(query)) >= self.reliability[worker]
        turn = wrong * (1 + draws.below(2, len(query)))
        return Votes(query, worker, (2 * truth[query] + turn) % 3 / 2)

    def _assign(self, queries: int, each: int, draws: Draws) -> NDArray[np.int64]:
        """A row of workers for each query."""
        needed, count = queries * each, len(self.reliability)
        quota = np.full(count, needed) if self.quota is None else np.minimum(self.quota, needed)
        quota = np.broadcast_to(quota, count)
        if quota.sum() < needed:
            raise ContractError(
                f"{needed:,} votes are needed, and the quotas add up to {quota.sum():,}"
            )
        loads = np.zeros(count, np.int64)
        repeats = 0
        while (left := needed - loads.sum()) > 0:
            caps = np.minimum(quota, repeats * queries)
            free = np.flatnonzero(loads < caps)
            if len(free) == 0:  # too few workers for another vote without a repeat
                repeats += 1
                continue
            drawn = np.bincount(free[draws.below(len(free), left)], minlength=count)
            loads = np.minimum(loads + drawn, caps)
        # Filled column by column, a run of at most `queries` votes never meets a query twice.
        order = draws.generator.permutation(count)
        table = order.repeat(loads[order]).reshape(each, queries).T.copy()
        _mix(table, draws)
        return table


def _mix(table: NDArray[Any], draws: Draws) -> None:
    """Swap workers between queries where that repeats none, so that no team keeps recurring."""
    queries, each = table.shape
    half = queries // 2
    for _ in range(min(_MIXING_ROUNDS * each, 200)):
        order = draws.generator.permutation(queries)
        rows, others = order[:half], order[half : 2 * half]
        seats, other_seats = draws.below(each, half), draws.below(each, half)
        ours, theirs = table[rows, seats], table[others, other_seats]
        clash = (table[rows] == theirs[:, None]) | (table[others] == ours[:, None])
        allowed = ~clash.any(axis=1)
        table[rows, seats] = np.where(allowed, theirs, ours)
        table[others, other_seats] = np.where(allowed, ours, theirs)
    draws.generator.shuffle(table)
