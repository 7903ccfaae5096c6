"""What the page reads from a study and writes to it."""

from __future__ import annotations

import collections
import itertools
import sqlite3
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from ...formats import study_file
from ...formats.study_schema import SHUFFLED
from ..study import Study, records, turns

_SPANS = 256  # of the shuffled queries; each worker goes through them in an order of their own
_SPAN_WIDTH = 2**31 // _SPANS


class Desk:
    """Hands out pairs, and takes each worker's one vote on each.

    Pairs with the fewest answers go first, in an order of each worker's own, so that labellers
    who work at once seldom meet.
    """

    def __init__(self, study: Study, votes_per_pair: int | None) -> None:
        self._path, self._wanted = study.path, votes_per_pair or 2**62
        turns.count_answers(self._path)

    def known_as(self, name: str) -> str:
        """The spelling that this worker's earlier votes have, in whatever letter case."""
        return study_file.read(self._path, records.known_as, name)

    def offer(self, worker: str, held: Sequence[int], count: int) -> dict[str, Any]:
        """Up to `count` pairs other than those `held`, and the worker's progress."""
        while True:
            more_to_count = turns.count_some_answers(self._path)
            offer = study_file.read(self._path, self._offer, worker, held, count)
            if offer["remaining"] or not more_to_count:
                return offer

    def _offer(
        self, db: sqlite3.Connection, worker: str, held: Sequence[int], count: int
    ) -> dict[str, Any]:
        """It reads this worker's own votes, and nothing else that grows with the study."""
        # The table's own index answers without the rows, and will do unless some are hidden.
        votes = (
            "live_votes" if db.execute("SELECT unfinished FROM batches").fetchone()[0] else "votes"
        )
        done = db.execute(f"SELECT count(*) FROM {votes} WHERE worker = ?", [worker]).fetchone()[0]
        levels, fresh = self._open_levels(db, votes, worker), list[int]()
        spans = np.random.default_rng(_hash(worker)).permutation(_SPANS) * _SPAN_WIDTH
        for level, start in itertools.product(levels, spans.tolist()):
            if len(fresh) >= count:
                break
            rows = db.execute(
                f"SELECT number FROM queries WHERE answers = ? AND {SHUFFLED} BETWEEN ? AND ? AND "
                "NOT EXISTS (SELECT 1 FROM live_votes WHERE worker = ? AND query = queries.number) "
                f"ORDER BY {SHUFFLED} LIMIT ?",
                [level, start, start + _SPAN_WIDTH - 1, worker, len(held) + count],
            ).fetchall()
            fresh += [number for (number,) in rows if number not in held]
        last = db.execute(
            "SELECT query FROM votes INDEXED BY page_votes WHERE worker = ? AND source = 'page' "
            "ORDER BY number DESC LIMIT 1",
            [worker],
        ).fetchone()
        return {
            "pairs": [_pair(db, number, worker) for number in fresh[:count]],
            "done": done,
            "remaining": sum(levels.values()),
            "last": last and last[0],
        }

    def _open_levels(self, db: sqlite3.Connection, votes: str, worker: str) -> dict[int, int]:
        """How many pairs are left for the worker, by their number of answers, fewest first."""
        select = "SELECT answers, queries FROM levels WHERE answers < ? ORDER BY answers"
        levels = collections.Counter(dict(db.execute(select, [self._wanted]).fetchall()))
        voted = db.execute(
            "SELECT answers, count(*) FROM queries "
            f"WHERE number IN (SELECT query FROM {votes} WHERE worker = ?) GROUP BY +answers",
            [worker],
        ).fetchall()
        return levels - collections.Counter(dict(voted))

    def vote(self, worker: str, left: object, right: object, choice: object) -> dict[str, Any]:
        """Store a first vote. A repeat changes nothing, and `kept` says whether it agrees."""

        def store(db: sqlite3.Connection) -> bool:
            query = records.find_query(db, records.clip_pair(db, left, right))
            if query is None:
                raise ValueError(f"the study has no query on {left} and {right}")
            vote = records.vote_on(query, worker, choice)._replace(worker=worker)
            earlier = db.execute(
                "SELECT choice FROM live_votes "
                "WHERE query = ? AND worker = ? AND source != 'simulated'",
                vote[:2],
            ).fetchone()
            if earlier is None:
                records.insert_vote(db, vote, "page")
            return earlier is None or earlier[0] == vote.choice

        return {"kept": study_file.write(self._path, store)}

    def undo(self, worker: str, query: int) -> dict[str, Any]:
        """Take back a vote from the page, and return its pair. A repeat changes nothing."""

        def take_back(db: sqlite3.Connection) -> dict[str, Any]:
            db.execute(
                "DELETE FROM votes WHERE query = ? AND worker = ? AND source = 'page'",
                [query, worker],
            )
            return _pair(db, query, worker)

        return study_file.write(self._path, take_back)

    def has_nothing_to_show(self) -> bool:
        """Whether there are clips, and none has frames."""
        select = "SELECT count(*), count(frames) FROM live_clips"
        clips, shown = study_file.read(self._path, lambda db: db.execute(select).fetchone())
        return bool(clips and not shown)


def _hash(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(parts).encode())


def _pair(db: sqlite3.Connection, query: int, worker: str) -> dict[str, Any]:
    clips = db.execute(
        "SELECT clips.number, content_key, frames, height, width FROM live_queries AS queries "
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
