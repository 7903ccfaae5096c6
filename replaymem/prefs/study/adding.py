"""Adds any number of clips, queries or votes as one batch. Call these inside `sole_writer`."""

from __future__ import annotations

import itertools
import sqlite3
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..tables.vote_ids import id_key
from . import records, turns
from .records import Pair

ClipRows = tuple[tuple[Any, ...], tuple[bytes | None, bytes]]
"""A clip's columns in `clips`, and in `contents`."""


def add_clips(path: Path, clips: Sequence[ClipRows], names: Sequence[str | None]) -> list[str]:
    """Returns their ids."""

    def add(clip: ClipRows, name: str | None, db: sqlite3.Connection, batch: int) -> str:
        if name is not None and records.find_clip(db, name, "clips"):
            raise ValueError(f"two clips would be named {name!r}; letter case makes no difference")
        number = db.execute("SELECT coalesce(max(number), 0) + 1 FROM clips").fetchone()[0]
        while name is None and records.find_clip(db, records.clip_id(number), "clips"):
            number += 1  # another clip has that id for its name
        row = number, *clip[0], batch, name, name and id_key(name)
        db.execute("INSERT INTO clips VALUES (?, ?, ?, ?, ?, ?, ?, ?, random())", row)
        db.execute("INSERT INTO contents VALUES (?, ?, ?)", (number, *clip[1]))
        return name or records.clip_id(number)

    return turns.write_batch(path, [partial(add, *both) for both in zip(clips, names, strict=True)])


def add_queries(path: Path, rows: Sequence[tuple[Any, str | None]]) -> list[tuple[int, bool]]:
    """Each row has two clip ids, and any known answer. Gives its number, and if it lacks frames."""

    def add(ids: Any, answer: Any, db: sqlite3.Connection, batch: int) -> tuple[int, bool]:
        query = records.add_query(db, pair := records.clip_pair(db, *ids), batch)
        if answer is not None:
            records.set_gold(db, query, answer, batch)
        select = "SELECT count(frames) < 2 FROM clips WHERE number IN (?, ?)"
        return query[0], db.execute(select, pair).fetchone()[0]

    return turns.write_batch(path, [partial(add, *row) for row in rows])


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
        rows = {n: records.vote_on(queries[votes[n][0]], *votes[n][1:]) for n in places}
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
