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

from .vote_columns import Cells, Columns, LineError, clean, word
from .vote_ids import debris_in, id_key, number_clash, numbers_in
from .vote_rows import Rows, read_rows
from .workbook import DATE

__all__: list[str] = []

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
    line: list[int]
    merged: list[list[str]]
    """Spellings that were taken for one id, such as Ann and ann, or 7 and 7.0."""
    context: list[str]
    """Empty where there is none."""

    @property
    def is_anonymous(self) -> bool:
        """Whether it names no workers. They are then all empty."""
        return bool(self.worker) and not self.worker[0]


def read_votes(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    choices: Mapping[Any, str] | None = None,
    case_sensitive: bool = False,
) -> VoteTable:
    """Read a whole table, or raise a `ValueError` that gives the first bad line.

    `columns` maps any of the `COLUMNS` to the file's name for it. `choices` maps
    the file's values to left, right, tie, skip, or "id" for the winner's id.
    """
    names, meanings = Columns(columns or {}), _meanings(choices or {})
    try:
        rows = read_rows(Path(path), names, functools.partial(_is_vote, meanings))
        return _table(rows, meanings, case_sensitive)
    except ValueError as error:
        raise ValueError(f"{path}{',' if type(error) is LineError else ':'} {error}") from None


def _meanings(choices: Mapping[Any, str]) -> dict[str, str]:
    meanings = {word(str(value)): word(str(meaning)) for value, meaning in choices.items()}
    if unknown := [said for said in meanings.values() if said not in [*LABELS, _WINNER]]:
        raise ValueError(f"a choice can mean {', '.join(LABELS)} or id, and not {unknown[0]!r}")
    return meanings


def _is_vote(meanings: dict[str, str], cells: Cells) -> bool:
    left, right, choice, worker, _ = (cell and word(cell) for cell in cells)
    if not (left and right) or worker == "" or {left, right} & LABELS.keys():
        return False  # as in a title that lists the choices
    if choice is None:  # any two cells could be clips, but a title's or a comment's have spaces
        return not any(" " in cell for cell in (left, right))
    return choice in [*LABELS, *meanings, left, right]


class _Spellings(dict[str, str]):
    """Maps a cell to the id that it spells."""

    def __init__(self, case_sensitive: bool) -> None:
        self._case_sensitive = case_sensitive
        self._checked: set[str] = set()
        self._numbers: dict[Any, tuple[str, int]] = {}

    def __missing__(self, cell: str) -> str:
        self[cell] = key = id_key(clean(cell), self._case_sensitive)
        return key

    def check(self, line: int, column: str, cell: str) -> None:
        """Refuse a cell that is no id, or that a spreadsheet may have made out of another."""
        if cell in self._checked:
            return
        self._checked.add(cell)
        if not self[cell]:
            raise LineError(line, f"{column} is empty")
        if len(cell) > MAX_CELL:
            raise LineError(line, f"{column} passes the limit of {MAX_CELL:,} characters")
        if cell == DATE:
            raise LineError(
                line,
                f"{column} is a date, which Excel may have made of an id; format it as text",
            )
        if fault := debris_in(text := clean(cell), self._case_sensitive):
            raise LineError(line, f"{column} is {text!r}, which {fault}")
        for number in [] if self._case_sensitive else numbers_in(self[cell]):
            other, its_line = self._numbers.setdefault(number, (cell, line))
            if self[other] != self[cell]:
                raise LineError(line, number_clash(text, clean(other), f"on line {its_line}"))

    def respelled(self, cells: list[str], merged: list[list[str]]) -> list[str]:
        """The cells, each in the commonest spelling of its id."""
        tallies: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for cell, count in collections.Counter(cells).items():
            tallies[self[cell]][clean(cell)] += count
        merged += [sorted(tally) for tally in tallies.values() if len(tally) > 1]
        best = {key: max(sorted(tally), key=tally.__getitem__) for key, tally in tallies.items()}
        best |= {key: key for key, tally in tallies.items() if key.isdigit() and key in tally}
        return [best[self[cell]] for cell in cells]


def _table(rows: Rows, meanings: dict[str, str], case_sensitive: bool) -> VoteTable:
    table, ids = VoteTable([], [], [], [], [], [], []), _Spellings(case_sensitive)
    workers, contexts = _Spellings(case_sensitive), _Spellings(case_sensitive)
    winners: dict[str, int] = {}
    said, choice = functools.cache(word), None
    for line, (left, right, choice, worker, context) in rows:
        ids.check(line, "winner" if choice is None else "left", left)
        ids.check(line, "loser" if choice is None else "right", right)
        if choice is not None and not (ids[choice] or "" in meanings):
            raise LineError(line, f"choice is empty; {_EMPTY_CHOICE}")
        if len(choice or "") > MAX_CELL:
            raise LineError(line, f"choice passes the limit of {MAX_CELL:,} characters")
        if worker is not None:
            workers.check(line, "worker", worker)
        if choice is None and (odd := {ids[left], ids[right]} & _NO_CLIPS):
            raise LineError(
                line, f"{min(odd)!r} stands as a winner or a loser, and is hardly a clip"
            )
        if ids[left] == ids[right]:
            raise LineError(line, f"{left!r} and {right!r} are the same clip")
        meaning = "left"
        if choice is not None:
            by_id = {ids[left]: "left", ids[right]: "right"}.get(ids[choice])
            meaning = meanings.get(said(choice)) or _unmapped(line, said(choice), by_id, winners)
            if meaning == _WINNER and by_id is None:
                raise LineError(line, _unknown(choice.strip()))
            meaning = str(by_id) if meaning == _WINNER else meaning
        table.label.append(LABELS[meaning])
        table.left.append(left)
        table.right.append(right)
        table.worker.append(worker or "")
        table.context.append(context or "")
        table.line.append(line)
    coded = any(value in _CODES and meaning != _WINNER for value, meaning in meanings.items())
    for winner, line in winners.items():
        if winners.keys() <= _CODES or (coded and winner in _CODES):
            raise LineError(line, _ambiguous(winner, "a code"))
    _refuse_missing_contexts(table, contexts)
    if not case_sensitive:
        _refuse_near_contexts(table, contexts)
    if choice is None:
        _toss_sides(table, ids, workers)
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
        if not contexts[cell] or debris_in(clean(cell), literal=True):
            contexts.check(table.line[table.context.index(cell)], "context", cell)


def _refuse_near_contexts(table: VoteTable, contexts: _Spellings) -> None:
    """A question is typed as prose, so one may well be spelled in two ways."""
    seen: dict[str, str] = {}
    for cell in dict.fromkeys(table.context):
        other = seen.setdefault(unicodedata.normalize("NFKC", contexts[cell]).rstrip(" .?!"), cell)
        if contexts[other] != contexts[cell]:
            raise LineError(
                table.line[table.context.index(cell)],
                f"the context {cell!r} may be {other!r}; spell them alike, or if they are two "
                "questions pass --case-sensitive, or case_sensitive=True in Python",
            )


def _toss_sides(table: VoteTable, ids: _Spellings, workers: _Spellings) -> None:
    """With the winner always on the left, every worker would seem to answer by habit."""
    for row, (winner, loser) in enumerate(zip(table.left, table.right, strict=True)):
        keys = ids[winner], ids[loser]
        toss = xxhash.xxh3_64_intdigest(ascii([sorted(keys), workers[table.worker[row]]]).encode())
        if toss % 2 == (keys[0] < keys[1]):
            table.left[row], table.right[row], table.label[row] = loser, winner, 0.0


def _unmapped(line: int, choice: str, by_id: str | None, winners: dict[str, int]) -> str:
    if choice not in LABELS:
        winners.setdefault(choice, line)
        return _WINNER
    if by_id not in (None, choice):
        raise LineError(line, _ambiguous(choice, "that word"))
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
