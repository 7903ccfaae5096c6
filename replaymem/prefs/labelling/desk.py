"""What the page reads from a study and writes to it."""

from __future__ import annotations

import logging
import sqlite3
import threading
from collections.abc import Collection, Sequence
from typing import Any

import xxhash

from ..study import Study, contents, records, study_file, turns
from ..study.study_schema import NO_FRAMES
from ..tables.vote_ids import id_key
from .leases import Leases
from .offers import Openings, describe_pair


class StalePageError(ValueError):
    """The page was loaded for another study, or for another question."""

    def __init__(self) -> None:
        super().__init__("another study or question is now served here; reload the page")


class _VoteStandsError(Exception):
    """Rolls an undo back."""


class Desk:
    """Hands out pairs, and takes each worker's one vote on each.

    `page` is the `identity` that a page was given as it loaded, or None to take it on trust.
    A `turn` counts a worker's undos of one pair. A vote or an undo that bears an earlier one was
    held up on its way, and changes nothing.
    """

    def __init__(self, study: Study, votes_per_pair: int | None, question: str = "") -> None:
        self._path, self._wanted, self._question = study.path, votes_per_pair or 2**62, question
        self._leases, self._leasing, self._unshown = Leases(), threading.Lock(), 0
        self._turns: dict[tuple[str, int], int] = {}
        turns.count_answers(self._path)
        study_file.read(self._path, self._note_frameless)

    def identity(self, page: Any = None) -> str:
        """Another study may later lie at the same path, with the same clip ids."""
        if study_file.read(self._path, records.identity) is None:
            turns.count_answers(self._path)  # format 1 gets one as it is written to
        return study_file.read(self._path, self._identity, page)

    def _identity(self, db: sqlite3.Connection, page: Any) -> str:
        parts = records.identity(db), str(self._path.resolve()), self._question
        identity = xxhash.xxh3_128_hexdigest(ascii(parts).encode())
        if page not in (None, identity):
            raise StalePageError
        return identity

    def stamp(self, clip_id: object, expected: Any = None) -> str:
        return study_file.read(self._path, _checked_stamp, clip_id, expected)

    def known_as(self, name: str) -> str:
        """The spelling that this worker's earlier votes have, in whatever letter case."""
        return study_file.read(self._path, records.known_as, name)

    def offer(
        self,
        worker: str,
        held: Sequence[int],
        count: int,
        unplayable: Collection[int] = (),
        standing: Collection[int] = (),
    ) -> dict[str, Any]:
        """Up to `count` more pairs, those `held` that are no longer needed, and the progress.

        `last` is the vote that an undo would take back, passing over those that are `standing`.
        """
        while True:
            more_to_count = turns.count_some_answers(self._path)
            with self._leasing:
                offer = study_file.read(
                    self._path, self._offer, worker, held, count, unplayable, standing
                )
            if offer["remaining"] or not more_to_count:
                return offer

    def _offer(
        self,
        db: sqlite3.Connection,
        worker: str,
        held: Sequence[int],
        count: int,
        unplayable: Collection[int],
        standing: Collection[int],
    ) -> dict[str, Any]:
        openings = Openings(db, worker, self._wanted, unplayable)
        leased = self._leases.of_others(worker)
        kept = [query for query in held if openings.is_open(query, leased)]
        fresh = openings.fresh(kept, count + len(held) - len(kept), leased)
        if count and not (kept or fresh):  # nobody waits for a pair that another has only loaded
            fresh = openings.fresh([], 1, self._leases.of_others(worker, on_screen=True))
            for query in fresh:
                self._leases.take_over(query)
        self._leases.hold(worker, kept + fresh)
        self._note_frameless(db)
        last = db.execute(
            "SELECT query FROM votes INDEXED BY page_votes WHERE worker = ? AND source = 'page' "
            f"AND query NOT IN ({', '.join(map(str, standing))}) ORDER BY number DESC LIMIT 1",
            [worker],
        ).fetchone()
        return {
            "pairs": [
                describe_pair(db, query, worker) | {"turn": self._turn(worker, query)}
                for query in fresh
            ],
            "dropped": [query for query in held if query not in kept],
            "done": openings.done,
            "remaining": openings.remaining,
            "unshown": openings.unshown,
            "last": last and {"query": last[0], "turn": self._turn(worker, last[0])},
        }

    def _turn(self, worker: str, query: int) -> int:
        return self._turns.get((id_key(worker), query), 0)

    def _is_late(self, worker: str, query: int, turn: int | None) -> bool:
        if turn is not None and turn > self._turn(worker, query):  # the server has restarted
            self._turns[id_key(worker), query] = turn
        return turn is not None and turn < self._turn(worker, query)

    def _note_frameless(self, db: sqlite3.Connection) -> None:
        select = "SELECT coalesce(sum(queries), 0) FROM levels WHERE answers = ?"
        (count,) = db.execute(select, [NO_FRAMES]).fetchone()
        if count > self._unshown:
            logging.getLogger("replaymem").warning(
                "%s pairs of %s cannot be shown, because a clip has no frames", count, self._path
            )
        self._unshown = count

    def vote(
        self,
        worker: str,
        left: object,
        right: object,
        choice: object,
        page: Any = None,
        stamps: Any = None,
        turn: int | None = None,
    ) -> dict[str, Any]:
        """Store a first vote. A repeat changes nothing, and `kept` says whether it agrees.

        An answer that the pair no longer needs is not stored, and `full` says so.
        """

        def store(db: sqlite3.Connection) -> tuple[int | None, dict[str, Any]]:
            self._identity(db, page)
            for clip, stamp in zip([left, right], stamps or (), strict=False):
                _checked_stamp(db, clip, stamp)
            query = records.find_query(db, (records.numbered(left), records.numbered(right)))
            if query is None:
                raise ValueError(f"the study has no query on {left} and {right}")
            vote = records.vote_on(query, worker, choice)
            if self._is_late(worker, vote.query, turn):
                return None, {"kept": False, "late": True}
            earlier = db.execute(
                "SELECT choice FROM live_votes "
                "WHERE query = ? AND worker = ? AND source != 'simulated'",
                vote[:2],
            ).fetchone()
            if earlier is not None:
                return vote.query, {"kept": earlier[0] == vote.choice}
            reclaimed = self._leases.reclaimed_by_others(worker, vote.query)
            if (
                vote.choice != "skip"
                and records.count_answers(db, vote.query, reclaimed) >= self._wanted
            ):
                return vote.query, {"kept": False, "full": True}
            records.insert_vote(db, vote, "page")
            return vote.query, {"kept": True}

        with self._leasing:
            query, reply = study_file.write(self._path, store)
            if query is not None:
                self._leases.release(worker, query)
        return reply

    def undo(
        self,
        worker: str,
        query: int,
        page: Any = None,
        turn: int | None = None,
        unplayable: Collection[int] = (),
    ) -> dict[str, Any]:
        """Take back a vote from the page, and return its pair. A repeat changes nothing.

        A vote that could not be cast again is kept, and `stands` says so.
        """

        def take_back(db: sqlite3.Connection) -> bool:
            self._identity(db, page)
            delete = "DELETE FROM votes WHERE query = ? AND worker = ? AND source = 'page'"
            if (
                self._is_late(worker, query, turn)
                or not db.execute(delete, [query, worker]).rowcount
            ):
                return False
            on_screen = self._leases.of_others(worker, on_screen=True)
            if not Openings(db, worker, self._wanted, unplayable).is_open(query, on_screen):
                raise _VoteStandsError
            return True

        pair = study_file.read(self._path, describe_pair, query, worker)
        if not all(self._can_show(pair[side]["id"]) for side in ["left", "right"]):
            return {"stands": True}
        with self._leasing:
            try:
                if study_file.write(self._path, take_back):
                    self._turns[id_key(worker), query] = self._turn(worker, query) + 1
                    self._leases.reclaim(worker, query)
            except _VoteStandsError:
                return {"stands": True}
            return pair | {"turn": self._turn(worker, query)}

    def _can_show(self, clip_id: str) -> bool:
        try:
            return contents.frames(self._path, records.numbered(clip_id)) is not None
        except ValueError:
            return False


def _checked_stamp(db: sqlite3.Connection, clip_id: object, expected: Any) -> str:
    if expected not in (None, stamp := records.stamp(db, records.numbered(clip_id))):
        raise StalePageError
    return stamp
