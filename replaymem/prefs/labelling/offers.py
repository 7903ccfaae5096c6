"""Finds a worker's next pairs. It reads their own votes, and nothing that grows with the study."""

from __future__ import annotations

import collections
import itertools
import json
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from ..study import records
from ..study.study_schema import CHECK, NO_FRAMES, SHUFFLED

_SPANS = 256  # of the shuffled queries; each worker goes through them in an order of their own
_SPAN_WIDTH = 2**31 // _SPANS
_CHECK_EVERY = 10
_NOT_VOTED = "NOT EXISTS (SELECT 1 FROM live_votes WHERE worker = ? AND query = queries.number)"


class Openings:
    """What is left for one worker, who cannot play the `unplayable` clips."""

    def __init__(
        self, db: sqlite3.Connection, worker: str, wanted: int, unplayable: Collection[int]
    ) -> None:
        self._db, self._worker, self._wanted = db, worker, wanted
        listed = json.dumps(sorted(unplayable))[1:-1]
        self._playable = f"left_clip NOT IN ({listed}) AND right_clip NOT IN ({listed})"
        # The table's own index answers without the rows, and will do unless some are hidden.
        is_unfinished = db.execute("SELECT unfinished FROM batches").fetchone()[0]
        votes = "live_votes" if is_unfinished else "votes"
        (self.done,) = db.execute(
            f"SELECT count(*) FROM {votes} WHERE worker = ?", [worker]
        ).fetchone()
        levels = self._tally("answers, queries FROM levels WHERE answers < ? ORDER BY 1", wanted)
        self.unshown = levels.pop(NO_FRAMES, 0)
        levels -= self._tally(
            "answers, count(*) FROM queries "
            f"WHERE number IN (SELECT query FROM {votes} WHERE worker = ?) GROUP BY +answers",
            worker,
        )
        self.remaining = levels.total()
        if unplayable:
            levels -= self._tally(
                f"answers, count(*) FROM queries WHERE NOT ({self._playable}) AND {_NOT_VOTED} "
                "GROUP BY +answers",
                worker,
            )
            self.unshown += self.remaining - levels.total()
            self.remaining = levels.total()
        self._levels = levels

    def _tally(self, select: str, value: Any) -> collections.Counter[int]:
        return collections.Counter(dict(self._db.execute(f"SELECT {select}", [value]).fetchall()))

    def is_open(self, query: int, leased: Mapping[int, int]) -> bool:
        select = (
            f"SELECT answers FROM queries WHERE number = ? AND {self._playable} AND {_NOT_VOTED}"
        )
        (level,) = self._db.execute(select, [query, self._worker]).fetchone() or [None]
        return level not in (None, NO_FRAMES) and self._has_room(query, level, leased)

    def _has_room(self, query: int, level: int, leased: Mapping[int, int]) -> bool:
        return level == CHECK or level + leased.get(query, 0) < self._wanted

    def fresh(self, held: Sequence[int], count: int, leased: Mapping[int, int]) -> list[int]:
        """Those with the fewest answers go first, and one at a random place in ten is a check."""

        def at(levels: list[int]) -> Iterator[int]:
            for level in levels:
                for query in self._at(level, len(held) + len(leased) + count):
                    if query not in held and self._has_room(query, level, leased):
                        yield query

        checks = at([CHECK] * (CHECK in self._levels))
        others = at([level for level in self._levels if level != CHECK])
        found: list[int] = []
        for _ in range(count):
            is_check = CHECK in self._levels and self._is_check_due([*held, *found])
            first, second = (checks, others) if is_check else (others, checks)
            found += itertools.islice(itertools.chain(first, second), 1)
        return found

    def _is_check_due(self, ahead: list[int]) -> bool:
        """Whether the pair after those that the worker has done, and those `ahead`, is one."""
        own = "FROM votes INDEXED BY page_votes WHERE worker = ? AND source = 'page'"
        (done,) = self._db.execute(f"SELECT count(*) {own}", [self._worker]).fetchone()
        block, place = divmod(done + len(ahead), _CHECK_EVERY)
        if place < _hash(self._worker, block, records.identity(self._db)) % _CHECK_EVERY:
            return False
        latest = self._db.execute(
            f"SELECT query {own} ORDER BY number DESC LIMIT ?", [self._worker, place]
        ).fetchall()
        in_block = [*ahead[::-1], *(query for (query,) in latest)][:place]
        return all(self._level(query) != CHECK for query in in_block)

    def _level(self, query: int) -> Any:
        select = "SELECT answers FROM queries WHERE number = ?"
        return self._db.execute(select, [query]).fetchone()[0]

    def _at(self, level: int, most: int) -> Iterator[int]:
        spans = np.random.default_rng(_hash(self._worker)).permutation(_SPANS) * _SPAN_WIDTH
        for start in spans.tolist():
            rows = self._db.execute(
                f"SELECT number FROM queries WHERE answers = ? AND {SHUFFLED} BETWEEN ? AND ? AND "
                f"{self._playable} AND {_NOT_VOTED} ORDER BY {SHUFFLED} LIMIT ?",
                [level, start, start + _SPAN_WIDTH - 1, self._worker, most],
            ).fetchall()
            yield from (number for (number,) in rows)


def _hash(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(parts).encode())


def describe_pair(db: sqlite3.Connection, query: int, worker: str) -> dict[str, Any]:
    """With the clips' numbers and never their names, which may say which is better."""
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
        | {"stamp": records.stamp(db, number)}
        for number, _, frames, height, width in sorted(clips, key=lambda c: _hash(worker, query, c))
    )
    return {"query": query, "left": left, "right": right}
