"""Streams tables into a new buffer: one pass finds the fields and counts, and another adds."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._buffer.spaces import narrowed, stack_axes
from .._os import limits
from .._util.coerce import to_flag, to_real
from .._util.nested import leaves, map_arrays
from ..buffer import ReplayBuffer
from ..fields import Field
from ..formats.columns import holds_rows
from ._steps import Repairs, blocks, find_ends, read_states
from ._table import Table, nest, row_shapes

Tables = Callable[[], Iterable[Table]]

_MAX_ROWS = 1_000_000_000
_MOST_NAMED = 8
_OTHER_NAMES = {
    "reward": {"reward", "rewards", "rew", "rews"},
    "next_obs": {"next_obs", "next_observation", "next_observations", "next_state", "next_states"},
    "terminated": {"terminal", "terminals", "terminated", "terminations", "done", "dones"},
    "truncated": {"timeout", "timeouts", "truncated", "truncations", "truncates"},
}
_SHRINKING_OPTIONS = ["compress", "frame_stack", "store"]


@dataclasses.dataclass
class Job:
    """What a load needs besides its source and options."""

    name: str
    warn: Callable[[str], None]
    build: Callable[..., ReplayBuffer] = ReplayBuffer
    last: str = "drop"
    repairs: Repairs = dataclasses.field(default_factory=Repairs)


def progress(task: str, total: int | None = None) -> Any:
    from tqdm import tqdm

    return tqdm(desc=task, total=total, unit="step", unit_scale=True, disable=None, delay=1)


class _Survey:
    """The fields that hold every table, and how many steps there are."""

    def __init__(self, infos: bool) -> None:
        self.obs: Any = None
        self.action: Any = None
        self.extras: dict[str, Field] = {}
        self.left_out: set[str] = set()
        self.unused: dict[str, str] = {}  # columns that sound like a part that a table lacks
        self.steps, self.envs, self._infos = 0, 1, infos

    def add(self, table: Table, last: str) -> None:
        if table.rows > _MAX_ROWS:
            raise ValueError(f"{table.name} passes the limit of {_MAX_ROWS:,} rows")
        for part, names in _OTHER_NAMES.items():
            if getattr(table, part) is None and not table.has_dummy_ends:
                self.unused |= dict.fromkeys(sorted(names & table.extras.keys()), part)
        extras = _usable_extras(table) if self._infos else {}
        if self.obs is None:
            self.obs, self.action, self.extras = _fields((table.obs, table.action, extras))
        self.obs = _widened(self.obs, table.obs, f"{table.name} has observations")
        if table.next_obs is not None:
            self.obs = _widened(self.obs, table.next_obs, "")
        self.action = _widened(self.action, table.action, f"{table.name} has actions")
        self.extras = {
            path: _widened(field, extras[path], "")
            for path, field in self.extras.items()
            if path in extras and extras[path].shape[1:] == field.shape
        }
        self.left_out |= set(table.extras) if self._infos else set()
        self.envs, table.extras = max(self.envs, table.envs), {}
        self.steps += sum(int(find_ends(table, rows, last).kept.sum()) for rows in blocks(table))


def _usable_extras(table: Table) -> dict[str, Any]:
    items = table.extras.items()
    return {path: a for path, a in items if holds_rows(a) and a.shape[0] == table.rows}


def _fields(nested: Any) -> Any:
    return map_arrays(lambda array: Field(array.shape[1:], array.dtype.newbyteorder("=")), nested)


def _widened(fields: Any, arrays: Any, subject: str) -> Any:
    first = map_arrays(lambda field: list(field.shape), fields)
    if row_shapes(arrays) != first:
        raise ValueError(f"{subject} of shape {row_shapes(arrays)}, and the first had {first}")
    return map_arrays(lambda f, a: Field(f.shape, np.result_type(f.dtype, a.dtype)), fields, arrays)


def fill(
    job: Job,
    tables: Tables,
    capacity: int | None,
    *,
    infos: bool = True,
    tolerance: float = 0,
    **options: Any,
) -> ReplayBuffer:
    survey, tolerance = _Survey(to_flag("infos", infos)), to_real("tolerance", tolerance)
    with progress("Counting") as bar:
        for table in filter(operator.attrgetter("rows"), tables()):
            try:
                survey.add(table, job.last)
            except TypeError as error:  # a dtype that cannot be stored
                raise ValueError(f"{table.name}: {error}") from error
            bar.update(table.rows)
    if not survey.steps:
        raise ValueError(f"{job.name} holds no whole transition")
    if names := sorted(survey.left_out - survey.extras.keys()):
        more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
        job.warn(
            f"{job.name}: left out {', '.join(map(repr, names[:_MOST_NAMED]))}{more}, since only "
            "numbers of one shape for every step can be kept, and no text"
        )
    for name, part in survey.unused.items():
        job.warn(
            f"{job.name}: in this format {name!r} is only an extra, so the steps have no {part}; "
            "to use it as that, pass the arrays to datasets.from_arrays"
        )
    buffer = _build(job, survey, survey.steps if capacity is None else capacity, options)
    with progress("Loading", survey.steps) as bar:
        for table in filter(operator.attrgetter("rows"), tables()):
            table.extras = {path: table.extras[path] for path in survey.extras}
            for rows in blocks(table):
                bar.update(_add(job, buffer, table, rows, survey.obs, tolerance))
    if job.repairs.near_misses:
        job.warn(
            f"{job.name}: {job.repairs.near_misses:,} next observations differ from the following "
            "row by mere rounding, which cuts their episodes there; to join them, pass "
            f"tolerance={max(2 * job.repairs.widest_miss, 1e-12):.1g} (or --tolerance)"
        )
    return buffer


def _build(job: Job, survey: _Survey, capacity: int, options: dict[str, Any]) -> ReplayBuffer:
    if job.build is ReplayBuffer and options.get("directory") is None:
        may_shrink = any(options.get(name) for name in _SHRINKING_OPTIONS)
        fields = leaves((() if may_shrink else survey.obs, survey.action, survey.extras))
        row_bytes = sum(field.dtype.itemsize * math.prod(field.shape) for field in fields)
        needed, (most, source) = row_bytes * min(survey.steps, capacity), limits.memory()
        if needed > most:
            raise MemoryError(
                f"{job.name} needs at least {needed / 1e9:,.1f} GB, and {source} {most / 1e9:,.1f} "
                "GB; give a smaller capacity, or a directory, or compress its frames"
            )
    obs = narrowed(survey.obs, options.pop("store", None))
    options.setdefault("num_envs", survey.envs)
    options.setdefault("stack_axis", stack_axes(obs, options.get("frame_stack")))
    return job.build(capacity, obs, survey.action, extras=nest(survey.extras.items()), **options)


def _add(
    job: Job, buffer: ReplayBuffer, table: Table, rows: slice, fields: Any, tolerance: float
) -> int:
    ends = find_ends(table, rows, job.last)
    obs, next_obs = read_states(table, rows, ends, fields, tolerance, job.repairs)
    reward = np.zeros(len(ends.kept)) if table.reward is None else np.ravel(table.reward[rows])
    action, extras = map_arrays(lambda a: a[rows], (table.action, nest(table.extras.items())))
    steps = obs, action, reward, next_obs, ends.terminated, ends.truncated, extras
    try:
        if table.envs > 1:
            _add_in_turns(buffer, steps, ends.kept.reshape(-1, table.envs))
        elif ends.kept.any():
            *parts, extras = steps if ends.kept.all() else _at(steps, ends.kept)
            buffer.extend(*parts, extras=extras)
    except ValueError as error:
        where = f"rows {rows.start:,} to {rows.stop - 1:,} of {table.name}"
        raise ValueError(f"{where}: {error}") from error
    return int(ends.kept.sum())


def _add_in_turns(buffer: ReplayBuffer, steps: Any, kept: Any) -> None:
    for turn, row in enumerate(kept):
        if len(envs := np.flatnonzero(row)):
            *parts, extras = _at(steps, turn * len(row) + envs)
            buffer.add_vector(*parts, **{"envs": envs, "extras": extras})


def _at(nested: Any, rows: Any) -> Any:
    return map_arrays(operator.itemgetter(rows), nested)
