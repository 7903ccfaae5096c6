"""Writes CSV whose text a spreadsheet will not run as a formula."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

_FORMULA = re.compile(r"'*(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")
# A spreadsheet may split at these, whatever the file's own delimiter and quotes are.
_INNER_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?='*[ "]*[=+\-@])""")
_INNER_GUARD = re.compile(r"""(?<=[;\t\r\n])'(?='*[ "]*[=+\-@])""")


def guarded(text: str) -> str:
    text = _INNER_FORMULA.sub("'", text)
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    if "'" not in text:
        return text
    return _INNER_GUARD.sub("", text.removeprefix("'") if _FORMULA.match(text) else text)


def write_table(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    for row in rows:
        # The csv module leaves a lone carriage return unquoted.
        writer.writerow(guarded(c.replace("\r", "\n")) if isinstance(c, str) else c for c in row)
