"""Advisory locks on files and folders, which end with their process."""

from __future__ import annotations

import fcntl
import functools
import os
from pathlib import Path

from .._core.interrupts import Cleanup, run_together

__all__: list[str] = []


def locked(path: Path, wait: bool = True) -> Cleanup:
    """For a `with` block that holds it alone. Without `wait`, `BlockingIOError` if it is held."""
    # NFS grants a file's exclusive lock only to a writer. A folder cannot be opened for writing.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        release = functools.partial(run_together, *_unlocking(descriptor))
    except BaseException:
        os.close(descriptor)
        raise
    return Cleanup(release)


def locked_by_name(path: Path) -> Cleanup:
    """As `locked`, on a file that exists only for that, and is removed afterwards."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            release = functools.partial(
                run_together, (os.unlink, str(path)), *_unlocking(descriptor)
            )
            is_current = os.path.samestat(os.fstat(descriptor), path.stat())
        except FileNotFoundError:  # the last holder removed it while this one waited
            is_current = False
        except BaseException:
            os.close(descriptor)
            raise
        if is_current:
            return Cleanup(release)
        run_together(*_unlocking(descriptor))


def _unlocking(descriptor: int) -> list[tuple[object, ...]]:
    """Closing would not be enough: a child forked meanwhile has the descriptor too."""
    return [(fcntl.flock, descriptor, fcntl.LOCK_UN), (os.close, descriptor)]


def share(path: Path) -> int:
    """Hold it with others, until every copy of the returned descriptor is closed."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor
