"""The rings in which a writer's steps are checked and packed, on their way to the shards."""

from __future__ import annotations

import os
import threading
from typing import Any

from ..._options import spec
from ..._util.errors import OutboxFullError
from ...remote import wire
from ...remote.outbox import Outbox, Place

_MOST_KEPT_BYTES = 16 << 20  # of a ring that a long call has grown, and the next may need


class Outboxes(threading.local):
    """Each thread has one for each shard. One whose rows did not all arrive is never put back."""

    def __init__(self, options: spec.Spec) -> None:
        """`options` are a shard's."""
        self._options, self._pid = options, os.getpid()
        self._usual = 2 * options["num_envs"]  # rows: each one's last step, and its next
        self._kept: dict[int, Outbox] = {}
        self._places: dict[int, Place] = {}  # of the writers whose rings were too large

    def fill(self, shard: int, method: str, arguments: Any, keywords: Any) -> Outbox:
        if self._pid != os.getpid():
            self.__init__(self._options)  # type: ignore[misc]
        place = self._places.pop(shard, (None, 0))
        outbox = self._kept.pop(shard, None) or Outbox.like(self._options, self._usual, None, place)
        try:
            getattr(outbox.buffer, method)(*arguments, **keywords)
        except OutboxFullError as full:
            outbox = Outbox.like(self._options, full.args[0], None, (outbox.writer, outbox.held))
            getattr(outbox.buffer, method)(*arguments, **keywords)
        return outbox

    def put_back(self, shard: int, outbox: Outbox) -> None:
        outbox.hold_from(outbox.head)
        if outbox.buffer.capacity == self._usual or outbox.buffer.nbytes <= _MOST_KEPT_BYTES:
            self._kept[shard] = outbox
        else:
            self._places[shard] = outbox.writer, outbox.held


def pack(outbox: Outbox, resumes: bool) -> list[bytes]:
    """All the rows that it holds, as parcels."""
    parcels = [parcel := outbox.parcel(outbox.held, resumes)]
    while parcel.open_envs is None:
        parcels.append(parcel := outbox.parcel(parcel.stop, True))
    return [wire.encode(list(parcel)) for parcel in parcels]
