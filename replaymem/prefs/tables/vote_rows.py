"""Finds the rows in a table of votes, however it was saved: encoding, delimiter and header."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..._files.delimited import HEADER_LINES, encoding_of, headers, split, stripped
from ..._files.identify import of_head
from .vote_columns import Cells, Columns, Places, RowError, clean, word
from .vote_ids import BAD_ENCODING, is_garbled
from .workbook import read_sheet

MAX_BYTES = 1 << 30
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\[\s*["\d]|[{"\]]|$))')
_NO_TITLE = re.compile(r'"\s*:|[{}]')  # a damaged first object must not pass for one
_JSON = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str)

Rows = Iterator[tuple[str, Cells]]
IsVote = Callable[[Cells], bool]


def read_rows(path: Path, columns: Columns, is_vote: IsVote) -> Rows:
    """Each row's origin, such as "line 7", and its cells. Nothing that `is_vote` is passed over."""
    stream = io.StringIO(_read_text(path, columns), newline="")
    opening = list(itertools.islice(stream, HEADER_LINES))
    lines = itertools.chain(opening, stream)
    found = next((found for found in headers(opening, word) if columns.fit(found[2])), None)
    if found is None and any(map(_JSON_START.match, opening)):
        return _json_rows(_json_values(list(lines), columns), columns)
    if found is None and any(map(is_garbled, opening)):
        raise ValueError(BAD_ENCODING)
    if found is None:  # the fullest line shows best what is missing
        found = max(
            headers(opening, word), key=lambda found: sum(map(bool, found[2])), default=None
        )
    if found is None:
        raise ValueError("it has no header with the columns left, right, choice and worker")
    number, delimiter, header = found
    table = _Delimited(delimiter, header, columns.places(f"line {number}", header), is_vote)
    for above, line in enumerate(opening[: number - 1], 1):
        if table.holds_vote(line):
            raise RowError(f"line {above}", "a vote stands above the header")
    return table.rows(itertools.islice(lines, number, None), number)


def _read_text(path: Path, columns: Columns) -> str:
    def has_header(lines: Iterator[str]) -> bool:
        opening = itertools.islice(lines, HEADER_LINES)
        return any(columns.fit(words) for _, _, words in headers(opening, word))

    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        data = b"" if size > MAX_BYTES else file.read((size or MAX_BYTES) + 1)
    if max(size, len(data)) > MAX_BYTES:
        raise ValueError(f"it passes the limit of {MAX_BYTES:,} bytes")
    if data.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in data:
        return read_sheet(data, has_header, MAX_BYTES)
    return _decode(data)


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("it is an archive, or a workbook other than .xlsx; save it as CSV")
    if (kind := of_head(data[:4096])) is not None and kind.is_certain:
        raise ValueError(f"it is {kind.noun}; {kind.advice or 'save the votes as CSV'}")
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RowError(f"line {line}", BAD_ENCODING) from None


def _json_values(lines: list[str], columns: Columns) -> Iterator[tuple[str, Any]]:
    """Those of an array or of JSON Lines, below any title. An object is a tuple of its pairs."""
    start = next(
        n for n, line in enumerate(lines) if _JSON_START.match(line) or _NO_TITLE.search(line)
    )
    try:
        whole = _JSON.decode("\n" * start + "".join(lines[start:]))
    except (RecursionError, json.JSONDecodeError) as error:
        if lines[start].lstrip().startswith("["):
            raise ValueError(f"the JSON array is cut short or damaged: {error}") from None
        whole = None
    if isinstance(whole, list):
        yield from ((f"object {number}", value) for number, value in enumerate(whole, 1))
        return
    if isinstance(whole, tuple) and not columns.fit([word(key) for key, _ in whole]):
        raise ValueError(
            "it is one JSON object, and no vote; votes must be an array of objects, or one a line"
        )
    for number, line in enumerate(lines[start:], start + 1):
        try:
            if text := line.strip().lstrip("\ufeff"):
                yield f"line {number}", _JSON.decode(text)
        except (RecursionError, json.JSONDecodeError):
            raise RowError(
                f"line {number}", "JSON Lines needs one whole object on each line"
            ) from None


def _json_rows(values: Iterator[tuple[str, Any]], columns: Columns) -> Rows:
    """Each object has keys of its own, and a key that some lack is no missing column."""
    first: tuple[str, Cells] | None = None
    for origin, pairs in values:
        if not isinstance(pairs, tuple):
            raise RowError(origin, "JSON needs one whole object for each vote")
        cells = _json_cells(origin, pairs, columns)
        first = first or (origin, cells)
        for name, own, other in zip(Cells._fields, cells, first[1], strict=True):
            if (own is None) != (other is None):
                lacking, having = (origin, first[0]) if own is None else (first[0], origin)
                raise RowError(lacking, f"there is no column {name!r}, and {having} has one")
        yield origin, cells


_key_word = functools.lru_cache(1000)(word)


def _json_cells(origin: str, pairs: tuple[tuple[str, Any], ...], columns: Columns) -> Cells:
    def text(place: int) -> str:
        key, cell = pairs[place]
        if isinstance(cell, tuple | list):
            raise RowError(origin, f"{_key_word(key)} must be text or a number")
        return "" if cell is None or cell != cell else str(cell)

    return Cells.at(columns.places(origin, [_key_word(key) for key, _ in pairs]), text)


class _Delimited:
    def __init__(self, delimiter: str, header: list[str], places: Places, is_vote: IsVote) -> None:
        self._delimiter, self._width, self._is_vote = delimiter, len(header), is_vote
        self._places = places
        self._names = self._cells(header)

    def _cells(self, row: list[str]) -> Cells:
        padded = row + [""] * (self._width - len(row))
        return Cells.at(self._places, padded.__getitem__)

    def holds_vote(self, line: str) -> bool:
        cells = self._cells(row := split(line, self._delimiter))
        return (cells.choice is not None or len(row) == self._width) and self._is_vote(cells)

    def rows(self, lines: Iterator[str], header_line: int) -> Rows:
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        line, width = header_line + 1, self._width
        try:
            for row in reader:
                origin = f"line {line}"
                # A comment may span lines, but a stray quote would swallow the votes below it.
                if header_line + reader.line_num > line and any(
                    self.holds_vote(part) for cell in row for part in cell.splitlines()[1:]
                ):
                    raise RowError(origin, "a quote is left open, and takes in the rows below")
                if len(row) > width and any(map(clean, row[width:])):
                    raise RowError(origin, f"it has {len(row)} cells, and the header {width}")
                cells = self._cells(row)
                if any(map(stripped, row)) and not self._is_header(cells):
                    yield origin, cells
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise RowError(f"line {line}", f"{error}; is a quote left open?") from None

    def _is_header(self, cells: Cells) -> bool:
        """Files that were joined repeat theirs."""
        might_be = self._names.left in cells.left.casefold()
        return might_be and tuple(cell and word(cell) for cell in cells) == self._names
