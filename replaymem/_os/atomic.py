"""Replaces a file so that a crash at any moment leaves either the old one or the new."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from .._util.interrupts import Descriptor

_OPEN_FILES = Path("/proc/self/fd")
_ON_WINDOWS = sys.platform == "win32"
_BINARY = getattr(os, "O_BINARY", 0)  # in text mode, Windows cuts a final 0x1A off what it opens
_PATIENCE = 2.0  # seconds
_Result = TypeVar("_Result")


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write and read, which takes the place of `path` if the block ends without error.

    A symbolic link is followed, and an existing file's permissions are kept.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "Not a regular file, so it cannot be replaced", os.fspath(path))
    # Windows cannot open a folder, and so needs whole paths.
    parent = None if _ON_WINDOWS else Descriptor(os.open, target.parent, os.O_RDONLY)
    folder = None if parent is None else parent.fileno()
    within = target.parent if folder is None else Path()
    temporary, final = within / _temporary_name(), within / target.name
    try:
        created, named = _create(folder, temporary)
        with created, os.fdopen(descriptor := created.fileno(), "w+b", closefd=False) as file:
            if not _ON_WINDOWS:  # where a file has its folder's permissions
                with contextlib.suppress(OSError):  # there may be no old file, or no permissions
                    os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            _flush(descriptor)
            if not named:
                os.link(_OPEN_FILES / str(descriptor), temporary, dst_dir_fd=folder)
        patiently(os.replace, temporary, final, src_dir_fd=folder, dst_dir_fd=folder)
        if folder is not None:
            _flush_if_possible(folder)
    except OSError as error:
        if error.errno is None:
            raise
        in_use = _ON_WINDOWS and error.errno == errno.EACCES and target.exists()
        cause = f"{error.strerror}{'; another program may have it open' * in_use}"
        raise OSError(error.errno, cause, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        if parent is not None:
            parent.close()


def patiently(call: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
    """Windows refuses to touch a file while a reader or a virus scanner has it open."""
    deadline = time.monotonic() + _PATIENCE
    while _ON_WINDOWS and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return call(*arguments, **options)
        time.sleep(0.01)
    return call(*arguments, **options)


def _temporary_name() -> str:
    return f".replaymem-{secrets.token_hex(8)}.tmp"


def start_writeback(descriptor: int, start: int, size: int) -> None:
    """Let the disk work while we do, so that little is left for fsync. A size of 0 is the rest."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


def sync_path(path: Path) -> None:
    if _ON_WINDOWS and path.is_dir():
        return
    with Descriptor(os.open, path, _BINARY | (os.O_RDWR if _ON_WINDOWS else os.O_RDONLY)) as opened:
        _flush_if_possible(opened.fileno())


def _create(folder: int | None, name: Path) -> tuple[Descriptor, bool]:
    """A new file, and whether it has its name yet. One with none cannot outlive a kill."""
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with contextlib.suppress(OSError):  # not every file system has them
            return Descriptor(os.open, ".", os.O_TMPFILE | os.O_RDWR, 0o666, dir_fd=folder), False
    flags = os.O_CREAT | os.O_EXCL | os.O_RDWR | _BINARY
    return Descriptor(os.open, name, flags, 0o666, dir_fd=folder), True


def _flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def _flush_if_possible(descriptor: int) -> None:
    try:
        _flush(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot
            raise
