"""The folder that a buffer may live in, as those see it who have no buffer yet."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._os.atomic import sync_path
from .._os.locks import locked
from .._util.coerce import to_flag

RING, _STAGED = "ring", "ring.staged"


def check_place(shared: Any, folder: Any) -> None:
    to_flag("shared", shared)
    if not isinstance(folder, str | os.PathLike | None) or folder == "":
        raise TypeError(f"directory must be the path of a folder, got {folder!r}")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A directory to fill and close, whose buffer becomes `folder`'s if the block has no error."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        refuse_a_second(folder)
        aside = folder / _STAGED
        shutil.rmtree(aside, ignore_errors=True)  # what a killed process left
        try:
            yield aside
            (aside / RING).rename(folder / RING)
            sync_path(folder)
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def refuse_a_second(folder: Path) -> None:
    if (folder / RING).exists():
        advice = "It already holds a buffer; ReplayBuffer.open resumes that"
        raise FileExistsError(errno.EEXIST, advice, str(folder))
