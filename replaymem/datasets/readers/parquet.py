"""The parquet files of a LeRobot dataset, whose cells may also hold images and lists of text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .arrow_table import ArrowFile
from .columns import Texts
from .sheet import Sheet

_MAX_ROWS = 20_000_000
_BLOCK_ROWS = 4096


class ParquetFile(ArrowFile):
    """`kinds` says whether each column has "numbers", "text", "files" or "other" things."""

    def __init__(self, path: Path, child: Any) -> None:
        super().__init__(path, child)
        self.rows: int
        self.kinds: dict[str, str]
        self.rows, self.kinds = self._ask("outline")
        if self.rows > _MAX_ROWS:
            raise ValueError(f"{path} passes the limit of {_MAX_ROWS:,} rows")

    def column(self, name: str) -> Any:
        """Numbers or text. A column of anything else has objects, and cannot be read."""
        advice = "leave it out with keys= (or --keys)"
        if name not in self.kinds:
            raise ValueError(f"{self.path} has no column {name!r}; {advice}")
        if self.kinds[name] == "text":
            return Texts(self.rows, lambda *span: [t or "" for t in self.objects(name, *span)])
        if self.kinds[name] == "numbers" and self.rows:
            self._add(sheet := Sheet({}, {}, {}, str), name, False)
            if name in sheet.faults or (name in sheet.gaps and not sheet.gaps[name][:].all()):
                fault = sheet.faults.get(name, "missing values")
                raise ValueError(f"{name!r} of {self.path} has {fault}; {advice}")
            if len(sheet.columns[name]) != self.rows:
                raise self._unreadable(f"{name!r} has the wrong number of rows; download it again")
            if name not in sheet.gaps:
                return sheet.columns[name]
        return np.broadcast_to(np.empty((), object), self.rows)

    def objects(self, name: str, start: int, stop: int) -> Iterator[Any]:
        for first in range(start, stop, _BLOCK_ROWS):
            yield from self._ask("objects", name, first, min(first + _BLOCK_ROWS, stop))

    def file_in(self, name: str, row: int) -> bytes | str | None:
        """Its bytes, or else its path."""
        answer = self._ask("file_in", name, row)
        return self._bytes(answer) if isinstance(answer, int) else answer
