"""Reads a whole table of a study, a part at a time, so that labellers can write meanwhile."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..reports import CastVotes
from ..tables.vote_table import LABELS
from . import records, study_file

_PART_ROWS = 20_000
_VOTE_COLUMNS = {
    "number": np.int64,
    "query": np.int64,
    "worker": np.intp,
    "CASE choice WHEN 'left' THEN 1 WHEN 'tie' THEN 0.5 WHEN 'right' THEN 0 END": np.float64,
    "swapped": np.bool_,
    "time": np.float64,
    "source = 'simulated'": np.bool_,
    "coalesce(batch, 0)": np.int64,
    "coalesce(place, 0)": np.int64,
}


class ListedVotes(NamedTuple):
    cast: CastVotes
    time: NDArray[np.float64]


def _parts(path: Path, table: str, columns: str) -> Iterator[list[Any]]:
    """The rows that were there at the start, newest first. `columns` starts with the number.

    Undoing the newest vote frees its number, so reading upwards could meet a later vote in it.
    """

    def part(db: sqlite3.Connection, published: int | None, below: int) -> tuple[Any, ...]:
        if published is None:
            published = db.execute("SELECT published FROM batches").fetchone()[0]
        # By numbers and not by a limit, which could pass over a whole unfinished batch at once.
        top = db.execute(f"SELECT max(number) FROM {table} WHERE number < ?", [below]).fetchone()[0]
        rows = db.execute(
            f"SELECT {columns} FROM live_{table} WHERE number BETWEEN ? AND ? "
            "AND coalesce(batch, 0) <= ?",
            [(top or 0) - _PART_ROWS + 1, top or 0, published],
        ).fetchall()
        return published, (top or 0) - _PART_ROWS + 1, rows

    published, below = None, 2**63 - 1
    while below > 1:
        published, below, rows = study_file.read(path, part, published, below)
        yield rows


def queries(path: Path) -> NDArray[np.int64]:
    """Their numbers, their left clips and their right clips."""
    parts = _parts(path, "queries", "number, left_clip, right_clip")
    rows = np.concatenate([np.array(part, np.int64).reshape(-1, 3) for part in parts])
    return rows[np.argsort(rows[:, 0])].T


def clip_ids(path: Path) -> dict[int, str]:
    """By the clips' numbers, oldest first."""
    rows = sorted(row for part in _parts(path, "clips", "number, name") for row in part)
    return {number: name or records.clip_id(number) for number, name in rows}


def content_keys(path: Path) -> dict[int, int]:
    """By the clips' numbers."""
    return dict(row for part in _parts(path, "clips", "number, content_key") for row in part)


def gold(path: Path) -> dict[int, float]:
    rows = sorted(row for part in _parts(path, "gold", "number, query, choice") for row in part)
    return {query: LABELS[choice] for _, query, choice in rows}


def votes(path: Path) -> ListedVotes:
    """Every vote, oldest first. A batch's votes stand together, as they were given."""
    places: dict[str, int] = {}
    parts: list[list[NDArray[Any]]] = []
    for rows in _parts(path, "votes", ", ".join(_VOTE_COLUMNS)):
        columns: list[Any] = list(zip(*rows, strict=True)) or [()] * len(_VOTE_COLUMNS)
        columns[2] = [places.setdefault(name, len(places)) for name in columns[2]]
        parts.append(list(map(np.array, columns, _VOTE_COLUMNS.values())))
    number, *kept, batch, place = map(np.concatenate, zip(*parts, strict=True))

    starts = np.full(batch.max(initial=0) + 1, 2**63 - 1)
    np.minimum.at(starts, batch, number)
    order = np.lexsort((place, np.where(batch > 0, starts[batch], number)))
    query, worker, label, swapped, time, simulated = (column[order] for column in kept)
    names = sorted(places)
    ranks = np.argsort(np.array([places[name] for name in names], np.intp))
    return ListedVotes(CastVotes(query, ranks[worker], label, swapped, simulated, names), time)
