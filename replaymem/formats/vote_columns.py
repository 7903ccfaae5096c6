"""Which of a table's columns say what."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .spreadsheet import unguarded
from .vote_ids import id_key, tidy

__all__: list[str] = []

_BY_CHOICE, _BY_WINNER = ("left", "right", "choice"), ("winner", "loser")
_OPTIONAL = ("worker", "context")
_LIKE_WORKER = re.compile(r"worker|annotator|rater|label+er|judge|participant|user|voter|subject")
_QUALIFIERS = {
    "left",
    "right",
    "choice",
    "tie",
    "tied",
    "is_tie",
    "draw",
    "count",
    "weight",
    "wins",
}
COLUMNS = (*_BY_CHOICE, *_BY_WINNER, *_OPTIONAL)


class LineError(ValueError):
    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


class Cells(NamedTuple):
    """One row, with None for a column that the table lacks. With no choice, left has won."""

    left: str
    right: str
    choice: str | None
    worker: str | None
    context: str | None


def clean(cell: str) -> str:
    return tidy(unguarded(cell.strip().lstrip("\ufeff")))


def word(cell: str) -> str:
    return id_key(clean(cell))


class Columns:
    """`mapped` gives the file's name for a column, or an empty one to leave it unread."""

    def __init__(self, mapped: Mapping[str, str]) -> None:
        if unknown := [column for column in mapped if column not in COLUMNS]:
            raise ValueError(f"the columns are {', '.join(COLUMNS)}, and not {unknown[0]!r}")
        self._given = {column: name for column in mapped if (name := word(str(mapped[column])))}
        if len(taken := set(self._given.values())) < len(self._given):
            names = ", ".join(self._given.values())
            raise ValueError(f"two of the columns would have one name: {names}")
        usual = [column for column in COLUMNS if column not in mapped and column not in taken]
        self._names = {column: column for column in usual} | self._given

    def count_in(self, header: Sequence[str]) -> int:
        return len({*header} & {*self._names.values()})

    def fit(self, header: Sequence[str]) -> bool:
        return all(self._names.get(column) in header for column in self._needed(header))

    def _needed(self, header: Sequence[str]) -> tuple[str, ...]:
        def merit(form: tuple[str, ...]) -> tuple[bool, float]:
            found = sum(self._names.get(column) in header for column in form)
            return bool(self._given.keys() & set(form)), found / len(form)

        form = max([_BY_CHOICE, _BY_WINNER], key=merit)
        return *form, *(column for column in _OPTIONAL if column in self._given)

    def _unnamed_workers(self, header: list[str]) -> str | None:
        is_sought = self._names.get("worker") == "worker"
        return next(filter(_LIKE_WORKER.search, header), None) if is_sought else None

    def places(self, line: int, header: list[str]) -> list[int | None]:
        """Where each of the `Cells` lies."""
        needed, found = self._needed(header), {}
        unread = sorted(_QUALIFIERS & {*header} - {*self._given.values()})
        if needed[:2] == _BY_WINNER and unread:
            raise LineError(
                line,
                f"each row of winner and loser is one win, but there is also a column {unread[0]!r}"
                "; if it says nothing of the votes remove it, or else give a row to each vote, "
                "with left, right and choice (--column choice=winner)",
            )
        for column in [*needed, *_OPTIONAL]:
            if header.count(name := self._names.get(column) or "\0") > 1:
                raise LineError(line, f"there are two columns named {name!r}")
            if name in header:
                found[column] = header.index(name)
            elif column == "worker" and (other := self._unnamed_workers(header)):
                raise LineError(
                    line,
                    f"there is no column 'worker', but {other!r} may name the workers; map one "
                    "with --column worker=NAME, or none with --column worker= (columns= in Python)",
                )
            elif column in needed:
                raise LineError(
                    line,
                    f"there is no column {self._names.get(column, column)!r} among "
                    f"{reprlib.repr(header)}; if it has another name, map it with "
                    f"--column {column}=NAME, or columns= in Python",
                )
        return [found.get(column) for column in [*needed[:2], "choice", *_OPTIONAL]]
