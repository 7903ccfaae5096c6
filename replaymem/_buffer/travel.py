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

from .._core.store.engine import Engine

NOTE = "_replaymem_origin"
Note = dict[str, Any]

_PICKLERS = {"cloudpickle", "dill", "pickle", "reduction"}
_PICKLING_METHODS = {"__getstate__", "__reduce__", "__reduce_ex__"}
_SENDERS = {"multiprocessing.reduction", "multiprocess.reduction"}


class Route(enum.Enum):
    PLAIN = enum.auto()
    CLOUDPICKLE = enum.auto()  # to bytes, which may be sent or kept
    SENT = enum.auto()  # by multiprocessing, inside another pickle: a vector environment's way
    SENT_DIRECTLY = enum.auto()  # by multiprocessing's own pickler, which can pass descriptors

    @property
    def is_sent(self) -> bool:
        return self in (Route.SENT, Route.SENT_DIRECTLY)


def route_from(frame: FrameType | None) -> Route:
    """`frame` called `__reduce_ex__`.

    Only an unbroken chain of picklers counts. Further up the stack may lie a send that has nothing
    to do with this pickle, as when a signal handler writes a checkpoint.
    """
    chain = []
    while frame is not None:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if _PICKLERS.isdisjoint(module.split(".")) and function not in _PICKLING_METHODS:
            break
        chain.append((module, function))
        frame = frame.f_back
    if chain and chain[0][0] == "multiprocessing.reduction":
        return Route.SENT_DIRECTLY
    if any(module in _SENDERS for module, _ in chain):
        return Route.SENT
    by_cloudpickle = any("cloudpickle" in module.split(".") for module, _ in chain)
    to_bytes = any(function == "dumps" for _, function in chain)  # a file is for keeping
    return Route.CLOUDPICKLE if by_cloudpickle and to_bytes else Route.PLAIN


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


def is_for_a_worker(note: Note) -> bool:
    """Whether this is a worker process, and the original is still in use in another."""
    return _parent() is not None and note["pid"] != os.getpid() and original_is_open(note)


def arrive(engine: Engine, note: Note) -> None:
    """Set up the engine that was restored from a pickle with this note."""
    route = Route[note["route"]]
    # A worker's result is the only one there is.
    is_away = os.getpid() not in (note["pid"], note["parent"])
    if route.is_sent:
        engine.branch(note["child"])
        engine.original = True if is_away else None
    elif original_is_open(note):
        may_be_sent = route is Route.CLOUDPICKLE
        if may_be_sent and is_away:
            engine.branch(0, 0, secrets.randbits(64))  # one pickle may go to many workers
        if note["file"] is not None or (is_away and (may_be_sent or _parent() is not None)):
            engine.original = note


def is_stray(engine: Engine) -> bool:
    """Whether it is a private copy of a buffer that is still in use."""
    if isinstance(engine.original, dict) and not original_is_open(engine.original):
        engine.original = None
    return engine.original is not None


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
