"""What a buffer becomes in another process.

A fork or `multiprocessing` passes a shared buffer itself, and everything else copies. A copy that
is kept must resume exactly. One that goes to a worker must draw from a stream of its own, and be
known for a copy, so a note in each pickle says where it came from.

A copy by a fork or `multiprocessing` has a stream that follows from the seed, and so has any pickle
that is made while `multiprocessing` packs a new process's arguments. A plain pickle that is opened
in its writer's `multiprocessing` or joblib worker is seeded at random.

`Record` refuses a copy of a buffer that lies in a directory, or in shared memory that is still open
here, and any copy in a worker of the process that has the original. It accepts a buffer that a
worker returns, and the pickle of an earlier run.
"""

from __future__ import annotations

import multiprocessing
import os
import secrets
import zlib
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from .._core.store.engine import Engine
from .._util.pickling import PickledByContents
from .backing import handle_of, shared_memory

_NOTE = "_replaymem_sender"
_OLD_NOTE = "_replaymem_origin"


class Traveller(PickledByContents):
    """A face of an engine."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def _engine(self) -> Engine: ...

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__reduce_ex__ is Traveller.__reduce_ex__:  # a subclass may keep its own way
            ForkingPickler.register(cls, lambda face: face._sent(directly=True))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A vector environment wraps what it gives a new process in a pickle of its own.
        if get_spawning_popen() is not None:
            return self._sent(directly=False)
        return self._copied(child=None)

    def _sent(self, directly: bool) -> tuple[Any, ...]:
        """By `multiprocessing`: `directly` if by its own pickler, which can pass descriptors."""
        return self._copied(self._engine.count_child())

    def _copied(self, child: int | None) -> tuple[Any, ...]:
        note = {"sender": _this_process(), "parent": _parent(), "child": child}
        return self._reduced({_NOTE: note | {"shared": _original(self._engine)}})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: state[key] for key in state if key not in (_NOTE, _OLD_NOTE)})
        if _NOTE in state:
            _arrive(self._engine, **state[_NOTE])


def _original(engine: Engine) -> Any:
    """What a copy keeps of a shared buffer: its handle, or True for a directory, which stays."""
    if engine.file is None:
        return None
    return handle_of(engine) if engine.file.path is None else True


def _arrive(engine: Engine, sender: Any, parent: Any, child: int | None, shared: Any) -> None:
    if child is not None:
        engine.branch(child)
        is_home = _this_process() in (sender, parent)  # a worker's result is the only one there is
        engine.original = None if is_home else True
    elif sender == _parent():
        engine.branch(0, 0, secrets.randbits(64))  # one pickle may go to many workers
        engine.original = shared or True
    else:
        engine.original = shared


def is_stray(engine: Engine) -> bool:
    """Whether it is a private copy of a buffer that is still in use."""
    if isinstance(engine.original, str):
        try:
            shared_memory.find(engine.original)
        except FileNotFoundError:
            engine.original = None
        except OSError:  # it is there, but out of reach
            pass
    return engine.original is not None


def _this_process() -> tuple[int, int]:
    return os.getpid(), _program()


def _parent() -> tuple[int | None, int] | None:
    parent = multiprocessing.parent_process()
    return None if parent is None else (parent.pid, _program())


def _program() -> int:
    """Tells this run from an earlier one with the same process ids, as a container has.

    Workers inherit the key. It is a secret, so only a few bits of its checksum are given away.
    """
    return zlib.crc32(multiprocessing.current_process().authkey) & 0xFFFF
