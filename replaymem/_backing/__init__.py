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

from .. import _blueprint
from .._core.coerce import to_flag
from .._core.storage import Storage
from .._limits import check_rows_fit_in_ram
from ..formats.mapped_file import MappedFile
from . import directory, shared_memory

Folder = str | os.PathLike[str]
_IN_DIRECTORY = "replaymem:directory:"


@contextlib.contextmanager
def create(
    blueprint: _blueprint.Blueprint,
    seed: np.random.SeedSequence,
    shared: bool,
    folder: Folder | None,
) -> Iterator[Storage]:
    """New storage. A directory gets its buffer only once the block ends without an error."""
    check_place(shared, folder)
    if not shared and folder is None:
        yield _blueprint.build(blueprint, seed)
        return
    _require_linux("shared=True" if folder is None else "directory=")
    if folder is None:
        check_rows_fit_in_ram(_blueprint.build(blueprint, seed).engine)
    with shared_memory.create() if folder is None else directory.create(Path(folder)) as file:
        state = {"entropy": seed.entropy, "spawn_key": list(seed.spawn_key)}
        file.write_preface(blueprint | {"random_state": state, "token": secrets.token_hex(16)})
        yield _blueprint.build(blueprint, seed, file)


def check_place(shared: Any, folder: Any) -> None:
    to_flag("shared", shared)
    if not isinstance(folder, str | os.PathLike | None) or folder == "":
        raise TypeError(f"directory must be the path of a folder, got {folder!r}")


def reopen(folder: Folder, force: bool = False) -> Storage:
    _require_linux("ReplayBuffer.open")
    with directory.reopen(Path(folder), force) as file:
        return _adopt(file)


def handle_of(storage: Storage) -> str:
    file = storage.engine.file
    if file is None:
        raise ValueError("this buffer is private to its process; build it with shared=True")
    if file.path is None:
        return shared_memory.handle_of(file)
    return f"{_IN_DIRECTORY}{file.manifest.get('token', '')}:{file.path.parent}"


def sendable_descriptor(storage: Storage) -> Any:
    """For multiprocessing: what keeps shared memory alive on the way. A directory needs none."""
    from multiprocessing.reduction import DupFd

    file = storage.engine.file
    return DupFd(file.descriptor) if file.path is None else None


def unwrap(handle: str, descriptor: Any) -> Storage:
    if descriptor is not None:
        with contextlib.suppress(EOFError, OSError):  # its sender may have ended
            return _adopt(shared_memory.received(descriptor.detach()))
    return attach(handle)


def attach(handle: str) -> Storage:
    _require_linux("ReplayBuffer.attach")
    if not isinstance(handle, str):
        raise TypeError(f"handle must be the string from handle(), got {type(handle).__name__}")
    if handle.startswith(_IN_DIRECTORY):
        token, _, folder = handle.removeprefix(_IN_DIRECTORY).partition(":")
        storage = reopen(folder)
        if storage.engine.file.manifest.get("token", "") != token:
            raise FileNotFoundError(f"the buffer is gone: {folder} now holds another")
        return storage
    return _adopt(shared_memory.find(handle))


def _adopt(file: MappedFile) -> Storage:
    try:
        file.read_preface()
        return _blueprint.build(*_blueprint.from_manifest(file.manifest), file)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"cannot open {file.path or 'the shared buffer'}: {error}") from error


def _require_linux(feature: str) -> None:
    if not sys.platform.startswith("linux"):
        raise NotImplementedError(
            f"{feature} needs Linux: on {sys.platform}, a process that died could leave the "
            "buffer locked for good"
        )
