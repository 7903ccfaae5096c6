"""What LeRobot's trainer, samplers and policies ask of a dataset's `meta`."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.optional import needs
from ...datasets.readers.folder import damaged
from ...datasets.readers.lerobot_meta import Meta
from ...fields import Field

Stats = dict[str, dict[str, NDArray[Any]]]

_MOST_EPISODES = 10_000_000
_SYMPTOMS = ValueError, TypeError, LookupError, AttributeError, RecursionError


class EpisodeTable:
    """Gives a column by its name, and an episode's dict by its number."""

    def __init__(self, meta: Meta) -> None:
        if (count := max(meta.episodes, default=-1) + 1) > _MOST_EPISODES:
            raise ValueError(f"{meta.folder.root} numbers an episode above {_MOST_EPISODES:,}")
        listed = [meta.episodes.get(number) for number in range(count)]  # samplers go by position
        lengths = [episode.length if episode else 0 for episode in listed]
        bounds = np.cumsum([0, *lengths]).tolist()
        self._columns: dict[str, list[Any]] = {
            "episode_index": list(range(count)),
            "length": lengths,
            "dataset_from_index": bounds[:-1],
            "dataset_to_index": bounds[1:],
            "tasks": [episode.tasks if episode else [] for episode in listed],
        }

    def __len__(self) -> int:
        return len(self._columns["length"])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._columns[key]
        return {name: column[key] for name, column in self._columns.items()}


class Metadata:
    """It describes the whole folder, but its features are those of the items."""

    has_language_columns = False

    def __init__(self, meta: Meta, repo_id: str, fields: Mapping[str, Field]) -> None:
        self.repo_id, self.root, self.fps = repo_id, meta.folder.root, meta.fps
        self.robot_type = meta.info.get("robot_type")
        self.features = {
            key: _as_loaded(feature, fields[key])
            for key, feature in meta.features.items()
            if key in fields
        }
        self.video_keys, self.image_keys, self.camera_keys = (
            [key for key, feature in self.features.items() if feature["dtype"] in kinds]
            for kinds in [["video"], ["image"], ["video", "image"]]
        )
        self.depth_keys: list[str] = []
        self.names = {key: feature["names"] for key, feature in self.features.items()}
        self.shapes = {key: feature["shape"] for key, feature in self.features.items()}
        self.episodes, self._tasks = EpisodeTable(meta), meta.tasks
        self.total_episodes, self.total_tasks = len(self.episodes), len(self._tasks)
        self.total_frames = sum(self.episodes["length"])
        self.stats = _read_stats(meta)

    @functools.cached_property
    def tasks(self) -> Any:
        with needs("meta.tasks", "pandas"):
            import pandas  # type: ignore[import-untyped, unused-ignore]

        texts = pandas.Index(list(self._tasks.values()), name="task")
        return pandas.DataFrame({"task_index": list(self._tasks)}, index=texts)


def _as_loaded(declared: dict[str, Any], field: Field) -> dict[str, Any]:
    """A policy is built for these shapes, so they follow `resize`, and correct a wrong claim."""
    feature = {"names": None} | copy.deepcopy(declared) | {"shape": field.shape or (1,)}
    if feature["dtype"] in ("video", "image") and len(field.shape) == 3:
        names: Any = feature["names"]
        axes = names if isinstance(names, list) and len(names) == 3 else [None] * 3
        if axes[0] in ("channel", "channels"):
            feature["shape"] = (field.shape[2], *field.shape[:2])
        elif axes[2] not in ("channel", "channels"):
            feature["names"] = ["height", "width", "channels"]
    return feature


def _read_stats(meta: Meta) -> Stats | None:
    if meta.version == 2 and meta.folder.has(name := "meta/episodes_stats.jsonl"):
        return _pooled(meta.folder.file(name))
    if not meta.folder.has(name := "meta/stats.json"):
        return None
    text = (path := meta.folder.file(name)).read_bytes()
    with damaged(path, *_SYMPTOMS):
        return _to_arrays(json.loads(text))


def _to_arrays(stats: Any) -> Stats:
    return {key: {name: np.atleast_1d(v) for name, v in own.items()} for key, own in stats.items()}


def _pooled(path: Path) -> Stats:
    """Version 2.1 has statistics only of each episode."""
    with path.open("rb") as lines, damaged(path, *_SYMPTOMS):
        episodes = [_to_arrays(json.loads(line)["stats"]) for line in lines if line.strip()]
        keys = dict.fromkeys(key for episode in episodes for key in episode)
        return {key: _pool([each[key] for each in episodes if key in each]) for key in keys}


def _pool(parts: list[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    low, high, means, stds, counts = (
        np.stack([part[name] for part in parts]) for name in ["min", "max", "mean", "std", "count"]
    )
    shares = (counts / counts.sum()).reshape(-1, *[1] * (means.ndim - 1))
    mean = (shares * means).sum(0)
    std = np.sqrt((shares * (stds**2 + (means - mean) ** 2)).sum(0))
    return {"min": low.min(0), "max": high.max(0), "mean": mean, "std": std, "count": counts.sum(0)}
