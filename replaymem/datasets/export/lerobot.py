"""Streams episodes into a folder in LeRobot's format 3.0."""

from __future__ import annotations

import contextlib
import json
import math
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.nested import leaves
from ..._util.tensors import to_host
from ...batches import Episodes, Steps
from ...protocol import BasicReplay
from ..filling import progress
from . import files
from .columns import Block, Columns
from .statistics import Statistics

_BLOCK_BYTES = 16 << 20
_EPISODES_AT_ONCE = 256
_READ = ["obs", "action", "reward", "terminated", "truncated", "extras"]


class Writer:
    def __init__(self, buffer: BasicReplay, columns: Columns, fps: Fraction, task: str) -> None:
        self._buffer, self._fps, self._task = buffer, fps, task
        self._columns = columns
        self._tasks: dict[str, int] = {}
        self._rows = 0
        self._random = np.random.default_rng(0)
        row = sum(f.dtype.itemsize * math.prod(f.shape) for f in leaves(buffer.fields))
        self._block = max(_BLOCK_BYTES // max(row, 1), 1)

    def write(self, root: Path, episodes: Episodes, like: dict[str, Any]) -> None:
        """`like` is the `info.json` of a dataset whose robot this is."""
        self._overall = self._statistics(int(episodes.length.sum()))
        self._data, listing = files.Tables(root, "data"), files.Tables(root, "meta/episodes")
        self._videos = {
            key: files.Videos(root, key, column.shape, self._fps)
            for key, column in self._columns.items()
            if column.kind == "video"
        }
        every = [self._data, listing, *self._videos.values()]
        with contextlib.ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))
            self._bar = stack.enter_context(progress("Exporting", int(episodes.length.sum())))
            for series in every:
                stack.callback(series.close)
            for first in range(0, len(episodes), _EPISODES_AT_ONCE):
                place = listing.start_episode()
                records = [
                    self._episode(n, int(episodes.oldest[n]), int(episodes.length[n])) | place
                    for n in range(first, min(first + _EPISODES_AT_ONCE, len(episodes)))
                ]
                listing.write({key: [each[key] for each in records] for key in records[0]})
                listing.end_group()
            for series in every:
                series.finish()
            stats = {key: each.results() for key, each in self._overall.items()}
        files.write_tasks(root / "meta/tasks.parquet", list(self._tasks))
        for name, value in [("stats", stats), ("info", self._info(len(episodes), like))]:
            (root / f"meta/{name}.json").write_text(json.dumps(value, indent=4), encoding="utf-8")

    def _statistics(self, rows: int) -> dict[str, Statistics]:
        return {
            key: Statistics(rows, column.is_camera, self._random)
            for key, column in self._columns.items()
            if column.kind != "string"
        }

    def _episode(self, number: int, oldest: int, length: int) -> dict[str, Any]:
        """Write its rows and frames, and give its entry in `meta/episodes`."""
        record = {"episode_index": number, "length": length} | self._data.start_episode()
        record |= {"dataset_from_index": self._rows, "dataset_to_index": self._rows + length}
        for video in self._videos.values():
            record |= video.start_clip(length)
        own, tasks = self._statistics(length), dict[str, None]()
        for start in range(0, length, self._block):
            frames = np.arange(start, min(start + self._block, length), dtype=np.int64)
            steps = self._buffer.take(self._buffer.walk([oldest], frames)[0], _READ).map(to_host)
            texts = self._tasks_of(steps)
            tasks |= dict.fromkeys(texts)
            block = Block(steps, self._places(number, frames, texts))
            values = {key: column.read(block) for key, column in self._columns.items()}
            for key in own:
                own[key].add(values[key])
                self._overall[key].add(values[key])
            for key, video in self._videos.items():
                video.write(values.pop(key))
            self._data.write({k: files.to_arrow(self._columns[k], v) for k, v in values.items()})
            self._bar.update(len(frames))
        self._data.end_group()
        self._rows += length
        for key, each in own.items():
            record |= {f"stats/{key}/{name}": value for name, value in each.results().items()}
        return record | {"tasks": list(tasks)}

    def _tasks_of(self, steps: Steps) -> list[str]:
        given = steps.extras["task"] if self._columns.has_tasks else [""] * len(steps)
        return [text or self._task for text in given]

    def _places(self, episode: int, frames: NDArray[Any], texts: list[str]) -> dict[str, Any]:
        tasks = [self._tasks.setdefault(text, len(self._tasks)) for text in texts]
        return {
            "timestamp": (frames / float(self._fps)).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full_like(frames, episode),
            "index": self._rows + frames,
            "task_index": np.array(tasks, np.int64),
        }

    def _info(self, episodes: int, like: dict[str, Any]) -> dict[str, Any]:
        fps = int(self._fps) if self._fps.denominator == 1 else float(self._fps)
        features = {}
        for key, column in self._columns.items():
            model = like.get("features", {}).get(key, {})
            names = model.get("names") if model.get("shape") == list(column.shape) else None
            names = ["height", "width", "channels"] if column.is_camera else names
            features[key] = {"dtype": column.kind, "shape": column.shape, "names": names}
            if key in self._videos:
                features[key]["info"] = self._videos[key].info(fps)
        return {
            "codebase_version": "v3.0",
            "robot_type": like.get("robot_type"),
            "fps": fps,
            "total_episodes": episodes,
            "total_frames": self._rows,
            "total_tasks": len(self._tasks),
            "chunks_size": files.FILES_A_FOLDER,
            "data_files_size_in_mb": files.DATA_MB,
            "video_files_size_in_mb": files.VIDEO_MB,
            "splits": {"train": f"0:{episodes}"},
            "data_path": f"data/{files.NUMBERED}.parquet",
            "video_path": f"videos/{{video_key}}/{files.NUMBERED}.mp4" if self._videos else None,
            "features": features,
        }
