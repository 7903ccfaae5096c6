"""Long work on a study, cut into short transactions so that labellers never wait for long."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..._os.locks import locked_by_name
from ..._util.interrupts import Cleanup
from . import study_file
from .study_schema import RECOUNT

_Item = TypeVar("_Item")
Step = Callable[[sqlite3.Connection, int], Any]
"""Writes a few rows, marked with the batch's number. It may be run again."""

_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.03  # longer than a waiting connection sleeps between its tries
_STEP_ROWS = 500
_UNCOUNTED = (
    "SELECT batch, query FROM uncounted WHERE batch <= (SELECT published FROM batches) "
    f"LIMIT {_STEP_ROWS}"
)


def in_parts(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + _STEP_ROWS] for start in range(0, len(items), _STEP_ROWS))


def _one_turn(items: Sequence[_Item], start: int, work: Callable[[_Item], Any]) -> list[Any]:
    deadline, results = time.monotonic() + _TURN_SECONDS, []
    for index in range(start, len(items)):
        results.append(work(items[index]))
        if time.monotonic() > deadline:
            break
    return results


def read_each(
    path: Path, read: Callable[[sqlite3.Connection, _Item], Any], items: Sequence[_Item]
) -> list[Any]:
    """`read` of each item. Others may write in between."""
    results: list[Any] = []

    def read_some(db: sqlite3.Connection, start: int) -> list[Any]:
        return _one_turn(items, start, lambda item: read(db, item))

    while len(results) < len(items):
        results += study_file.read(path, read_some, len(results))
    return results


def sole_writer(path: Path) -> Cleanup:
    """For a `with` block in which nobody else writes a batch. Single votes go on arriving."""
    target = path.resolve()
    return locked_by_name(target.with_name(f"{target.name}-writing"), target.stat().st_mode & 0o666)


def write_batch(path: Path, steps: Sequence[Step]) -> list[Any]:
    """Run the steps, and then show all their rows at once. Call it inside `sole_writer`."""
    if not steps:
        return []
    _discard_unfinished(path)
    results: list[Any] = []
    try:
        while len(results) < len(steps):
            time.sleep(_PAUSE_SECONDS if results else 0)
            results += study_file.write(path, _write_some, steps, len(results))
    except Exception:  # after Ctrl-C or a kill the rows stay hidden, until the next batch
        _discard_unfinished(path)
        raise
    if study_file.select(path, _UNCOUNTED):
        count_answers(path)
    return results


def _write_some(db: sqlite3.Connection, steps: Sequence[Step], start: int) -> list[Any]:
    if start == 0:
        db.execute("UPDATE batches SET unfinished = 1")
    batch = db.execute("SELECT published + 1 FROM batches").fetchone()[0]
    results = _one_turn(steps, start, lambda step: step(db, batch))
    if start + len(results) == len(steps):
        _finish(db, batch)
        _count_some(db)
    return results


def _finish(db: sqlite3.Connection, published: int) -> None:
    db.execute("UPDATE batches SET published = ?, unfinished = 0", [published])


def _repeat(path: Path, piece: Callable[[sqlite3.Connection], bool]) -> None:
    """Until `piece` says that nothing is left."""
    while study_file.write(path, _for_one_turn, piece):
        time.sleep(_PAUSE_SECONDS)


def _for_one_turn(db: sqlite3.Connection, piece: Callable[[sqlite3.Connection], bool]) -> bool:
    deadline = time.monotonic() + _TURN_SECONDS
    while (more := piece(db)) and time.monotonic() < deadline:
        pass
    return more


def _discard_unfinished(path: Path) -> None:
    if study_file.select(path, "SELECT 1 FROM batches WHERE unfinished"):
        _repeat(path, _discard_some)


def _discard_some(db: sqlite3.Connection) -> bool:
    published = db.execute("SELECT published FROM batches").fetchone()[0]
    for table in ["gold", "votes", "queries", "clips"]:
        # Deleting a clip searches every query for it, so clips go one at a time.
        most = 1 if table == "clips" else _STEP_ROWS
        hidden = f"SELECT number FROM {table} WHERE batch > {published} LIMIT {most}"
        if table == "clips":
            db.execute(f"DELETE FROM contents WHERE clip IN ({hidden})")
        if db.execute(f"DELETE FROM {table} WHERE number IN ({hidden})").rowcount:
            return True
    db.execute("DELETE FROM uncounted WHERE batch > ?", [published])
    _finish(db, published)
    return False


def _count_some(db: sqlite3.Connection) -> bool:
    rows = db.execute(_UNCOUNTED).fetchall()
    db.executemany(f"{RECOUNT} WHERE number = ?", [[query] for _, query in rows])
    db.executemany("DELETE FROM uncounted WHERE batch = ? AND query = ?", rows)
    return len(rows) == _STEP_ROWS


def count_answers(path: Path) -> None:
    """Bring up to date how many answers the queries of published batches have."""
    _repeat(path, _count_some)


def count_some_answers(path: Path) -> bool:
    """One turn of that, if the batch's own writer has not got to it. True if more remains."""
    is_due = bool(study_file.select(path, _UNCOUNTED))
    return is_due and study_file.write(path, _for_one_turn, _count_some)
