"""One writer's parcels, unpacked into a small ring, from which they are read as steps."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from .._options import spec
from ..blocks import Block, Export
from ..buffer import ReplayBuffer
from .outbox import Parcel

_NOTES = np.dtype([("priority", float), ("ends", bool), ("breaks", bool)])
_COUNTERS = dict.fromkeys(["stale_updates", "silent_resets", "has_cuts"], 0)
_COUNTERS |= dict.fromkeys(["max_priority", "max_mass"], 1)
_RANDOM_STATE = {"entropy": 0, "spawn_key": [], "forks": 0, "words": [1] * 4}


class Inbox:
    """Rows have the writer's ids here. Those from `stored` to `head` are not yet in the buffer."""

    def __init__(self, stored: int) -> None:
        self.stored, self.heard = stored, time.monotonic()
        self.newest: dict[int, tuple[int, int]] = {}  # by environment: its id here, and stored
        self.empty()

    def empty(self) -> None:
        self.ring: ReplayBuffer | None = None
        self.notes = np.empty(0, _NOTES)  # on the rows that wait
        self._tail = self.stored

    @property
    def head(self) -> int:
        return self.stored + len(self.notes)

    def move_on(self, rows: int) -> None:
        self.stored, self.notes = self.stored + rows, self.notes[rows:]

    def unpack(self, parcel: Parcel, block: Block, options: spec.Spec, most_kept: int) -> bool:
        """False if it lacks the frames that these rows go on from. It is then empty."""
        changes = spec.check_options({"capacity": parcel.capacity, "compress": parcel.compress})
        options = options | changes | {"alpha": None, "limit": None, "past_envs": 0}
        leans = bool(len(self.notes) or block["episode_resumes"].any())
        if self.ring is None or self.ring.capacity != parcel.capacity:
            self.empty()
            if leans:
                return False
            self.ring = ReplayBuffer(**spec.arguments(options))
        reach = max(self._tail, self.stored - max(most_kept, 4 * len(self.newest)))
        needed = [id for id, _ in self.newest.values() if id >= reach] if leans else []
        self._tail = max(min([self.stored, *needed]), parcel.stop - parcel.capacity)
        try:
            if self._tail > self.stored:
                raise ValueError("it has more rows than its writer can hold")
            counters = _COUNTERS | {"tail": self._tail, "head": parcel.stop}
            self.ring._import(Export(options, counters, _RANDOM_STATE, parcel.first, iter([block])))
            self.notes = np.concatenate([self.notes, _notes_on(parcel, block)])
        except Exception:
            self.empty()
            if not leans:
                raise
        return self.ring is not None


def _notes_on(parcel: Parcel, block: Block) -> Any:
    notes = np.zeros(parcel.stop - parcel.first, _NOTES)
    notes["priority"] = block.get("priority", math.inf)
    notes["ends"] = block["truncated"]
    notes["ends"][parcel.ends] = True
    breaks = block["episode_break"] & (block["episode_step"] == 0)
    notes["breaks"][block["episode_first"][breaks] - parcel.first] = True
    return notes
