"""Which episodes a view has."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.coerce import to_finite, to_indexes, to_real, to_seed
from ..protocol import BasicReplay, Ids, generator_of
from .episodes import find_oldest_rows, list_episodes


class Selection(NamedTuple):
    listed: Ids  # episodes' ids, ascending
    excludes: bool = False  # whether it has all the others, and not these
    weights: NDArray[np.float64] | None = None  # for each that is listed; the largest is 1

    def has(self, episodes: Ids) -> NDArray[np.bool_]:
        found = np.zeros(np.shape(episodes), bool)
        if len(self.listed):
            found = self.listed.take(self.listed.searchsorted(episodes), mode="clip") == episodes
        return np.asarray(found != self.excludes)

    def chances(self, episodes: Ids) -> NDArray[np.float64]:
        """Their weights, or 0 for those that it does not have."""
        found = self.has(episodes).astype(np.float64)
        if self.weights is not None and len(self.listed):
            found *= self.weights.take(self.listed.searchsorted(episodes), mode="clip")
        return found

    def within(self, outer: Selection) -> Selection:
        """The episodes that both have. Their weights multiply."""
        if self.excludes and outer.excludes:
            return Selection(np.union1d(self.listed, outer.listed), True)
        listed = (outer if self.excludes else self).listed
        listed = listed[self.has(listed) & outer.has(listed)]
        return _weighted(listed, self.chances(listed) * outer.chances(listed))

    def of_member(self, number: int, count: int) -> Selection:
        """In the ids of one member of a mixture."""
        own = self.listed % count == number
        if self.weights is None:
            return Selection(self.listed[own] // count, self.excludes)
        return _weighted(self.listed[own] // count, self.weights[own])

    def __str__(self) -> str:
        count = f"{len(self.listed):,} episode{'s' * (len(self.listed) != 1)}"
        if self.excludes:
            return f"all but {count}" if len(self.listed) else "all episodes"
        return count if self.weights is None else f"{count}, weighted,"


def _weighted(listed: Ids, weights: NDArray[np.float64]) -> Selection:
    scaled = weights / (weights.max(initial=0) or 1)
    return Selection(listed, False, None if (scaled == 1).all() else scaled)


def select(buffer: BasicReplay, episodes: Any, without: Any, weights: Any) -> Selection:
    """From the arguments of `view`."""
    if episodes is None:
        if weights is not None:
            raise TypeError("weights needs episodes, since it has a number for each of them")
        chosen = Selection(np.unique(_to_ids("without", [] if without is None else without)), True)
    elif without is not None:
        raise TypeError("pass episodes or without, not both")
    elif not len(named := _to_ids("episodes", episodes)):
        raise ValueError("the view would be empty, since episodes lists none")
    elif weights is None:
        chosen = Selection(np.unique(named))
    else:
        listed, places, counts = np.unique(named, return_index=True, return_counts=True)
        if counts.max() > 1:
            raise ValueError(f"episodes holds {listed[counts > 1][0]} twice, so it has two weights")
        chosen = _weighted(listed, _to_weights(weights, len(named))[places])
    find_oldest_rows(buffer, chosen.listed)
    return chosen


def _to_ids(name: str, value: Any) -> Ids:
    ids = to_indexes(name, list(value) if isinstance(value, set | frozenset) else value)
    if ids.ndim > 1:
        raise ValueError(f"{name} has shape {ids.shape}, expected a list of episodes' ids")
    return ids.reshape(-1)


def _to_weights(weights: Any, count: int) -> NDArray[np.float64]:
    if (values := to_finite("weights", weights)).shape != (count,):
        raise ValueError(f"weights has shape {values.shape}, expected ({count},) as episodes has")
    if values.min() < 0 or not values.any():
        raise ValueError("weights must not be negative, and not all 0")
    return values


def split(buffer: BasicReplay, fraction: Any, seed: Any) -> tuple[Selection, Selection]:
    """From the arguments of `holdout`."""
    if (share := to_real("fraction", fraction, 1)) in (0, 1):
        raise ValueError(f"fraction must lie between 0 and 1, or a view is empty; got {fraction}")
    sequence, ids = to_seed(seed), list_episodes(buffer).id
    if len(ids) < 2:
        raise ValueError(f"a holdout needs at least 2 episodes, and there are {len(ids)}")
    generator = generator_of(buffer) if seed is None else np.random.default_rng(sequence)
    count = min(max(round(share * len(ids)), 1), len(ids) - 1)
    held = np.sort(generator.permutation(ids)[:count])
    return Selection(held, True), Selection(held)
