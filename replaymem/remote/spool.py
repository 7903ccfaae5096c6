"""An outbox in a folder, which one process after another goes on with.

Each gives its rows a new writer's name. So a copy of the folder shares with its original the
names of just those rows that both have, and a server stores every row of either once.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np

from .._files.places import RING
from .._os.atomic import replace_atomically
from .._os.locks import locked
from ..buffer import ReplayBuffer
from .outbox import Outbox

_MARKER, _NAMES = "spool", "writers"


def claim(folder: Path, undo: contextlib.ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if has_outbox(folder) and not (folder / _MARKER).exists():
        raise ValueError(f"{folder} holds a buffer, and is no spool")
    (folder / _MARKER).touch()
    try:
        undo.enter_context(locked(folder / _MARKER, wait=False))
    except BlockingIOError:
        raise ValueError(f"another client is using the spool {folder}") from None


def has_outbox(folder: Path) -> bool:
    return (folder / RING).exists()


def reopen(folder: Path) -> Outbox:
    try:
        outbox = Outbox(ReplayBuffer.open(folder))
        if outbox.head:
            outbox.names = _read_names(folder)
    except ValueError as error:
        cause = str(error).partition(";")[0]
        raise ValueError(f"{cause}; give the spool a new folder") from None
    outbox.begin_turn()
    return outbox


def write_names(folder: Path, outbox: Outbox) -> None:
    """Before any row is added."""
    with replace_atomically(folder / _NAMES) as file:
        file.write(np.array(outbox.names, "<i8").tobytes())


def _read_names(folder: Path) -> list[tuple[int, int]]:
    with contextlib.suppress(FileNotFoundError, ValueError):
        firsts, names = np.frombuffer((folder / _NAMES).read_bytes(), "<i8").reshape(-1, 2).T
        if len(names) and (np.diff(firsts, prepend=-1) > 0).all() and not (names >> 62).any():
            return list(zip(firsts.tolist(), names.tolist(), strict=True))
    raise ValueError(f"{folder / _NAMES} is missing or damaged")
