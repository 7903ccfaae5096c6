"""Streams tables into a new buffer: one pass finds the fields and counts, and another adds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._options.spaces import by_key, narrowed, stack_axes
from .._os import limits
from .._util.coerce import to_count, to_flag, to_real
from .._util.nested import leaves, map_arrays
from ..buffer import ReplayBuffer
from ..fields import Field, History, Jpeg
from .cameras import Cameras, has_encoded, has_images, without_encoded
from .choosing import to_keys, with_episodes, with_keys
from .endings import INFER, check_after_terminal, with_terminals_settled, with_time_limit
from .readers.columns import nest
from .relay import Relay
from .steps import Ends, Repairs, blocks, find_ends, flag_blocks, read_as, read_states
from .survey import Survey, why_left_out
from .table import Table, Tables
from .tally import Tally

_FOR_IMAGES = (
    ". store=replaymem.Jpeg() (or --jpeg) makes images about 20 times smaller, resize=(height, "
    "width) shrinks them, and keys= and episodes= take only some cameras or episodes"
)
_NOTEBOOKS = ("ipykernel", "google.colab", "marimo")


@dataclasses.dataclass
class Job:
    """What a load needs besides its source and options."""

    name: str
    warn: Callable[[str], None]
    capacity: int | None = None
    last: str = "drop"
    repairs: Repairs = dataclasses.field(default_factory=Repairs)
    tally: Tally | None = None
    """With one, the buffer has room only for a step of each environment, to check their values."""

    def __post_init__(self) -> None:
        if self.capacity is not None:
            self.capacity = to_count("capacity", self.capacity, 1)
        if self.last not in ("drop", "repeat"):
            raise ValueError(f"last must be 'drop' or 'repeat', got {self.last!r}")

    def build(self, steps: int, *fields: Any, **options: Any) -> ReplayBuffer:
        room = (self.capacity or steps) if self.tally is None else options.get("num_envs", 1)
        return ReplayBuffer(room, *fields, **options)

    def check_room(self, rows: int, obs: Any, others: Any, options: dict[str, Any]) -> None:
        """Refuse rows of these nested fields that cannot fit under a load's options."""
        if self.tally is not None:
            return
        row = sum(_frame_bytes(field, 1) for field in leaves(others))
        if not options.get("compress"):
            row += sum(leaves(by_key(obs, options.get("frame_stack"), _frame_bytes)))
        if (folder := options.get("directory")) is None:
            (most, source), advice = limits.memory(), ", or a directory"
        else:
            existing = next(filter(Path.exists, [Path(folder), *Path(folder).parents]))
            most, source, advice = shutil.disk_usage(existing).free, "its disk has room for", ""
        if (needed := row * min(rows, self.capacity or rows)) > most:
            raise MemoryError(
                f"{self.name} needs at least {needed / 1e9:,.1f} GB, and {source} "
                f"{most / 1e9:,.1f} GB; give a smaller capacity{advice}, or compress its frames"
                + _FOR_IMAGES
                * any(len(field.shape) > 1 for field in leaves(obs))
            )


def _frame_bytes(field: Field, depth: Any) -> int:
    """A `depth` that is no number is the buffer's to refuse."""
    depth = depth.length if isinstance(depth, History) else depth
    frames = max(int(depth), 1) if isinstance(depth, int | np.integer) else 1
    if isinstance(field.store, Jpeg):  # the least that even a blank image takes
        return math.prod(field.shape) // frames // 192
    return field.store.itemsize * math.prod(field.shape) // frames


def progress(task: str, total: int | None = None) -> Any:
    from tqdm import tqdm

    disable = False if type(sys.stderr).__module__.startswith(_NOTEBOOKS) else None
    return tqdm(desc=task, total=total, unit="step", unit_scale=True, disable=disable, delay=1)


def fill_from_flat(
    job: Job, table: Table, after_terminal: str | None = None, **options: Any
) -> ReplayBuffer:
    """For a table of many episodes, whose terminals may or may not be resets."""
    check_after_terminal(after_terminal)
    (survey := Survey(False)).add(table)
    if all(options.get(name) is None for name in ["episodes", "keys", "resize"]):
        _check_room(job, survey, options)  # before any flag is read
    settled = with_terminals_settled(table, after_terminal, job.repairs)
    return fill(job, lambda: [settled], **options)


def fill(
    job: Job,
    source: Tables,
    *,
    infos: bool = True,
    tolerance: float | None = None,
    time_limit: int | None = INFER,
    episodes: Any = None,
    keys: Any = None,
    resize: Any = None,
    expected_rows: int = 0,
    **options: Any,
) -> ReplayBuffer:
    """With `expected_rows`, rows that cannot fit are refused once the first table is seen."""
    infos, keys = to_flag("infos", infos), None if keys is None else to_keys(keys)
    tolerance = None if tolerance is None else to_real("tolerance", tolerance)
    if time_limit is not None and time_limit is not INFER:
        time_limit = to_count("time_limit", time_limit, 1)

    def given() -> Iterable[Table]:
        tables = filter(operator.attrgetter("rows"), source())
        return tables if keys is None else (with_keys(table, keys) for table in tables)

    with Cameras(resize) as cameras:
        load = _Load(job, given, cameras, tolerance, time_limit, options)
        if episodes is not None:
            load.choose(episodes)
        buffer = load.build(infos, expected_rows if episodes is None else 0)
        if job.tally is not None and has_encoded(load.first):
            load.tally_undecoded(infos)
        else:
            load.add(buffer, load.decoded(buffer.capacity))
    if job.repairs.near_misses:
        raise ValueError(
            f"{job.name}: {job.repairs.near_misses:,} next observations differ from the following "
            "row by so little that it may be rounding; to join them, pass tolerance="
            f"{max(2 * job.repairs.widest_miss, 1e-12):.1g} (or --tolerance), or tolerance=0 to "
            "end their episodes there"
        )
    return buffer


@dataclasses.dataclass
class _Load:
    """The passes over a source's tables."""

    job: Job
    tables: Tables
    cameras: Cameras
    tolerance: float | None
    time_limit: int | None
    options: dict[str, Any]

    def choose(self, episodes: Any) -> None:
        """Where an episode ends is settled by the whole source."""
        whole, has_limit = Survey(False), False
        for table in self.tables():
            whole.add(table)
            has_limit |= self._may_have_limit(table)
        if has_limit:
            self._apply_limit(whole.obs)
        self.tables = with_episodes(self.job.name, self.tables, episodes, whole.obs, self.tolerance)
        self.time_limit = None

    def build(self, infos: bool, expected_rows: int) -> ReplayBuffer:
        job, self.survey = self.job, Survey(infos)
        self.counts = self._count(expected_rows)
        if not sum(self.counts):
            raise ValueError(f"{job.name} holds no whole transition")
        is_jpeg = isinstance(self.options.get("store"), Jpeg)
        if (self.cameras.size or is_jpeg) and not has_images(self.first):
            job.warn(f"{job.name} has no images of uint8, to resize or to store as JPEG")
        if left_out := self.survey.finish():
            job.warn(f"{job.name}: {why_left_out(left_out, self.first)}")
        _check_room(job, self.survey, self.options)
        return _build(job, self.survey, sum(self.counts), self.options)

    def decoded(self, capacity: int) -> Iterator[Table]:
        """Frames whose rows will be evicted need no decoding."""
        evicted = sum(self.counts) - capacity
        for table, count in zip(self.tables(), self.counts, strict=True):
            yield self.cameras.prepared(table, evicted)
            evicted -= count

    def tally_undecoded(self, infos: bool) -> None:
        self.survey = Survey(infos)
        for table in self.tables():
            self.survey.add(without_encoded(table))
        self.survey.finish()
        buffer = _build(self.job, self.survey, 1, {})
        self.add(buffer, map(without_encoded, self.tables()))
        self.job.repairs.choices.append("its frames were not decoded")

    def add(self, buffer: ReplayBuffer, tables: Iterable[Table]) -> None:
        with progress("Loading", sum(self.counts)) as bar, Relay() as relay:
            for table in tables:
                table.extras = {path: table.extras[path] for path in self.survey.extras}
                for rows in blocks(table):
                    with _naming(table, rows):
                        ends, steps = self._read(table, rows)
                    add = functools.partial(_add, self.job, buffer, table, rows, ends, steps)
                    relay.run(add, waits=rows.stop == table.rows)
                    bar.update(np.count_nonzero(ends.kept))
                if table.keeps_flags:
                    buffer.end_episode()

    def _read(self, table: Table, rows: slice) -> tuple[Ends, Any]:
        ends, survey = find_ends(table, rows, self.job.last), self.survey
        obs, next_obs = read_states(table, rows, ends, survey.obs, self.tolerance, self.job.repairs)
        reward = np.zeros(len(ends.kept)) if table.reward is None else np.ravel(table.reward[rows])
        action, extras = read_as((survey.action, survey.extras), (table.action, table.extras), rows)
        flags = ends.terminated, ends.truncated
        return ends, (obs, action, reward, next_obs, *flags, nest(extras.items()))

    def _count(self, expected_rows: int) -> list[int]:
        """Survey the tables, and give the number of steps in each."""
        counts: list[int] = []
        survey, checked, has_limit = self.survey, 0, False
        with progress("Counting", expected_rows or None) as bar:
            for table in self.tables():
                self.first: Table = self.first if counts else table
                survey.add(self.cameras.prepared(table))
                if survey.rows > 2 * checked:  # asking the system costs more than a small table
                    _check_room(self.job, survey, self.options, expected_rows)
                    checked = survey.rows
                has_limit |= self._may_have_limit(table)
                counts.append(0 if has_limit else steps_in(table, self.job.last))
                bar.update(table.rows)
        if not has_limit:
            return counts
        _check_room(self.job, survey, self.options)
        self._apply_limit(survey.obs)
        return [steps_in(table, self.job.last) for table in self.tables()]

    def _may_have_limit(self, table: Table) -> bool:
        return table.marks_ends_alike if self.time_limit is INFER else bool(self.time_limit)

    def _apply_limit(self, fields: Any) -> None:
        self.tables = with_time_limit(
            self.job.name, self.tables, self.time_limit, fields, self.tolerance, self.job.repairs
        )


def _check_room(job: Job, survey: Survey, options: dict[str, Any], expected_rows: int = 0) -> None:
    rows, others = max(survey.rows, expected_rows) - survey.envs, (survey.action, survey.needed())
    job.check_room(rows, narrowed(survey.obs, options.get("store")), others, options)


def steps_in(table: Table, last: str) -> int:
    return sum(int(np.count_nonzero(find_ends(table, r, last).kept)) for r in flag_blocks(table))


def _build(job: Job, survey: Survey, steps: int, options: dict[str, Any]) -> ReplayBuffer:
    obs = narrowed(survey.obs, options.pop("store", None))
    options.setdefault("num_envs", survey.envs)
    options.setdefault("stack_axis", stack_axes(obs, options.get("frame_stack")))
    return job.build(steps, obs, survey.action, extras=nest(survey.extras.items()), **options)


@contextlib.contextmanager
def _naming(table: Table, rows: slice) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        where = f"rows {rows.start:,} to {rows.stop - 1:,} of {table.name}"
        raise ValueError(f"{where}: {error}") from error


def _add(job: Job, buffer: ReplayBuffer, table: Table, rows: slice, ends: Ends, steps: Any) -> None:
    with _naming(table, rows):
        if table.envs > 1:
            _add_in_turns(buffer, steps, ends.kept.reshape(-1, table.envs))
        elif ends.kept.any():
            *parts, extras = steps if ends.kept.all() else _at(steps, ends.kept)
            buffer.extend(*parts, extras=extras, goes_on=(ends.terminated & ~ends.ended)[ends.kept])
    if job.tally is not None and ends.kept.any():
        (obs, _, reward, next_obs, *_), envs = steps, np.r_[rows] % table.envs
        *parts, ended = _at((envs, reward, ends.terminated, ends.truncated, ends.ended), ends.kept)
        job.tally.add_rows(*parts, ends=ended)
        if table.envs == 1:
            job.tally.jumps.add(_at(obs, ends.kept), _at(next_obs, ends.kept), ended)


def _add_in_turns(buffer: ReplayBuffer, steps: Any, kept: Any) -> None:
    for turn, row in enumerate(kept):
        if len(envs := np.flatnonzero(row)):
            *parts, extras = _at(steps, turn * len(row) + envs)
            buffer.add_vector(*parts, **{"envs": envs, "extras": extras})


def _at(nested: Any, rows: Any) -> Any:
    return map_arrays(operator.itemgetter(rows), nested)
