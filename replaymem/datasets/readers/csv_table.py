"""Reads a CSV file of numbers once, and keeps its columns in a temporary file."""

from __future__ import annotations

import array
import bisect
import contextlib
import csv
import itertools
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..._files.delimited import HEADER_LINES, Header, encoding_of, headers, split, stripped
from .columns import MAX_ARRAYS, LazyArray, widen_exactly
from .sheet import Sheet

_MAX_LINE = 16 << 20
_SAMPLE_BYTES = 64 << 10
_BATCH_CHARACTERS = 2 << 20
_BATCH_CELLS = 1 << 17
_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "[]"}
_TRUTHS = {"true": True, "false": False}
_WITH_COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_ITEM = re.compile(r"[^\s,;\[\]()]+")


@contextlib.contextmanager
def open_csv(path: Path, score: Callable[[list[str]], Any]) -> Iterator[CsvFile]:
    """The header is the first of the opening lines whose names have the highest `score`."""
    with path.open("rb") as raw:
        encoding = encoding_of(raw.read(_SAMPLE_BYTES))
    with (
        path.open(encoding=encoding, errors="backslashreplace", newline="") as file,
        tempfile.TemporaryFile() as spool,
    ):
        yield CsvFile(path, file, spool, score)


class CsvFile:
    def __init__(
        self, path: Path, file: IO[str], spool: IO[bytes], score: Callable[[list[str]], Any]
    ) -> None:
        self.path, self._spool, self._last_line = path, spool, ""
        lines, opening = self._read_lines(file), []
        for line in itertools.islice(lines, HEADER_LINES):
            opening.append(line)
            if sum(map(len, opening)) > _SAMPLE_BYTES:
                break
        blank: Header = 0, ",", []
        found = max(headers(opening, _name), key=lambda each: score(each[2]), default=blank)
        self._line, self._delimiter, self._header = found
        self._above = opening[: max(self._line - 1, 0)]
        self._lines = itertools.chain(opening[self._line :], lines)

    def names(self) -> list[str]:
        return [name for name in self._header if name]

    def _read_lines(self, file: IO[str]) -> Iterator[str]:
        while line := file.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise ValueError(f"a line of {self.path} passes the limit of {_MAX_LINE:,} bytes")
            self._last_line = line
            yield line

    def _fault(self, line: int, cause: str) -> ValueError:
        return ValueError(f"line {line:,} of {self.path}: {cause}")

    def sheet(self) -> Sheet:
        self._check_header()
        starts, marks = [0], _Marks()
        lines = _Column(self._spool, starts)
        columns = {name: _Column(self._spool, starts) for name in self.names()}
        for numbers, rows in self._batches():
            lines.add(np.array(numbers), None)
            for name, cells in zip(self._header, zip(*rows, strict=True), strict=True):
                if name:
                    columns[name].parse(cells, numbers, marks)
            starts.append(starts[-1] + len(rows))
        if doubt := marks.doubt():
            raise self._fault(*doubt)
        places = lines.values()
        return Sheet(
            {name: column.values() for name, column in columns.items()},
            {name: column.gaps() for name, column in columns.items() if column.has_gaps},
            {name: column.fault for name, column in columns.items() if column.fault},
            lambda row: f"line {places[row : row + 1][0]:,}",
        )

    def _check_header(self) -> None:
        if len(self._header) > MAX_ARRAYS:
            raise self._fault(self._line, f"it passes the limit of {MAX_ARRAYS:,} columns")
        names = self.names()
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise self._fault(self._line, f"two columns are named {twice!r}")
        for number, line in enumerate(self._above, 1):
            cells = split(line, self._delimiter)
            numbers = sum(_number(cell) is not None for cell in cells)
            if len(cells) == len(self._header) and 2 * numbers > len(cells):
                raise self._fault(number, "a row of numbers stands above the header")

    def _batches(self) -> Iterator[tuple[list[int], list[list[str]]]]:
        numbers, rows, size = [], [], 0
        for line, row in self._rows():
            numbers.append(line)
            rows.append(row)
            size += len(self._last_line)
            if size > _BATCH_CHARACTERS or len(rows) * len(row) > _BATCH_CELLS:
                yield numbers, rows
                numbers, rows, size = [], [], 0
        if rows:
            yield numbers, rows

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Without blank lines, and the headers that joined files repeat."""
        reader = csv.reader(self._lines, delimiter=self._delimiter, skipinitialspace=True)
        line, width = self._line + 1, len(self._header)
        place, first = next((n, name) for n, name in enumerate(self._header) if name)
        try:
            for row in reader:
                if self._line + reader.line_num > line:
                    self._refuse_open_quote(line, row)
                if any(map(stripped, row)):
                    row = row if len(row) == width else self._fitted(line, row)
                    if first not in row[place] or list(map(_name, row)) != self._header:
                        yield line, row
                line = self._line + reader.line_num + 1
        except csv.Error as error:
            raise self._fault(line, f"{error}; is a quote left open?") from None

    def _refuse_open_quote(self, line: int, row: list[str]) -> None:
        """A list may span lines, but a stray quote would swallow the rows below it."""
        for cell in (cell for cell in row if not cell.startswith(("[", "("))):
            if any(
                n.count(self._delimiter) >= len(self._header) - 1 for n in cell.splitlines()[1:]
            ):
                raise self._fault(line, "a quote is left open, and takes in the rows below")

    def _fitted(self, line: int, row: list[str]) -> list[str]:
        width = len(self._header)
        counts = f"it has {len(row)} cells, and the header {width}"
        if any(map(stripped, row[width:])):
            raise self._fault(line, counts)
        if any(self._header[len(row) :]) and not self._last_line.endswith(("\n", "\r")):
            raise self._fault(
                line,
                f"{counts}, so the file is damaged or cut short; "
                f"download it again, or remove that line",
            )
        return row[:width] + [""] * (width - len(row))


def _name(cell: str) -> str:
    """NumPy begins its header with a hash."""
    return stripped(stripped(cell).removeprefix("# "))


def _number(cell: str) -> bool | int | float | None:
    """Python reads 1_0 as ten, which no table means."""
    text = cell.strip().replace("\u2212", "-")
    if "_" not in text:
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                value: int | float = kind(text)
                return value if isinstance(value, float) or abs(value) < 1 << 63 else None
    return _TRUTHS.get(text.lower())


class _Marks:
    """The first cells that show what a file's decimal mark is."""

    def __init__(self) -> None:
        self.point: tuple[int, str] | None = None
        self.comma: tuple[int, str] | None = None
        self.is_sure = False

    def with_point(self, cell: str, line: int) -> str:
        if _WITH_COMMA.fullmatch(cell):
            self.comma = self.comma or (line, cell)
            self.is_sure |= not _MAY_BE_THOUSANDS.fullmatch(cell)
            return cell.replace(",", ".")
        if "." in cell and _number(cell) is not None:
            self.point = self.point or (line, cell)
        return cell

    def doubt(self) -> tuple[int, str] | None:
        if self.comma is None or (self.is_sure and not self.point):
            return None
        line, cell = self.comma
        other = f", and line {self.point[0]:,} has {self.point[1]!r}" if self.point else ""
        return line, (
            f"the comma in {cell!r} may mark decimals or thousands{other}; write numbers with one "
            "decimal mark, and none for thousands"
        )


class _Column:
    """Its batches are pickled, by this process and into a file that no other can name."""

    def __init__(self, spool: IO[bytes], starts: list[int]) -> None:
        self._spool, self._starts, self._offsets = spool, starts, array.array("q")
        self._shape: tuple[int, ...] | None = None
        self._dtype: np.dtype[Any] | None = None
        self._is_text, self.has_gaps, self.fault = False, False, ""

    def add(self, values: NDArray[Any] | None, gaps: NDArray[np.bool_] | None) -> None:
        """The values of the cells that are filled."""
        self._offsets.append(self._spool.tell())
        pickle.dump((values, gaps), self._spool, pickle.HIGHEST_PROTOCOL)
        self.has_gaps |= gaps is not None
        if values is not None and not self._is_text:
            self._shape = values.shape[1:]
            self._dtype = np.result_type(values.dtype, self._dtype or values.dtype)

    def parse(self, cells: Sequence[str], lines: Sequence[int], marks: _Marks) -> None:
        gaps = None
        if (values := self._at_once(cells, lines, marks)) is None:
            cells = list(map(stripped, cells))
            gaps = np.array([cell.lower() in _EMPTY for cell in cells])
            cells, lines = list(itertools.compress(cells, ~gaps)), np.array(lines)[~gaps].tolist()
            values = self._at_once(cells, lines, marks)
        if values is None and cells and not self._is_text:
            values = self._one_by_one(cells, lines, marks)
        if self._is_text and cells:
            values = np.array(cells, object)
        self.add(values, gaps if gaps is not None and gaps.any() else None)

    def _at_once(self, cells: Sequence[str], lines: Sequence[int], marks: _Marks) -> Any:
        """The quick way, for plain numbers or lists of them. Else None."""
        if self._is_text or not cells:
            return None
        shape: tuple[int, ...] = ()
        if all(cell.startswith("[") and cell.endswith("]") for cell in cells):
            lists = list(map(_ITEM.findall, cells))
            shape, cells = tuple(set(map(len, lists))), list(itertools.chain(*lists))
        is_even = len(shape) < 2 and self._shape in (None, shape)
        if not is_even or not cells or (values := _plain_numbers(cells)) is None:
            return None
        if values.dtype.kind == "f" and not shape and not marks.point:
            pairs = zip(lines, cells, strict=True)
            marks.point = next((pair for pair in pairs if "." in pair[1]), None)
        return values.reshape(-1, *shape)

    def _one_by_one(self, cells: Sequence[str], lines: Sequence[int], marks: _Marks) -> Any:
        rows, shape = [], self._shape
        for cell, line in zip(cells, lines, strict=True):
            if cell.startswith(("[", "(")) and cell.endswith(("]", ")")) and not _is_debit(cell):
                items = [_number(item) for item in _ITEM.findall(cell)]
                own: tuple[int, ...] = (len(items),)
            else:
                items, own = [_number(marks.with_point(cell, line))], ()
            shape = own if shape is None else shape
            if None in items or own != shape or not items:
                why = "" if None in items else ", unlike the lines above in its count of numbers,"
                self._is_text, self.fault = True, f"{cell[:60]!r}{why} in line {line:,}"
                return None
            rows.append(items if own else items[0])
        return np.array(rows)

    def _read(self, start: int, stop: int) -> Iterator[tuple[slice, Any, Any]]:
        """Of each batch that holds some of these rows: which those are, its values and its gaps."""
        starts = self._starts
        for number in range(
            bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        ):
            self._spool.seek(self._offsets[number])
            values, gaps = pickle.load(self._spool)
            count = starts[number + 1] - starts[number]
            rows = slice(max(start - starts[number], 0), stop - starts[number])
            yield rows, values, np.zeros(count, bool) if gaps is None else gaps

    def values(self) -> LazyArray:
        dtype = np.dtype(str if self._is_text else self._dtype or float)
        shape = () if self._is_text else self._shape or ()

        def read(start: int, stop: int) -> NDArray[Any]:
            parts = []
            for rows, values, gaps in self._read(start, stop):
                whole = np.zeros((len(gaps), *shape), object if self._is_text else dtype)
                if self._is_text:
                    whole[:] = ""
                    whole[~gaps] = [] if values is None else [str(each) for each in values]
                elif values is not None:
                    whole[~gaps] = widen_exactly(values, dtype)
                parts.append(whole[rows])
            return np.concatenate(parts)

        grain = self._starts[1] if len(self._starts) > 1 else 1
        return LazyArray([self._starts[-1], *shape], dtype, read, grain)

    def gaps(self) -> LazyArray:
        def read(start: int, stop: int) -> NDArray[Any]:
            return np.concatenate([gaps[rows] for rows, _, gaps in self._read(start, stop)])

        return LazyArray([self._starts[-1]], np.dtype(bool), read)


def _is_debit(cell: str) -> bool:
    """A spreadsheet may write minus one as (1), and Python writes a tuple of one as (1,)."""
    return cell.startswith("(") and not re.search(r",( |\)$)|,.*[,.]|\..*,| ", cell)


def _plain_numbers(cells: Sequence[str]) -> NDArray[Any] | None:
    """If the cells are all integers, or all real numbers."""
    if "_" in "".join(cells):
        return None
    for dtype in (np.int64, np.float64):
        try:
            return np.array(cells, dtype)
        except OverflowError:
            break
        except ValueError:
            continue
    return None
