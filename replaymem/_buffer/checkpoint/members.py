"""What the writer and the reader of checkpoints agree on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.export import contents
from ..._core.store.engine import Engine

CHUNK_BYTES = 1 << 19  # stays in cache from being gathered to being written
FLAGS = {"terminated": contents.ROW_TERMINATED, "truncated": contents.ROW_TRUNCATED}
EPISODES = {"episode_first": np.int64, "episode_step": np.int64, "episode_track": np.uint32}


def columns(engine: Engine) -> dict[str, NDArray[Any]]:
    """The members that are stored just as the rows hold them."""
    found: dict[str, NDArray[Any]] = {"reward": contents.rewards(engine)}
    for index in range(len(engine.layout.row_columns)):
        found[f"column_{index}"] = contents.column(engine, index)
    if engine.alpha is not None:
        found["mass"] = contents.masses(engine)
    return found


def live(engine: Engine, view: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """A view's live rows, oldest first, a slice at a time."""
    counters = engine.counters()
    next_id, rows = counters["tail"], CHUNK_BYTES // view.strides[0] + 1
    while next_id < counters["head"]:
        start = next_id % engine.layout.capacity
        chunk = view[start : start + min(rows, counters["head"] - next_id)]
        yield chunk
        next_id += len(chunk)


def frames_a_chunk(engine: Engine, field: int) -> int:
    return CHUNK_BYTES // max(engine.layout.obs_columns[field].frame_bytes, 1) + 1
