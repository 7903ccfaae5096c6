"""Streams tables into a new buffer: one pass finds the fields and counts, and another adds."""

from __future__ import annotations

import dataclasses
import math
import operator
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .._options.spaces import by_key, narrowed, stack_axes
from .._os import limits
from .._util.coerce import to_count, to_flag, to_real
from .._util.nested import leaves, map_arrays
from ..buffer import ReplayBuffer
from ..fields import Field, History
from .endings import INFER, with_terminals_settled, with_time_limit
from .readers.columns import nest
from .steps import Repairs, blocks, find_ends, flag_blocks, read_as, read_states
from .survey import Survey, why_left_out
from .table import Table, Tables
from .tally import Tally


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
            )


def _frame_bytes(field: Field, depth: Any) -> int:
    """A `depth` that is no number is the buffer's to refuse."""
    depth = depth.length if isinstance(depth, History) else depth
    frames = max(int(depth), 1) if isinstance(depth, int | np.integer) else 1
    return field.store.itemsize * math.prod(field.shape) // frames


def progress(task: str, total: int | None = None) -> Any:
    from tqdm import tqdm

    return tqdm(desc=task, total=total, unit="step", unit_scale=True, disable=None, delay=1)


def fill_from_flat(
    job: Job, table: Table, after_terminal: str | None = None, **options: Any
) -> ReplayBuffer:
    """For a table of many episodes, whose terminals may or may not be resets."""
    if after_terminal not in (None, "reset", "continue"):
        raise ValueError(f"after_terminal must be 'reset' or 'continue', got {after_terminal!r}")
    (survey := Survey(False)).add(table)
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
    **options: Any,
) -> ReplayBuffer:
    def given() -> Iterable[Table]:
        return filter(operator.attrgetter("rows"), source())

    survey, steps, checked, may_have_limit = Survey(to_flag("infos", infos)), 0, 0, False
    tolerance = None if tolerance is None else to_real("tolerance", tolerance)
    if time_limit is not None and time_limit is not INFER:
        time_limit = to_count("time_limit", time_limit, 1)
    with progress("Counting") as bar:
        for table in given():
            survey.add(table)
            if survey.rows > 2 * checked:  # asking the system costs more than a small table does
                _check_room(job, survey, options)
                checked = survey.rows
            may_have_limit |= table.marks_ends_alike if time_limit is INFER else bool(time_limit)
            steps += 0 if may_have_limit else _count(table, job.last)
            bar.update(table.rows)
    tables: Tables = given
    left_out = survey.finish()
    if survey.rows:
        _check_room(job, survey, options)
    if may_have_limit:
        tables = with_time_limit(job.name, given, time_limit, survey.obs, tolerance, job.repairs)
        steps = sum(_count(table, job.last) for table in tables())
    if not steps:
        raise ValueError(f"{job.name} holds no whole transition")
    if left_out:
        job.warn(f"{job.name}: {why_left_out(left_out)}")
    buffer = _build(job, survey, steps, options)
    with progress("Loading", steps) as bar:
        for table in tables():
            table.extras = {path: table.extras[path] for path in survey.extras}
            for rows in blocks(table):
                try:
                    bar.update(_add(job, buffer, table, rows, survey, tolerance))
                except ValueError as error:
                    where = f"rows {rows.start:,} to {rows.stop - 1:,} of {table.name}"
                    raise ValueError(f"{where}: {error}") from error
            if table.keeps_flags:
                buffer.end_episode()
    if job.repairs.near_misses:
        raise ValueError(
            f"{job.name}: {job.repairs.near_misses:,} next observations differ from the following "
            "row by so little that it may be rounding; to join them, pass tolerance="
            f"{max(2 * job.repairs.widest_miss, 1e-12):.1g} (or --tolerance), or tolerance=0 to "
            "end their episodes there"
        )
    return buffer


def _check_room(job: Job, survey: Survey, options: dict[str, Any]) -> None:
    obs = narrowed(survey.obs, options.get("store"))
    job.check_room(survey.rows - survey.envs, obs, (survey.action, survey.extras), options)


def _count(table: Table, last: str) -> int:
    return sum(int(find_ends(table, rows, last).kept.sum()) for rows in flag_blocks(table))


def _build(job: Job, survey: Survey, steps: int, options: dict[str, Any]) -> ReplayBuffer:
    obs = narrowed(survey.obs, options.pop("store", None))
    options.setdefault("num_envs", survey.envs)
    options.setdefault("stack_axis", stack_axes(obs, options.get("frame_stack")))
    return job.build(steps, obs, survey.action, extras=nest(survey.extras.items()), **options)


def _add(
    job: Job,
    buffer: ReplayBuffer,
    table: Table,
    rows: slice,
    survey: Survey,
    tolerance: float | None,
) -> int:
    ends = find_ends(table, rows, job.last)
    obs, next_obs = read_states(table, rows, ends, survey.obs, tolerance, job.repairs)
    reward = np.zeros(len(ends.kept)) if table.reward is None else np.ravel(table.reward[rows])
    action, extras = read_as((survey.action, survey.extras), (table.action, table.extras), rows)
    steps = obs, action, reward, next_obs, ends.terminated, ends.truncated, nest(extras.items())
    if table.envs > 1:
        _add_in_turns(buffer, steps, ends.kept.reshape(-1, table.envs))
    elif ends.kept.any():
        *parts, extras = steps if ends.kept.all() else _at(steps, ends.kept)
        buffer.extend(*parts, extras=extras, goes_on=(ends.terminated & ~ends.ended)[ends.kept])
    if job.tally is not None and ends.kept.any():
        envs = np.r_[rows] % table.envs
        *parts, ended = _at((envs, reward, ends.terminated, ends.truncated, ends.ended), ends.kept)
        job.tally.add_rows(*parts, ends=ended)
    return int(ends.kept.sum())


def _add_in_turns(buffer: ReplayBuffer, steps: Any, kept: Any) -> None:
    for turn, row in enumerate(kept):
        if len(envs := np.flatnonzero(row)):
            *parts, extras = _at(steps, turn * len(row) + envs)
            buffer.add_vector(*parts, **{"envs": envs, "extras": extras})


def _at(nested: Any, rows: Any) -> Any:
    return map_arrays(operator.itemgetter(rows), nested)
