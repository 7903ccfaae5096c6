"""`Study`: a durable store of clips, queries and votes."""

from __future__ import annotations

import logging
import os
import sqlite3
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._util.coerce import to_count, to_real
from .. import values
from ..aggregation import Consensus
from ..crowd import Crowd
from ..database import PrefDB, Seed
from ..names import name_array
from ..tables import vote_table
from . import adding, contents, exchange, listing, records, simulation, study_file, turns
from .records import Queries, StudyVotes


class Study:
    """Clips, the pairs of them to ask about, and every vote, in one SQLite file.

    Any number of threads and processes may use it at once. Each call is on disk when it returns,
    and a refused one changes nothing.

    A call that adds many rows writes in short transactions, so that labellers hardly wait. Its rows
    still appear all at once, or not at all if it is killed. Reading a damaged clip raises
    `ValueError`.

    Parameters
    ----------
    create : bool
        Make the file if it is missing.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self.path = Path(path).absolute()
        study_file.prepare(self.path, create)

    def add_clips(
        self,
        clips: Iterable[Any],
        frames: Iterable[ArrayLike] | None = None,
        names: Iterable[str | int] | None = None,
    ) -> NDArray[np.str_]:
        """Store clips, such as those from `sample_sequences`, and return their ids.

        `frames` gives labellers a uint8 array of images for each. Without it they see the
        observations, if those are images. `names` are ids of your own, which every call, table
        and export then uses. The labelling page never shows them.

        Names must differ by more than letter case. A clip's frames may have 4,096 pixels a side,
        and 2**27 pixels in all.
        """
        if isinstance(clips, Mapping):
            raise TypeError("clips must be a list of clips, and is one dict")
        rows, missing = [], object()
        pairs = ((clip, None) for clip in clips)
        for clip, shown in (
            pairs if frames is None else zip_longest(clips, frames, fillvalue=missing)
        ):
            if clip is missing or shown is missing:
                raise ValueError("frames must have one entry for each clip")
            rows.append(contents.to_rows(clip, shown))
        named = [None] * len(rows) if names is None else list(map(records.clip_name, names))
        if len(named) != len(rows) or isinstance(names, str):
            raise ValueError("names must have one entry for each clip")
        with turns.sole_writer(self.path):
            return name_array(adding.add_clips(self.path, rows, named))

    def clip_ids(self) -> NDArray[np.str_]:
        """The id of every clip, oldest first."""
        return name_array(list(listing.clip_ids(self.path).values()))

    def clip(self, clip_id: str) -> Any:
        """A clip as it was given. A `Segment` comes back as a dict of `obs` and `reward`."""
        return contents.steps(self.path, study_file.read(self.path, records.clip_number, clip_id))

    def frames(self, clip_id: str) -> NDArray[np.uint8] | None:
        """What labellers see of a clip, or None if it has nothing to show."""
        return contents.frames(self.path, study_file.read(self.path, records.clip_number, clip_id))

    def add_queries(
        self, pairs: ArrayLike, answers: Iterable[Any] | None = None
    ) -> NDArray[np.int64]:
        """Ask about pairs of clip ids, and return their queries' numbers.

        A pair that is already there, in either order, keeps its query.

        Parameters
        ----------
        answers : optional
            For each pair, its known answer: 1 or "left", 0.5 or "tie", 0 or "right"; or None or
            NaN. A pair that has one is an attention check. Every labeller gets it, and it is part
            of the study's `gold`. A later answer replaces an earlier one.
        """
        listed = np.asarray(pairs, object)
        if listed.size and listed.shape[1:] != (2,):
            raise ValueError(f"pairs must have shape (count, 2), got {listed.shape}")
        known = (
            [None] * len(listed) if answers is None else list(map(records.known_choice, answers))
        )
        if len(known) != len(listed):
            raise ValueError(f"there are {len(listed):,} pairs, and {len(known):,} answers")
        with turns.sole_writer(self.path):
            added = adding.add_queries(self.path, list(zip(listed.tolist(), known, strict=True)))
        numbers, frameless = np.array(added, np.int64).reshape(-1, 2).T
        if frameless.any() and contents.any_has_frames(self.path):  # so people are to see it
            example = " and ".join(map(str, listed[frameless.argmax()]))
            logging.getLogger("replaymem").warning(
                "%s of these pairs, such as %s, cannot be shown to labellers, because a clip has "
                "no frames; pass frames= to add_clips",
                frameless.sum(),
                example,
            )
        return np.array(numbers)

    def queries(self) -> Queries:
        """Every pair that is up for votes, with the ids of its two clips."""
        numbers, *sides = listing.queries(self.path)
        ids = listing.clip_ids(self.path)
        names, order = list(ids.values()), np.array(list(ids))
        return Queries(numbers.copy(), *(name_array(names, order.searchsorted(s)) for s in sides))

    def gold(self) -> dict[int, float]:
        """The known label of each query that is an attention check."""
        return listing.gold(self.path)

    def add_vote(self, left: str, right: str, choice: str, worker: str) -> None:
        """Record "left", "right", "tie", or "skip" for "can't tell". A new pair becomes a query."""

        def add(db: sqlite3.Connection) -> None:
            query = records.add_query(db, records.clip_pair(db, left, right), None)
            known = records.known_as(db, records.worker_name(worker), case_sensitive=True)
            records.insert_vote(db, records.vote_on(query, known, choice), "call")

        study_file.write(self.path, add)

    def votes(self) -> StudyVotes:
        """The votes that have been cast, as arrays with an entry for each."""
        cast, time = listing.votes(self.path)
        workers = name_array(cast.names, cast.worker)
        return StudyVotes(cast.query, workers, cast.label, time, cast.swapped, cast.simulated)

    def simulate(
        self,
        crowd: Crowd | None = None,
        votes_per_query: int = 1,
        *,
        teacher: str = "oracle",
        threshold: float | None = None,
        reward: str | None = None,
        name: str | None = None,
        seed: Seed = None,
    ) -> int:
        """Add simulated votes, from the clips' true rewards. Returns how many.

        The `teacher` votes alone, or gives the truth that a `crowd` reports with mistakes. Its
        workers are called `name` and a number. Queries that any worker of that name has voted on
        are left alone.

        Parameters
        ----------
        reward : str, optional
            The extra, or the key of each clip, that holds the true rewards. The default is
            "reward", which is refused for clips that were cut after the buffer's `relabel`.
        """
        name = records.worker_name(name or f"simulated {teacher if crowd is None else 'crowd'}")
        if to_count("votes_per_query", votes_per_query, 1) > 1 and crowd is None:
            raise ValueError("a teacher alone votes once a query; pass a crowd")
        with turns.sole_writer(self.path):
            votes = simulation.Simulation(crowd, votes_per_query, teacher, threshold, reward, name)
            return votes.add_to(self.path, seed)

    def aggregate(self, method: str = "mace", *, simulated: bool | None = None) -> Consensus:
        """`aggregate` on the votes and `gold`, without "can't tell".

        Simulated votes count only on pairs that have no real answer. `simulated` keeps one kind.

        Real and simulated workers are judged apart, so neither changes the other's reliability.
        """
        votes = listing.votes(self.path).cast
        kept = votes if simulated is None else votes.select(votes.simulated == simulated)
        return kept.consensus(method, self.gold())

    def pref_dbs(
        self,
        validation: float = 0.2,
        method: str = "mace",
        *,
        simulated: bool | None = None,
        split_by: str = "pair",
    ) -> tuple[PrefDB, PrefDB]:
        """A training and a validation database, with a soft label for each pair that has a vote.

        About the share `validation` of the pairs goes to the second. Its two clips alone decide
        which database a pair is in, so it stays there as the study grows.

        With ``split_by="clip"``, each clip belongs to one database, so validation shows how a model
        does on clips that it has never seen. Pairs with a clip from each are left out.
        """
        share = to_real("validation", validation, 1)
        if split_by not in ("pair", "clip"):
            raise ValueError(f"split_by must be 'pair' or 'clip', got {split_by!r}")
        consensus = self.aggregate(method, simulated=simulated)
        queries = listing.queries(self.path)
        pairs = queries[1:, np.searchsorted(queries[0], consensus.queries)]
        keys = listing.content_keys(self.path)
        # Of clips with the same content, the first stands for all.
        clips = {keys[number]: number for number in np.unique(pairs)[::-1].tolist()}
        packed = turns.read_each(self.path, contents.packed_steps, [*clips.values()])
        blobs = dict(zip(clips, packed, strict=True))
        splits: list[list[tuple[int, int, Any]]] = [[], []]
        for left, right, label in zip(*pairs.tolist(), consensus.soft_labels.tolist(), strict=True):
            if (side := _side(keys[left], keys[right], share, split_by)) is not None:
                splits[side].append((keys[left], keys[right], (label, 1 - label)))
        train, held_out = PrefDB(np.inf), PrefDB(np.inf)
        train._fill(splits[False], blobs)
        held_out._fill(splits[True], blobs)
        return train, held_out

    def import_votes(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Mapping[str, str] | None = None,
        choices: Mapping[Any, str] | None = None,
        case_sensitive: bool = False,
    ) -> int:
        """Add the votes in a CSV, TSV, JSON or .xlsx file that are not yet here. Returns how many.

        Of a workbook, the one sheet that has the columns is read. Without a column of workers,
        every vote counts alike, and a table is recognised by its votes, even in another order or
        with more rows below. In Chatbot Arena's layout, `model_a` and `model_b` are the sides,
        `judge` is the worker, and a tie is `tie`, `tie (bothbad)` or `both_bad`. A table may have 1
        GiB, and 100 lines above its header, and an id 1,000 characters.

        Parameters
        ----------
        columns : dict, optional
            The file's names for any of left, right, choice, winner, loser, worker and context.
            An id that lies in several columns is written as "run+clip".
        choices : dict, optional
            What the file's values mean, such as ``{0: "left", 1: "right"}``.
        case_sensitive : bool
            Take workers' names literally: keep Ann and ann apart, and 007 and 7, and accept NA.

        Raises
        ------
        ValueError
            With the line of the first bad row. Nothing is imported.
        """
        table = vote_table.read_votes(path, columns, choices, case_sensitive)
        added = exchange.import_table(self.path, table, os.fspath(path), case_sensitive)
        if table.skipped:
            logging.getLogger("replaymem").warning("%s: %s", path, table.skipped_note())
        return added

    def export_pairs(
        self, folder: str | os.PathLike[str], *, unvoted: bool = False, fps: float = 15
    ) -> int:
        """Write a new folder with `pairs.csv` and the clips, for an outside platform.

        Sides are shuffled, and rewards left out. With `unvoted`, only pairs that have no real vote
        go, and the attention checks, which are mixed in. Returns how many pairs.
        """
        numbers, *sides = listing.queries(self.path)
        votes = listing.votes(self.path).cast
        checks = list(self.gold())
        voted: ArrayLike = votes.query[~votes.simulated] if unvoted else []
        is_wanted = ~np.isin(numbers, voted) | np.isin(numbers, checks)
        pairs = np.stack(sides, axis=1)[is_wanted]
        exchange.export_pairs(self.path, Path(folder), pairs, fps, shuffle=bool(checks))
        return len(pairs)

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r})"


def _side(one: int, other: int, share: float, split_by: str) -> bool | None:
    """Whether a pair is held out, by its clips' keys. None if it is in neither database."""
    if split_by == "pair":
        return values.pair_key(one, other) < share * 2**63
    # With this share of the clips held out, `share` of the pairs that are kept are.
    of_clips = share**0.5 / (share**0.5 + (1 - share) ** 0.5)
    sides = {values.pair_key(key, key) < of_clips * 2**63 for key in (one, other)}
    return sides.pop() if len(sides) == 1 else None
