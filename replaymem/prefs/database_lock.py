"""One lock for all preference databases, which so stay plain objects that pickle and copy.

It is no `threading.Condition`: that is written in Python, so Ctrl-C can leave it held.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from .._os.forks import at_fork

lock = threading.RLock()
at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_waiting: set[queue.SimpleQueue[None]] = set()


def announce() -> None:
    """Wake those who wait for a database to grow."""
    for waiter in _waiting.copy():
        waiter.put(None)


def wait_for(condition: Callable[[], bool], seconds: float) -> None:
    """Unless the condition already holds, wait for the next append, or until the time is up."""
    waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
    try:
        _waiting.add(waiter)
        if not condition():
            with contextlib.suppress(queue.Empty):
                waiter.get(timeout=max(seconds, 0))
    finally:
        _waiting.discard(waiter)
