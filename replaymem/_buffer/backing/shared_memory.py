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

from ..._core.store.placing import create_memory_file
from ..._files.mapped_file import MappedFile
from ..._os import processes
from ..._util.interrupts import Descriptor

_HANDLE = re.compile(r"replaymem:memory:([0-9]+):([0-9]+):([0-9a-f]{32})")
_LINK = re.compile(r"/memfd:replaymem-([0-9a-f]{32})")


@contextlib.contextmanager
def create() -> Iterator[MappedFile]:
    name = f"replaymem-{secrets.token_hex(16)}".encode()
    yield MappedFile(Descriptor(create_memory_file, name), None)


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


def handle_of(file: MappedFile) -> str:
    token = _token_at(processes.link_to(file.descriptor))
    return f"replaymem:memory:{os.getpid()}:{file.descriptor}:{token}"


def find(handle: str) -> MappedFile:
    """Through the process that gave the handle, or if that has gone, any other that has it."""
    parts = _HANDLE.fullmatch(handle)
    if parts is None:
        raise ValueError(f"{handle[:80]!r} is not a handle of a buffer")
    process, descriptor, token = parts.groups()
    given, obstacle = processes.link_to(descriptor, process), None
    for link in itertools.chain([given], processes.links_of_this_user()):
        try:
            if _token_in(link.readlink()) != token:
                continue
            if not processes.is_in_our_namespace(link):
                continue
            file = received(Descriptor(os.open, link, os.O_RDWR))
        except OSError as error:
            if link is given and error.errno not in (errno.ENOENT, errno.ESRCH):
                obstacle = error
            continue
        if _token_at(processes.link_to(file.descriptor)) == token:  # it may have just been closed
            return file
    if obstacle is not None:
        cause = f"{obstacle.strerror}: cannot reach the shared buffer of process {process}"
        if isinstance(obstacle, PermissionError):
            cause += "; attaching needs the same user and group. Others can share a directory="
        raise OSError(obstacle.errno, cause)
    raise FileNotFoundError(
        "the shared buffer is gone: no process of this user in this PID namespace has it open"
    )
