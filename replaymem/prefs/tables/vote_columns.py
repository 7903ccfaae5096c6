"""Which of a table's columns say what."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .spreadsheet import unguarded
from .vote_ids import id_key, tidy

_BY_CHOICE, _BY_WINNER = ("left", "right", "choice"), ("winner", "loser")
_OPTIONAL = ("worker", "context")
_ARENA = {"left": "model_a", "right": "model_b", "choice": "winner"}
_ARENA_TIES = {"tie (bothbad)": "tie", "both_bad": "tie"}
_LAYOUTS: list[tuple[tuple[str, ...], dict[str, str]]] = [  # with their own names for columns
    (_BY_CHOICE, {}),
    (_BY_WINNER, {}),
    (_BY_CHOICE, {"choice": "winner"}),
    (_BY_CHOICE, _ARENA),
    (_BY_CHOICE, _ARENA | {"worker": "judge"}),
]
_LIKE_WORKER = re.compile(r"worker|annotator|rater|label+er|judge|participant|user|voter|subject")
_QUALIFIERS = {*_BY_CHOICE, "tie", "tied", "is_tie", "draw", "count", "weight", "wins"}
COLUMNS = (*_BY_CHOICE, *_BY_WINNER, *_OPTIONAL)
BETWEEN_PARTS = "\uffff"
"""Joins the cells of an id that lies in several columns. Unicode keeps it out of texts."""

Places = list[list[int]]
"""For each of the `Cells`, the columns that it lies in."""


class RowError(ValueError):
    def __init__(self, origin: str, problem: object) -> None:
        super().__init__(f"{origin}: {problem}")


class Cells(NamedTuple):
    """One row, with None for a column that the table lacks. With no choice, left has won."""

    left: str
    right: str
    choice: str | None
    worker: str | None
    context: str | None

    @classmethod
    def at(cls, places: Places, cell: Callable[[int], str]) -> Cells:
        return cls._make([BETWEEN_PARTS.join(map(cell, own)) if own else None for own in places])


def clean(cell: str) -> str:
    return tidy(unguarded(cell.strip().lstrip("\ufeff")))


def word(cell: str) -> str:
    return id_key(clean(cell))


class Columns:
    """`mapped` gives the file's name for a column, or an empty one to leave it unread.

    A name such as ``prompt+model`` stands for several columns, unless one has that very name.
    """

    def __init__(self, mapped: Mapping[str, str]) -> None:
        if unknown := [column for column in mapped if column not in COLUMNS]:
            raise ValueError(f"the columns are {', '.join(COLUMNS)}, and not {unknown[0]!r}")
        self._given = {column: name for column in mapped if (name := word(str(mapped[column])))}
        if len(taken := set(self._given.values())) < len(self._given):
            names = ", ".join(self._given.values())
            raise ValueError(f"two of the columns would have one name: {names}")
        self._last: tuple[list[str] | None, Places] = None, []
        self.own_choices: dict[str, str] = {}  # the words of the layout that `places` has found
        self._layouts = []
        for form, own in _LAYOUTS:
            usual = {column: own.get(column, column) for column in COLUMNS if column not in mapped}
            free = {column: name for column, name in usual.items() if name not in taken}
            self._layouts.append((form, free | self._given))

    def fit(self, header: Sequence[str]) -> bool:
        needed, names = self._layout(header)
        return all(_is_in(names.get(column), header) for column in needed)

    def _layout(self, header: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
        """The columns that the likeliest layout needs, and its names for all of them."""

        def merit(layout: tuple[tuple[str, ...], dict[str, str]]) -> tuple[bool, float, bool]:
            form, names = layout
            found = sum(_is_in(names.get(column), header) for column in form)
            has_workers = _is_in(names.get("worker"), header) and found == len(form)
            return bool(self._given.keys() & set(form)), found / len(form), has_workers

        form, names = max(self._layouts, key=merit)
        return (*form, *(column for column in _OPTIONAL if column in self._given)), names

    def places(self, origin: str, header: list[str]) -> Places:
        if header != self._last[0]:  # each object of a JSON file has a header, mostly the same
            self._last = header, self._find_places(origin, header)
        return self._last[1]

    def _find_places(self, origin: str, header: list[str]) -> Places:
        (needed, names), found = self._layout(header), {}
        self._refuse_qualifiers(origin, header, needed, names)
        for column in [*needed, *_OPTIONAL]:
            parts = _parts(names.get(column) or "\0", header)
            if twice := [name for name in parts if header.count(name) > 1]:
                raise RowError(origin, f"there are two columns named {twice[0]!r}")
            if column == "choice" and len(parts) > 1:
                raise RowError(origin, f"the choice must be one column, and not {names[column]!r}")
            if not (missing := [name for name in parts if name not in header]):
                found[column] = list(map(header.index, parts))
            elif column in needed:
                raise RowError(
                    origin,
                    f"there is no column {missing[0] if column in names else column!r} among "
                    f"{reprlib.repr(header)}; if it has another name, map it with "
                    f"--column {column}=NAME, or columns= in Python",
                )
            elif parts == ["worker"] and (other := next(filter(_LIKE_WORKER.search, header), "")):
                raise RowError(
                    origin,
                    f"there is no column 'worker', but {other!r} may name the workers; map one "
                    "with --column worker=NAME, or none with --column worker= (columns= in Python)",
                )
        sides = {names.get(side, ""): side for side in needed[:2]}
        if sides.keys() == {"model_a", "model_b"}:
            self.own_choices = sides | _ARENA_TIES
        return [found.get(column, []) for column in [*needed[:2], "choice", *_OPTIONAL]]

    def _refuse_qualifiers(
        self, origin: str, header: list[str], needed: tuple[str, ...], names: dict[str, str]
    ) -> None:
        """Beside a winner, a column of ties or counts may change what the row means."""
        used = [*self._given.values(), *(names.get(column, "") for column in needed)]
        read = {part for name in used for part in _parts(name, header)}
        if not (unread := sorted(_QUALIFIERS & {*header} - read)):
            return
        if needed[:2] == _BY_WINNER:
            raise RowError(
                origin,
                f"each row of winner and loser is one win, but there is also a column {unread[0]!r}"
                "; if it says nothing of the votes remove it, or else give a row to each vote, "
                "with left, right and choice (--column choice=winner)",
            )
        unread = [name for name in unread if name not in ("left", "right")]
        if unread and names.get("choice") == "winner" and "choice" not in self._given:
            raise RowError(
                origin,
                f"each row is one vote for its winner, but there is also a column {unread[0]!r}; "
                "if it says nothing of the votes, pass --column choice=winner (columns= in Python)",
            )


def _parts(name: str, header: Sequence[str]) -> list[str]:
    return [name] if name in header else [part.strip() for part in name.split("+")]


def _is_in(name: str | None, header: Sequence[str]) -> bool:
    return name is not None and all(part in header for part in _parts(name, header))
