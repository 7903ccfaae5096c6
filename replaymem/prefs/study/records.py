"""The rows of a study, as callers name them and as SQL holds them."""

from __future__ import annotations

import re
import sqlite3
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats.study_schema import add_workers
from ...formats.vote_ids import id_key, tidy
from ...formats.vote_table import LABELS, MAX_CELL

Pair = tuple[int, int]

_CHOICES = {label: choice for choice, label in LABELS.items()}
_MIRRORED = {"left": "right", "right": "left"}
_STATEMENT_ROWS = 100  # old releases of SQLite take 999 values a statement


class Queries(NamedTuple):
    """One entry a pair: its number, and its two clips' ids."""

    query: NDArray[np.int64]
    left: NDArray[np.str_]
    right: NDArray[np.str_]


class StudyVotes(NamedTuple):
    """One entry a vote, oldest first.

    Attributes
    ----------
    worker
        Strings, which are Python objects where a name of over 64 characters would pad the rest.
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


def find_clip(db: sqlite3.Connection, name: object) -> int | None:
    found = re.fullmatch(r"[cC]([1-9][0-9]{0,17})", name) if isinstance(name, str) else None
    row = (
        found
        and db.execute("SELECT number FROM live_clips WHERE number = ?", [found[1]]).fetchone()
    )
    return row[0] if row else None


def clip_number(db: sqlite3.Connection, name: object) -> int:
    if (number := find_clip(db, name)) is None:
        raise ValueError(f"the study has no clip {str(name)!r}")
    return number


def clip_pair(db: sqlite3.Connection, left: object, right: object) -> Pair:
    pair = clip_number(db, left), clip_number(db, right)
    if pair[0] == pair[1]:
        raise ValueError(f"{left} cannot be compared with itself")
    return pair


def find_query(
    db: sqlite3.Connection, pair: Pair, among: str = "live_queries"
) -> tuple[int, bool] | None:
    """A pair's query, and whether that has the clips the other way round."""
    found = db.execute(
        f"SELECT number, left_clip FROM {among} "
        "WHERE min(left_clip, right_clip) = ? AND max(left_clip, right_clip) = ?",
        sorted(pair),
    ).fetchone()
    return None if found is None else (found[0], found[1] != pair[0])


def add_query(db: sqlite3.Connection, pair: Pair, batch: int | None) -> tuple[int, bool]:
    """As `find_query`, making the query if it is missing."""
    found = find_query(db, pair, "queries")
    if found is None:
        insert = "INSERT INTO queries (left_clip, right_clip, batch) VALUES (?, ?, ?)"
        number = db.execute(insert, (*pair, batch)).lastrowid or 0
        _note_uncounted(db, batch, [number])
        return number, False
    if batch is None and find_query(db, pair) is None:  # an unfinished batch must not take it away
        db.execute("UPDATE queries SET batch = NULL WHERE number = ?", found[:1])
    return found


def _note_uncounted(db: sqlite3.Connection, batch: int | None, queries: Iterable[int]) -> None:
    if batch is not None:  # other rows are counted by triggers
        db.executemany(
            "INSERT OR IGNORE INTO uncounted VALUES (?, ?)", [(batch, q) for q in queries]
        )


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
    cleaned = tidy(name) if isinstance(name, str) else ""
    if not 0 < len(cleaned) <= MAX_CELL or re.search(r"[\0\ud800-\udfff]", cleaned):
        raise ValueError(f"a worker's name must be text of 1 to {MAX_CELL:,} characters")
    return cleaned


def known_as(db: sqlite3.Connection, name: str, case_sensitive: bool = False) -> str:
    """The spelling that this worker's earlier votes have."""
    rows = db.execute(
        "SELECT name FROM workers WHERE key = ? "
        "AND EXISTS (SELECT 1 FROM live_votes WHERE worker = name) ORDER BY name != ?",
        [id_key(name), name],
    ).fetchall()
    key = id_key(name, case_sensitive)
    return next((str(known) for (known,) in rows if id_key(known, case_sensitive) == key), name)


def enrol(db: sqlite3.Connection, workers: Sequence[str], source: str) -> None:
    """Call it before inserting these workers' votes."""
    for worker in workers:
        earlier = db.execute("SELECT source FROM votes WHERE worker = ?", [worker]).fetchone()
        if earlier and (earlier[0] == "simulated") != (source == "simulated"):
            raise ValueError(f"{worker!r} cannot name both a simulated worker and a real one")
    add_workers(db, list(workers))


def insert_vote(db: sqlite3.Connection, vote: Vote, source: str) -> None:
    enrol(db, [vote.worker], source)
    _insert_rows(db, [(*vote, time.time(), source, None, None)])


def insert_batch_votes(
    db: sqlite3.Connection, batch: int, votes: dict[int, Vote], source: str, when: float
) -> None:
    """`votes` are by their places in the order in which the batch was given."""
    rows = [(*vote, when, source, batch, place) for place, vote in votes.items()]
    for start in range(0, len(rows), _STATEMENT_ROWS):
        _insert_rows(db, rows[start : start + _STATEMENT_ROWS])
    if source != "simulated":
        _note_uncounted(db, batch, {vote.query for vote in votes.values()})


def _insert_rows(db: sqlite3.Connection, rows: Sequence[tuple[object, ...]]) -> None:
    """In one statement, since setting up its checks costs more than a row does."""
    db.execute(
        "INSERT INTO votes (query, worker, choice, swapped, time, source, batch, place) VALUES "
        + ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(rows)),
        [value for row in rows for value in row],
    )
