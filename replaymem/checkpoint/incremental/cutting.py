"""Cuts each member between rows, and where the last save did, so that most pieces recur."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...blocks import Block, Export, count_entries, depths_of
from . import priorities
from .index import Piece

_MOST_PIECES = 128  # of a member that is the whole of a full buffer, unless they would be too large
_FEWEST_BYTES, _MOST_BYTES = 8 << 10, 16 << 20


def rows_a_piece(name: str, size: int, total: int, rows: int, capacity: int) -> int:
    """For a member of `size` bytes. Each save rewrites every member's oldest piece, and for a given
    number of files that costs least if their counts go by the root of the members' shares.
    """
    if not size:
        return max(capacity, 1)
    step = capacity / (_MOST_PIECES * math.sqrt(size / total))
    step *= 4 if name in priorities.MEMBERS else 1  # which are small once packed, and seldom recur
    return math.ceil(min(max(step, _FEWEST_BYTES * rows / size), _MOST_BYTES * rows / size))


def plan(first: int, stop: int, step: int, earlier: list[Piece]) -> list[int]:
    """Where the pieces end. Earlier ones stay unless they are far from `step` rows long."""
    cuts = [first]
    for piece in earlier:
        shortest = step // 2 if piece is earlier[-1] else step // 4
        if cuts[-1] < piece.stop <= stop and (len(cuts) == 1 or piece.stop - cuts[-1] >= shortest):
            if piece.stop - cuts[-1] > 4 * step:
                cuts += range(cuts[-1] + step, piece.stop, step)
            cuts.append(piece.stop)
    return [*cuts[1:], *range(cuts[-1] + step, stop, step), *[stop] * (cuts[-1] < stop)]


class Cutter:
    """Gathers one member's bytes, and hands each piece to `keep` with the id that it stops at."""

    def __init__(self, stops: list[int], keep: Callable[[int, memoryview], Piece]) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self._stops, self._keep, self._room = stops[::-1], keep, io.BytesIO()

    def feed(self, values: NDArray[Any], stop: int, count_before: Callable[[int], int]) -> None:
        """The values up to the row `stop`. `count_before` says how many precede an id."""
        done = 0
        while self._stops and self._stops[-1] <= stop:
            count = count_before(cut := self._stops.pop())
            self._room.write(values[done:count].data)
            with self._room.getbuffer() as room, room[: self._room.tell()] as contents:
                self.pieces.append(self._keep(cut, contents))
                self.size += len(contents)
            self._room.seek(0)
            done = count
        self._room.write(values[done:].data)


class Span:
    """A block, and where its rows lie in each of its members."""

    def __init__(self, block: Block, first: int, starts: NDArray[np.bool_], depths: list[int]):
        self.block, self.stop = block, first + len(starts)
        self._first, self._starts, self._depths = first, starts, depths

    def count_before(self, name: str, id: int) -> int:
        rows = id - self._first
        episodes = int(np.count_nonzero(self._starts[:rows]))
        return count_entries(self.block, name, rows, episodes, self._depths)


def spans(export: Export, blocks: Iterable[Block]) -> Iterator[Span]:
    depths = depths_of(export.spec)
    first, awaited = export.first, np.zeros(0, np.int64)
    for block in blocks:
        links, rows = block["next"], len(block["next"])
        linking = np.flatnonzero(links != 0)
        targets = np.concatenate([awaited, linking + links[linking]])
        starts = np.ones(rows + 1, bool)
        starts[np.minimum(targets, rows)] = False
        yield Span(block, first, starts[:rows], depths)
        first, awaited = first + rows, targets[targets >= rows] - rows
