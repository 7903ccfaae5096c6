"""What the writer and the reader of checkpoints agree on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.export import contents
from ..._core.store.engine import Engine
from ..._core.store.layout import PACKED_SIZES
from ..._files.archive import ArchiveReader
from ..._options import description

CHUNK_BYTES = 1 << 19  # stays in cache from being gathered to being written
FLAGS = {"terminated": contents.ROW_TERMINATED, "truncated": contents.ROW_TRUNCATED}
EPISODES: dict[str, Any] = {
    "episode_first": np.int64,
    "episode_step": np.int64,
    "episode_track": np.uint32,
}
EPISODES["episode_break"] = np.bool_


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


class FrameListing(NamedTuple):
    """What a file says of the frames of one observation field."""

    field: int
    shape: tuple[int, ...]
    store: np.dtype[Any]
    count: int  # type: ignore[assignment]
    shifts: Any  # for each row, or one for all
    bases: Any  # likewise for each episode
    sizes: NDArray[np.uint32] | None  # None unless they are compressed
    ages: NDArray[np.uint8]


def holds_packed(reader: ArchiveReader, leaf: description.Description) -> bool:
    """Whether the file has this observation field's frames compressed."""
    size = np.dtype(leaf["store"]).itemsize * math.prod(description.frame_shape(leaf))
    return bool(reader.manifest.get("compress")) and size in PACKED_SIZES


def list_frames(
    reader: ArchiveReader, field: int, leaf: description.Description, rows: int, episodes: int
) -> FrameListing:
    """Read up to the frames themselves."""
    depth, shape, store = (
        leaf["frame_stack"],
        description.frame_shape(leaf),
        np.dtype(leaf["store"]),
    )
    is_packed = holds_packed(reader, leaf)
    has_deltas = is_packed and reader.manifest["version"] > 1
    shifts = reader.array(f"shifted_{field}", np.bool_, (rows,)) if depth > 1 else False
    bases = reader.array(f"bases_{field}", np.uint8, (episodes,)) if has_deltas else 0
    shifted = int(np.count_nonzero(shifts))
    count = (episodes + rows - shifted) * depth + shifted + int(np.sum(bases, dtype=np.int64))
    if is_packed:
        sizes = reader.array(f"sizes_{field}", np.uint32, (count,))
        ages = np.zeros(count, np.uint8)
        if has_deltas:
            ages = reader.array(f"ages_{field}", np.uint8, (count,))
        reader.begin(f"packed_{field}", np.uint8, (int(sizes.sum(dtype=np.int64)),))
    else:
        sizes, ages = None, np.zeros(0, np.uint8)
        reader.begin(f"frames_{field}", store, (count, *shape))
    return FrameListing(field, shape, store, count, shifts, bases, sizes, ages)
