"""Reads tables of votes as people save them: CSV, TSV or JSON Lines, in any usual encoding."""

from __future__ import annotations

import collections
import csv
import functools
import io
import itertools
import json
import math
import os
import re
import reprlib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .spreadsheet import unguarded

__all__: list[str] = []

COLUMNS = ("left", "right", "choice", "worker")
LABELS = {"left": 1.0, "right": 0.0, "tie": 0.5, "skip": math.nan}
MAX_BYTES = 1 << 30
MAX_CELL = 1000
_HEADER_LINES = 100
_DELIMITERS = ",;\t|"
_WINNER = "id"
_JSON = re.compile(r'([^,;\t|{\n]*\n){0,9}[ \t]*(\[\s*)?\{\s*"')  # perhaps under a title
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))

Rows = Iterator[tuple[int, Sequence[str]]]


class VoteTable(NamedTuple):
    """One entry a vote. A label is 1 for left, 0.5 for a tie, 0 for right and NaN for a skip."""

    left: list[str]
    right: list[str]
    label: list[float]
    worker: list[str]
    line: list[int]
    merged: list[list[str]]
    """Spellings that were taken for one id, since only their letter case differs."""


class _LineError(ValueError):
    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


def read_votes(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    choices: Mapping[Any, str] | None = None,
    case_sensitive: bool = False,
) -> VoteTable:
    """Read a whole table, or raise a `ValueError` that gives the first bad line.

    `columns` maps any of left, right, choice and worker to the file's name for it. `choices` maps
    the file's values to left, right, tie, skip, or "id" for the winner's id.
    """
    names, meanings = _column_names(columns or {}), _meanings(choices or {})
    try:
        text = _decode(Path(path))
        rows = _json_rows(text, names) if _JSON.match(text) else _delimited_rows(text, names)
        return _table(rows, meanings, case_sensitive)
    except ValueError as error:
        raise ValueError(f"{path}{',' if type(error) is _LineError else ':'} {error}") from None


def _clean(cell: str) -> str:
    return unguarded(unicodedata.normalize("NFC", cell.translate(_INVISIBLE)).strip())


def _word(cell: str) -> str:
    return " ".join(_clean(cell).casefold().split())


def _column_names(columns: Mapping[str, str]) -> list[str]:
    if unknown := [name for name in columns if name not in COLUMNS]:
        raise ValueError(f"the columns are {', '.join(COLUMNS)}, and not {unknown[0]!r}")
    names = [_word(str(columns.get(name, name))) for name in COLUMNS]
    if len(set(names)) < len(names):
        raise ValueError(f"two of the columns would have one name: {', '.join(names)}")
    return names


def _meanings(choices: Mapping[Any, str]) -> dict[str, str]:
    meanings = {_word(str(value)): _word(str(meaning)) for value, meaning in choices.items()}
    if unknown := [word for word in meanings.values() if word not in [*LABELS, _WINNER]]:
        raise ValueError(f"a choice can mean {', '.join(LABELS)} or id, and not {unknown[0]!r}")
    return meanings


def _decode(path: Path) -> str:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        data = b"" if size > MAX_BYTES else file.read((size or MAX_BYTES) + 1)
    if max(size, len(data)) > MAX_BYTES:
        raise ValueError(f"it passes the limit of {MAX_BYTES:,} bytes")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("it is a workbook or an archive; save it as CSV")
    encoding = json.detect_encoding(data)  # tells the Unicode encodings apart, marked or not
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # Any valid multi-byte character means UTF-8 with damage, which Windows-1252 would garble.
    if encoding == "utf-8" and data.decode(errors="ignore").isascii():
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
    raise _LineError(line, "its encoding is unknown or mixed; save the file as UTF-8")


def _json_rows(text: str, names: list[str]) -> Rows:
    decode = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str).decode
    word, title_lines = functools.lru_cache(1000)(_word), text.count("\n", 0, text.index("{"))
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not (line := line.strip().lstrip("\ufeff")) or number <= title_lines:
            continue
        try:
            pairs = decode(line)
        except (RecursionError, ValueError):
            pairs = None
        if not isinstance(pairs, tuple):
            raise _LineError(number, "JSON Lines needs one whole object on each line")
        places = _places(number, [word(key) for key, _ in pairs], names)
        cells = [pairs[place][1] for place in places]
        if nested := [
            n for n, cell in zip(names, cells, strict=True) if type(cell) in (tuple, list)
        ]:
            raise _LineError(number, f"{nested[0]} must be text or a number")
        yield number, ["" if cell is None or cell != cell else str(cell) for cell in cells]


def _places(line: int, header: list[str], names: list[str]) -> list[int]:
    for column, name in zip(COLUMNS, names, strict=True):
        if header.count(name) > 1:
            raise _LineError(line, f"there are two columns named {name!r}")
        if name not in header:
            raise _LineError(
                line,
                f"there is no column {name!r} among {reprlib.repr(header)}; if it has another "
                f"name, map it with --column {column}=NAME, or columns= in Python",
            )
    return [header.index(name) for name in names]


def _find_header(lines: list[str], names: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the most columns: its index, its delimiter and its cells."""
    candidates = []
    for (index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        if any(header := [_word(cell) for cell in cells]):
            candidates.append((index, delimiter, header))
    if not candidates:
        raise ValueError(f"it has no header with the columns {', '.join(names)}")
    return max(candidates, key=lambda found: (len({*found[2]} & {*names}), len(found[2]) >= 4))


def _delimited_rows(text: str, names: list[str]) -> Rows:
    stream = io.StringIO(text, newline="")
    opening = list(itertools.islice(stream, _HEADER_LINES))
    index, delimiter, header = _find_header(opening, names)
    places, line = _places(index + 1, header, names), index + 2
    for above, row in enumerate(csv.reader(opening[:index], delimiter=delimiter), 1):
        if len(row) == len(header) and all(row) and _word(row[places[2]]) in LABELS:
            raise _LineError(above, "a vote stands above the header")
    rest = itertools.chain(opening[index + 1 :], stream)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if len(row) > len(header) and any(map(_clean, row[len(header) :])):
                raise _LineError(line, f"it has {len(row)} cells, and the header {len(header)}")
            cells = [row[place] if place < len(row) else "" for place in places]
            if reader.line_num + index + 1 > line:
                _check_spanning(line, row, delimiter, len(header))
            # Files that were joined repeat their header.
            is_header = names[2] in cells[2].casefold() and list(map(_word, cells)) == names
            if any(map(_is_filled, row)) and not is_header:
                yield line, cells
            line = reader.line_num + index + 2
    except csv.Error as error:
        raise _LineError(line, f"{error}; is a quote left open?") from None


def _is_filled(cell: str) -> bool:
    return bool(cell.strip(" \t\r\n\x1a\xa0\ufeff"))


def _check_spanning(line: int, row: list[str], delimiter: str, width: int) -> None:
    """A comment may span lines, but a stray quote in one would swallow the votes below it."""
    for cell in row:
        if any(part.count(delimiter) >= width - 1 for part in cell.splitlines()[1:]):
            raise _LineError(line, "a quote is left open, and takes in the rows below")


class _Spellings(dict[str, str]):
    """Maps a cell to the id that it spells."""

    def __init__(self, case_sensitive: bool) -> None:
        self._case_sensitive = case_sensitive

    def __missing__(self, cell: str) -> str:
        self[cell] = key = _clean(cell) if self._case_sensitive else _clean(cell).casefold()
        return key

    def respelled(self, cells: list[str], merged: list[list[str]]) -> list[str]:
        """The cells, each in the commonest spelling of its id."""
        tallies: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for cell, count in collections.Counter(cells).items():
            tallies[self[cell]][_clean(cell)] += count
        merged += [sorted(tally) for tally in tallies.values() if len(tally) > 1]
        best = {key: max(sorted(tally), key=tally.__getitem__) for key, tally in tallies.items()}
        return [best[self[cell]] for cell in cells]


def _table(rows: Rows, meanings: dict[str, str], case_sensitive: bool) -> VoteTable:
    table, ids = VoteTable([], [], [], [], [], []), _Spellings(case_sensitive)
    word = functools.cache(_word)
    winners: dict[str, int] = {}
    for line, cells in rows:
        left, right, choice, worker = cells
        for name, cell in zip(COLUMNS, cells, strict=True):
            if not (ids[cell] or (name == "choice" and "" in meanings)):
                raise _LineError(line, f"{name} is empty")
            if len(cell) > MAX_CELL:
                raise _LineError(line, f"{name} passes the limit of {MAX_CELL:,} characters")
        if ids[left] == ids[right]:
            raise _LineError(line, f"{left!r} and {right!r} are the same clip")
        by_id = {ids[left]: "left", ids[right]: "right"}.get(ids[choice])
        meaning = meanings.get(word(choice)) or _unmapped(line, word(choice), by_id, winners)
        if meaning == _WINNER and by_id is None:
            raise _LineError(line, _unknown(choice.strip()))
        table.label.append(LABELS[str(by_id) if meaning == _WINNER else meaning])
        table.left.append(left)
        table.right.append(right)
        table.worker.append(worker)
        table.line.append(line)
    if winners and winners.keys() <= {"0", "1"}:
        choice, line = next(iter(winners.items()))
        raise _LineError(line, _ambiguous(choice, "a code"))
    clips = ids.respelled(table.left + table.right, table.merged)
    return table._replace(
        left=clips[: len(table.left)],
        right=clips[len(table.left) :],
        worker=ids.respelled(table.worker, table.merged),
    )


def _unmapped(line: int, word: str, by_id: str | None, winners: dict[str, int]) -> str:
    if word not in LABELS:
        winners.setdefault(word, line)
        return _WINNER
    if by_id not in (None, word):
        raise _LineError(line, _ambiguous(word, "that word"))
    return word


def _unknown(choice: str) -> str:
    return (
        f"the choice {choice!r} is not left, right, tie, skip or one of the row's clips; say what "
        "it means with --choice VALUE=left (or right, tie, skip), or choices= in Python"
    )


def _ambiguous(choice: str, other: str) -> str:
    return (
        f"the choice {choice!r} could be a clip's id or {other}; say which with "
        f"--choice {choice}=id (or left, right, tie, skip), or choices= in Python"
    )
