"""The rows of a study, as callers name them and as SQL holds them."""

from __future__ import annotations

import numbers
import re
import sqlite3
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..tables.vote_ids import debris_in, id_key, tidy
from ..tables.vote_table import LABELS, MAX_CELL
from .study_schema import ANSWERS, IS_CHECK, add_workers

Pair = tuple[int, int]

_CHOICES = {label: choice for choice, label in LABELS.items()}
_MIRRORED = {"left": "right", "right": "left"}
_NUMBERED = re.compile(r"[cC]([1-9][0-9]{0,17})")
_UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")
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


def numbered(clip: object) -> int:
    """The reverse of `clip_id`, whatever name the clip may have."""
    if not (isinstance(clip, str) and (found := _NUMBERED.fullmatch(clip))):
        raise ValueError(f"the study has no clip {str(clip)!r}")
    return int(found[1])


def find_clip(db: sqlite3.Connection, name: object, among: str = "live_clips") -> int | None:
    """By its name, or by its `clip_id` if it has none."""
    if not isinstance(name, str | numbers.Integral) or _UNSTORABLE.search(key := id_key(str(name))):
        return None
    found = _NUMBERED.fullmatch(key)
    row = db.execute(
        f"SELECT number FROM {among} WHERE name_key = ? "
        f"UNION ALL SELECT number FROM {among} WHERE number = ? AND name IS NULL",
        [key, found and int(found[1])],
    ).fetchone()
    return row[0] if row else None


def clip_name(name: object) -> str:
    cleaned = tidy(str(name)) if isinstance(name, str | numbers.Integral) else ""
    if not 0 < len(cleaned) <= MAX_CELL or _UNSTORABLE.search(cleaned):
        raise ValueError(
            f"a clip's name must be a whole number or text of 1 to {MAX_CELL:,} characters, got "
            f"{name!r:.50}"
        )
    if debris_in(cleaned, literal=True):
        raise ValueError(f"no table could name a clip {cleaned!r}, which marks a missing value")
    return cleaned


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


def set_gold(db: sqlite3.Connection, query: tuple[int, bool], choice: str, batch: int) -> None:
    """A query's newest row stands."""
    number, _, own, _ = vote_on(query, "", choice)
    earlier = db.execute("SELECT choice FROM gold WHERE query = ? AND batch = ?", [number, batch])
    if any(other != own for (other,) in earlier.fetchall()):
        raise ValueError("a pair is given twice, with different answers")
    db.execute("INSERT INTO gold VALUES (NULL, ?, ?, ?)", [number, own, batch])
    _note_uncounted(db, batch, [number])


def known_choice(answer: object) -> str | None:
    if answer is None or answer != answer:
        return None
    choice = answer if isinstance(answer, str) else _CHOICES.get(answer)  # type: ignore[call-overload]
    if choice not in ("left", "tie", "right"):
        raise ValueError(
            f"an answer must be 1 or 'left', 0.5 or 'tie', 0 or 'right', or None, got {answer!r}"
        )
    return str(choice)


def identity(db: sqlite3.Connection) -> Any:
    """A random text that the study got as it was made, or None in format 1."""
    return db.execute("SELECT identity FROM study").fetchone()[0]


def stamp(db: sqlite3.Connection, clip: int) -> str:
    """It tells a clip from one that got the same number in another copy of the study."""
    row = db.execute("SELECT stamp FROM live_clips WHERE number = ?", [clip]).fetchone()
    return str(row and row[0])


def count_answers(db: sqlite3.Connection, query: int, promised: int) -> int:
    """Those that count towards the votes that a pair needs. A check needs everyone's."""
    select = f"SELECT ({ANSWERS} + ?) * (NOT {IS_CHECK}) FROM queries WHERE number = ?"
    return int(db.execute(select, [promised, query]).fetchone()[0])


def _note_uncounted(db: sqlite3.Connection, batch: int | None, queries: Iterable[int]) -> None:
    if batch is not None:  # other rows are counted by triggers
        db.executemany(
            "INSERT OR IGNORE INTO uncounted VALUES (?, ?)", [(batch, q) for q in queries]
        )


def vote_on(query: tuple[int, bool], worker: str, choice: object) -> Vote:
    """The row for a choice that was made with the sides as `find_query` was given them."""
    if not isinstance(choice, str) or choice not in LABELS:
        raise ValueError(f"choice must be one of {', '.join(LABELS)}, got {choice!r}")
    number, swapped = query
    return Vote(number, worker, _MIRRORED.get(choice, choice) if swapped else choice, swapped)


def choice_of(label: float) -> str:
    return _CHOICES.get(label, "skip")


def worker_name(name: object) -> str:
    cleaned = tidy(name) if isinstance(name, str) else ""
    if not 0 < len(cleaned) <= MAX_CELL or _UNSTORABLE.search(cleaned):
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
