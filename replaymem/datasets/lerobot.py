"""Turns the episodes of a LeRobot dataset into tables.

A row gets the video's frame at its timestamp, and is refused if none is within half a step.
`next.done` does not end an episode before its last row. Shapes, dtypes and codecs come from the
files, whatever `meta/info.json` declares.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._files.identify import listed
from .._util.coerce import to_flag
from ..buffer import ReplayBuffer
from .choosing import chosen_episodes, chosen_keys, to_keys
from .filling import Job, fill, steps_in
from .readers.columns import Texts, holds_rows
from .readers.images import Images, pictures
from .readers.lerobot_meta import Episode, Meta
from .readers.parquet import ParquetFile
from .readers.video import Video, container_of, to_rgb
from .table import Table, flags_from, part_of

_OBSERVED = {"observation", "observations", "obs", "state"}
_OTHER_EPISODES = "choose other episodes with episodes= (or --only-episodes)"


def read_lerobot(
    root: Path, job: Job, episodes: Any = None, keys: Any = None, **options: Any
) -> ReplayBuffer:
    meta, wanted = Meta(root), None if keys is None else to_keys(keys)
    with _opened(meta, job, wanted, to_flag("infos", options.get("infos", True))) as data:
        chosen = [meta.episodes[n] for n in chosen_episodes(job.name, episodes, meta.episodes)]
        declared = meta.info.get("total_episodes")
        if episodes is None and isinstance(declared, int) and declared > len(chosen):
            job.warn(
                f"{meta.path} declares {declared:,} episodes, and the rest of meta lists "
                f"{len(chosen):,}, which are loaded; if some are missing, download meta again"
            )
        rows = sum(episode.length for episode in chosen)
        tables = functools.partial(map, data.table, [each for each in chosen if each.length])
        return fill(job, tables, expected_rows=rows, **options)


def episode_with(meta: Meta, job: Job, step: int, keys: Any = None) -> tuple[int, int] | None:
    """The episode that has this step of a whole load, and its first step. No frame is decoded."""
    start = 0
    with _opened(meta, job, keys, infos=False) as data:
        for number, episode in sorted(meta.episodes.items()):
            is_whole = job.last == "repeat" or not episode.length
            count = episode.length if is_whole else steps_in(data.table(episode), job.last)
            if start <= step < start + count:
                return number, start
            start += count
    return None


@contextlib.contextmanager
def _opened(meta: Meta, job: Job, keys: list[str] | None, infos: bool) -> Iterator[_Dataset]:
    with meta.child() as child, contextlib.closing(_Dataset(meta, child, job, keys, infos)) as data:
        yield data


class _Dataset:
    """Keeps one file of rows open, and one video for each camera."""

    def __init__(
        self, meta: Meta, child: Any, job: Job, keys: list[str] | None, infos: bool
    ) -> None:
        self._meta, self._job, self._keys, self._infos = meta, job, keys, infos
        self._child = child
        self._file: Any = None
        self._columns: dict[str, Any] = {}
        self._spans: dict[int, range] = {}
        self._videos: dict[str, Video] = {}
        self._moved: dict[int, str] = {}
        self._checked: dict[str, Path] = {}

    def close(self) -> None:
        for video in self._videos.values():
            video.close()

    def table(self, episode: Episode) -> Table:
        rows = self._find(episode)
        name = f"episode {episode.index} of {self._job.name}"
        actions, observed, others = self._roles

        def column(key: str) -> Any:
            if key == "task" and key not in self._file.kinds:
                return self._tasks(name, column("task_index"))
            if self._meta.dtypes.get(key) == "video" and self._file.kinds.get(key) != "files":
                return self._video(name, episode, key, column("timestamp"))
            if key not in self._columns:
                self._columns[key] = self._column(key)
            return part_of(self._columns[key], rows.start, rows.stop)

        def first_of(*keys: str) -> Any:
            found = (column(key) for key in keys if key in self._file.kinds)
            return next(filter(holds_rows, found), None)

        reward = first_of("next.reward", "reward", "rewards")
        done, cut = first_of("next.done", "done"), first_of("next.truncated", "truncated")
        obs = {key: column(key) for key in observed}
        extras = {key: obs.pop(key) for key in observed if not holds_rows(obs[key])}
        there = [key for key in others if key in self._file.kinds or key == "task"]
        extras |= {key: column(key) for key in there if self._infos}
        action = {key: column(key) for key in actions}
        action = action.get("action", action.get("actions", action))
        table = Table(name, obs, action, reward, done, cut, extras=extras)
        if done is not None and cut is not None:  # then `done` marks both kinds of end
            table.terminated = flags_from(len(rows), lambda at: done[at].ravel() > cut[at].ravel())
        table.goes_on = table.terminated
        return table

    @functools.cached_property
    def _roles(self) -> tuple[list[str], list[str], list[str]]:
        """The keys of the action, of the observation and of the extras, by the first file."""
        meta, path = self._meta, self._file.path
        videos = [key for key, dtype in meta.dtypes.items() if dtype == "video"]
        keys = list(dict.fromkeys([*self._file.kinds, *videos, *meta.cameras]))
        keys = [key for key in keys if key != "__index_level_0__"]
        keys += ["task"] * ("task" not in keys and "task_index" in keys)
        actions = [key for key in ["action", "actions"] if key in keys][:1]
        actions = actions or [key for key in keys if key.startswith(("action.", "actions."))]
        observed = [
            key for key in keys if key in meta.cameras or key.partition(".")[0] in _OBSERVED
        ]
        if not actions or not observed:
            lacking = "action" if observed else "observation.state or camera"
            raise ValueError(
                f"{path} has no {lacking}, only {listed(keys, 40)}; read it with pyarrow, and pass "
                "the arrays to replaymem.datasets.from_arrays"
            )
        others = [key for key in keys if key not in actions + observed]
        if self._keys is not None:
            named = [key for key in self._keys if key not in actions]
            observed, others = chosen_keys(self._job.name, named, observed, others)
        elif absent := [key for key in meta.features if key not in keys]:
            self._job.warn(f"{meta.path} declares {listed(absent)}, which {path} lacks")
        if depths := [key for key in observed if key in videos and is_depth(meta.features[key])]:
            self._job.warn(f"{self._job.name}: left out {listed(depths)}, a video of depths")
        return actions, [key for key in observed if key not in depths], others

    def _find(self, episode: Episode) -> range:
        """Open the file that has its rows, and say which they are."""
        self._open(self._moved.get(episode.index, episode.data))
        if self._meta.version == 2:
            rows = range(self._file.rows)
        else:
            if episode.index not in self._spans and not self._moved:
                self._search()
                self._open(self._moved.get(episode.index, episode.data))
            rows = self._spans.get(episode.index, range(0))
        if len(rows) != episode.length:
            raise ValueError(
                f"{self._file.path} has {len(rows):,} rows of episode {episode.index}, and meta "
                f"declares {episode.length:,}; download both again, or {_OTHER_EPISODES}"
            )
        return rows

    def _search(self) -> None:
        """LeRobot joins all files of rows, so it never notices that meta names a wrong one."""
        for name in self._meta.parquet_files("data"):
            with contextlib.suppress(ValueError):  # the chosen episodes may not need it
                self._open(name)
                self._moved |= dict.fromkeys(self._spans, name)

    def _open(self, name: str) -> None:
        if self._file is not None and self._file.path == self._meta.folder.root / name:
            return
        self._file, self._columns = None, {}
        file = ParquetFile(self._path(name, _OTHER_EPISODES), self._child)
        self._spans = _spans(file) if self._meta.version == 3 else {}
        self._file = file

    def _path(self, name: str, advice: str) -> Path:
        try:
            return self._meta.folder.file(name, advice)
        except ValueError as error:
            users = [
                episode.index
                for episode in self._meta.episodes.values()
                if name in [episode.data, *(clip.file for clip in episode.videos.values())]
            ]
            if len(users) < 2:
                raise
            raise ValueError(f"{error}. It holds episodes {min(users)} to {max(users)}") from None

    def _column(self, key: str) -> Any:
        file = self._file
        if key in self._meta.cameras and file.kinds.get(key) == "files":
            name = f"{key!r} of {file.path}"
            read = functools.partial(self._bytes_of, name, file, key)
            return pictures(name, file.rows, lambda *span: map(read, range(*span)))
        return file.column(key)

    def _bytes_of(self, name: str, file: ParquetFile, key: str, row: int) -> bytes:
        if isinstance(found := file.file_in(key, row), bytes):
            return found
        if found is None:
            raise ValueError(f"{name} has a row with no image; leave it out with keys= (or --keys)")
        return self._meta.folder.file(found).read_bytes()

    def _tasks(self, name: str, numbers: Any) -> Texts:
        tasks, found = self._meta.tasks, _one_a_row(name, "task_index", numbers)
        if unknown := [n for n in np.unique(found).tolist() if n not in tasks]:
            raise ValueError(
                f"{name} has the task_index {min(unknown)}, which the tasks in meta lack; add it "
                "there, or pass infos=False (or --no-infos)"
            )
        return Texts(len(found), lambda start, stop: [tasks[n] for n in found[start:stop].tolist()])

    def _video(self, name: str, episode: Episode, key: str, stamps: Any) -> Images:
        advice = "leave that camera out with keys= (or --keys)"
        if (clip := episode.videos.get(key)) is None:
            raise ValueError(
                f"{self._meta.path} declares {key!r}, and {name} has no video of it; {advice}"
            )
        if clip.file not in self._checked:
            path = self._path(clip.file, f"{advice}, or {_OTHER_EPISODES}")
            container_of(path)
            self._checked[clip.file] = path
        path, slack = self._checked[clip.file], 0.5 / self._meta.fps

        def frames(start: int, stop: int) -> Iterator[Any]:
            times = _one_a_row(name, "timestamp", stamps).astype(float)
            if not (np.isfinite(times).all() and (np.diff(times, prepend=-slack) >= 0).all()):
                raise ValueError(
                    f"the timestamps of {name} do not rise from 0, so it has no frames"
                )
            starts = self._starts[clip.file]
            following = starts[bisect.bisect(starts, clip.start)]
            if clip.start + times[-1] + slack > following:
                raise ValueError(
                    f"it has a row at {times[-1]:.3f} s, and in {path} the next episode begins "
                    f"{following - clip.start:.3f} s after it; {advice}, or {_OTHER_EPISODES}"
                )
            video = self._opened_video(key, path)
            if video.shape != shape:
                raise ValueError(f"{path} has frames of shape {video.shape}, and others {shape}")
            return video.frames_at(clip.start + times[start:stop], slack)

        shape = (self._videos.get(key) or self._opened_video(key, path)).shape
        return Images((episode.length, *shape), frames, to_rgb, resizes=True)

    @functools.cached_property
    def _starts(self) -> dict[str, list[float]]:
        """When each video's episodes begin. Writers differ in what they give as an end."""
        starts: dict[str, list[float]] = collections.defaultdict(lambda: [math.inf])
        for episode in self._meta.episodes.values():
            for clip in episode.videos.values():
                starts[clip.file].append(clip.start)
        return {file: sorted(times) for file, times in starts.items()}

    def _opened_video(self, key: str, path: Path) -> Video:
        if key in self._videos and self._videos[key].path != path:
            self._videos.pop(key).close()
        if key not in self._videos:
            self._videos[key] = Video(path)
        return self._videos[key]


def is_depth(feature: dict[str, Any]) -> bool:
    info = feature.get("info") or feature.get("video_info")
    return isinstance(info, dict) and bool(
        info.get("is_depth_map") or info.get("video.is_depth_map")
    )


def _one_a_row(name: object, key: str, column: Any) -> NDArray[Any]:
    if not holds_rows(column) or column.shape[1:] not in [(), (1,)]:
        raise ValueError(f"{name} needs one number in each row of {key}")
    return np.ravel(column[:])


def _spans(file: ParquetFile) -> dict[int, range]:
    numbers = _one_a_row(file.path, "episode_index", file.column("episode_index"))
    bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), file.rows]
    spans = {
        numbers[start].item(): range(start, stop) for start, stop in itertools.pairwise(bounds)
    }
    if len(spans) < len(bounds) - 1:
        raise ValueError(f"{file.path} mixes the rows of its episodes; sort it by its column index")
    return spans
