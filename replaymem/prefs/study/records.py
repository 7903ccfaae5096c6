"""The rows of a study, as callers name them and as SQL holds them."""

from __future__ import annotations

import re
import sqlite3
import time
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats.vote_table import LABELS, MAX_CELL

_CHOICES = {label: choice for choice, label in LABELS.items()}
_MIRRORED = {"left": "right", "right": "left"}


class Queries(NamedTuple):
    """One entry a pair: its number, and its two clips' ids."""

    query: NDArray[np.int64]
    left: NDArray[np.str_]
    right: NDArray[np.str_]


class StudyVotes(NamedTuple):
    """One entry a vote, oldest first.

    Attributes
    ----------
    label
        1 for the query's left clip, 0.5 for a tie, 0 for its right, and NaN for "can't tell".
    time
        In seconds since 1970.
    swapped
        Whether the worker saw the query's left clip on the right.
    """

    query: NDArray[np.int64]
    worker: NDArray[np.str_]
    label: NDArray[np.float64]
    time: NDArray[np.float64]
    swapped: NDArray[np.bool_]
    simulated: NDArray[np.bool_]


Queries.__module__ = StudyVotes.__module__ = "replaymem.prefs"  # for pickles


class Vote(NamedTuple):
    """A row to insert. Its choice is of the query's own sides."""

    query: int
    worker: str
    choice: str
    swapped: bool


def clip_id(number: int) -> str:
    return f"c{number}"  # a letter first, so that no spreadsheet takes it for a number or a date


def clip_ids(numbers: Iterable[int]) -> NDArray[np.str_]:
    return np.array([clip_id(number) for number in numbers], str)


def clip_number(db: sqlite3.Connection, name: object) -> int:
    found = re.fullmatch(r"[cC]([1-9][0-9]{0,17})", name) if isinstance(name, str) else None
    if not (found and db.execute("SELECT 1 FROM clips WHERE number = ?", [found[1]]).fetchone()):
        raise ValueError(f"the study has no clip {str(name)!r}")
    return int(found[1])


def find_query(db: sqlite3.Connection, left: object, right: object, add: bool) -> tuple[int, bool]:
    """A pair's query, and whether that has the clips the other way round."""
    pair = clip_number(db, left), clip_number(db, right)
    if pair[0] == pair[1]:
        raise ValueError(f"{left} cannot be compared with itself")
    if add:
        db.execute("INSERT OR IGNORE INTO queries (left_clip, right_clip) VALUES (?, ?)", pair)
    found = db.execute(
        "SELECT number, left_clip FROM queries "
        "WHERE min(left_clip, right_clip) = ? AND max(left_clip, right_clip) = ?",
        sorted(pair),
    ).fetchone()
    if found is None:
        raise ValueError(f"the study has no query on {left} and {right}")
    return found[0], found[1] != pair[0]


def vote_on(query: tuple[int, bool], worker: object, choice: object) -> Vote:
    """The row for a choice that was made with the sides as `find_query` was given them."""
    if not isinstance(choice, str) or choice not in LABELS:
        raise ValueError(f"choice must be one of {', '.join(LABELS)}, got {choice!r}")
    return oriented(query, worker_name(worker), choice)


def oriented(query: tuple[int, bool], worker: str, choice: str) -> Vote:
    number, swapped = query
    return Vote(number, worker, _MIRRORED.get(choice, choice) if swapped else choice, swapped)


def choice_of(label: float) -> str:
    return _CHOICES.get(label, "skip")


def worker_name(name: object) -> str:
    cleaned = unicodedata.normalize("NFC", name).strip() if isinstance(name, str) else ""
    if not 0 < len(cleaned) <= MAX_CELL or re.search(r"[\0\ud800-\udfff]", cleaned):
        raise ValueError(f"a worker's name must be text of 1 to {MAX_CELL:,} characters")
    return cleaned


def spellings(db: sqlite3.Connection) -> dict[str, str]:
    """Each worker's name, by its case-folded form."""
    return {name.casefold(): name for (name,) in db.execute("SELECT DISTINCT worker FROM votes")}


def insert_votes(db: sqlite3.Connection, votes: list[Vote], source: str) -> None:
    for worker in {vote.worker for vote in votes}:
        earlier = db.execute("SELECT source FROM votes WHERE worker = ?", [worker]).fetchone()
        if earlier and (earlier[0] == "simulated") != (source == "simulated"):
            raise ValueError(f"{worker!r} cannot name both a simulated worker and a real one")
    now = time.time()
    db.executemany(
        "INSERT INTO votes (query, worker, choice, swapped, time, source) VALUES (?,?,?,?,?,?)",
        ((*vote, now, source) for vote in votes),
    )


def select_queries(db: sqlite3.Connection) -> Queries:
    rows = db.execute("SELECT number, left_clip, right_clip FROM queries ORDER BY number")
    numbers, left, right = _columns(rows, 3)
    return Queries(np.array(numbers, np.int64), clip_ids(left), clip_ids(right))


def select_votes(db: sqlite3.Connection) -> StudyVotes:
    rows = db.execute(
        "SELECT query, worker, choice, time, swapped, source = 'simulated' FROM votes "
        "ORDER BY number"
    )
    columns = _columns(rows, 6)
    columns[2] = [LABELS[choice] for choice in columns[2]]
    dtypes: list[Any] = [np.int64, str, np.float64, np.float64, bool, bool]
    return StudyVotes(*map(np.array, columns, dtypes))


def _columns(rows: Iterable[Any], count: int) -> list[Any]:
    return list(zip(*rows, strict=True)) or [()] * count
