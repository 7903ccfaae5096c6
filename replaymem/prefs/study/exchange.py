"""Trades pairs and votes with an outside labelling platform."""

from __future__ import annotations

import collections
import functools
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..._os.folders import create_folder_atomically
from ..._util.coerce import to_real
from ..reports import ANONYMOUS
from ..tables.spreadsheet import write_table
from ..tables.vote_ids import id_key, number_clash, numbers_in
from ..tables.vote_table import VoteTable
from . import adding, contents, listing, pictures, records, study_file, turns


def import_table(path: Path, table: VoteTable, name: str, case_sensitive: bool) -> int:
    """A vote is new if the table has it more times than the study does."""
    pairs = _clip_pairs(path, table, name)
    with turns.sole_writer(path):
        if table.is_anonymous:
            table, pairs = _anonymous_rest(path, table, pairs)
        workers, contexts = _checked_workers(table, name), _contexts(path, table, pairs, name)
        study_file.write(path, lambda db: None)  # format 1 has no list of workers to look in
        known = turns.read_each(
            path, lambda db, worker: records.known_as(db, worker, case_sensitive), workers
        )
        if not case_sensitive:
            _refuse_respelled_numbers(path, table, name, known)
        spelling = dict(zip(workers, known, strict=True))
        key_of = functools.cache(lambda worker: id_key(worker, case_sensitive))
        distinct = list(dict.fromkeys(pairs))
        found = turns.read_each(path, records.find_query, distinct)
        queries = {pair: query for pair, query in zip(distinct, found, strict=True) if query}
        asked = sorted({number for number, _ in queries.values()})
        held = collections.Counter(
            (query, key_of(worker), choice)
            for earlier in turns.read_each(path, _votes_on, asked)
            for query, worker, choice in earlier
        )
        new = []
        for pair, worker, label in zip(pairs, table.worker, table.label, strict=True):
            choice = records.choice_of(label)
            if pair in queries:
                vote = records.vote_on(queries[pair], worker, choice)
                if held[key := (vote.query, key_of(worker), vote.choice)]:
                    held[key] -= 1
                    continue
            new.append((pair, spelling[worker], choice))
        adding.add_votes(path, new, queries, "table")
        for part in turns.in_parts([(*pair, context) for pair, context in contexts.items()]):
            study_file.write(path, _note_contexts, part)
    return len(new)


def _clip_pairs(path: Path, table: VoteTable, name: str) -> list[records.Pair]:
    ids = list({*table.left, *table.right})
    numbers = dict(zip(ids, turns.read_each(path, records.find_clip, ids), strict=True))
    pairs = []
    for left, right, origin in zip(table.left, table.right, table.origin, strict=True):
        for clip in (left, right):
            if numbers[clip] is None:
                raise ValueError(f"{name}, {origin}: the study has no clip {clip!r}")
        if numbers[left] == numbers[right]:
            raise ValueError(f"{name}, {origin}: {left} cannot be compared with itself")
        pairs.append((numbers[left], numbers[right]))
    return pairs


def _anonymous_rest(
    path: Path, table: VoteTable, pairs: list[records.Pair]
) -> tuple[VoteTable, list[records.Pair]]:
    """The rows after those of an earlier table, credited to a name that sums all the votes up.

    So the same votes in any order add nothing, and a table that has grown adds only its new rows.
    """
    select = "SELECT DISTINCT worker FROM live_votes WHERE worker > ? AND worker < ?"
    earlier = {name for (name,) in study_file.select(path, select, ANONYMOUS, f"{ANONYMOUS}g")}
    total, start, name = 0, 0, ""
    for row, (pair, label) in enumerate(zip(pairs, table.label, strict=True), 1):
        vote = sorted(pair), label if pair[0] < pair[1] else 1 - label
        total += xxhash.xxh3_64_intdigest(ascii(vote).encode())
        name = f"{ANONYMOUS}{total % 2**48:012x}"
        start = row if name in earlier else start
    rest = {
        column: getattr(table, column)[start:]
        for column in ["left", "right", "label", "origin", "context"]
    }
    return table._replace(**rest, worker=[name] * (len(pairs) - start)), pairs[start:]


def _contexts(
    path: Path, table: VoteTable, pairs: list[records.Pair], name: str
) -> dict[records.Pair, str]:
    """Each pair's, which must be the one that it had in any earlier table."""
    if not any(table.context):
        return {}
    ordered = [(min(pair), max(pair)) for pair in pairs]
    distinct = list(dict.fromkeys(ordered))
    contexts = dict(zip(distinct, turns.read_each(path, _context_of, distinct), strict=True))
    for pair, context, origin in zip(ordered, table.context, table.origin, strict=True):
        contexts[pair] = earlier = contexts[pair] or context
        if earlier != context and id_key(earlier) != id_key(context):
            raise ValueError(
                f"{name}, {origin}: this pair has the contexts {earlier!r} and {context!r}, but "
                "a study has one question; use one for each, or pool them with --column context="
            )
    return contexts


def _context_of(db: sqlite3.Connection, pair: records.Pair) -> Any:
    select = "SELECT max(context) FROM contexts WHERE first_clip = ? AND second_clip = ?"
    return db.execute(select, pair).fetchone()[0]


def _note_contexts(db: sqlite3.Connection, rows: Sequence[tuple[int, int, str]]) -> None:
    db.executemany("INSERT OR IGNORE INTO contexts VALUES (?, ?, ?)", rows)


def _checked_workers(table: VoteTable, name: str) -> list[str]:
    workers = list(dict.fromkeys(table.worker))
    for worker in workers:
        try:
            records.worker_name(worker)
        except ValueError as error:
            origin = table.origin[table.worker.index(worker)]
            raise ValueError(f"{name}, {origin}: {error}") from None
    return workers


def _refuse_respelled_numbers(path: Path, table: VoteTable, name: str, workers: list[str]) -> None:
    """A table that a spreadsheet saved again would otherwise bring 007's votes anew, as 7's."""
    numbered = {number: w for w in workers for number in numbers_in(id_key(w))}
    if not numbered:
        return
    select = (
        "SELECT name FROM workers WHERE key < ':' "  # those that start as a number does
        "AND EXISTS (SELECT 1 FROM live_votes WHERE worker = name)"
    )
    earlier = {w for (w,) in study_file.select(path, select)}
    for other in earlier:
        for worker in map(numbered.get, numbers_in(id_key(other))):
            if worker is not None and worker not in earlier:
                origin = table.origin[table.worker.index(worker)]
                raise ValueError(f"{name}, {origin}: {number_clash(worker, other, 'in the study')}")


def _votes_on(db: sqlite3.Connection, query: int) -> list[Any]:
    select = "SELECT query, worker, choice FROM live_votes WHERE query = ?"
    return db.execute(select, [query]).fetchall()


def export_pairs(
    path: Path, target: Path, pairs: NDArray[np.int64], fps: float, shuffle: bool
) -> None:
    """A file is named by its clip's number, since labellers may see that and names may tell."""
    from tqdm import tqdm

    if not 0.1 <= to_real("fps", fps) <= 50:
        raise ValueError(f"fps must be from 0.1 to 50, got {fps}")
    ids, files = listing.clip_ids(path), {}
    with create_folder_atomically(target) as folder:
        (folder / "clips").mkdir()
        for clip in tqdm(np.unique(pairs).tolist(), "Writing clips", unit="clip", disable=None):
            frames = contents.frames(path, clip)
            files[clip] = f"clips/{records.clip_id(clip)}.{'npz' if frames is None else 'gif'}"
            if frames is None:
                np.savez(folder / files[clip], **dict(_arrays("clip", contents.steps(path, clip))))
            else:
                (folder / files[clip]).write_bytes(pictures.animation(frames, fps))
        rng = np.random.default_rng()
        shown = rng.permuted(rng.permutation(pairs) if shuffle else pairs, axis=1).tolist()
        with (folder / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
            header = ["left", "right", "left_clip", "right_clip", "choice", "worker"]
            rows = ([ids[a], ids[b], files[a], files[b], "", ""] for a, b in shown)
            write_table(file, header, rows)


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each array of a clip under a dotted name, but for rewards."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {key: [step[key] for step in value] for key in value[0]}
    if not isinstance(value, dict | tuple):
        yield name, value
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        if "reward" not in str(key).casefold():
            yield from _arrays(f"{name}.{key}", part)
