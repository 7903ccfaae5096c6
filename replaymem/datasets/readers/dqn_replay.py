"""Reads the DQN Replay Dataset: Dopamine's ring buffers, dumped as gzipped `.npy` files.

Observations are streamed, since a file holds 7 GB of them. The other columns are small.

A log is a dump after one *lap* around the ring:
`$store$_{observation,action,reward,terminal}_ckpt.N.gz` and `add_count_ckpt.N.gz`. Row t holds a
frame, the action taken, its reward and whether that ended the episode. Only the rows below
`add_count` modulo the capacity are in order. Later ones are left over from the previous lap, but
for the very last, which is the step before row 0. A lap that the writer skipped truncates the
episode before it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import gzip_ng, zlib_ng

from ..._files.identify import foreign, of_head
from .columns import BEST_RATIO, SYMPTOMS, read_npy_header

PADDING_ROWS = 3  # all zeros, before every episode
TIME_LIMIT = 27_000  # Dopamine's, which it logs as a terminal
_MAX_SUFFIX = 50
_MAX_ROWS = 100_000_000
_MAX_ROW_BYTES = 16 << 20
_CHUNK_BYTES = 4 << 20
_OBSERVATIONS = re.compile(r"\$store\$_observation_ckpt\.(0|[1-9][0-9]?)\.gz")


def list_suffixes(folder: str | os.PathLike[str]) -> list[int]:
    """The numbers of the log files in a folder, in order."""
    matches = (_OBSERVATIONS.fullmatch(path.name) for path in Path(folder).iterdir())
    return sorted(int(match[1]) for match in matches if match and int(match[1]) <= _MAX_SUFFIX)


class _GzippedArray:
    """One gzipped `.npy` file, read a chunk of rows at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open():
            pass

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with self.path.open("rb") as raw:
            try:
                file = gzip_ng.GzipFile(fileobj=raw)
                self._read_header(file)
                yield file
            except (*SYMPTOMS, zlib_ng.error) as error:
                raw.seek(0)
                if (kind := of_head(raw.read(512))) and kind.is_certain:
                    raise foreign(self.path, kind, "a gzipped .npy array") from None
                raise ValueError(f"{self.path} is damaged: {error}") from error

    def _read_header(self, file: Any) -> None:
        self.shape, fortran, self.dtype = read_npy_header(file)
        self.rows = self.shape[0] if self.shape else 1
        self.row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        if self.dtype.kind not in "biuf" or (fortran and len(self.shape) > 1):
            raise ValueError("it does not hold rows of numbers")
        if self.rows * self.row_bytes > BEST_RATIO * self.path.stat().st_size:
            raise ValueError(f"it is too small for its shape {self.shape}")
        if not (0 < self.rows <= _MAX_ROWS and 0 < self.row_bytes <= _MAX_ROW_BYTES):
            raise ValueError(
                f"its shape {self.shape} is empty, or passes the limits of {_MAX_ROWS:,} rows "
                f"and {_MAX_ROW_BYTES:,} bytes a row"
            )

    def chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Read-only chunks, with their first row's number. The checksum is checked at the end."""
        step = _CHUNK_BYTES // self.row_bytes + 1
        with self._open() as file:
            for start in range(0, self.rows, step):
                count = min(step, self.rows - start)
                data = file.read(count * self.row_bytes)
                if len(data) < count * self.row_bytes:
                    raise EOFError("it is cut short")
                yield start, np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])
            file.read(1)

    def whole(self) -> NDArray[Any]:
        values = np.empty((self.rows, *self.shape[1:]), self.dtype)
        for start, chunk in self.chunks():
            values[start : start + len(chunk)] = chunk
        return values.reshape(self.shape)

    def take(self, rows: NDArray[Any]) -> NDArray[Any]:
        """The given rows, in one pass."""
        flat = rows.reshape(-1)
        order = np.argsort(flat)
        ordered = flat[order]
        values = np.empty((len(flat), *self.shape[1:]), self.dtype)
        for start, chunk in self.chunks():
            low, high = np.searchsorted(ordered, [start, start + len(chunk)])
            values[order[low:high]] = chunk[ordered[low:high] - start]
        return values.reshape(*rows.shape, *self.shape[1:])


def _stored(folder: Path, name: str, suffix: object) -> _GzippedArray:
    return _GzippedArray(folder / f"$store$_{name}_ckpt.{suffix}.gz")


def read_whole(folder: str | os.PathLike[str], suffix: object) -> dict[str, NDArray[Any]]:
    """Every row of a log file, as it is stored."""
    names = ["observation", "action", "reward", "terminal"]
    return {name: _stored(Path(folder), name, suffix).whole() for name in names}


def _add_count(folder: Path, suffix: int) -> int:
    return int(_GzippedArray(folder / f"add_count_ckpt.{suffix}.gz").whole().flat[0])


class Step(NamedTuple):
    frame: NDArray[Any]
    action: NDArray[Any]
    reward: float
    terminal: bool


class LogFile:
    """One file of a log.

    Attributes
    ----------
    rows : array of int
        The rows that hold steps, in order of time: without padding, or leftovers of the ring's
        previous lap. After the ring's first lap, that starts with the file's very last row.
    follows_previous : bool
        Whether the file before it is there, and stops just where this one starts. The writer
        logs a lap as a step fills its last row but one, so it skips a lap that has padding there.
    """

    def __init__(self, folder: str | os.PathLike[str], suffix: int) -> None:
        folder = Path(folder)
        self.observations = _stored(folder, "observation", suffix)
        columns = [_stored(folder, name, suffix) for name in ["action", "reward", "terminal"]]
        capacity = self.observations.rows
        if any(column.shape[:1] != (capacity,) for column in columns) or any(
            len(column.shape) != 1 for column in columns[1:]
        ):
            raise ValueError(f"the columns of log {suffix} in {folder} do not have matching shapes")
        self.action, self.reward, terminal = (column.whole() for column in columns)
        self.terminal = terminal != 0

        self._folder, self._suffix, self._capacity = folder, suffix, capacity
        count = _add_count(folder, suffix)
        cursor = capacity if (suffix, count) == (0, capacity) else count % capacity
        has_wrapped = suffix > 0 or count > capacity or self._has_lost_its_first_lap(cursor)
        rows = np.arange(-1 if has_wrapped else 0, cursor) % capacity
        self.follows_previous = suffix - 1 in list_suffixes(folder) and self._follows(count, cursor)
        if self.follows_previous and self._repeats_previous(count):
            rows = rows[:0]
        is_step = np.ones(len(rows) + PADDING_ROWS + 1, bool)
        is_step[: self._leading_padding(rows) if has_wrapped else PADDING_ROWS] = False
        ends = np.flatnonzero(self.terminal[rows])
        is_step[ends[:, None] + 1 + np.arange(PADDING_ROWS)] = False
        is_step[ends] = True
        self.rows = rows[is_step[: len(rows)]]

    def _follows(self, count: int, cursor: int) -> bool:
        before, capacity = _add_count(self._folder, self._suffix - 1), self._capacity
        if before % capacity != capacity - 1:
            return False
        if count >= capacity and before >= self._suffix * capacity - 1:
            return count - before <= capacity
        # The last file's count is modulo the capacity, so its leftovers tell which lap came before.
        return self._shares_with_previous(np.arange(cursor, capacity - 1))

    def _repeats_previous(self, count: int) -> bool:
        """A run that ends on a lap's last logged step writes that lap twice."""
        return count == self._capacity - 1 and self._shares_with_previous(
            np.arange(self._capacity), frames=True
        )

    def _shares_with_previous(self, rows: NDArray[Any], frames: bool = False) -> bool:
        def previous(name: str) -> _GzippedArray:
            return _stored(self._folder, name, self._suffix - 1)

        if previous("observation").shape != self.observations.shape:
            return False
        columns = {"action": self.action, "reward": self.reward, "terminal": self.terminal}
        for name, values in columns.items():
            if not np.array_equal(previous(name).whole()[rows].astype(values.dtype), values[rows]):
                return False
        # Frames take long to read. Among enough rows, a skipped lap's terminal gives it away.
        if not (frames or 0 < len(rows) <= PADDING_ROWS):
            return True
        last = rows[-1 - PADDING_ROWS :]
        return np.array_equal(previous("observation").take(last), self.observations.take(last))

    def _has_lost_its_first_lap(self, cursor: int) -> bool:
        """For a run's only file, whose count would not show it."""
        skipped = self.terminal[max(cursor, self._capacity - 2 - PADDING_ROWS) : -2].any()
        return bool(skipped) and self._blank_rows(np.arange(PADDING_ROWS)) < PADDING_ROWS

    def _leading_padding(self, rows: NDArray[Any]) -> int:
        if not self.follows_previous:  # with no earlier file to say, padding shows by being zeros
            return self._blank_rows(rows[:PADDING_ROWS])
        tail = _stored(self._folder, "terminal", self._suffix - 1).whole()[-1 - PADDING_ROWS : -1]
        return int(np.flatnonzero(tail)[-1]) + 1 + PADDING_ROWS - len(tail) if tail.any() else 0

    def _blank_rows(self, rows: NDArray[Any]) -> int:
        """How many of these rows, from the first on, are all zeros."""
        quiet = [not (self.action[r].any() or self.reward[r] or self.terminal[r]) for r in rows]
        candidates = rows[: [*quiet, False].index(False)]
        frames: Iterable[Any] = self.observations.take(candidates) if len(candidates) else []
        return [*(not frame.any() for frame in frames), False].index(False)

    def steps_before(self) -> int | None:
        """How many steps its first episode took in the file before, or None if that is unknown."""
        if not len(self.rows) or self.rows[0] != self._capacity - 1:
            return 0  # the padding that starts an episode comes first
        if not self.follows_previous:
            return None
        terminal = _stored(self._folder, "terminal", self._suffix - 1).whole()[:-1]
        if not len(ends := np.flatnonzero(terminal)):
            return None
        return max(len(terminal) - 1 - int(ends[-1]) - PADDING_ROWS, 0)

    def episodes(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The first and past-the-last rows of the episodes that end in consecutive rows."""
        rows = self.rows[1:] if len(self.rows) > 1 and self.rows[0] > self.rows[1] else self.rows
        ends = np.flatnonzero(self.terminal[rows])
        return rows[np.append(0, ends + 1)[:-1]], rows[ends] + 1

    def steps(self) -> Iterator[Step]:
        def at(row: int, frame: NDArray[Any]) -> Step:
            return Step(frame, self.action[row], self.reward[row], self.terminal[row])

        rows = self.rows
        if len(rows) and rows[0] == len(self.reward) - 1:
            yield at(rows[0], self.observations.take(rows[:1])[0])
            rows = rows[1:]
        for start, chunk in self.observations.chunks():
            low, high = np.searchsorted(rows, [start, start + len(chunk)])
            for row in rows[low:high].tolist():
                yield at(row, chunk[row - start])


class Logs:
    """The chosen files of a folder, as the transitions that they hold.

    Attributes
    ----------
    rows : int
        How many steps they hold.
    truncated, timed_out : int
        How many of those are truncated, and lack their final frame; and how many of these met the
        time limit. The others end a file that no other follows.
    """

    def __init__(
        self, folder: str | os.PathLike[str], suffixes: Iterable[Any] | None, time_limit: int | None
    ) -> None:
        chosen = sorted(choose_suffixes(folder, suffixes))
        self._runs: list[list[LogFile]] = []
        for suffix in chosen:
            log = LogFile(folder, suffix)
            if not (log.follows_previous and suffix - 1 in chosen):
                self._runs.append([])
            self._runs[-1].append(log)
        self.frames, self.actions = self._runs[0][0].observations, self._runs[0][0].action
        terminals = [np.concatenate([log.terminal[log.rows] for log in run]) for run in self._runs]
        self.rows = sum(map(len, terminals))
        self._cuts = self._steps_at(time_limit, terminals)
        self.timed_out = sum(map(len, self._cuts))
        for cuts, flags in zip(self._cuts, terminals, strict=True):
            if len(flags) and not flags[-1]:
                cuts.add(len(flags) - 1)
        self.truncated = sum(map(len, self._cuts))

    def _steps_at(self, limit: int | None, terminals: list[NDArray[Any]]) -> list[set[int]]:
        """For each run of files, the steps that end an episode of that length."""
        found, unknown = [], []
        for run, flags in zip(self._runs, terminals, strict=True):
            ends, before = np.flatnonzero(flags), run[0].steps_before()
            found.append(set(ends[np.diff(ends, prepend=-1 - (before or 0)) == limit].tolist()))
            unknown.append(set(ends[:1].tolist()) if before is None else set())
        # Where the limit was ever met, it may also have ended an episode whose start is missing.
        return [a | b for a, b in zip(found, unknown, strict=True)] if any(found) else found

    def transitions(self, depth: int, repeats: bool) -> Iterator[tuple[Any, ...]]:
        """The arguments of `add`, with stacks of `depth` frames that are padded with zeros.

        A terminal frame is zeros. A truncated step is dropped, and the one before it is truncated
        instead, unless it `repeats` its own observation.
        """
        blank = np.zeros((depth,) * (depth > 1) + self.frames.shape[1:], self.frames.dtype)
        for run, cuts in zip(self._runs, self._cuts, strict=True):
            steps: Any = itertools.chain(*map(LogFile.steps, run), [None])
            obs = None
            for number, (step, following) in enumerate(itertools.pairwise(steps)):
                obs = _shifted(blank, step.frame) if obs is None else obs
                if number not in cuts:
                    frame = np.zeros_like(step.frame) if step.terminal else following.frame
                    next_obs = _shifted(obs, frame)
                    truncated = number + 1 in cuts and not (repeats or step.terminal)
                    yield obs, step.action, step.reward, next_obs, step.terminal, truncated
                elif repeats:
                    yield obs, step.action, step.reward, obs, False, True
                obs = None if number in cuts or step.terminal else next_obs


def _shifted(stack: NDArray[Any], frame: NDArray[Any]) -> NDArray[Any]:
    return frame if stack.ndim == frame.ndim else np.concatenate([stack[1:], frame[None]])


def choose_suffixes(
    folder: str | os.PathLike[str], suffixes: Iterable[Any] | None = None
) -> list[int]:
    """The chosen suffixes, or all, once they are known to be there."""
    present = list_suffixes(folder)
    if not present:
        raise ValueError(f"{folder} holds no DQN Replay log ($store$_observation_ckpt.N.gz)")
    if suffixes is None:
        return present
    if isinstance(suffixes, str | int):
        suffixes = str(suffixes).split(",")
    wanted = dict.fromkeys(text for suffix in suffixes if (text := str(suffix).strip()))
    if not wanted or (wanted.keys() - set(map(str, present))):
        raise ValueError(f"the suffixes {list(wanted)} must be among those in {folder}: {present}")
    return [int(text) for text in wanted]
