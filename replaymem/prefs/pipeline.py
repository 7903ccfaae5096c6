"""The crowd pipeline as files in one folder: clips, workers, preferences and then features."""

from __future__ import annotations

import bz2
import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._core.arrays import Draws
from .._files import old_pickle
from .._os.atomic import replace_atomically
from .._util.coerce import to_count
from .clips import Clip
from .crowd import Crowd
from .database import Seed
from .queries import draw_pairs
from .teachers import teach

Folder = str | os.PathLike[str]

_CLIPS, _WORKERS = "clips.pbz2", "synthetic_workers.npy"
_PARTS = [f"synthetic_preference_{number}.pbz2" for number in range(1, 11)]
_FEATURES = {"label_better": 1, "label_equal": 0.5, "label_worse": 0}


def read_pbz2(path: Path, trusted: bool) -> Any:
    with path.open("rb") as file, old_pickle.reading(path):
        return old_pickle.load(bz2.BZ2File(file), {}, trusted)


def _write_pbz2s(folder: Folder, names: list[str], values: Iterable[Any], title: str) -> None:
    """No file is replaced until all are written."""
    from tqdm import tqdm

    Path(folder).mkdir(parents=True, exist_ok=True)
    named = zip(names, values, strict=True)
    with contextlib.ExitStack() as files:
        for name, value in tqdm(named, title, len(names), unit="file", disable=None):
            file = files.enter_context(replace_atomically(Path(folder, name)))
            with bz2.BZ2File(file, "wb") as zipped:
                old_pickle.dump(value, zipped, {})
            file.flush()


def write_clips(folder: Folder, clips: Mapping[str, list[Clip]]) -> None:
    _write_pbz2s(folder, [_CLIPS], [dict(clips)], "Writing clips")


def write_workers(folder: Folder, crowd: Crowd) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replace_atomically(Path(folder, _WORKERS)) as file:
        np.save(file, crowd.reliability)


def _read_clips(path: Path, trusted: bool) -> tuple[list[Clip], Any]:
    """Every clip in order, and a column of their returns."""
    by_suffix = read_pbz2(path, trusted)
    with old_pickle.reading(path):
        clips = [
            {name: clip[name] for name in ["observation", "action", "reward"]}
            for group in by_suffix.values()
            for clip in group
        ]
        returns = np.array([np.sum(clip["reward"], dtype=np.float64) for clip in clips])
    return clips, returns[:, None]


def write_preferences(
    folder: Folder,
    count: int,
    votes_per_query: int,
    quota: int | None,
    *,
    seed: Seed = None,
    trusted: bool = False,
) -> int:
    """Have the folder's simulated workers vote on its clips. Returns how many votes that made."""
    each = to_count("the number of labels a query", votes_per_query, 1)
    queries = to_count("the number of preferences", count) // each
    clips, returns = _read_clips(Path(folder, _CLIPS), trusted)
    with Path(folder, _WORKERS).open("rb") as file, old_pickle.reading(Path(file.name)):
        reliability = Crowd(np.array(np.load(file.name, mmap_mode="r"))).reliability
    generator = Draws(seed).generator
    pairs = draw_pairs(len(clips), queries, replace=True, seed=generator)
    truth = teach(returns[pairs[:, 0]], returns[pairs[:, 1]])
    votes = Crowd(reliability, quota).vote(truth, each, seed=generator)

    def records(queries: Any) -> Any:
        places = (queries[:, None] * each + np.arange(each)).reshape(-1)
        part = np.empty(len(places), object)
        for index, place in enumerate(places.tolist()):
            label = float(votes.label[place])
            record = {"label": label if label == 0.5 else int(label)}
            record["worker_id"] = int(votes.worker[place])
            for side, clip_id in enumerate(pairs[place // each].tolist(), 1):
                record |= {f"{name}{side}": value for name, value in clips[clip_id].items()}
                record[f"clip_id{side}"] = clip_id
            part[index] = record
        return part

    parts = map(records, np.array_split(np.arange(queries), len(_PARTS)))
    _write_pbz2s(folder, _PARTS, parts, "Writing preferences")
    return queries * each


def add_features(folder: Folder, votes_per_query: int, *, trusted: bool = False) -> None:
    """Add to each vote the workers who gave each label on its query, padded with -1."""
    each = to_count("the number of labels a query", votes_per_query, 1)

    runs: list[int] = []

    def with_features(name: str) -> Any:
        path = Path(folder, name)
        records = read_pbz2(path, trusted)
        with old_pickle.reading(path):
            votes = [(r["clip_id1"], r["clip_id2"], r["label"], r["worker_id"]) for r in records]
        runs.extend(len(list(run)) for _, run in itertools.groupby(vote[:2] for vote in votes))
        # A pair may be drawn twice running, but not every one of many.
        if name == _PARTS[-1] and len(runs) >= 10 and math.gcd(*runs) > each:
            raise ValueError(f"{folder} holds {math.gcd(*runs)} labels a query, and not {each}")
        for start in range(0, len(votes), each):
            query = votes[start : start + each]
            if len(query) < each or any(vote[:2] != query[0][:2] for vote in query):
                raise ValueError(f"{path} does not hold {each} consecutive labels for each query")
            for feature, label in _FEATURES.items():
                workers = [worker for *_, given, worker in query if given == label]
                for record in records[start : start + each]:
                    record[feature] = workers + [-1] * (each - len(workers))
        return records

    _write_pbz2s(folder, _PARTS, map(with_features, _PARTS), "Adding features")
