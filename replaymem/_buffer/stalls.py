"""Reads a snapshot ahead while the disk stalls, so that the adds that wait for it can go on."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from .._core.export.snapshot import Snapshot
from ..blocks import Block

_TICK = 0.01  # seconds; a block a tick makes the room last, where reading flat out would fill it
_ROOM_BYTES = 32 << 20


@contextlib.contextmanager
def read_ahead(snapshot: Snapshot) -> Iterator[Iterator[Block]]:
    """In order, each good until the next is taken."""
    # Ctrl-C could part the main thread from its helper, which must never outlive the save.
    if threading.current_thread() is threading.main_thread():
        yield iter(snapshot.read, None)
        return
    reader = _Reader(snapshot)
    helper = threading.Thread(target=reader.watch, name="replaymem-read-ahead")
    with contextlib.suppress(RuntimeError):  # Python starts no thread as it exits
        helper.start()
    try:
        yield iter(reader.take, None)
    finally:
        reader.finished.set()
        if helper.is_alive():
            helper.join()


class _Reader:
    def __init__(self, snapshot: Snapshot) -> None:
        self.finished = threading.Event()
        self._snapshot = snapshot
        self._lock = threading.Lock()
        self._kept: deque[Block] = deque()
        self._failure: BaseException | None = None
        self._has_read = False  # in this tick
        self._is_lent = False  # whether the block that is being written is in the snapshot's arrays

    def take(self) -> Block | None:
        with self._lock:
            if self._failure is not None:
                raise self._failure
            self._is_lent = not self._kept
            if self._kept:
                return self._kept.popleft()
            self._has_read = True
            return self._snapshot.read()

    def watch(self) -> None:
        while self._failure is None and not self.finished.wait(_TICK):
            with self._lock:
                try:
                    if self._snapshot.is_awaited and not self._has_read and self._has_room():
                        self._keep_next()
                except BaseException as error:
                    self._failure = error
                self._has_read = False

    def _has_room(self) -> bool:
        return sum(array.nbytes for block in self._kept for array in block.values()) < _ROOM_BYTES

    def _keep_next(self) -> None:
        if self._is_lent:
            self._snapshot.renew_arrays()
            self._is_lent = False
        if (block := self._snapshot.read()) is not None:
            self._kept.append({name: array.copy() for name, array in block.items()})
