"""Follows the links between rows, for callers that need more than a batch holds."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._core import views
from ._core.engine import Engine


def last_steps(links: NDArray[Any]) -> NDArray[np.int64]:
    """For each row, the index of the row that ends its chain."""
    last: NDArray[np.int64] = np.arange(len(links)) + links
    # Each pass doubles how far along its chain every row points.
    while not np.array_equal(further := last[last], last):
        last = further
    return last


def chains(engine: Engine) -> list[NDArray[np.int64]]:
    """The ids of each chain, ordered by their first. Writes must be paused."""
    counters = engine.counters()
    ids = np.arange(counters["tail"], counters["head"])
    last = last_steps(views.bits(engine)[ids % engine.capacity] >> views.ROW_LINK_SHIFT)
    order = np.argsort(last, kind="stable")
    found = np.split(ids[order], np.flatnonzero(np.diff(last[order])) + 1) if len(ids) else []
    return sorted(found, key=lambda chain: chain[0])


def window_rewards(
    engine: Engine, ids: NDArray[np.int64], n_step: int
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Each reward of the n-step windows, and a mask of those inside. Writes must be paused."""
    bits, positions = views.bits(engine), np.empty((len(ids), n_step), np.int64)
    positions[:, 0], inside = ids % engine.capacity, np.ones(positions.shape, bool)
    for step in range(1, n_step):
        links = bits[positions[:, step - 1]] >> views.ROW_LINK_SHIFT
        positions[:, step] = (positions[:, step - 1] + links) % engine.capacity
        inside[:, step] = links != 0
    return views.rewards(engine)[positions], inside


def set_last_flags(engine: Engine, terminated: bool, truncated: bool) -> None:
    """Give the newest row flags that `add_episode` cannot: both, or neither."""
    newest = (engine.counters()["head"] - 1) % engine.capacity
    views.bits(engine)[newest] = terminated * views.ROW_TERMINATED | truncated * views.ROW_TRUNCATED
