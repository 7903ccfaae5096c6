"""Reads HDF5 files. A child process parses them, and unpacks the arrays that need it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .child import ChildFile, start_child
from .columns import BEST_RATIO, MAX_ARRAYS, LazyArray, check_size

_FLAGS_AHEAD = 1 << 17  # each pass reads them, in blocks too short to be worth a call


class HDF5File(ChildFile):
    def __init__(self, path: Path, child: Any) -> None:
        self._place, self._seen = path.absolute(), path.stat()
        super().__init__(path, "an HDF5 file", child, BEST_RATIO * self._seen.st_size)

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
        columns = {}
        for name, offset, shape, code, grain in self._ask("arrays", group, MAX_ARRAYS):
            if offset is None:
                columns[name] = self._array("rows", f"{group}/{name}", shape, code, grain)
            else:
                read = functools.partial(self._plain_rows, name, offset, shape[1:], code)
                grain = _FLAGS_AHEAD if len(shape) == 1 and np.dtype(code).itemsize == 1 else 0
                columns[name] = LazyArray(shape, np.dtype(code), read, grain)
        check_size(self.path, columns.values())
        return columns

    def _plain_rows(
        self, name: str, offset: int, shape: list[int], code: str, start: int, stop: int
    ) -> NDArray[Any]:
        """Bytes that need no parsing need no library, and so no trip through the pipe."""
        rows = np.empty((stop - start, *shape), code)
        with self._place.open("rb") as file:
            file.seek(min(offset + start * (rows.nbytes // len(rows)), self._seen.st_size))
            size, now = file.readinto(rows.reshape(-1).view("u1").data), os.fstat(file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._seen.st_size, self._seen.st_mtime_ns):
            raise self._unreadable("it changed while it was read; load it once it is written")
        if size < rows.nbytes:
            raise self._unreadable(f"{name} is cut short; download it again")
        return rows


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[HDF5File]:
    with start_child("hdf5_child") as child:
        yield HDF5File(path, child)
