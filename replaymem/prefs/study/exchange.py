"""Trades pairs and votes with an outside labelling platform."""

from __future__ import annotations

import collections
import functools
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.coerce import to_real
from ...formats.atomic import create_folder_atomically
from ...formats.spreadsheet import write_table
from ...formats.vote_table import VoteTable
from . import pictures, records


def import_table(db: sqlite3.Connection, table: VoteTable, name: str, case_sensitive: bool) -> int:
    """A vote is new if the table has it more times than the study does."""
    held = collections.Counter(db.execute("SELECT query, worker, choice FROM votes"))
    known = {worker: worker for _, worker, _ in held}
    if not case_sensitive:
        known |= {
            worker.casefold(): worker for worker in sorted(known) if worker.casefold() not in known
        }
    query_of = functools.cache(functools.partial(records.find_query, db, add=True))
    votes = []
    for left, right, label, worker, line in zip(*table[:5], strict=True):
        spelled = known.get(worker) or known.get(worker if case_sensitive else worker.casefold())
        try:
            vote = records.vote_on(
                query_of(left, right), spelled or worker, records.choice_of(label)
            )
        except ValueError as error:
            raise ValueError(f"{name}, line {line}: {error}") from None
        held[vote[:3]] -= 1
        if held[vote[:3]] < 0:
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
