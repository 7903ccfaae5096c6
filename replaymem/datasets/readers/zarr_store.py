"""Reads the arrays of a zarr folder or zip archive, through a child process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .child import ChildFile, start_child
from .columns import MAX_ARRAYS, LazyArray
from .folder import Folder


class ZarrStore(ChildFile):
    def __init__(self, path: Path, child: Any, fills: bool) -> None:
        super().__init__(path, "a zarr store", child, fills)
        self._forms = {name: form for name, *form in self._ask("arrays", MAX_ARRAYS)}
        self.columns = {name: self._array("rows", name, *f) for name, f in self._forms.items()}
        """Those of `data` and `meta/episode_ends`, by their paths."""

    def check_chunks(self, name: str) -> None:
        """Refuse at once what reading all of an array would refuse as missing or cut."""
        self._ask("check", name, 0, len(self.columns[name]))

    def bands(self, name: str) -> Iterator[tuple[int, int]]:
        (rows, *_), _, grain = self._forms[name]
        return ((start, min(start + grain, rows)) for start in range(0, rows, grain))

    def fits_uint8(self, name: str, start: int, stop: int) -> bool:
        return bool(self._ask("fits_uint8", name, start, stop))

    def as_uint8(self, name: str) -> LazyArray:
        shape, _, grain = self._forms[name]
        return self._array("rows_as_uint8", name, shape, "u1", grain)


@contextlib.contextmanager
def open_zarr(path: Path, fills: bool) -> Iterator[ZarrStore]:
    """With `fills`, a chunk that is missing holds its array's fill value."""
    if path.is_dir():
        _check_links(Folder(path))
    with start_child("zarr_child") as child:
        yield ZarrStore(path.absolute(), child, fills)


def _check_links(folder: Folder) -> None:
    """The library would follow one out of the folder, and wait for ever at a pipe."""
    waiting = [name for name in ["data", "meta"] if folder.names(name)]
    while waiting:
        with os.scandir(folder.root / (parent := waiting.pop())) as entries:
            for entry in entries:
                name = f"{parent}/{entry.name}"
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(name)
                elif not entry.is_file(follow_symlinks=False) and folder.has(name):
                    with contextlib.suppress(FileNotFoundError):  # it is a missing chunk
                        Path(entry.path).stat()
                        folder.file(name)
