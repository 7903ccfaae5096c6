"""The episodes of a checkpoint, found without its states, and a table of any episodes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import checkpoint
from ..batches import Episodes


def read_episodes(reader: checkpoint.Reader, first: int, rows: int) -> Episodes:
    """What `episodes` would give once it was loaded. `first` is the id of its oldest row."""
    links = reader.array("next", np.uint32, (rows,))
    is_oldest = np.ones(rows, bool)
    is_oldest[(np.arange(rows) + links)[links > 0]] = False
    last, oldest = _last_steps(links), first + np.flatnonzero(is_oldest)
    ends, shape = last[is_oldest], oldest.shape
    ids, envs = oldest, np.full(shape, -1, np.int64)
    if reader.manifest["version"] > 1:
        ids = reader.array("episode_first", np.int64, shape)
        envs += reader.array("episode_track", np.uint32, shape)
    episodes = Episodes(
        id=ids,
        env=envs,
        oldest=oldest,
        length=np.bincount(last)[ends],
        returns=np.bincount(last, reader.array("reward", np.float32, (rows,)))[ends].astype(float),
        terminated=reader.array("terminated", np.bool_, (rows,))[ends],
        truncated=reader.array("truncated", np.bool_, (rows,))[ends],
        open=np.zeros(shape, bool),
        whole=ids == oldest,
    )
    order = np.argsort(ids)
    return episodes.map(lambda column: column[order])


def _last_steps(links: NDArray[Any]) -> NDArray[np.int64]:
    """For each row, the index of the row that ends its episode."""
    last: NDArray[np.int64] = np.arange(len(links)) + links
    # Each pass doubles how far along its episode every row points.
    while not np.array_equal(further := last[last], last):
        last = further
    return last


def are_complete(episodes: Episodes) -> NDArray[np.bool_]:
    """Whether each has both its first step and a flagged last one."""
    return (episodes.terminated | episodes.truncated) & episodes.whole


def endings(episodes: Episodes) -> list[str]:
    flags = [episodes.terminated, episodes.truncated, episodes.open]
    names: list[str] = np.select(flags, ["terminated", "truncated", "open"], "unfinished").tolist()
    return names


def print_table(episodes: Episodes) -> None:
    columns = {
        "id": list(map(str, episodes.id.tolist())),
        "env": list(map(str, episodes.env.tolist())),
        "length": [f"{length:,}" for length in episodes.length.tolist()],
        "return": [f"{total:g}" for total in episodes.returns.tolist()],
    }
    cells = [[name, *column] for name, column in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    notes = zip(endings(episodes), episodes.whole.tolist(), strict=True)
    ends = ["end", *(end if is_whole else f"{end}, start evicted" for end, is_whole in notes)]
    for *row, end in zip(*cells, ends, strict=True):
        print(*map(str.rjust, row, widths), end, sep="  ")
