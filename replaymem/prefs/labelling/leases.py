"""Which labellers hold which pairs, so that no more work on a pair than it needs votes."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence

SECONDS = 20.0
"""A page renews its leases well within this, for as long as its labeller is active."""


class Leases:
    """Each worker's pairs, of which the first is on screen. A restart may lose them."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[float, list[int]]] = {}
        self._undone: dict[str, int] = {}

    def hold(self, worker: str, queries: Sequence[int]) -> None:
        self._held[worker] = time.monotonic() + SECONDS, list(queries)

    def reclaim(self, worker: str, query: int) -> None:
        """After an undo. The place that it has freed is the worker's for as long as the lease."""
        self.take_over(query)
        self.hold(worker, [query])
        self._undone[worker] = query

    def reclaimed_by_others(self, worker: str, query: int) -> int:
        now = time.monotonic()
        return sum(
            name != worker and self._undone.get(name) == query and query in queries and end > now
            for name, (end, queries) in self._held.items()
        )

    def release(self, worker: str, query: int) -> None:
        if query in (queries := self._held.get(worker, (0, []))[1]):
            queries.remove(query)

    def take_over(self, query: int) -> None:
        """From those who have loaded it, and are not looking at it yet."""
        for _, queries in self._held.values():
            queries[1:] = [other for other in queries[1:] if other != query]

    def of_others(self, worker: str, on_screen: bool = False) -> collections.Counter[int]:
        now = time.monotonic()
        self._held = {name: lease for name, lease in self._held.items() if lease[0] > now}
        return collections.Counter(
            query
            for name, (_, queries) in self._held.items()
            for query in (queries[:1] if on_screen else queries)
            if name != worker
        )
