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

from ..._files.identify import of_head
from .vote_columns import Cells, Columns, LineError, Places, clean, word
from .workbook import read_sheet

__all__: list[str] = []

MAX_BYTES = 1 << 30
_HEADER_LINES = 100
_DELIMITERS = ",;\t|"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# Below any lines of title.
_JSON_ARRAY = re.compile(r'(?:[^][{}\n]*\n){0,100}?[ \t]*\[\s*(?=\{\s*"|\[|"|\]\s*\Z)')
_JSON_DOCUMENT = re.compile(r'\s*\{([ \t]*[\r\n]\s*"|\s*"[^"]*"\s*:\s*\[\s*\{)')
_JSON_SEPARATOR = re.compile(r"\s*(,\s*|\]\s*\Z)")
_JSON = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str)
# What Western text in UTF-8 has beyond ASCII. Windows-1252 seldom spells these by accident.
_WESTERN_UTF_8 = re.compile(rb"[\xc2\xc3\xc5][\x80-\xbf]|\xe2[\x80\x82][\x80-\xbf]")

Rows = Iterator[tuple[int, Cells]]
IsVote = Callable[[Cells], bool]


def read_rows(path: Path, columns: Columns, is_vote: IsVote) -> Rows:
    """Each row's line and cells. Nothing that `is_vote` is passed over."""
    text = _read_text(path, columns)
    stream = io.StringIO(text, newline="")
    opening = list(itertools.islice(stream, _HEADER_LINES))
    index, delimiter, header = _find_header(opening, columns)
    if not columns.fit(header):
        if bracket := _JSON_ARRAY.match(text):
            return _alike(_json_array_rows(text, bracket.end(), columns))
        if _JSON_DOCUMENT.match(text):
            raise ValueError(
                "it is one JSON object; votes must be an array of objects, or one a line"
            )
    first_object = next((n for n, line in enumerate(opening) if _JSON_START.match(line)), None)
    if first_object is not None and not columns.fit(header):
        return _alike(_json_rows(itertools.chain(opening, stream), first_object, columns))
    table = _Delimited(delimiter, header, columns.places(index + 1, header), is_vote)
    for above, line in enumerate(opening[:index], 1):
        if table.holds_vote(line):
            raise LineError(above, "a vote stands above the header")
    return table.rows(itertools.chain(opening[index + 1 :], stream), index + 1)


def _read_text(path: Path, columns: Columns) -> str:
    def has_header(lines: Iterator[str]) -> bool:
        opening = itertools.islice(lines, _HEADER_LINES)
        return any(columns.fit(list(map(word, _split(line, ",")))) for line in opening)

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
    encoding = json.detect_encoding(data)  # tells the Unicode encodings apart, marked or not
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        start = error.start
    # UTF-8 with some damage would be garbled as Windows-1252.
    valid = len(data.decode(errors="ignore").encode())
    damaged = valid - len(data.decode("ascii", "ignore")) > 8 * (len(data) - valid)
    if encoding == "utf-8" and not (damaged or _WESTERN_UTF_8.search(data)):
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError as error:
            start = error.start
    line = data.count(b"\n", 0, start) + 1
    raise LineError(line, "its encoding is unknown or mixed; save the file as UTF-8")


def _json_rows(lines: Iterator[str], title_lines: int, columns: Columns) -> Rows:
    for number, line in enumerate(lines, 1):
        is_title = number <= title_lines and not re.search(r'"\s*:|[{}]', line)
        if is_title or not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            pairs = _JSON.decode(line)
        except (RecursionError, ValueError):
            pairs = None
        if not isinstance(pairs, tuple):
            raise LineError(number, "JSON Lines needs one whole object on each line")
        yield number, _json_cells(number, pairs, columns)


def _json_array_rows(text: str, start: int, columns: Columns) -> Rows:
    """An object at a time, so that each has its line."""
    line, is_last = text.count("\n", 0, start) + 1, text.startswith("]", start)
    while not is_last:
        try:
            pairs, end = _JSON.raw_decode(text, start)
        except (RecursionError, ValueError):
            pairs = None
        if not isinstance(pairs, tuple):
            raise LineError(line, "a JSON array of votes needs one whole object for each")
        yield line, _json_cells(line, pairs, columns)
        if (separator := _JSON_SEPARATOR.match(text, end)) is None:
            raise LineError(line, "the JSON array is cut short, or has more after its end")
        line += text.count("\n", start, separator.end())
        start, is_last = separator.end(), separator[1].startswith("]")


_key_word = functools.lru_cache(1000)(word)


def _json_cells(line: int, pairs: tuple[tuple[str, Any], ...], columns: Columns) -> Cells:
    def text(place: int) -> str:
        key, cell = pairs[place]
        if isinstance(cell, tuple | list):
            raise LineError(line, f"{_key_word(key)} must be text or a number")
        return "" if cell is None or cell != cell else str(cell)

    return Cells.at(columns.places(line, [_key_word(key) for key, _ in pairs]), text)


def _alike(rows: Rows) -> Rows:
    """Each object has keys of its own, and a key that some lack is no missing column."""
    first: tuple[int, Cells] | None = None
    for line, cells in rows:
        first = first or (line, cells)
        for name, own, other in zip(Cells._fields, cells, first[1], strict=True):
            if (own is None) != (other is None):
                lacking, having = (line, first[0]) if own is None else (first[0], line)
                raise LineError(lacking, f"there is no column {name!r}, and line {having} has one")
        yield line, cells


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _find_header(lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the most columns: its index, its delimiter and its cells."""

    def merit(header: list[str]) -> tuple[int, bool]:
        named = columns.count_in(header)
        return named if named > 1 else 0, sum(map(bool, header)) >= 4  # a vote may say "left"

    candidates = [
        (index, delimiter, header)
        for (index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS)
        if any(header := [word(cell) for cell in _split(line, delimiter)])
        or _JSON_START.match(line)
    ]
    if not candidates:
        raise ValueError("it has no header with the columns left, right, choice and worker")
    return max(candidates, key=lambda found: merit(found[2]))


class _Delimited:
    def __init__(self, delimiter: str, header: list[str], places: Places, is_vote: IsVote) -> None:
        self._delimiter, self._width, self._is_vote = delimiter, len(header), is_vote
        self._places = places
        self._names = self._cells(header)

    def _cells(self, row: list[str]) -> Cells:
        padded = row + [""] * (self._width - len(row))
        return Cells.at(self._places, padded.__getitem__)

    def holds_vote(self, line: str) -> bool:
        cells = self._cells(row := _split(line, self._delimiter))
        return (cells.choice is not None or len(row) == self._width) and self._is_vote(cells)

    def rows(self, lines: Iterator[str], header_line: int) -> Rows:
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        line, width = header_line + 1, self._width
        try:
            for row in reader:
                # A comment may span lines, but a stray quote would swallow the votes below it.
                if header_line + reader.line_num > line and any(
                    self.holds_vote(part) for cell in row for part in cell.splitlines()[1:]
                ):
                    raise LineError(line, "a quote is left open, and takes in the rows below")
                if len(row) > width and any(map(clean, row[width:])):
                    raise LineError(line, f"it has {len(row)} cells, and the header {width}")
                cells = self._cells(row)
                if any(map(_is_filled, row)) and not self._is_header(cells):
                    yield line, cells
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise LineError(line, f"{error}; is a quote left open?") from None

    def _is_header(self, cells: Cells) -> bool:
        """Files that were joined repeat theirs."""
        might_be = self._names.left in cells.left.casefold()
        return might_be and tuple(cell and word(cell) for cell in cells) == self._names


def _is_filled(cell: str) -> bool:
    return bool(cell.strip(" \t\r\n\x1a\xa0\ufeff"))
