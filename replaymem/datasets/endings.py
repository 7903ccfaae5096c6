"""Settles what a file's flags leave open: whether a terminal is a reset, and what a time limit is.

Each function reads the flags once, and gives tables whose flags say what was found.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .steps import Repairs, blocks, find_ends, flag_blocks, read_flags, read_states
from .table import Table, Tables, flags_from

INFER: Any = object()  # the default of `time_limit`, for which None says that there was none
_FEWEST_TIES = 3
_ROUND_LIMIT = 50
_SAY_THE_LIMIT = (
    "pass time_limit={} (or --time-limit) for a limit of so many steps, or time_limit=None "
    "(--time-limit none) if every episode really ended"
)


def check_after_terminal(after_terminal: Any) -> None:
    if after_terminal not in (None, "reset", "continue"):
        raise ValueError(f"after_terminal must be 'reset' or 'continue', got {after_terminal!r}")


def with_terminals_settled(table: Table, after_terminal: str | None, repairs: Repairs) -> Table:
    """AntMaze marks every step at its goal as terminal, and is reset only by a timeout."""
    if after_terminal is None:
        terminals, followed, has_timeouts = _count_terminals(table)
        if not (terminals and has_timeouts):
            return table
        goes_on = 2 * followed > terminals
        after_terminal, other = ("continue", "reset") if goes_on else ("reset", "continue")
        repairs.choices.append(
            f"{followed:,} of {terminals:,} terminal rows are followed by another, so a terminal "
            f"{'does not end' if goes_on else 'ends'} its episode; after_terminal={other!r} "
            "(or --after-terminal) says otherwise"
        )
    if after_terminal == "reset":
        return table
    return dataclasses.replace(table, goes_on=table.terminated)


def _count_terminals(table: Table) -> tuple[int, int, bool]:
    """How many there are, how many have another next, and whether any step timed out."""
    terminals, followed, has_timeouts = 0, 0, False
    for rows in flag_blocks(table) if table.truncated is not None else []:
        flags = read_flags(table, "terminated", slice(rows.start, min(rows.stop + 1, table.rows)))
        terminals += int(np.count_nonzero(flags[: rows.stop - rows.start]))
        followed += int(np.count_nonzero(flags[:-1] & flags[1:]))
        has_timeouts |= bool(read_flags(table, "truncated", rows).any())
    return terminals, followed, has_timeouts


class _Episodes(NamedTuple):
    """An entry for each episode of a table."""

    last_row: NDArray[np.int64]
    length: NDArray[np.int64]
    is_terminal: NDArray[np.bool_]
    is_headless: NDArray[np.bool_]


def _find_episodes(table: Table, fields: Any, tolerance: float | None) -> _Episodes:
    found, terminals = [], []
    for rows in flag_blocks(table) if table.next_obs is None else blocks(table):
        ends = find_ends(table, rows, "repeat")
        if table.next_obs is not None:  # a change of state is an end too
            read_states(table, rows, ends, fields, tolerance, Repairs())
        found.append(rows.start + np.flatnonzero(ends.ended))
        terminals.append((ends.terminated & ~read_flags(table, "goes_on", rows))[ends.ended])
    last_row, is_terminal = np.concatenate(found), np.concatenate(terminals)
    by_env = np.argsort(last_row % table.envs, kind="stable")
    turn, env = np.divmod(last_row[by_env], table.envs)
    is_first = np.diff(env, prepend=-1) > 0
    length = np.where(is_first, turn + 1, np.diff(turn, prepend=0))
    return _Episodes(last_row[by_env], length, is_terminal[by_env], is_first & table.is_headless)


def last_rows(table: Table, fields: Any, tolerance: float | None) -> NDArray[np.int64]:
    """The row that ends each episode, be it a step or only a final state."""
    return _find_episodes(
        dataclasses.replace(table, has_dummy_ends=False), fields, tolerance
    ).last_row


def with_time_limit(
    name: str, tables: Tables, limit: Any, fields: Any, tolerance: float | None, repairs: Repairs
) -> Tables:
    """The step at `limit` becomes truncated. With `INFER`, the episodes' lengths must show it."""
    found, may_hide_resets = [], False
    for table in tables():
        found.append(_find_episodes(table, fields, tolerance))
        may_hide_resets |= table.may_hide_resets
    every = _Episodes(*map(np.concatenate, zip(*found, strict=True)))
    if limit is INFER and (limit := _infer_limit(name, every, may_hide_resets, repairs)) is None:
        return tables
    if (longest := every.length.max()) > limit and not may_hide_resets:
        raise ValueError(f"{name} has an episode of {longest:,} steps, and time_limit is {limit:,}")
    timed_out = (every.length == limit)[every.is_terminal & ~every.is_headless]

    def marked() -> Iterator[Table]:
        for table, episodes in zip(tables(), found, strict=True):
            at_limit = _rows_at(limit, episodes)
            # The length of an episode that lost its start is unknown, and so is why it ended.
            is_unknown = episodes.is_headless & episodes.is_terminal & (episodes.length < limit)
            unknown = episodes.last_row[is_unknown & timed_out.any()]
            yield _truncated_at(
                table, np.append(at_limit, unknown), unknown[:0] if timed_out.all() else unknown
            )

    return marked


def _infer_limit(
    name: str, every: _Episodes, may_hide_resets: bool, repairs: Repairs
) -> int | None:
    longest = int(every.length.max())
    ties = int((every.is_terminal & (every.length == longest)).sum())
    if ties < _FEWEST_TIES and may_hide_resets:
        raise ValueError(
            f"{name} has neither timeouts nor next_observations, so a reset at a time limit "
            f"cannot be seen; {_SAY_THE_LIMIT.format('N')}"
        )
    if ties < _FEWEST_TIES:
        return None
    if longest % _ROUND_LIMIT:
        raise ValueError(
            f"{name} marks a time limit as it does a real end, and {ties:,} episodes share the "
            f"greatest length; {_SAY_THE_LIMIT.format(longest)}"
        )
    repairs.choices.append(
        f"{ties:,} episodes share the greatest length, so {longest:,} steps is the time limit and "
        "they are truncated; time_limit= (or --time-limit) says otherwise"
    )
    return longest


def _rows_at(limit: int, episodes: _Episodes) -> NDArray[np.int64]:
    """A stretch that is longer than the limit hides a reset after every `limit` of its rows."""
    are_longer = episodes.length > limit
    hidden = [
        np.arange(last - length + limit, last + 1, limit)
        for last, length in zip(
            episodes.last_row[are_longer], episodes.length[are_longer], strict=True
        )
    ]
    return np.concatenate([episodes.last_row[episodes.length == limit], *hidden])


def _truncated_at(table: Table, marked: NDArray[np.int64], left_out: NDArray[np.int64]) -> Table:
    marked = np.sort(marked)

    def is_marked(rows: slice) -> NDArray[np.bool_]:
        low, high = np.searchsorted(marked, [rows.start, rows.stop])
        flags = np.zeros(rows.stop - rows.start, bool)
        flags[marked[low:high] - rows.start] = True
        return flags

    def terminated(rows: slice) -> NDArray[np.bool_]:
        stays = read_flags(table, "goes_on", rows) | ~is_marked(rows)
        return read_flags(table, "terminated", rows) & stays

    def truncated(rows: slice) -> NDArray[np.bool_]:
        return read_flags(table, "truncated", rows) | is_marked(rows)

    return dataclasses.replace(
        table,
        terminated=flags_from(table.rows, terminated),
        truncated=flags_from(table.rows, truncated),
        unknown_ends=left_out,
    )
