"""`locks` by `flock`."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import weakref
from pathlib import Path

from .._util.interrupts import Cleanup, Descriptor, run_together

# A WeakSet would forget them in Python, and swallow a Ctrl-C that came meanwhile.
_held: set[weakref.ref[Descriptor]] = set()


def _close_inherited() -> None:
    """A child's copy of a descriptor would keep the lock after its holder was killed."""
    for descriptor in [reference() for reference in _held]:
        if descriptor is not None and descriptor.fileno() >= 0:
            with Path(os.devnull).open("rb") as null:
                os.dup2(null.fileno(), descriptor.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_close_inherited)


def locked(path: Path, wait: bool = True) -> Cleanup:
    """For a `with` block that holds it alone. Without `wait`, `BlockingIOError` if it is held."""
    descriptor = _open(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        return _unlocking(descriptor)
    except BaseException:
        descriptor.close()
        raise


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
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor.fileno()), path.stat()):
                    return _unlocking(descriptor, (os.unlink, str(path)))
        except BaseException:
            descriptor.close()
            raise
        with _unlocking(descriptor):
            pass


def _open(path: Path) -> Descriptor:
    """For writing if it can be, since NFS grants a file's exclusive lock only to a writer."""
    try:
        descriptor = Descriptor(os.open, path, os.O_RDWR)
    except (IsADirectoryError, PermissionError):
        descriptor = Descriptor(os.open, path, os.O_RDONLY)
    _held.add(weakref.ref(descriptor, _held.discard))
    return descriptor


def _unlocking(descriptor: Descriptor, *first: tuple[object, ...]) -> Cleanup:
    """Closing would not be enough: a child that is starting has the descriptor too."""
    steps = *first, (fcntl.flock, descriptor, fcntl.LOCK_UN), (descriptor.close,)
    return Cleanup(functools.partial(run_together, *steps))


def share(path: Path) -> Descriptor:
    """Hold it with others, until every copy of the returned descriptor is closed."""
    descriptor = Descriptor(os.open, path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor
