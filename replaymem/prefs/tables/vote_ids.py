"""When two cells name one clip or worker, and when a cell is a spreadsheet's debris and no id."""

from __future__ import annotations

import decimal
import re
import unicodedata

BAD_ENCODING = "its encoding is unknown or mixed; save the file as UTF-8"
_LITERALLY = "pass --case-sensitive, or case_sensitive=True in Python"
_INVISIBLE = re.compile(r"[\0\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_CURLY = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")  # what autocorrect makes of quotes
_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)[.,]00?")  # a column with a gap turns into floats
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-][0-9]{1,3})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([., '][0-9]{3})+")
_ROUNDED = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+[0-9]{2,3}")
_SCIENTIFIC = re.compile(r"-?[0-9][.,]?([0-9]*)[eE]\+([0-9]{2})")
# Words are matched by case, since Nan and Na are people's names.
_MISSING = {"NaN", "nan", "-nan", "<NA>", "\\N"}
_PERHAPS_MISSING = {"NA", "NAN", "NaT", "NULL", "null", "None"}
_ERROR = re.compile(
    r"n/a|#{3,}|#(n/[ad]|nv|n/b|na|error)|#[¡¿]?[\w/ .]+[!?]|err:[0-9]{3}|-?1\.#(ind|qnan|inf)0*",
    re.IGNORECASE,
)


def tidy(text: str) -> str:
    """Without invisible marks, and with one plain space for any run of spaces."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def id_key(text: str, case_sensitive: bool = False) -> str:
    """What all the spellings of one id have in common. Studies store it: never change it."""
    key = tidy(text).translate(_CURLY)
    if whole := _WHOLE_FLOAT.fullmatch(key):
        return whole[1]
    return key if case_sensitive else key.casefold()


def plain_number(text: str) -> str:
    """A whole number for its scientific form, such as 1.2E+01, if that shows all its digits."""
    if (form := _SCIENTIFIC.fullmatch(text)) and len(form[1]) >= int(form[2]):
        (number,) = numbers_in(text)
        if number == int(number) and abs(number) < 1e15:  # a float may have rounded a longer one
            return str(int(number))
    return text


def debris_in(text: str, literal: bool) -> str | None:
    """Why a tidy cell cannot be an id, if it cannot. `literal` admits those that could be one."""
    if text in _MISSING or _ERROR.fullmatch(text):
        return "marks a missing value or a spreadsheet's error, and cannot be an id"
    if not literal and text in _PERHAPS_MISSING:
        return f"may mark a missing value; if it is an id, {_LITERALLY}"
    if not literal and _ROUNDED.fullmatch(text):
        return f"may be a long number that a spreadsheet rounded; if it is an id, {_LITERALLY}"
    return None


def is_garbled(cell: str) -> bool:
    """Whether it is UTF-8 that was read as Windows-1252, as a spreadsheet makes ZoÃ« of Zoë."""
    if cell.isascii() or "É" in cell or "ß" in cell:  # before a quote, those are UTF-8 by chance
        return False
    try:
        return bool(cell.encode("cp1252").decode())
    except UnicodeError:
        return False


def number_clash(text: str, other: str, where: str) -> str:
    return (
        f"{text!r} may be the number {other!r} {where}; spell them alike, or if they are two ids "
        f"{_LITERALLY}"
    )


def numbers_in(key: str) -> list[decimal.Decimal]:
    """What a spreadsheet could read it as. That loses the difference between 007 and 7."""
    key = unicodedata.normalize("NFKC", key)  # full-width digits
    readings = [key.replace(",", ".")] if _NUMBER.fullmatch(key) else []
    readings += [re.sub("[^0-9]", "", key)] if _GROUPED.fullmatch(key) else []
    return list(map(decimal.Decimal, readings))
