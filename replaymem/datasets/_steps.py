"""Turns a table's rows into exact transitions, a block at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.nested import leaves, map_arrays
from ..formats.columns import row_bytes
from ._table import Table

_BLOCK_BYTES = 4 << 20
_BLOCK_ROWS = 16384
_ROUNDING = 1e-6  # of a row's largest value: some ulps of float32


@dataclasses.dataclass
class Repairs:
    """What the files lacked, and how that was made up for."""

    dropped: int = 0
    repeated_terminated: int = 0
    repeated_truncated: int = 0
    unflagged_ends: int = 0
    joined: int = 0
    near_misses: int = 0
    widest_miss: float = 0

    def sentences(self) -> list[str]:
        found = {
            "truncated steps that had no final state, and were dropped": self.dropped,
            "truncated steps that had no final state, and repeat their observation": (
                self.repeated_truncated
            ),
            "terminated steps that had no final state, and repeat their observation": (
                self.repeated_terminated
            ),
            "changes of state that had no flag, and became truncations": self.unflagged_ends,
            "next observations that were set to the following row's": self.joined,
        }
        return [f"{text}: {count:,}" for text, count in found.items() if count]


class Ends(NamedTuple):
    """An entry for each row of a block."""

    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    lost: NDArray[np.bool_]
    """Whether the state that it led to is missing."""
    kept: NDArray[np.bool_]


def blocks(table: Table) -> Iterator[slice]:
    arrays = leaves((table.obs, table.obs, table.action, table.extras))
    rows = min(_BLOCK_BYTES // sum(map(row_bytes, arrays)), _BLOCK_ROWS)
    step = max(rows // table.envs, 1) * table.envs
    return (slice(start, min(start + step, table.rows)) for start in range(0, table.rows, step))


def find_ends(table: Table, rows: slice, last: str) -> Ends:
    """It looks a step ahead, since the step before one that is dropped ends its episode."""
    count, envs = rows.stop - rows.start, table.envs
    ahead = slice(rows.start, min(rows.stop + envs, table.rows))
    terminated, truncated = (_flags(table, name, ahead) for name in ["terminated", "truncated"])
    is_last = np.r_[ahead] >= table.rows - envs
    truncated |= is_last & ~terminated
    ended = terminated | truncated
    lost = ended & ~(is_last & table.has_final_obs) & (table.next_obs is None)
    dropped = lost & ~terminated & (last == "drop" or table.has_dummy_ends)
    truncated[:-envs] |= dropped[envs:] & ~ended[:-envs]
    return Ends(terminated[:count], truncated[:count], lost[:count], ~dropped[:count])


def _flags(table: Table, name: str, rows: slice) -> NDArray[np.bool_]:
    if (column := getattr(table, name)) is None:
        return np.zeros(rows.stop - rows.start, bool)
    values = np.asarray(column[rows]).reshape(-1)
    if len(bad := np.flatnonzero((values != 0) & (values != 1))):
        raise ValueError(
            f"{table.name} has {values[bad[0]]} for {name} in row {rows.start + bad[0]:,}, where "
            "only 0 and 1 have a meaning"
        )
    return values.astype(bool)


def read_states(
    table: Table, rows: slice, ends: Ends, fields: Any, tolerance: float, repairs: Repairs
) -> tuple[Any, Any]:
    """`obs` and `next_obs`. A change of state that has no flag is marked in `ends` as truncated."""

    def read(nested: Any, stop: int) -> Any:
        return map_arrays(lambda f, a: np.asarray(a[rows.start : stop], f.dtype), fields, nested)

    count = rows.stop - rows.start
    ahead = read(table.obs, rows.stop + table.envs)
    obs = map_arrays(lambda array: array[:count], ahead)
    following = map_arrays(lambda array: array[table.envs :], ahead)
    if table.next_obs is not None:
        next_obs = read(table.next_obs, rows.stop)
        return obs, _linked(next_obs, following, ends, tolerance, repairs)
    repeated = ends.lost & ends.kept
    repairs.repeated_terminated += int((repeated & ends.terminated).sum())
    repairs.repeated_truncated += int((repeated & ~ends.terminated).sum())
    repairs.dropped += 0 if table.has_dummy_ends else int((~ends.kept).sum())
    sources = np.arange(count) + table.envs * ~ends.lost
    return obs, map_arrays(lambda array: array[sources], ahead)


def _linked(next_obs: Any, following: Any, ends: Ends, tolerance: float, repairs: Repairs) -> Any:
    pairs = list(zip(leaves(next_obs), leaves(following), strict=True))
    count = len(pairs[0][1])  # the rows after these end the table
    differ = np.zeros(count, bool)
    for given, then in pairs if count else []:
        differ |= (_as_bytes(given[:count]) != _as_bytes(then)).any(axis=1)
    if not len(rows := np.flatnonzero(differ & ~(ends.terminated | ends.truncated)[:count])):
        return next_obs
    gaps, are_near = zip(*(_gaps(given[rows], then[rows]) for given, then in pairs), strict=True)
    gap, is_near = np.max(gaps, axis=0), np.all(are_near, axis=0)
    joins = (gap <= tolerance) & (tolerance > 0)
    ends.truncated[rows[~joins]] = True
    repairs.joined += int(joins.sum())
    repairs.unflagged_ends += int((~joins).sum())
    repairs.near_misses += int((is_near & ~joins).sum())
    repairs.widest_miss = float(gap[is_near & ~joins].max(initial=repairs.widest_miss))

    def join(given: NDArray[Any], then: NDArray[Any]) -> NDArray[Any]:
        joined = given.copy()
        joined[rows[joins]] = then[rows[joins]]
        return joined

    return map_arrays(join, next_obs, following) if joins.any() else next_obs


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The buffer compares bytes, so NaN equals itself and the two zeros differ."""
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)


def _gaps(one: NDArray[Any], other: NDArray[Any]) -> tuple[Any, Any]:
    """Each row's widest difference, and whether rounding explains it. Integers must be equal."""
    one, other = one.reshape(len(one), -1), other.reshape(len(one), -1)
    if one.dtype.kind not in "fc":
        equal = (one == other).all(axis=1)
        return np.where(equal, 0, np.inf), equal
    with np.errstate(all="ignore"):
        gap = np.where(one == other, 0, abs(one - other)).max(axis=1).astype(float)
        return gap, gap <= _ROUNDING * np.where(np.isfinite(one), abs(one), 0).max(axis=1)
