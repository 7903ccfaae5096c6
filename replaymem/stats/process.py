"""One lock for all statistics, and a token that tells this process from its parent.

The lock is not an attribute, so that statistics copy and pickle, and so that a forked child gets
a free one.
"""

from __future__ import annotations

import threading

from .._os.forks import at_fork

lock = threading.Lock()
token = object()


def _renew() -> None:
    global lock, token
    lock, token = threading.Lock(), object()


at_fork(after_in_child=_renew)
