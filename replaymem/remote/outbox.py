"""The sending half of adding exactly once: steps wait in a ring, in their stored form."""

from __future__ import annotations

import functools
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._options import spec
from ..blocks import Block, Export, Mark
from ..buffer import ReplayBuffer
from .cutting import first_rows, with_fewer_texts

Place = tuple[int | None, int]  # a writer's name, or None for a new one, and its next id
_SPENT_NAMES = 100  # which are kept though their rows are gone, to count what an old save lacks


class Parcel(NamedTuple):
    """Consecutive rows of one writer. It may arrive twice, late, or not at all."""

    writer: int
    held: int
    """The writer has no row before this id left to send."""
    first: int
    block: Block | None
    ends: NDArray[np.int64]
    """The places of the rows that close their episodes."""
    open_envs: NDArray[np.int64] | None
    """Those whose episodes may go on, if the writer has no later rows."""
    capacity: int
    compress: bool

    @property
    def stop(self) -> int:
        return self.first + (0 if self.block is None else len(self.block["next"]))


def _new_name() -> int:
    return secrets.randbelow((1 << 62) - 1) + 1


class Outbox:
    """An add to its `buffer` raises `OutboxFullError` rather than evict a row that is held.

    `names` has the first id and the writer's name of each *turn*. Only a spool has several, and no
    episode goes on from one into the next.
    """

    def __init__(self, buffer: ReplayBuffer, writer: int | None = None, first: int = 0) -> None:
        self.buffer = buffer
        self.spec, counters = buffer._export(lambda export: (export.spec, export.counters))
        new = writer or _new_name(), first
        self.writer, stored, *_ = counters.get("writers", [new])[0]
        self.names = [(0, self.writer)]
        self.hold_from(stored)

    @classmethod
    def like(
        cls, options: spec.Spec, capacity: int, folder: Path | None = None, place: Place = (None, 0)
    ) -> Outbox:
        own = spec.arguments(options | {"capacity": capacity, "limit": None})
        return cls(ReplayBuffer(**own, directory=folder), *place)

    @property
    def head(self) -> int:
        return int(self.buffer.stats()["added"])

    def hold_from(self, first: int) -> None:
        """Earlier rows may go. Those that are still there can be held again."""
        self.held = self.buffer._hold_from(self.writer, first)

    def begin_turn(self) -> None:
        self.buffer.end_episode()
        head = self.head
        earlier = [(first, name) for first, name in self.names if first < head]
        spent = sum(first <= head - len(self.buffer) for first, _ in earlier[1:])
        self.names = [*earlier[max(spent - _SPENT_NAMES, 0) :], (head, _new_name())]

    def within(self, turn: int, id: int) -> int:
        """The nearest id of that turn, or the first of the next."""
        stops = [first for first, _ in self.names[turn + 1 : turn + 2]]
        return min([max(id, self.names[turn][0]), *stops])

    def parcel(self, first: int, resumes: bool, turn: int = 0) -> Parcel:
        """With `resumes`, it leaves out the frames that earlier parcels have brought."""
        pack = functools.partial(self._pack, turn)
        return self.buffer._export(pack, Mark(first), resumes=resumes)

    def _pack(self, turn: int, export: Export) -> Parcel:
        open_ids, block = self.buffer._open_ids(), next(export.added, None)
        stop = self.within(turn, export.mark.head)
        if turn + 1 < len(self.names):
            open_ids[:] = -1
            block = block if export.first < stop else None
        if block is not None:
            block = with_fewer_texts(first_rows(block, stop - export.first, self.spec), self.spec)
        links = np.empty(0, np.uint32) if block is None else block["next"]
        ends, rows, places = links == 0, len(links), open_ids - export.first
        ends[places[(places >= 0) & (places < rows)]] = False
        if block is not None:
            block["next"] = links * (np.arange(rows) + links < rows)
            block.pop("mass", None)
            if np.isinf(block.get("priority", 0)).all():
                del block["priority"]
        open_envs = np.flatnonzero(open_ids >= 0) if export.first + rows == stop else None
        ring: tuple[Any, Any] = self.spec["capacity"], self.spec["compress"]
        writer, held = self.names[turn][1], self.within(turn, self.held)
        return Parcel(writer, held, export.first, block, np.flatnonzero(ends), open_envs, *ring)
