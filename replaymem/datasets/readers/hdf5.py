"""Reads HDF5 files, through a child process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._util.optional import needs
from .child import ChildFile, start_child
from .columns import BEST_RATIO, MAX_ARRAYS, LazyArray, check_size


class HDF5File(ChildFile):
    def __init__(self, path: Path, child: Any) -> None:
        super().__init__(path, "an HDF5 file", child, BEST_RATIO * path.stat().st_size)

    def another(self, path: Path) -> HDF5File:
        """A second file, which needs no second child."""
        return HDF5File(path, self._child)

    def names(self, group: str) -> list[str]:
        """What lies directly in a group. Nothing does, if there is no such group."""
        return list(self._ask("names", group))

    def is_array(self, name: str) -> bool:
        return bool(self._ask("is_array", name))

    def attributes(self, group: str) -> dict[str, Any]:
        """Each of its attributes: the value if that is one bool or real number, and else None."""
        return dict(self._ask("attributes", group))

    def texts(self, name: str) -> list[str]:
        return list(self._ask("texts", name))

    def row_as_bytes(self, name: str, row: int) -> bytes:
        """Of an array of strings, or of rows of bytes, whose lengths may vary."""
        return self._bytes(self._ask("row_as_bytes", name, row))

    def columns(self, group: str) -> dict[str, LazyArray]:
        """Every array at any depth below a group, by its path from there."""
        columns = {
            name: self._array("rows", f"{group}/{name}", *form)
            for name, *form in self._ask("arrays", group, MAX_ARRAYS)
        }
        check_size(self.path, columns.values())
        return columns


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[HDF5File]:
    with needs(f"{path} is an HDF5 file, and reading it", "h5py"):
        import h5py  # noqa: F401

    with start_child("hdf5_child") as child:
        yield HDF5File(path, child)
