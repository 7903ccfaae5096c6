"""What the folder `meta` of a LeRobot dataset says, in versions 2.0, 2.1 and 3.0."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._util.coerce import brief
from .child import start_child
from .columns import MAX_ARRAYS
from .folder import Folder, damaged
from .parquet import ParquetFile

_MAX_INFO_BYTES = 16 << 20
_MAX_LINE_BYTES = 1 << 20
_MAX_ENTRIES = 10_000_000  # episodes, or tasks
_PLACEHOLDER = re.compile(r"\{(\w+)(:0?\d?d)?\}")


class Clip(NamedTuple):
    """An episode's part of a video, in seconds."""

    file: str
    start: float
    stop: float


class Episode(NamedTuple):
    index: int  # type: ignore[assignment]
    length: int
    data: str
    videos: dict[str, Clip]
    tasks: Any


class _Record(NamedTuple):
    """Some of a file's values, each of which is checked as it is taken."""

    origin: object
    values: Any

    def get(self, key: str, *kinds: type) -> Any:
        value: Any = self.values.get(key) if isinstance(self.values, dict) else None
        if int in kinds and isinstance(value, float) and value.is_integer():
            value = int(value)  # pandas turns a column with gaps into floats
        is_number = isinstance(value, int | float)
        if type(value) not in kinds or (is_number and not 0 <= value < 1 << 62):
            found = f"no {key}" if value is None else f"{brief(value)} for {key}"
            raise ValueError(f"{self.origin} has {found}; correct it, or download it again")
        return value


class Meta:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.folder = Folder(root)
        self.path = self.folder.file("meta/info.json")
        if self.path.stat().st_size > _MAX_INFO_BYTES:
            raise ValueError(f"{self.path} passes the limit of {_MAX_INFO_BYTES:,} bytes")
        self._info = _parsed(self.path, self.path.read_bytes())
        self.info: dict[str, Any] = self._info.values
        if not re.fullmatch(r"v?[23](\.\d+)*", said := self._info.get("codebase_version", str)):
            raise ValueError(
                f"{self.path} has the version {brief(said)}, and only LeRobot's v2 and v3 are "
                "read; LeRobot has scripts that convert the others"
            )
        self.version = int(said.removeprefix("v")[0])
        self.fps: float = self._info.get("fps", int, float)
        self.features: dict[str, Any] = self._info.get("features", dict)
        if not self.fps or len(self.features) > MAX_ARRAYS:
            raise ValueError(f"{self.path} needs an fps above 0, and up to {MAX_ARRAYS:,} features")
        self.dtypes: dict[str, str] = {
            key: _Record(f"the feature {key!r} of {self.path}", feature).get("dtype", str)
            for key, feature in self.features.items()
        }
        self.cameras = [key for key, dtype in self.dtypes.items() if dtype in ("video", "image")]
        self._child: Any = None

    @contextlib.contextmanager
    def child(self) -> Iterator[Any]:
        """The process that reads parquet. It is slow to start, so nested uses share one."""
        with contextlib.ExitStack() as opened:
            if self._child is None:
                self._child = opened.enter_context(start_child("arrow_child"))
                opened.callback(setattr, self, "_child", None)
            yield self._child

    @functools.cached_property
    def tasks(self) -> dict[int, str]:
        if self.version == 2 or (
            self.folder.has("meta/tasks.jsonl") and not self.folder.has("meta/tasks.parquet")
        ):
            records: Iterable[_Record] = self._lines("meta/tasks.jsonl")
        else:  # pandas' index has the text, under no name in older files
            records = self._rows(["meta/tasks.parquet"], "task_index|task|__index_level_0__")
        tasks = {}
        for record in records:
            is_unnamed = "__index_level_0__" in record.values and "task" not in record.values
            text = record.get("__index_level_0__" if is_unnamed else "task", str)
            tasks[record.get("task_index", int)] = text
        return tasks

    @functools.cached_property
    def episodes(self) -> dict[int, Episode]:
        found: dict[int, Episode] = {}
        for record in self._episode_records():
            episode = self._episode(record)
            if found.setdefault(episode.index, episode) != episode:
                raise ValueError(f"{record.origin} describes episode {episode.index} a second time")
            if len(found) > _MAX_ENTRIES:
                raise ValueError(f"{record.origin} passes the limit of {_MAX_ENTRIES:,} episodes")
        return found

    def parquet_files(self, folder: str) -> list[str]:
        return [
            f"{folder}/{chunk}/{name}"
            for chunk in self.folder.names(folder)
            for name in self.folder.names(f"{folder}/{chunk}")
            if name.endswith(".parquet")
        ]

    def _episode_records(self) -> Iterator[_Record]:
        if self.version == 2:
            yield from self._lines("meta/episodes.jsonl")
            return
        names = self.parquet_files("meta/episodes") or ["meta/episodes/chunk-000/file-000.parquet"]
        yield from self._rows(
            names, "episode_index|length|tasks|(data|videos)/.*_(index|timestamp)"
        )

    def _episode(self, record: _Record) -> Episode:
        index = record.get("episode_index", int)

        def place(template: str, prefix: str, **others: str) -> str:
            if self.version == 2:
                chunk = index // max(self._info.get("chunks_size", int), 1)
                return self._filled(template, episode_index=index, episode_chunk=chunk, **others)
            numbers = {n: record.get(f"{prefix}/{n}", int) for n in ["chunk_index", "file_index"]}
            return self._filled(template, **numbers, **others)

        videos = {}
        for key in (key for key in self.cameras if self.dtypes[key] == "video"):
            if self.version == 2:
                videos[key] = Clip(place("video_path", "", video_key=key), 0, math.inf)
            elif record.values.get(f"videos/{key}/file_index") is not None:
                span = (
                    record.get(f"videos/{key}/{end}_timestamp", int, float)
                    for end in ["from", "to"]
                )
                videos[key] = Clip(place("video_path", f"videos/{key}", video_key=key), *span)
        length, data = record.get("length", int), place("data_path", "data")
        return Episode(index, length, data, videos, record.values.get("tasks") or [])

    def _filled(self, template: str, **values: Any) -> str:
        """`str.format` would let a template reach into the values' attributes."""

        def fill(match: re.Match[str]) -> str:
            value = values.get(match[1])
            is_number = isinstance(value, int)
            return format(value, (match[2] or "")[1:]) if is_number else value or match[0]

        name = _PLACEHOLDER.sub(fill, text := self._info.get(template, str)[:4096])
        if "{" in name or not name.isprintable():
            raise ValueError(
                f"{self.path} has the {template} {brief(text)}, which in version {self.version} "
                f"may use only {', '.join(values)}; correct it"
            )
        return name

    def _lines(self, name: str) -> Iterator[_Record]:
        with (path := self.folder.file(name)).open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                if line.strip():
                    yield _parsed(f"line {number} of {path}", line)

    def _rows(self, names: list[str], pattern: str) -> list[_Record]:
        records: list[_Record] = []
        with self.child() as child:
            for name in names:
                file = ParquetFile(self.folder.file(name), child)
                if len(records) + file.rows > _MAX_ENTRIES:
                    raise ValueError(f"{file.path} passes the limit of {_MAX_ENTRIES:,} rows")
                keys = [key for key in file.kinds if re.fullmatch(pattern, key)]
                rows = zip(*(file.objects(key, 0, file.rows) for key in keys), strict=True)
                records += (_Record(file.path, dict(zip(keys, row, strict=True))) for row in rows)
        return records


def _parsed(origin: object, text: bytes) -> _Record:
    with damaged(origin, ValueError, RecursionError):
        if not isinstance(values := json.loads(text), dict):
            raise ValueError("it is no JSON object")
    return _Record(origin, values)
