"""One of several buffers that answer as one. It turns their ids into its own, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batches import Anchors, Locations

Ids = NDArray[np.int64]


class Member:
    """Its row `r` has the id ``(first_row + r) * count + number`` among them all."""

    def __init__(self, buffer: Any, number: int, count: int, first_row: int = 0) -> None:
        self._buffer, self._number, self._count, self._first_row = buffer, number, count, first_row

    def _named(self, rows: Any) -> Any:
        return (self._first_row + rows) * self._count + self._number

    def _rows(self, ids: Ids) -> Ids:
        return ids // self._count - self._first_row

    def _live_rows(self, ids: Ids) -> Ids:
        """For a read, which the buffer refuses unless they are live."""
        return self._rows(ids)

    def draw(self, method: str, size: int, options: dict[str, Any]) -> Any:
        drawn = getattr(self._buffer, method)(size, **options)
        batch = Anchors(*drawn) if method == "sample_ids" else drawn
        batch.ids = self._named(batch.ids)
        return batch

    def read(self, ids: Ids, method: str, *options: Any) -> Any:
        batch = getattr(self._buffer, method)(self._live_rows(ids), *options)
        batch.ids = ids
        return batch

    def locate(self, ids: Ids) -> Locations:
        where: Locations = self._buffer.locate(self._live_rows(ids))
        where.episode = self._named(where.episode)
        return where

    def walk(self, ids: Ids, offsets: Ids, across: bool) -> tuple[Ids, NDArray[np.bool_]]:
        rows, valid = self._buffer.walk(self._live_rows(ids), offsets, across=across)
        return self._named(rows), valid

    def update(self, ids: Ids, reward: Any, extras: Any, rehearses: bool) -> int:
        return int(self._buffer._update(self._rows(ids), reward, extras, rehearses))

    def update_priorities(self, ids: Ids, priorities: NDArray[Any], rehearses: bool) -> Any:
        apply = self._buffer._rehearse_priorities if rehearses else self._buffer.update_priorities
        apply(self._rows(ids), priorities)
