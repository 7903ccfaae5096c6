"""Reads a table of votes: what each row means, and which ids it names."""

from __future__ import annotations

import collections
import functools
import math
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from .vote_columns import BETWEEN_PARTS, Cells, Columns, RowError, clean, word
from .vote_ids import (
    BAD_ENCODING,
    debris_in,
    id_key,
    is_garbled,
    number_clash,
    numbers_in,
    plain_number,
)
from .vote_rows import Rows, read_rows
from .workbook import DATE

LABELS = {"left": 1.0, "right": 0.0, "tie": 0.5, "skip": math.nan}
MAX_CELL = 1000
_WINNER = "id"
_NO_CLIPS = {*LABELS, "draw", "none", "neither", "both", "total", "totals", "sum"}
_CODES = {"-1", "0", "1", "2"}
_EMPTY_CHOICE = "if that means no answer, pass --choice =skip, or choices={'': 'skip'} in Python"


class VoteTable(NamedTuple):
    """One entry a vote. A label is 1 for left, 0.5 for a tie, 0 for right and NaN for a skip."""

    left: list[str]
    right: list[str]
    label: list[float]
    worker: list[str]
    origin: list[str]
    """Such as "line 7", or "object 7" in a JSON array."""
    merged: list[list[str]]
    """Spellings that were taken for one id, such as Ann and ann, or 7 and 7.0."""
    context: list[str]
    """Empty where there is none."""
    skipped: list[str]
    """The origins of the rows that compare a clip with itself, and so are no votes."""

    @property
    def is_anonymous(self) -> bool:
        """Whether it names no workers. They are then all empty."""
        return bool(self.worker) and not self.worker[0]

    def skipped_note(self) -> str:
        rows = "1 row" if len(self.skipped) == 1 else f"{len(self.skipped):,} rows"
        return f"skipped {rows} with one clip on both sides, the first on {self.skipped[0]}"


def read_votes(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    choices: Mapping[Any, str] | None = None,
    case_sensitive: bool = False,
) -> VoteTable:
    """Read a whole table, or raise a `ValueError` that gives the first bad row.

    `columns` maps any of the `COLUMNS` to the file's name for it, or to several joined by "+".
    `choices` maps the file's values to left, right, tie, skip, or "id" for the winner's id.
    """
    names, meanings = Columns(columns or {}), _meanings(choices or {})
    try:
        rows = read_rows(Path(path), names, functools.partial(_is_vote, names, meanings))
        return _table(rows, names, meanings, case_sensitive)
    except ValueError as error:
        raise ValueError(f"{path}{',' if type(error) is RowError else ':'} {error}") from None


def _meanings(choices: Mapping[Any, str]) -> dict[str, str]:
    meanings = {
        plain_number(word(str(value))): word(str(meaning)) for value, meaning in choices.items()
    }
    if unknown := [said for said in meanings.values() if said not in [*LABELS, _WINNER]]:
        raise ValueError(f"a choice can mean {', '.join(LABELS)} or id, and not {unknown[0]!r}")
    return meanings


def _is_vote(columns: Columns, meanings: dict[str, str], cells: Cells) -> bool:
    left, right, choice, worker, _ = (cell and word(cell) for cell in cells)
    if not (left and right) or worker == "" or {left, right} & LABELS.keys():
        return False  # as in a title that lists the choices
    if choice is None:  # any two cells could be clips, but a title's or a comment's have spaces
        return not any(" " in cell for cell in (left, right))
    return choice in [*LABELS, *columns.own_choices, *meanings, left, right]


class _Spellings(dict[str, str]):
    """Maps a cell to the id that it spells."""

    def __init__(self, case_sensitive: bool) -> None:
        self._case_sensitive = case_sensitive
        self._checked: set[str] = set()
        self._joined: dict[str, str] = {}
        self._numbers: dict[Any, tuple[str, str]] = {}

    def __missing__(self, cell: str) -> str:
        parts = [id_key(self._text(part), self._case_sensitive) for part in _split(cell)]
        self[cell] = key = BETWEEN_PARTS.join(parts) if any(parts) else ""
        return key

    def _text(self, part: str) -> str:
        return clean(part) if self._case_sensitive else plain_number(clean(part))

    def _shown(self, cell: str) -> str:
        if BETWEEN_PARTS not in cell:
            return self._text(cell)
        return "/".join(self[p] if self[p].isdigit() else self._text(p) for p in _split(cell))

    def check(self, origin: str, column: str, cell: str) -> None:
        """Refuse a cell that is no id, or that a spreadsheet may have made out of another."""
        if cell in self._checked:
            return
        self._checked.add(cell)
        for place, part in enumerate(parts := _split(cell)):
            self._check_part(
                origin, column if len(parts) == 1 else f"a part of {column}", part, place
            )
        if len(parts) > 1:
            shown = self._shown(cell)
            if self._joined.setdefault(self[shown], self[cell]) != self[cell]:
                raise RowError(origin, f"two different ids would both be {shown!r}")

    def _check_part(self, origin: str, column: str, cell: str, place: int) -> None:
        if not self[cell]:
            raise RowError(origin, f"{column} is empty")
        if len(cell) > MAX_CELL:
            raise RowError(origin, f"{column} passes the limit of {MAX_CELL:,} characters")
        if cell == DATE:
            raise RowError(
                origin,
                f"{column} is a date, which Excel may have made of an id; format it as text",
            )
        if is_garbled(cell):
            raise RowError(origin, f"{column} is {cell!r}, so {BAD_ENCODING}")
        if fault := debris_in(text := self._text(cell), self._case_sensitive):
            raise RowError(origin, f"{column} is {text!r}, which {fault}")
        for number in [] if self._case_sensitive else numbers_in(self[cell]):
            other, its_origin = self._numbers.setdefault((place, number), (cell, origin))
            if self[other] != self[cell]:
                raise RowError(origin, number_clash(text, clean(other), f"on {its_origin}"))

    def respelled(self, cells: list[str], merged: list[list[str]]) -> list[str]:
        """The cells, each in the commonest spelling of its id."""
        tallies: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for cell, count in collections.Counter(cells).items():
            tallies[self[cell]][self._shown(cell)] += count
        merged += [sorted(tally) for tally in tallies.values() if len(tally) > 1]
        best = {key: max(sorted(tally), key=tally.__getitem__) for key, tally in tallies.items()}
        best |= {key: key for key, tally in tallies.items() if key.isdigit() and key in tally}
        return [best[self[cell]] for cell in cells]


def _split(cell: str) -> list[str]:
    return cell.split(BETWEEN_PARTS)


def _side_named(choice: str, left: str, right: str) -> str | None:
    """All are keys. Of an id in several columns, the part that the other side lacks will do."""
    if BETWEEN_PARTS not in left + right:
        return "left" if choice == left else "right" if choice == right else None
    on_left, on_right = (choice in _split(side) for side in (left, right))
    return None if on_left == on_right else "left" if on_left else "right"


def _meaning(
    columns: Columns, meanings: dict[str, str], choice: str, names_a_clip: bool
) -> str | None:
    """What a choice was mapped to, in whichever way a spreadsheet has written its number."""
    if choice in meanings or names_a_clip:
        return meanings.get(choice)
    number = numbers_in(choice)[:1]
    same = (said for value, said in meanings.items() if number and numbers_in(value)[:1] == number)
    return next(same, columns.own_choices.get(choice))


def _table(
    rows: Rows, columns: Columns, meanings: dict[str, str], case_sensitive: bool
) -> VoteTable:
    table, ids = VoteTable([], [], [], [], [], [], [], []), _Spellings(case_sensitive)
    workers, contexts = _Spellings(case_sensitive), _Spellings(case_sensitive)
    winners: dict[str, str] = {}
    said, choice = functools.cache(lambda cell: plain_number(word(cell))), None
    mapped = functools.cache(functools.partial(_meaning, columns, meanings))
    for origin, (left, right, choice, worker, context) in rows:
        ids.check(origin, "winner" if choice is None else "left", left)
        ids.check(origin, "loser" if choice is None else "right", right)
        if choice is not None and not (ids[choice] or "" in meanings):
            raise RowError(origin, f"choice is empty; {_EMPTY_CHOICE}")
        if len(choice or "") > MAX_CELL:
            raise RowError(origin, f"choice passes the limit of {MAX_CELL:,} characters")
        if worker is not None:
            workers.check(origin, "worker", worker)
        if choice is None and (odd := {ids[left], ids[right]} & _NO_CLIPS):
            raise RowError(
                origin, f"{min(odd)!r} stands as a winner or a loser, and is hardly a clip"
            )
        if ids[left] == ids[right]:
            table.skipped.append(origin)
            continue
        meaning = "left"
        if choice is not None:
            by_id, value = _side_named(ids[choice], ids[left], ids[right]), said(choice)
            meaning = mapped(value, by_id is not None) or _unmapped(origin, value, by_id, winners)
            if meaning == _WINNER and by_id is None:
                raise RowError(origin, _unknown(choice.strip()))
            meaning = str(by_id) if meaning == _WINNER else meaning
        table.label.append(LABELS[meaning])
        table.left.append(left)
        table.right.append(right)
        table.worker.append(worker or "")
        table.context.append(context or "")
        table.origin.append(origin)
    if table.skipped and not table.origin:
        raise RowError(table.skipped[0], "every row has the same clip on both sides")
    coded = any(value in _CODES and meaning != _WINNER for value, meaning in meanings.items())
    for winner, origin in winners.items():
        if winners.keys() <= _CODES or (coded and winner in _CODES):
            raise RowError(origin, _ambiguous(winner, "a code"))
    _refuse_missing_contexts(table, contexts)
    if not case_sensitive:
        _refuse_near_contexts(table, contexts)
    if choice is None:
        _alternate_sides(table, workers)
    clips = ids.respelled(table.left + table.right, table.merged)
    return table._replace(
        left=clips[: len(table.left)],
        right=clips[len(table.left) :],
        worker=workers.respelled(table.worker, table.merged),
        context=contexts.respelled(table.context, table.merged),
    )


def _refuse_missing_contexts(table: VoteTable, contexts: _Spellings) -> None:
    """Merged cells, say, leave all but their first row empty."""
    distinct = dict.fromkeys(table.context)
    for cell in distinct if any(contexts[cell] for cell in distinct) else []:
        if any(not contexts[p] or is_garbled(p) or debris_in(clean(p), True) for p in _split(cell)):
            contexts.check(table.origin[table.context.index(cell)], "context", cell)


def _refuse_near_contexts(table: VoteTable, contexts: _Spellings) -> None:
    """A question is typed as prose, so one may well be spelled in two ways."""
    seen: dict[str, str] = {}
    for cell in dict.fromkeys(table.context):
        other = seen.setdefault(unicodedata.normalize("NFKC", contexts[cell]).rstrip(" .?!"), cell)
        if contexts[other] != contexts[cell]:
            raise RowError(
                table.origin[table.context.index(cell)],
                f"the context {cell!r} may be {other!r}; spell them alike, or if they are two "
                "questions pass --case-sensitive, or case_sensitive=True in Python",
            )


def _alternate_sides(table: VoteTable, workers: _Spellings) -> None:
    """Nobody knows where the winners were shown, so no worker may seem to favour a side."""
    turns: dict[str, int] = {}
    for row, (winner, loser) in enumerate(zip(table.left, table.right, strict=True)):
        if (worker := workers[table.worker[row]]) not in turns:  # tossed, for tables of one row
            turns[worker] = xxhash.xxh3_64_intdigest(ascii([winner, loser, worker]).encode())
        turns[worker] += 1
        if turns[worker] % 2:
            table.left[row], table.right[row], table.label[row] = loser, winner, 0.0


def _unmapped(origin: str, choice: str, by_id: str | None, winners: dict[str, str]) -> str:
    if choice not in LABELS:
        winners.setdefault(choice, origin)
        return _WINNER
    if by_id not in (None, choice):
        raise RowError(origin, _ambiguous(choice, "that word"))
    return choice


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
