"""The episodes of any buffer: a table of them all, and the rows of one."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._util.coerce import to_count
from .._util.tensors import to_host
from ..batches import Episodes, Steps
from ..protocol import BasicReplay, Ids, hooks, pause

_ROWS_AT_ONCE = 1 << 16


def list_episodes(buffer: BasicReplay) -> Episodes:
    found = hooks(buffer)._list_episodes()
    if found is None:
        with pause(buffer):
            found = _from_every_row(buffer)
    order = np.argsort(found.id)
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
    ends = buffer.take(buffer.walk(oldest, where.after)[0], ["terminated", "truncated"])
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
    wanted = to_count("id", id, -(2**63), 2**63 - 1)
    with pause(buffer):
        oldest = _oldest_row(buffer, wanted)
        length = int(buffer.locate(oldest).after[0]) + 1
        return buffer.take(buffer.walk(oldest, np.arange(length))[0])


def _oldest_row(buffer: BasicReplay, id: int) -> Ids:
    """While an episode is whole, that row has its id, so nothing need be listed."""
    try:
        if int(buffer.locate([id]).episode[0]) == id:
            return np.array([id])
    except ValueError:
        pass
    table = list_episodes(buffer)
    if id not in table.id:
        raise unknown_episode(id)
    oldest: Ids = table.oldest[table.id == id]
    return oldest


def unknown_episode(id: int) -> ValueError:
    return ValueError(
        f"there is no episode {id}: it has been evicted, or that id is not one of episodes().id"
    )
