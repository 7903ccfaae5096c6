"""Makes `fork()` wait for short stretches of work that a child must not inherit half done."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable
from typing import Any

from .._util.interrupts import Cleanup, holding

_gate = threading.RLock()  # held through a fork, so that no thread starts another stretch
_locks: dict[int, Any] = {}  # by thread, so that threads do not wait for each other
_forking = threading.local()
_has_garbage = False


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def no_fork() -> Cleanup:
    """For a `with` block during which no other thread forks."""
    with holding(_gate):
        own = _locks.setdefault(threading.get_ident(), threading.RLock())
    return holding(own)


def collect_before_fork() -> None:
    """For garbage that joins its threads when it is freed, which would hang a child."""
    global _has_garbage
    _has_garbage = True


def _before_fork() -> None:
    global _has_garbage
    if _has_garbage:
        _has_garbage = False
        gc.collect()
    _forking.held = [holding(_gate)]
    _forking.held += map(holding, list(_locks.values()))


def _after_fork() -> None:
    _forking.held = []  # dropping a hold releases it


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
