"""The episodes of any buffer: a table of them all, and the rows of one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._util.coerce import to_count
from .._util.tensors import to_host
from ..batches import Episodes, Steps
from ..protocol import BasicReplay, Ids, hooks, pause

_Result = TypeVar("_Result")

_ROWS_AT_ONCE = 1 << 16
_MOST_TRIES = 30


def is_about_ids(error: ValueError) -> bool:
    return str(error).startswith("ids holds")


def undisturbed(buffer: BasicReplay, read: Callable[[], _Result]) -> _Result:
    """Run reads that must agree, in a pause. Without one, they start anew if a row goes."""
    for _ in range(_MOST_TRIES):
        try:
            with pause(buffer):
                return read()
        except ValueError as error:
            if not is_about_ids(error):
                raise
    return read()


def unless_disturbed(buffer: BasicReplay, read: Callable[[], _Result]) -> _Result:
    """For reads that only an eviction can spoil. That is rare, and a pause holds others up."""
    try:
        return read()
    except ValueError as error:
        if not is_about_ids(error):
            raise
    return undisturbed(buffer, read)


def list_episodes(buffer: BasicReplay) -> Episodes:
    found = hooks(buffer)._list_episodes()
    if found is None:
        found = undisturbed(buffer, lambda: _from_every_row(buffer))
    order = np.argsort(found.id, kind="stable")
    return found.map(lambda column: column[order])


def _from_every_row(buffer: BasicReplay) -> Episodes:
    ids = to_host(buffer.ids())
    owners, rewards, starts = np.empty_like(ids), np.empty(len(ids)), np.empty(len(ids), bool)
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        where = buffer.locate(ids[part])
        owners[part], starts[part] = to_host(where.episode), to_host(where.before) == 0
        rewards[part] = to_host(buffer.take(ids[part], ["reward"]).reward)
    oldest = ids[starts][np.argsort(owners[starts])]
    where = buffer.locate(oldest).map(to_host)
    newest, _ = buffer.walk(oldest, where.after, across=True)
    ends = buffer.take(newest, ["terminated", "truncated"])
    returns: Any = np.bincount(np.searchsorted(where.episode, owners), rewards, len(oldest))
    return Episodes(
        id=where.episode,
        env=where.env,
        oldest=oldest,
        length=where.after + 1,
        returns=returns.astype(np.float64),
        terminated=to_host(ends.terminated),
        truncated=to_host(ends.truncated),
        open=where.open,
        whole=where.step == 0,
    )


def read_episode(buffer: BasicReplay, id: Any) -> Steps:
    wanted = np.array([to_count("id", id, -(2**63), 2**63 - 1)], np.int64)

    def read() -> Steps:
        oldest = find_oldest_rows(buffer, wanted)
        length = int(buffer.locate(oldest).after[0]) + 1
        return buffer.take(buffer.walk(oldest, np.arange(length), across=True)[0])

    return undisturbed(buffer, read)


def find_oldest_rows(buffer: BasicReplay, ids: Ids) -> Ids:
    """Of episodes. While they are whole, those rows have their ids, so nothing need be listed."""
    with contextlib.suppress(ValueError):
        if (ids >= 0).all() and np.array_equal(to_host(buffer.locate(ids).episode), ids):
            return ids
    table = list_episodes(buffer)
    if len(unknown := ids[~np.isin(ids, table.id)]):
        raise ValueError(
            f"there is no episode {unknown[0]}: it has been evicted, or that id was never one of "
            "episodes().id"
        )
    return table.oldest[table.id.searchsorted(ids)]
