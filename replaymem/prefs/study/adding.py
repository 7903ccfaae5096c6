"""Adds any number of clips, queries or votes as one batch. Call these inside `sole_writer`."""

from __future__ import annotations

import itertools
import sqlite3
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from . import records, turns
from .records import Pair

ClipRows = tuple[tuple[Any, ...], tuple[bytes | None, bytes]]
"""A clip's columns in `clips`, and in `contents`."""


def add_clips(path: Path, clips: Sequence[ClipRows]) -> list[int]:
    def add(clip: ClipRows, db: sqlite3.Connection, batch: int) -> int | None:
        insert = "INSERT INTO clips VALUES (NULL, ?, ?, ?, ?, ?)"
        number = db.execute(insert, (*clip[0], batch)).lastrowid
        db.execute("INSERT INTO contents VALUES (?, ?, ?)", (number, *clip[1]))
        return number

    return turns.write_batch(path, [partial(add, clip) for clip in clips])


def add_queries(path: Path, pairs: Sequence[Sequence[object]]) -> list[int]:
    """`pairs` are of clip ids."""

    def add(part: Sequence[Sequence[object]], db: sqlite3.Connection, batch: int) -> list[int]:
        return [records.add_query(db, records.clip_pair(db, *ids), batch)[0] for ids in part]

    steps = [partial(add, part) for part in turns.in_parts(pairs)]
    return list(itertools.chain.from_iterable(turns.write_batch(path, steps)))


def add_votes(
    path: Path,
    votes: Sequence[tuple[Pair, str, str]],
    known: dict[Pair, tuple[int, bool]],
    source: str,
) -> None:
    """Each vote is a pair, a worker and a choice. Pairs that are not `known` become queries."""
    queries, now = dict(known), time.time()
    missing = list(dict.fromkeys(pair for pair, _, _ in votes if pair not in known))

    def enrol(workers: Sequence[str], db: sqlite3.Connection, batch: int) -> None:
        records.enrol(db, workers, source)

    def ask(pairs: Sequence[Pair], db: sqlite3.Connection, batch: int) -> None:
        queries.update({pair: records.add_query(db, pair, batch) for pair in pairs})

    def insert(places: Sequence[int], db: sqlite3.Connection, batch: int) -> None:
        rows = {n: records.oriented(queries[votes[n][0]], *votes[n][1:]) for n in places}
        records.insert_batch_votes(db, batch, rows, source, now)

    # In the order of their queries, or each transaction would rewrite most pages of the indexes.
    ranks = {pair: number for pair, (number, _) in known.items()}
    ranks.update(zip(missing, itertools.count(max(ranks.values(), default=0) + 1), strict=False))
    order = sorted(range(len(votes)), key=[ranks[pair] for pair, _, _ in votes].__getitem__)
    workers = list(dict.fromkeys(worker for _, worker, _ in votes))
    stages: list[Any] = [(enrol, workers), (ask, missing), (insert, order)]
    turns.write_batch(
        path, [partial(step, part) for step, items in stages for part in turns.in_parts(items)]
    )
