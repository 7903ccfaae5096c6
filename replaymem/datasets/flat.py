"""Files with a row for each step, whose columns are known by their names or by a mapping.

The arrays of an observation become a dict if one is an image, and otherwise one vector. Every other
column becomes an extra, unless some step lacks it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.nested import leaves
from ..buffer import ReplayBuffer
from . import roles as naming
from .bounds import Bounds, Flags
from .cameras import as_cameras, height_axis
from .endings import check_after_terminal
from .filling import Job, fill, fill_from_flat
from .readers.columns import LazyArray, holds_rows, nest, row_bytes, widen_exactly
from .steps import read_flags
from .table import Table, steps_of, take

_LISTS = ["episode_starts", "episode_ends", "episode_lengths"]
_READ_AHEAD_BYTES = 256 << 10
_MAX_ROWS = 1_000_000_000


@dataclasses.dataclass
class Flat:
    """A file's arrays by their roles, and the others by their paths."""

    parts: dict[str, Any]
    extras: dict[str, Any]
    place: Callable[[int], str] = "row {:,}".format
    is_final: Flags | None = None
    """The rows that are no step, and hold only the final state of their episode."""
    is_demonstration: bool = False
    """Whether it is usual for the format to have no rewards and no flags."""


def joined(name: str, columns: list[Any]) -> LazyArray:
    """Side by side, as one vector."""
    if any(isinstance(each, dict) or not holds_rows(each) for each in columns):
        raise ValueError(f"{name} joins columns, and some of them are not numbers")
    if len({len(each) for each in columns}) > 1:
        raise ValueError(f"{name} joins columns that differ in their number of rows")
    dtype = functools.reduce(np.promote_types, (each.dtype for each in columns))
    width = sum(row_bytes(each) // each.dtype.itemsize for each in columns)

    def read(start: int, stop: int) -> NDArray[Any]:
        parts = (widen_exactly(each[start:stop], dtype) for each in columns)
        return np.hstack([part.reshape(stop - start, -1) for part in parts])

    grain = max(_READ_AHEAD_BYTES // (width * dtype.itemsize), 1)
    return LazyArray([len(columns[0]), width], dtype, read, grain)


def of_arrays(name: str, arrays: dict[str, Any], roles: naming.Roles) -> Flat:
    """A role may be an array, a group of them, or several that are joined or make a dict."""
    parts, used = {}, set()
    for role, names in roles.items():
        found = [take(dict(arrays), each) for each in names]
        if lacking := [each for each, part in zip(names, found, strict=True) if part is None]:
            raise ValueError(f"{name} has no rows of numbers for {lacking[0]}")
        if len(found) == 1:
            parts[role] = found[0]
        elif role.endswith("obs") and any(map(_is_image, leaves(tuple(found)))):
            keys = roles["obs"] if len(roles.get("obs", [])) == len(names) else names
            parts[role] = nest(zip(keys, found, strict=True))
        else:
            parts[role] = joined(f"{role} of {name}", found)
        used.update([] if role in ("episode", "step", "env") else names)
    rest = {
        path: array
        for path, array in arrays.items()
        if not any(f"{path}/".startswith(f"{each}/") for each in used)
        or _is_lost(path, array, used)
    }
    return Flat(parts, rest)


def _is_image(array: Any) -> bool:
    """It would be of no use as part of a vector."""
    return len(array.shape) > 3 or bool(height_axis(array))


def _is_lost(path: str, array: Any, used: set[str]) -> bool:
    """Text within a group that was taken, which a warning should name."""
    return path not in used and not holds_rows(array)


def read_flat(
    path: str, noun: str, arrays: dict[str, Any], job: Job, columns: Any = None, **options: Any
) -> ReplayBuffer:
    mapping = naming.checked(columns)
    names = list(dict.fromkeys(name.partition("/")[0] for name in arrays))
    names += [name for each in mapping.values() for name in each if "/" in name and name in arrays]
    roles = naming.find_roles(path, names, mapping, is_table=False)
    naming.require(f"{path} is {noun}", names, roles, "obs", "action")
    flat = of_arrays(path, arrays, roles)
    _refuse_stacked_episodes(path, flat.parts)
    return fill_flat(job, path, flat, **options)


def _refuse_stacked_episodes(name: str, parts: dict[str, Any]) -> None:
    obs, action = (leaves(parts[role])[0].shape for role in ["obs", "action"])
    others = parts.keys() - {"obs", "action", "next_obs", "episode_lengths"}
    has_steps = any(leaves(parts[role])[0].shape[1:] in [(), (1,)] for role in others)
    if not has_steps and len(obs) > 2 and len(action) > 1 and obs[1] - action[1] in (0, 1):
        raise ValueError(
            f"{name} has observations of shape {obs} and actions of shape {action}, so its rows "
            "may be episodes or steps; give each step a row, and a reward or a flag"
        )


def fill_flat(
    job: Job, name: str, flat: Flat, after_terminal: str | None = None, **options: Any
) -> ReplayBuffer:
    parts = flat.parts
    obs, action, reward, next_obs = map(parts.get, ["obs", "action", "reward", "next_obs"])
    table = Table(name, obs, action, reward, next_obs=next_obs, extras=flat.extras)
    table = as_cameras(table) if flat.is_demonstration else table
    if table.rows > _MAX_ROWS:
        raise ValueError(f"{name} passes the limit of {_MAX_ROWS:,} rows")
    is_final = np.zeros(table.rows, bool) if flat.is_final is None else flat.is_final
    table.terminated, table.truncated = _flags(table, parts)
    bounds = _find_bounds(table, flat, is_final)
    says_why = "truncated" in parts or {"terminated", "done"} <= parts.keys()
    has_flags = says_why or bool(parts.keys() & {"terminated", "done"})
    table.marks_ends_alike = not says_why and ("done" in parts or not bounds.are_marked)
    if "reward" not in parts and not flat.is_demonstration:
        job.repairs.choices.append("no column is known to be the reward, so that is 0")
    if not bounds.are_marked and not is_final.any():
        table.truncated |= bounds.is_last & ~table.terminated
        table.may_hide_resets = not says_why and not parts.keys() & {"done", "next_obs"}
        if table.may_hide_resets and not has_flags and "time_limit" not in options:
            raise ValueError(
                f"nothing in {name} is known to mark where an episode ends; map a column that "
                "does, as in columns={'done': NAME} or {'episode': NAME} (or --column done=NAME), "
                "or pass time_limit=N (or --time-limit) if each has N steps, or time_limit=None "
                "(--time-limit none) if all the rows are one episode"
            )
        return fill_from_flat(job, table, after_terminal, **options)
    check_after_terminal(after_terminal)
    is_last = _last_steps(table, flat, bounds, is_final, has_flags)
    if not has_flags and "time_limit" in options:
        table.terminated = is_last
    elif not has_flags and not flat.is_demonstration:
        job.repairs.choices.append(
            "it says where episodes end and not why, so all are truncated; with time_limit=N (or "
            "--time-limit), those that are shorter are terminated"
        )
    table.truncated |= is_last & ~table.terminated
    is_marked = bounds.are_marked and after_terminal != "reset"
    table.goes_on = table.terminated & ~is_last & (is_marked or after_terminal == "continue")
    if not is_final.any():
        return fill(job, lambda: [table], **options)
    return fill(job, functools.partial(_between, table, is_final), **options)


def _find_bounds(table: Table, flat: Flat, is_final: Flags) -> Bounds:
    bounds, parts = Bounds(table.name, table.rows, flat.place), flat.parts
    for role in (role for role in _LISTS if role in parts):
        bounds.add_list(role, parts[role])
    ids = {role: parts[role] for role in ["env", "episode"] if role in parts}
    for role, column in ids.items():
        bounds.add_changes(role, column)
    if "step" in parts:
        bounds.add_steps(
            parts["step"], "next_obs" in parts, is_final, table.terminated | table.truncated
        )
    if ids and table.rows:
        bounds.refuse_returns(ids)
    return bounds


def _flags(table: Table, parts: dict[str, Any]) -> tuple[Flags, Flags]:
    """`done` marks both kinds of end, so it is whichever of them another column does not claim."""

    def read(role: str) -> Flags:
        named = dataclasses.replace(table, terminated=parts.get(role))
        return read_flags(named, "terminated", slice(0, table.rows))

    terminated, truncated, done = map(read, ["terminated", "truncated", "done"])
    if "terminated" in parts:
        return terminated, truncated | (done & ~terminated & ("truncated" not in parts))
    return done & ~truncated, truncated


def _last_steps(
    table: Table, flat: Flat, bounds: Bounds, is_final: Flags, has_flags: bool
) -> Flags:
    """The flags of a final state's row are moved to the step that led to it."""
    is_last = bounds.is_last.copy()
    for flags in (table.terminated, table.truncated):
        flags[:-1] |= flags[1:] & is_final[1:] & ~is_last[:-1]
    is_within = ~is_last if bounds.are_marked else np.ones(table.rows, bool)
    if not bounds.are_marked:
        has_ended = (table.terminated | table.truncated | (not has_flags)) & ~is_final
        is_within[1:] = ~has_ended[:-1]
    for row in np.flatnonzero(is_final[:-1] & is_within[:-1])[:1].tolist():
        raise ValueError(
            f"{flat.place(row)} of {table.name} has no action, and only the last row of an episode "
            "may be a final state; fill it in, or mark the episode's end by a flag or an id"
        )
    is_last[:-1] |= is_final[1:]
    return is_last


def _between(table: Table, is_final: Flags) -> Iterator[Table]:
    """A table for each run of steps that a final state ends, and one for any steps after those."""
    finals = np.flatnonzero(is_final).tolist()
    for before, stop in itertools.pairwise([-1, *finals, table.rows]):
        yield steps_of(table, before + 1, stop, stop + (table.next_obs is None))
