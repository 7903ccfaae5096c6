"""An Excel workbook's sheets as CSV text, in which a line's number is its row's."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from ..._util.optional import needs

_MAX_ROWS = 1 << 20  # Excel's own
_MAX_RATIO = 200
DATE = "#DATE!"
"""Stands for a cell that Excel took for a date. It reads as a spreadsheet's error, and as no id."""


def read_sheet(data: bytes, has_header: Callable[[Iterator[str]], bool], most_bytes: int) -> str:
    """The one sheet whose lines have the header, or else the first."""
    with needs("Reading an Excel workbook", "openpyxl"):
        import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings():
            most_bytes = min(most_bytes, _MAX_RATIO * len(data) + (16 << 20))
            if sum(entry.file_size for entry in archive.infolist()) > most_bytes:
                raise ValueError(f"it unpacks past the limit of {most_bytes:,} bytes")
            warnings.simplefilter("ignore")  # of styles and extensions, which are not needed
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if has_header(_lines(sheet, most_bytes))]
            if len(sheets) < 2:
                return "".join(_lines((sheets or book.worksheets)[0], most_bytes))
    except Exception as error:  # openpyxl lets those of its parsers through
        raise ValueError(f"the workbook cannot be read: {error}") from error
    titles = " and ".join(repr(sheet.title) for sheet in sheets[:2])
    raise ValueError(f"the sheets {titles} both hold votes; keep one, or join them")


def _lines(sheet: Any, most_bytes: int) -> Iterator[str]:
    sheet.reset_dimensions()  # some programs write wrong ones
    for number, row in enumerate(itertools.islice(sheet.values, _MAX_ROWS + 1)):
        csv.writer(line := io.StringIO()).writerow(map(_text, row))
        most_bytes -= line.tell()
        if most_bytes < 0 or number == _MAX_ROWS:
            raise ValueError(f"the sheet {sheet.title!r} is too large")
        yield line.getvalue()


def _text(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return DATE
    if isinstance(value, int | float) and abs(value) >= 1e15:  # Excel keeps 15 digits
        return f"{value:.5E}"
    return "" if value is None else " ".join(str(value).splitlines())
