"""`locks` on Windows, which locks only ranges of files, and removes no file that is open."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import time
from pathlib import Path

from .._util.interrupts import Cleanup, run_together
from .atomic import patiently

_NAP = 0.005


def locked(path: Path, wait: bool = True) -> Cleanup:
    """For a `with` block that holds a folder. Without `wait`, `BlockingIOError` if it is held."""
    return locked_by_name(path / ".replaymem-lock", 0o666, wait)


def locked_by_name(path: Path, mode: int, wait: bool = True) -> Cleanup:
    """As `locked`, on a file that exists only for that. The last to close it removes it."""
    msvcrt = importlib.import_module("msvcrt")
    descriptor = patiently(os.open, path, os.O_CREAT | os.O_RDWR, mode)
    closing = (os.close, descriptor), (_remove_if_unused, path)
    unlocking = msvcrt.locking, descriptor, msvcrt.LK_UNLCK, 1
    release = functools.partial(run_together, unlocking, *closing)
    try:
        while True:
            with contextlib.suppress(PermissionError):
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                break
            if not wait:
                raise BlockingIOError(f"{path} is locked")
            time.sleep(_NAP)
    except BaseException:
        run_together(*closing)
        raise
    return Cleanup(release)


def _remove_if_unused(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
