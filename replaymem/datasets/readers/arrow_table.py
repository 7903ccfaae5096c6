"""Reads parquet and Arrow files, through a child process."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .child import ChildFile, start_child
from .columns import BEST_RATIO, MAX_ARRAYS, LazyArray
from .folder import Folder, damaged
from .sheet import Sheet

_SPARE_BYTES = 64 << 20
_READ_AHEAD_BYTES = 256 << 10
_MAX_STATE_BYTES = 16 << 20


class ArrowFile(ChildFile):
    def __init__(self, path: Path, child: Any) -> None:
        most_bytes = BEST_RATIO * path.stat().st_size + _SPARE_BYTES
        super().__init__(path, "a parquet or Arrow table", child, most_bytes, MAX_ARRAYS)

    def another(self, path: Path) -> ArrowFile:
        """A second file, which needs no second child."""
        return ArrowFile(path, self._child)

    def names(self) -> list[str]:
        """The fields of a struct are columns too, such as ``obs.x``."""
        return list(self._ask("names"))

    def sheet(self) -> Sheet:
        sheet = Sheet({}, {}, {}, lambda row: f"row {row:,}")
        for name in self.names():
            self._add(sheet, name, False)
        return sheet

    def lists(self, name: str) -> tuple[LazyArray, NDArray[np.int64]]:
        """The items of a column of lists, end to end, and each list's length."""
        self._add(sheet := Sheet({}, {}, {}, str), name, True)
        if name in sheet.faults or name in sheet.gaps:
            raise ValueError(f"{name} of {self.path} has {sheet.faults.get(name, 'empty cells')}")
        return sheet.columns[name], np.array(self._ask("lengths", name), np.int64)

    def column(self, name: str) -> LazyArray:
        self._add(sheet := Sheet({}, {}, {}, str), name, False)
        return sheet.columns[name]

    def _add(self, sheet: Sheet, name: str, unlisted: bool) -> None:
        shape, code, has_gaps, fault = self._ask("describe", name, unlisted)
        if code == "U":
            sheet.columns[name] = LazyArray(
                shape, np.dtype(str), lambda *span: np.array(self._ask("texts", name, *span))
            )
        else:
            size = np.dtype(code).itemsize * int(np.prod(shape[1:]))
            grain = max(_READ_AHEAD_BYTES // max(size, 8), 1)
            sheet.columns[name] = self._array("rows", name, shape, code, grain)
        if has_gaps:
            sheet.gaps[name] = self._array("gaps", name, shape[:1], "?", 1)
        if fault:
            sheet.faults[name] = fault


@contextlib.contextmanager
def open_arrow(path: Path) -> Iterator[ArrowFile]:
    with start_child("arrow_child") as child:
        yield ArrowFile(path, child)


def hugging_face_files(root: Path) -> list[Path]:
    """Those of a folder that `datasets.Dataset.save_to_disk` wrote, in order."""
    folder = Folder(root)
    with (path := folder.file("state.json")).open("rb") as file:
        text = file.read(_MAX_STATE_BYTES)
    with damaged(path, LookupError, RecursionError, TypeError, ValueError):
        names = [str(entry["filename"]) for entry in json.loads(text)["_data_files"]]
    if not names:
        raise ValueError(f"{path} lists no file")
    return [folder.file(name) for name in names]
