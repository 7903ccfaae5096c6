"""Makes a folder that appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .atomic import patiently, sync_path
from .locks import locked_by_name


@contextlib.contextmanager
def create_folder_atomically(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` once the block ends without an error.

    Those who make the same one take turns, and each removes what a killed one left.
    """
    refuse_to_replace(path)
    mark = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    temporary = next(filter(Path.exists, path.absolute().parents)) / f".replaymem-{mark}.tmp"
    with locked_by_name(temporary.with_suffix(".lock"), 0o666):
        refuse_to_replace(path)
        shutil.rmtree(temporary, ignore_errors=True)
        try:
            temporary.mkdir()
            yield temporary
            for written in [*temporary.rglob("*"), temporary]:
                sync_path(written)
            path.parent.mkdir(parents=True, exist_ok=True)
            patiently(temporary.rename, path)
            sync_path(path.parent)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def refuse_to_replace(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "It exists, and will not be replaced", os.fspath(path))
