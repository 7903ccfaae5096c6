"""Simulated votes on a study's queries, from its clips' true rewards."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import Draws
from ..._util.coerce import to_finite
from ..crowd import Crowd
from ..database import Seed
from ..tables.vote_ids import tidy
from ..teachers import teach
from ..values import is_relabelled
from . import adding, contents, listing, records


class Simulation(NamedTuple):
    """The arguments of `Study.simulate`."""

    crowd: Crowd | None
    votes_per_query: int
    teacher: str
    threshold: float | None
    reward: str | None
    name: str

    def add_to(self, path: Path, seed: Seed) -> int:
        """Call it inside `sole_writer`."""
        votes = listing.votes(path).cast
        named = re.compile(f"{re.escape(self.name)}( [0-9]+)?")
        spellings = [tidy(known) for known in votes.names]  # format 1 kept odd spaces
        theirs = np.array([bool(named.fullmatch(known)) for known in spellings], bool)
        queries = listing.queries(path)
        is_open = ~np.isin(queries[0], votes.query[theirs[votes.worker] & votes.simulated])
        if not is_open.any():
            return 0
        stream = Draws(seed).generator
        if self.crowd is not None and self.teacher == "skip" and self.threshold is None:
            # A crowd leaves skipped queries open, and by their own mean some would pass next time.
            truth = self._truth(path, queries[1:], stream)[is_open]
        else:
            truth = self._truth(path, queries[1:, is_open], stream)
        cast: Any = np.arange(len(truth)), np.zeros(len(truth), int), truth
        workers = [self.name]
        if self.crowd is not None:
            cast = self.crowd.vote(truth, self.votes_per_query, seed=stream)
            workers = [f"{self.name} {n}" for n in range(len(self.crowd.reliability))]
        stored = dict(zip(spellings, votes.names, strict=True))
        workers = [stored.get(worker, worker) for worker in workers]
        known = {(a, b): (number, False) for number, a, b in queries[:, is_open].T.tolist()}
        pairs = list(known)
        rows = [
            (pairs[query], workers[worker], records.choice_of(label))
            for query, worker, label in zip(*(part.tolist() for part in cast), strict=True)
        ]
        adding.add_votes(path, rows, known, "simulated")
        return len(rows)

    def _truth(self, path: Path, sides: NDArray[np.int64], seed: Seed) -> NDArray[np.float64]:
        clips, places = np.unique(sides.ravel(), return_inverse=True)
        ids = listing.clip_ids(path)
        found = [self._rewards(contents.steps(path, n), f"clip {ids[n]}") for n in clips.tolist()]
        longest = max(map(len, found))
        padded = np.array([np.pad(row, (longest - len(row), 0)) for row in found])  # ends line up
        left, right = np.split(padded[places], 2)
        return teach(left, right, self.teacher, threshold=self.threshold, seed=seed)

    def _rewards(self, clip: Any, name: str) -> NDArray[Any]:
        held, key = clip if isinstance(clip, dict) else {}, self.reward or "reward"
        if key not in held and isinstance(held.get("extras"), dict):
            held = held["extras"]
        if key not in held:
            raise ValueError(f"{name} has no {key!r} to simulate votes from")
        if self.reward is None and is_relabelled(held[key]):
            raise ValueError(
                f"{name} was cut after relabel, so its rewards are learnt ones; pass reward= with "
                "the name of the extra that holds the true rewards, or reward='reward' for these"
            )
        return to_finite(f"the {key} of {name}", held[key]).reshape(-1)
