"""`locks` by `flock`."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from pathlib import Path

from .._util.interrupts import Cleanup, run_together

__all__: list[str] = []


_held: set[int] = set()


def _close_inherited() -> None:
    """A child's copy of a descriptor would keep the lock after its holder was killed."""
    for descriptor in _held:
        with Path(os.devnull).open("rb") as null:
            os.dup2(null.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_close_inherited)


def locked(path: Path, wait: bool = True) -> Cleanup:
    """For a `with` block that holds it alone. Without `wait`, `BlockingIOError` if it is held."""
    descriptor = _open(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        release = functools.partial(run_together, *_unlocking(descriptor))
    except BaseException:
        run_together(*_closing(descriptor))
        raise
    return Cleanup(release)


def locked_by_name(path: Path, mode: int) -> Cleanup:
    """As `locked`, on a file of this mode that exists only for that, and is removed afterwards."""
    while True:
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            with contextlib.suppress(OSError):
                path.chmod(mode)
        try:
            descriptor = _open(path)
        except FileNotFoundError:  # its holder has just removed it
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            steps = (os.unlink, str(path)), *_unlocking(descriptor)
            release = functools.partial(run_together, *steps)
            is_current = os.path.samestat(os.fstat(descriptor), path.stat())
        except FileNotFoundError:
            is_current = False
        except BaseException:
            run_together(*_closing(descriptor))
            raise
        if is_current:
            return Cleanup(release)
        run_together(*_unlocking(descriptor))


def _open(path: Path) -> int:
    """For writing if it can be, since NFS grants a file's exclusive lock only to a writer."""
    try:
        descriptor = os.open(path, os.O_RDWR)
    except (IsADirectoryError, PermissionError):
        descriptor = os.open(path, os.O_RDONLY)
    _held.add(descriptor)
    return descriptor


def _closing(descriptor: int) -> list[tuple[object, ...]]:
    return [(_held.discard, descriptor), (os.close, descriptor)]


def _unlocking(descriptor: int) -> list[tuple[object, ...]]:
    """Closing would not be enough: a child that is starting has the descriptor too."""
    return [(fcntl.flock, descriptor, fcntl.LOCK_UN), *_closing(descriptor)]


def share(path: Path) -> int:
    """Hold it with others, until every copy of the returned descriptor is closed."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor
