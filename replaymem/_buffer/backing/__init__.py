"""Where a buffer's ring lies: in private memory, in shared memory, or in a directory."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.store.engine import Engine
from ..._files.places import check_place as check_place
from ..._options import spec
from ..._util.interrupts import Descriptor
from .. import building
from ..fitting import check_rows_fit_in_ram
from . import directory, mapping, shared_memory

Folder = str | os.PathLike[str]
_IN_DIRECTORY = "replaymem:directory:"


@contextlib.contextmanager
def create(
    options: spec.Spec, seed: np.random.SeedSequence, shared: bool, folder: Folder | None
) -> Iterator[Engine]:
    """A new engine. A directory gets its buffer only once the block ends without an error."""
    check_place(shared, folder)
    layout = building.lay_out(options)
    if not shared and folder is None:
        yield building.build(options, layout, seed)
        return
    _require_linux("shared=True" if folder is None else "directory=")
    if folder is None:
        check_rows_fit_in_ram(layout)
    with shared_memory.create() if folder is None else directory.create(Path(folder)) as file:
        yield mapping.start(file, options, layout, seed, secrets.token_hex(16))


def reopen(folder: Folder, force: bool = False) -> Engine:
    _require_linux("ReplayBuffer.open")
    with directory.reopen(Path(folder), force) as file:
        return mapping.adopt(file)


def handle_of(engine: Engine) -> str:
    file = engine.file
    if file is None:
        raise ValueError("this buffer is private to its process; build it with shared=True")
    if file.path is None:
        return shared_memory.handle_of(file)
    return f"{_IN_DIRECTORY}{file.manifest.get('token', '')}:{file.path.parent}"


def sendable_descriptor(engine: Engine) -> Any:
    """For multiprocessing: what keeps shared memory alive on the way. A directory needs none."""
    from multiprocessing.reduction import DupFd

    file = engine.file
    return DupFd(file.descriptor) if file.path is None else None


def unwrap(handle: str, descriptor: Any) -> Engine:
    if descriptor is not None:
        with contextlib.suppress(EOFError, OSError):  # its sender may have ended
            return mapping.adopt(shared_memory.received(Descriptor(descriptor.detach)))
    return attach(handle)


def attach(handle: str) -> Engine:
    _require_linux("ReplayBuffer.attach")
    if not isinstance(handle, str):
        raise TypeError(f"handle must be the string from handle(), got {type(handle).__name__}")
    if handle.startswith(_IN_DIRECTORY):
        token, _, folder = handle.removeprefix(_IN_DIRECTORY).partition(":")
        engine = reopen(folder)
        if engine.file.manifest.get("token", "") != token:
            raise FileNotFoundError(f"the buffer is gone: {folder} now holds another")
        return engine
    return mapping.adopt(shared_memory.find(handle))


def _require_linux(feature: str) -> None:
    if not sys.platform.startswith("linux"):
        raise NotImplementedError(
            f"{feature} needs Linux: on {sys.platform}, a process that died could leave the "
            "buffer locked for good"
        )
