"""What every reader of CSV shares: the encoding, and the lines that could be the header."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator

HEADER_LINES = 100
"""A header lies within so many lines of the start, below any title."""
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]

Header = tuple[int, str, list[str]]
"""A line's number, a delimiter, and the words that it splits the line into."""


def encoding_of(data: bytes) -> str:
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def headers(lines: Iterable[str], word: Callable[[str], str]) -> Iterator[Header]:
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS):
        if any(words := [word(cell) for cell in split(line, delimiter)]):
            yield number, delimiter, words


def split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def stripped(cell: str) -> str:
    """Without spaces, or the marks that begin and end a file on Windows."""
    return cell.strip(" \t\r\n\x1a\xa0\ufeff")
