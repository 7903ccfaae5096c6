"""Replaces a file so that a crash at any moment leaves either the old one or the new."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

__all__: list[str] = []

_OPEN_FILES = Path("/proc/self/fd")


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write and read, which takes the place of `path` if the block ends without error.

    A symbolic link is followed, and an existing file's permissions are kept.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "Not a regular file, so it cannot be replaced", os.fspath(path))
    temporary = _temporary_name()
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        descriptor, named = _create(folder, temporary)
        with os.fdopen(descriptor, "w+b") as file:
            with contextlib.suppress(OSError):  # there may be no old file, or no permissions here
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(descriptor)
            if not named:
                os.link(_OPEN_FILES / str(descriptor), temporary, dst_dir_fd=folder)
        os.replace(temporary, target.name, src_dir_fd=folder, dst_dir_fd=folder)
        _sync_folder(folder)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        os.close(folder)


@contextlib.contextmanager
def create_folder_atomically(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` once the block ends without an error."""
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "It exists, and will not be replaced", os.fspath(path))
    temporary = next(filter(Path.exists, path.absolute().parents)) / _temporary_name()
    temporary.mkdir()
    try:
        yield temporary
        for written in [*temporary.rglob("*"), temporary]:
            sync_path(written)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.rename(path)
        sync_path(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _temporary_name() -> str:
    return f".replaymem-{secrets.token_hex(8)}.tmp"


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync_folder(descriptor)
    finally:
        os.close(descriptor)


def _create(folder: int, name: str) -> tuple[int, bool]:
    """A new file, and whether it has its name yet. One with none cannot outlive a kill."""
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with contextlib.suppress(OSError):  # not every file system has them
            return os.open(".", os.O_TMPFILE | os.O_RDWR, 0o666, dir_fd=folder), False
    return os.open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666, dir_fd=folder), True


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot
            raise
