"""What the page reads from a study and writes to it."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from typing import Any

import xxhash

from ...formats.study_file import transaction
from ..study import Study, records

_OPEN = """
FROM queries
JOIN clips AS a ON a.number = left_clip JOIN clips AS b ON b.number = right_clip
WHERE a.frames AND b.frames
AND NOT EXISTS (SELECT 1 FROM votes WHERE worker = :worker AND query = queries.number)
AND answers < :wanted
"""
_ANSWERS = """(
    SELECT count(*) FROM votes
    WHERE query = queries.number AND source != 'simulated' AND choice != 'skip'
) AS answers"""


class Desk:
    """Hands out pairs, and takes each worker's one vote on each.

    Pairs with the fewest answers go first, in an order of each worker's own, so that labellers
    who work at once seldom meet.
    """

    def __init__(self, study: Study, votes_per_pair: int | None) -> None:
        self._path, self._wanted = study.path, votes_per_pair or 2**62

    def known_as(self, name: str) -> str:
        """The spelling that this worker's earlier votes have, in whatever letter case."""
        with transaction(self._path) as db:
            if db.execute("SELECT 1 FROM votes WHERE worker = ?", [name]).fetchone():
                return name
            return records.spellings(db).get(name.casefold(), name)

    def offer(self, worker: str, held: Sequence[int], count: int) -> dict[str, Any]:
        """Up to `count` pairs other than those `held`, and the worker's progress."""
        values = {"worker": worker, "wanted": self._wanted, "most": len(held) + count}
        values["stride"] = _hash(worker) % 2**30 + 2**30
        with transaction(self._path) as db:
            rows = db.execute(
                f"SELECT queries.number, count(*) OVER (), {_ANSWERS} {_OPEN} "
                "ORDER BY answers, queries.number * :stride % 2147483647 LIMIT :most",
                values,
            ).fetchall()
            fresh = [number for number, *_ in rows if number not in held][:count]
            done = db.execute("SELECT count(*) FROM votes WHERE worker = ?", [worker]).fetchone()
            last = db.execute(
                "SELECT query FROM votes WHERE worker = ? AND source = 'page' "
                "ORDER BY number DESC LIMIT 1",
                [worker],
            ).fetchone()
            return {
                "pairs": [_pair(db, number, worker) for number in fresh],
                "done": done[0],
                "remaining": rows[0][1] if rows else 0,
                "last": last and last[0],
            }

    def vote(self, worker: str, left: object, right: object, choice: object) -> dict[str, Any]:
        """Store a first vote. A repeat changes nothing, and `kept` says whether it agrees."""
        with transaction(self._path, write=True) as db:
            vote = records.vote_on(records.find_query(db, left, right, add=False), worker, choice)
            earlier = db.execute(
                "SELECT choice FROM votes WHERE query = ? AND worker = ? AND source != 'simulated'",
                vote[:2],
            ).fetchone()
            if earlier is None:
                records.insert_votes(db, [vote], "page")
        return {"kept": earlier is None or earlier[0] == vote.choice}

    def undo(self, worker: str, query: int) -> dict[str, Any]:
        """Take back a vote from the page, and return its pair. A repeat changes nothing."""
        with transaction(self._path, write=True) as db:
            db.execute(
                "DELETE FROM votes WHERE query = ? AND worker = ? AND source = 'page'",
                [query, worker],
            )
            return _pair(db, query, worker)

    def has_nothing_to_show(self) -> bool:
        """Whether there are clips, and none has frames."""
        with transaction(self._path) as db:
            clips, shown = db.execute("SELECT count(*), count(frames) FROM clips").fetchone()
        return bool(clips and not shown)


def _hash(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(parts).encode())


def _pair(db: sqlite3.Connection, query: int, worker: str) -> dict[str, Any]:
    clips = db.execute(
        "SELECT clips.number, content_key, frames, height, width FROM queries "
        "JOIN clips ON clips.number IN (left_clip, right_clip) WHERE queries.number = ?",
        [query],
    ).fetchall()
    if not clips:
        raise ValueError(f"the study has no query {query}")
    # The sides are a coin's toss, which a reload repeats.
    left, right = (
        {"id": records.clip_id(number), "frames": frames, "height": height, "width": width}
        for number, _, frames, height, width in sorted(clips, key=lambda c: _hash(worker, query, c))
    )
    return {"query": query, "left": left, "right": right}
