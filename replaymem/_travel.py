"""Tells a pickle that is sent to another process from one that is kept for later.

A kept buffer must resume exactly. A sent one must stay shared if it was, or else draw from a
stream of its own and be known for a copy. Pickle does not say which is meant, so the pickler is
looked for on the stack, and a note in the pickle lets its reader see whether the writer still runs.
"""

from __future__ import annotations

import contextlib
import enum
import os
import secrets
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import xxhash

from ._core.engine import Engine

NOTE = "_replaymem_origin"
Note = dict[str, Any]

_SENDERS = {"multiprocessing.reduction", "multiprocess.reduction"}


class Route(enum.Enum):
    PLAIN = enum.auto()
    CLOUDPICKLE = enum.auto()  # it both sends and keeps
    SENT = enum.auto()  # by multiprocessing, inside another pickle: a vector environment's way
    SENT_DIRECTLY = enum.auto()  # by multiprocessing's own pickler, which can pass descriptors

    @property
    def is_sent(self) -> bool:
        return self in (Route.SENT, Route.SENT_DIRECTLY)


def route_from(pickler: FrameType | None) -> Route:
    """`pickler` is the frame that called `__reduce_ex__`."""
    modules = []
    while pickler is not None:
        modules.append(str(pickler.f_globals.get("__name__")))
        pickler = pickler.f_back
    if modules[:1] == ["multiprocessing.reduction"]:
        return Route.SENT_DIRECTLY
    if not _SENDERS.isdisjoint(modules):
        return Route.SENT
    by_cloudpickle = any("cloudpickle" in module.split(".") for module in modules)
    return Route.CLOUDPICKLE if by_cloudpickle else Route.PLAIN


def depart(engine: Engine, route: Route) -> Note:
    """The note that goes with a copy of the engine's contents."""
    return {
        "route": route.name,
        "pid": os.getpid(),
        "identity": _identity(os.getpid()),
        "parent": _parent(),
        "child": engine.count_child() if route.is_sent else None,
        "file": None if engine.file is None else _file_at(os.getpid(), engine.file.descriptor),
    }


def original_is_open(note: Note) -> bool:
    """Whether the writer still runs, and still has its shared buffer open if it had one."""
    pid, file = note["pid"], note["file"]
    if note["identity"] is None or _identity(pid) != note["identity"]:
        return False
    return file is None or _file_at(pid, file[0]) == file


def arrive(engine: Engine, note: Note) -> None:
    """Set up the engine that was restored from a pickle with this note."""
    route, elsewhere = Route[note["route"]], note["pid"] != os.getpid()
    handed_back = note["parent"] == os.getpid()  # as a worker's result
    if route.is_sent:
        engine.branch(note["child"])
        engine.stray = elsewhere and not handed_back
    elif original_is_open(note):
        if route is Route.CLOUDPICKLE and elsewhere:
            engine.branch(0, 0, secrets.randbits(64))  # one pickle may go to many workers
        in_worker = route is Route.CLOUDPICKLE or _parent() is not None
        engine.stray = note["file"] is not None or (in_worker and elsewhere and not handed_back)


def _parent() -> int | None:
    multiprocessing = sys.modules.get("multiprocessing")
    parent = None if multiprocessing is None else multiprocessing.parent_process()
    return None if parent is None else int(parent.pid)


def _identity(pid: int) -> str | None:
    """What tells a running process from any other that has had its number. Only Linux says."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        started, boot = fields[18], Path("/proc/sys/kernel/random/boot_id").read_bytes()
        return None if state == b"Z" else xxhash.xxh3_64_hexdigest(boot + started)
    return None


def _file_at(pid: int, descriptor: int) -> list[int]:
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/fd/{descriptor}").stat()
        return [descriptor, status.st_dev, status.st_ino]
    return [descriptor]
