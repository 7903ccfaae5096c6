"""Trades pairs and votes with an outside labelling platform."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.coerce import to_real
from ...formats.atomic import create_folder_atomically
from ...formats.spreadsheet import write_table
from ...formats.study_file import transaction
from ...formats.vote_table import VoteTable
from . import pictures, records


def import_table(path: Path, table: VoteTable, name: str, case_sensitive: bool) -> int:
    """A vote is new if the table has it more times than the study does.

    All that can be is worked out before writing, so that labellers wait as little as possible.
    """
    with transaction(path) as db:
        clips = {records.clip_id(number) for (number,) in db.execute("SELECT number FROM clips")}
        known = {} if case_sensitive else records.spellings(db)
    for left, right, line in zip(table.left, table.right, table.line, strict=True):
        for clip in (left, right):
            if clip.lower() not in clips:
                raise ValueError(f"{name}, line {line}: the study has no clip {clip!r}")
    workers = {w: records.worker_name(known.get(w.casefold(), w)) for w in set(table.worker)}
    pairs = list(zip(table.left, table.right, strict=True))
    choices = list(map(records.choice_of, table.label))
    fold = str if case_sensitive else str.casefold

    with transaction(path, write=True) as db:
        queries = {pair: records.find_query(db, *pair, add=True) for pair in dict.fromkeys(pairs)}
        earlier = db.execute("SELECT query, worker, choice FROM votes")
        held = collections.Counter(
            (query, fold(worker), choice) for query, worker, choice in earlier
        )
        votes = []
        for pair, worker, choice in zip(pairs, table.worker, choices, strict=True):
            vote = records.oriented(queries[pair], workers[worker], choice)
            if held.get(key := (vote.query, fold(vote.worker), vote.choice)):
                held[key] -= 1
            else:
                votes.append(vote)
        records.insert_votes(db, votes, "table")
    return len(votes)


def export_pairs(
    target: Path,
    pairs: NDArray[np.str_],
    clip_of: Callable[[str], Any],
    frames_of: Callable[[str], pictures.Frames | None],
    fps: float,
) -> None:
    from tqdm import tqdm

    if not 0.1 <= to_real("fps", fps) <= 50:
        raise ValueError(f"fps must be from 0.1 to 50, got {fps}")
    files = {}
    with create_folder_atomically(target) as folder:
        (folder / "clips").mkdir()
        for name in tqdm(np.unique(pairs).tolist(), "Writing clips", unit="clip", disable=None):
            frames = frames_of(name)
            files[name] = f"clips/{name}.{'npz' if frames is None else 'gif'}"
            if frames is None:
                np.savez(folder / files[name], **dict(_arrays("clip", clip_of(name))))
            else:
                (folder / files[name]).write_bytes(pictures.animation(frames, fps))
        shown = np.random.default_rng().permuted(pairs, axis=1).tolist()
        with (folder / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
            header = ["left", "right", "left_clip", "right_clip", "choice", "worker"]
            write_table(file, header, ([a, b, files[a], files[b], "", ""] for a, b in shown))


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each array of a clip under a dotted name, but for rewards."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {key: [step[key] for step in value] for key in value[0]}
    if not isinstance(value, dict | tuple):
        yield name, value
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        if "reward" not in str(key):
            yield from _arrays(f"{name}.{key}", part)
