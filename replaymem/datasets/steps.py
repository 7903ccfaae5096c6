"""Turns a table's rows into exact transitions, a block at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.nested import leaves, map_arrays
from .readers.columns import row_bytes, widen_exactly
from .table import Table

_BLOCK_BYTES = 4 << 20
_BLOCK_ROWS = 16384
_FEWEST_ROWS, _MOST_BYTES = 8, 32 << 20  # each block shares a row with the next
_ROUNDING = 1e-6  # of a row's largest value: some ulps of float32
_MOST_RESETS = 3  # with no flag and no step that goes on between them; more are hardly resets


@dataclasses.dataclass
class Repairs:
    """What the files lacked, and how that was made up for."""

    choices: list[str] = dataclasses.field(default_factory=list)
    dropped: int = 0
    unknown_ends: int = 0
    repeated_terminated: int = 0
    repeated_truncated: int = 0
    unflagged_ends: int = 0
    silent_resets: int = 0
    breaks_running: Any = 0
    """For each environment, its changes of state with no flag since a step last went on."""
    joined: int = 0
    near_misses: int = 0
    widest_miss: float = 0

    def sentences(self) -> list[str]:
        found = {
            "last steps of episodes that lost their start, which a time limit may have ended, and "
            "which were dropped": self.unknown_ends,
            "truncated steps that had no final state, and repeat their observation": (
                self.repeated_truncated
            ),
            "terminated steps that had no final state, and repeat their observation": (
                self.repeated_terminated
            ),
            "changes of state that had no flag, and became truncations": self.unflagged_ends,
            "changes of state that had no flag, came too thick to be resets, and are left as "
            "silent_resets": self.silent_resets,
            "next observations that were set to the following row's": self.joined,
        }
        dropped = (
            f"truncated steps that had no final state, and were dropped: {self.dropped:,}; for "
            "imitation, last='repeat' (or --last repeat) keeps them"
        )
        counts = [f"{text}: {count:,}" for text, count in found.items() if count]
        return self.choices + [dropped] * bool(self.dropped) + counts


class Ends(NamedTuple):
    """An entry for each row of a block."""

    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    ended: NDArray[np.bool_]
    lost: NDArray[np.bool_]
    """Whether the state that it led to is missing."""
    kept: NDArray[np.bool_]


def blocks(table: Table) -> Iterator[slice]:
    arrays = leaves((table.obs, table.obs, table.action, table.extras))
    size = sum(map(row_bytes, arrays))
    fewest = min(_FEWEST_ROWS, _MOST_BYTES // size)
    return _slices(table, min(max(_BLOCK_BYTES // size, fewest), _BLOCK_ROWS))


def flag_blocks(table: Table) -> Iterator[slice]:
    """For a pass that reads no state."""
    return _slices(table, _BLOCK_ROWS)


def _slices(table: Table, rows: int) -> Iterator[slice]:
    step = max(rows // table.envs, 1) * table.envs
    return (slice(start, min(start + step, table.rows)) for start in range(0, table.rows, step))


def find_ends(table: Table, rows: slice, last: str) -> Ends:
    """It looks a step ahead, since the step before one that is dropped ends its episode."""
    count, envs = rows.stop - rows.start, table.envs
    ahead = slice(rows.start, min(rows.stop + envs, table.rows))
    terminated, truncated, goes_on = (
        read_flags(table, name, ahead) for name in ["terminated", "truncated", "goes_on"]
    )
    finals = slice(max(table.rows - envs - rows.start, 0), None)  # each environment's last row
    if not table.keeps_flags:
        truncated[finals] |= ~terminated[finals]
    ended = (terminated & ~goes_on) | truncated
    ended[finals] = True
    lost = ended.copy() if table.next_obs is None else np.zeros_like(ended)
    lost[finals] &= not table.has_final_obs
    if table.has_dummy_ends:
        dropped = lost.copy()
    else:
        dropped = lost & ~terminated if last == "drop" else np.zeros_like(lost)
    if len(table.unknown_ends):
        dropped |= np.isin(np.r_[ahead], table.unknown_ends)
    truncated[:-envs] |= dropped[envs:] & ~ended[:-envs]
    ended |= truncated
    return Ends(*(flags[:count] for flags in [terminated, truncated, ended, lost, ~dropped]))


def read_flags(table: Table, name: str, rows: slice) -> NDArray[np.bool_]:
    if (column := getattr(table, name)) is None:
        return np.zeros(rows.stop - rows.start, bool)
    values = np.asarray(column[rows]).reshape(-1)
    if values.dtype != bool and len(bad := np.flatnonzero((values != 0) & (values != 1))):
        raise ValueError(
            f"{table.name} has {values[bad[0]]} for {name} in row {rows.start + bad[0]:,}, where "
            "only 0 and 1 have a meaning"
        )
    return values.astype(bool)


def read_as(fields: Any, arrays: Any, rows: slice) -> Any:
    return map_arrays(lambda field, array: widen_exactly(array[rows], field.dtype), fields, arrays)


def read_states(
    table: Table, rows: slice, ends: Ends, fields: Any, tolerance: float | None, repairs: Repairs
) -> tuple[Any, Any]:
    """`obs` and `next_obs`. A change of state that has no flag is marked in `ends` as an end."""
    count = rows.stop - rows.start
    ahead = read_as(fields, table.obs, slice(rows.start, rows.stop + table.envs))
    obs = map_arrays(lambda array: array[:count], ahead)
    following = map_arrays(lambda array: array[table.envs :], ahead)
    if table.next_obs is not None:
        repairs.unknown_ends += count - int(np.count_nonzero(ends.kept))
        next_obs = read_as(fields, table.next_obs, rows)
        was_open = ~ends.ended
        next_obs = _linked(next_obs, following, ends, tolerance, repairs)
        _truncate_breaks(ends, was_open & ends.ended & ~ends.terminated, table.envs, repairs)
        return obs, next_obs
    repeated = ends.lost & ends.kept
    repairs.repeated_terminated += int((repeated & ends.terminated).sum())
    repairs.repeated_truncated += int((repeated & ~ends.terminated).sum())
    repairs.dropped += 0 if table.has_dummy_ends else int((~ends.kept).sum())
    if not ends.lost.any():
        return obs, following
    sources = np.arange(count) + table.envs * ~ends.lost
    return obs, map_arrays(lambda array: array[sources], ahead)


def _linked(
    next_obs: Any, following: Any, ends: Ends, tolerance: float | None, repairs: Repairs
) -> Any:
    pairs = list(zip(leaves(next_obs), leaves(following), strict=True))
    count = len(pairs[0][1])  # the rows after these end the table
    differ = np.zeros(count, bool)
    for given, then in pairs if count else []:
        differ[_differing(given[:count], then)] = True
    if not len(rows := np.flatnonzero(differ & ~ends.ended[:count])):
        return next_obs
    gaps, are_near, are_rounded = zip(
        *(_gaps(given[rows], then[rows]) for given, then in pairs), strict=True
    )
    gap = np.max(gaps, axis=0)
    if tolerance is None:
        joins = np.all(are_rounded, axis=0)
        near_misses = gap[np.all(are_near, axis=0) & ~joins]
        repairs.near_misses += len(near_misses)
        repairs.widest_miss = float(near_misses.max(initial=repairs.widest_miss))
    else:
        joins = (gap <= tolerance) & (tolerance > 0)
    ends.ended[rows[~joins]] = True
    repairs.joined += int(joins.sum())

    def join(given: NDArray[Any], then: NDArray[Any]) -> NDArray[Any]:
        joined = given.copy()
        joined[rows[joins]] = then[rows[joins]]
        return joined

    return map_arrays(join, next_obs, following) if joins.any() else next_obs


def _truncate_breaks(ends: Ends, breaks: NDArray[np.bool_], envs: int, repairs: Repairs) -> None:
    """Noise breaks every step. Those get no flag, so that the buffer knows it has no episodes."""
    if not breaks.any() and not np.any(repairs.breaks_running):
        return
    total = repairs.breaks_running + breaks.reshape(-1, envs).cumsum(axis=0)
    running = total - np.maximum.accumulate(total * ~ends.ended.reshape(-1, envs))
    resets = breaks & (running.ravel() <= _MOST_RESETS)
    ends.truncated[resets] = True
    repairs.breaks_running = running[-1]
    repairs.unflagged_ends += int(resets.sum())
    repairs.silent_resets += int((breaks & ~resets).sum())


def _differing(one: NDArray[Any], other: NDArray[Any]) -> Any:
    """An index of rows. The buffer compares bytes, so NaN equals itself and the zeros differ."""
    word = f"u{math.gcd(row_bytes(one), 8)}"
    one, other = (np.ascontiguousarray(a).reshape(len(a), -1).view(word) for a in (one, other))
    unequal = one != other
    if np.count_nonzero(unequal) > len(unequal):
        return unequal.any(axis=1)
    return np.flatnonzero(unequal) // unequal.shape[1]  # NumPy is slow along short rows


def _gaps(one: NDArray[Any], other: NDArray[Any]) -> tuple[Any, Any, Any]:
    """Each row's widest difference, whether rounding may explain it, and whether it surely does."""
    one, other = one.reshape(len(one), -1), other.reshape(len(one), -1)
    if one.dtype.kind not in "fc":
        equal = (one == other).all(axis=1)
        return np.where(equal, 0, np.inf), equal, equal
    with np.errstate(all="ignore"):
        gaps = np.where((one == other) | (np.isnan(one) & np.isnan(other)), 0, abs(one - other))
        sizes = np.where(np.isfinite(one), abs(one), 0)
        is_rounded = gaps <= np.spacing(sizes)
        if one.dtype == np.float64:  # one of the two may have passed through float32
            is_rounded |= (one.astype(np.float32) == other) | (other.astype(np.float32) == one)
        gap = gaps.max(axis=1).astype(float)
        return gap, gap <= _ROUNDING * sizes.max(axis=1), is_rounded.all(axis=1)
