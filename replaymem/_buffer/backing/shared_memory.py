"""Shared memory with no name in any file system, so that it goes with its last process."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from ..._core.store.engine import create_memory_file
from ..._util.interrupts import Descriptor
from .mapped_file import MappedFile

_HANDLE = re.compile(r"replaymem:memory:([0-9]+):([0-9]+):([0-9a-f]{32})")
_LINK = re.compile(r"/memfd:replaymem-([0-9a-f]{32})")


@contextlib.contextmanager
def create() -> Iterator[MappedFile]:
    name = f"replaymem-{secrets.token_hex(16)}".encode()
    yield MappedFile(Descriptor(create_memory_file, name), None)


def pid_namespace(process: str = "self") -> str | None:
    with contextlib.suppress(OSError):
        return str(Path(f"/proc/{process}/ns/pid").readlink())
    return None


def received(descriptor: Descriptor) -> MappedFile:
    file = MappedFile(descriptor, None)
    file.in_use = True
    return file


def _token_in(target: Path) -> str | None:
    found = _LINK.match(str(target))
    return found[1] if found else None


def _token_at(link: Path) -> str | None:
    with contextlib.suppress(OSError):
        return _token_in(link.readlink())
    return None


def _own_link(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


def handle_of(file: MappedFile) -> str:
    token = _token_at(_own_link(file.descriptor))
    return f"replaymem:memory:{os.getpid()}:{file.descriptor}:{token}"


def find(handle: str) -> MappedFile:
    """Through the process that gave the handle, or if that has gone, any other that has it."""
    parts = _HANDLE.fullmatch(handle)
    if parts is None:
        raise ValueError(f"{handle[:80]!r} is not a handle of a buffer")
    process, descriptor, token = parts.groups()
    given, obstacle = Path(f"/proc/{process}/fd/{descriptor}"), None
    for link in itertools.chain([given], _open_files()):
        try:
            if _token_in(link.readlink()) != token:
                continue
            if pid_namespace(link.parts[2]) != pid_namespace():
                continue
            file = received(Descriptor(os.open, link, os.O_RDWR))
        except OSError as error:
            if link is given and error.errno not in (errno.ENOENT, errno.ESRCH):
                obstacle = error
            continue
        if _token_at(_own_link(file.descriptor)) == token:  # it may have just been closed
            return file
    if obstacle is not None:
        cause = f"{obstacle.strerror}: cannot reach the shared buffer of process {process}"
        if isinstance(obstacle, PermissionError):
            cause += "; attaching needs the same user and group. Others can share a directory="
        raise OSError(obstacle.errno, cause)
    raise FileNotFoundError(
        "the shared buffer is gone: no process of this user in this PID namespace has it open"
    )


def _open_files() -> Iterator[Path]:
    for process in Path("/proc").iterdir():
        with contextlib.suppress(OSError):
            if process.name.isdigit() and process.stat().st_uid == os.geteuid():
                yield from (process / "fd").iterdir()
