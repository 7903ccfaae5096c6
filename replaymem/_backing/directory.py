"""A buffer's directory: who has it open, and whether its file can be trusted.

The system keeps a dead process's writes, but a machine that goes down keeps only some. So while
any process may write, `in-use` names the present boot. Each holds a shared lock on that file, and
the last to leave syncs the ring and removes it. Arriving and leaving lock the directory itself.
"""

from __future__ import annotations

import contextlib
import errno
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from ..formats.atomic import replace_atomically, sync_path
from ..formats.mapped_file import MappedFile

_RING, _UNFINISHED, _IN_USE = "ring", "ring.unfinished", "in-use"


@contextlib.contextmanager
def create(folder: Path) -> Iterator[MappedFile]:
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        if (folder / _RING).exists():
            advice = "It already holds a buffer; ReplayBuffer.open resumes that"
            raise FileExistsError(errno.EEXIST, advice, str(folder))
        unfinished = folder / _UNFINISHED
        unfinished.unlink(missing_ok=True)
        try:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            file = MappedFile(os.open(unfinished, flags, 0o666), folder / _RING)
            yield file
            _arrive(folder, file)
            unfinished.rename(folder / _RING)
        finally:
            unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def reopen(folder: Path, force: bool) -> Iterator[MappedFile]:
    folder = folder.resolve()
    if not (folder / _RING).is_file():
        raise FileNotFoundError(errno.ENOENT, "It holds no buffer", str(folder))
    with _locked(folder):
        file = MappedFile(os.open(folder / _RING, os.O_RDWR), folder / _RING)
        file.in_use, marker = _is_in_use(folder), folder / _IN_USE
        if marker.exists() and marker.read_bytes() != _boot() and (file.in_use or not force):
            raise ValueError(
                f"{folder} is open on another machine, or was when this one went down, so some of "
                "its rows may be torn; load a checkpoint, or take that risk with force=True"
            )
        yield file
        _arrive(folder, file)


def _boot() -> bytes:
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()


def _flock(descriptor: int, operation: str) -> None:
    import fcntl  # not on every platform

    flags = {"shared": fcntl.LOCK_SH, "wait": fcntl.LOCK_EX, "release": fcntl.LOCK_UN}
    fcntl.flock(descriptor, flags.get(operation, fcntl.LOCK_EX | fcntl.LOCK_NB))


@contextlib.contextmanager
def _locked(path: Path, operation: str = "wait") -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flock(descriptor, operation)
        yield
    finally:
        _flock(descriptor, "release")  # a child forked meanwhile has the descriptor too
        os.close(descriptor)


def _is_in_use(folder: Path) -> bool:
    try:
        with contextlib.suppress(FileNotFoundError), _locked(folder / _IN_USE, "try"):
            pass
    except BlockingIOError:
        return True
    return False


def _arrive(folder: Path, file: MappedFile) -> None:
    if not file.in_use:
        with replace_atomically(folder / _IN_USE) as marker:
            marker.write(_boot())
    presence = os.open(folder / _IN_USE, os.O_RDONLY)
    _flock(presence, "shared")
    weakref.finalize(file, _leave, folder, presence)


def _leave(folder: Path, presence: int) -> None:
    os.close(presence)
    # It never waits: the garbage collector may run this while this very thread is arriving.
    with contextlib.suppress(OSError), _locked(folder, "try"):
        if not _is_in_use(folder):
            sync_path(folder / _RING)
            (folder / _IN_USE).unlink()
            sync_path(folder)
