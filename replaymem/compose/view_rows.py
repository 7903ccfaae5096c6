"""Finds the rows of a view as they are at the moment, by reads that `undisturbed` must guard."""

from __future__ import annotations

import contextlib

import numpy as np
from numpy.typing import NDArray

from .._util.tensors import to_host
from ..batches import Locations
from ..protocol import BasicReplay, Ids, are_live
from .episodes import list_episodes
from .selection import Selection


class ViewRows:
    def __init__(self, buffer: BasicReplay, selection: Selection) -> None:
        self.buffer, self.selection = buffer, selection
        # A row of each listed episode that is not gone. Nothing else about one stays true.
        self._marks = selection.listed
        self._witness = selection.listed[:0]  # a row that the view once had

    def locate(self, ids: Ids) -> Locations:
        return self.buffer.locate(ids).map(to_host)

    def _step(self, ids: Ids, offsets: Ids | int) -> tuple[Ids, NDArray[np.bool_]]:
        rows, valid = self.buffer.walk(ids, offsets, across=True)
        return to_host(rows), to_host(valid)

    def _locate_listed(self) -> tuple[Ids, Locations]:
        """It lists the buffer's episodes only when a mark has been evicted."""
        marks = self._marks
        with contextlib.suppress(ValueError):
            return marks, self.locate(marks)
        table = list_episodes(self.buffer)
        listed = np.isin(table.id, self.selection.listed)
        self._marks = marks = self._step(table.oldest[listed], table.length[listed] - 1)[0]
        return marks, self.locate(marks)

    def count(self) -> int:
        where = self._locate_listed()[1]
        listed = int((where.before + where.after + 1).sum())
        return len(self.buffer) - listed if self.selection.excludes else listed

    def has_witness(self) -> bool:
        return bool(are_live(self.buffer, self._witness).any())

    def find_witness(self) -> bool:
        self._witness = self.ids()[-1:].copy() if self.count() else self._witness[:0]
        return bool(len(self._witness))

    def ids(self) -> Ids:
        """Ascending."""
        every = to_host(self.buffer.ids()) if self.selection.excludes else None
        marks, where = self._locate_listed()
        lengths = where.before + where.after + 1
        offsets = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - where.after - 1, lengths)
        rows = self._step(np.repeat(marks, lengths), offsets)[0]
        if every is not None:
            rows = every[~np.isin(every, rows)]
            if not hasattr(self.buffer, "paused"):  # a listed row may have gone in between
                rows = rows[are_live(self.buffer, rows)]
        return np.sort(rows, kind="stable")

    def newest(self, count: int) -> Ids:
        """The last of `ids`. It looks among the buffer's last while that is less work."""
        every, total = to_host(self.buffer.ids()), self.count()
        span, top = 2 * count, every.max(initial=0)
        while span < total:
            rows = every[every > top - span]
            rows = np.sort(rows[self.selection.has(self.locate(rows).episode)])
            if len(rows) >= count:
                return np.asarray(rows[-count:])
            span *= 8
        return self.ids()[-count:]

    def reach(self, ids: Ids, most: int, backward: bool = False) -> Ids:
        """How many steps a walk through resets can take from each, up to `most`.

        It ends where the environment's next episode is outside the view.
        """
        rows, sign = ids.ravel(), -1 if backward else 1
        steps, walking = np.full(len(rows), -1), np.arange(len(rows))
        while len(walking):
            where = self.locate(rows)
            inside = self.selection.has(where.episode)
            hops = (where.before if backward else where.after) + 1
            steps[walking[inside]] += hops[inside]
            going = inside & (steps[walking] < most)
            rows, exists = self._step(rows[going], sign * hops[going])
            rows, walking = rows[exists], walking[going][exists]
        return np.where(steps < most, steps, most).reshape(ids.shape)

    def chances(self, ids: Ids, after: int, across: bool) -> NDArray[np.float64]:
        """The weights of the rows' episodes, or 0 for the rows that a draw must pass over."""
        where = self.locate(ids)
        chances = self.selection.chances(where.episode)
        short = (where.after < after) & (chances > 0)
        chances[short] *= across and self.reach(ids[short], after) >= after
        return chances
