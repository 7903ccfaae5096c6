"""Streams an engine's live rows into a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import copy_rows, take
from ..._core.export import contents
from ..._core.export.contents import LinkedRows
from ..._core.store.engine import Engine
from ...formats.archive import ArchiveWriter
from ...formats.versions import CHECKPOINT
from .. import description, spec
from .members import CHUNK_BYTES, EPISODES, FLAGS, columns, frames_a_chunk, live


def write(engine: Engine, file: BinaryIO) -> None:
    writer = ArchiveWriter(file, CHECKPOINT)
    with engine.paused():
        manifest = spec.of_engine(engine) | {
            "counters": engine.counters(),
            "random_state": engine.random_state,
        }
        size, slots_used = engine.usage()
        for name, view in columns(engine).items():
            writer.add(name, view.dtype, (size, *view.shape[1:]), map(_packed, live(engine, view)))
        _write_links_and_flags(engine, writer, size)
        linked = LinkedRows(engine)
        episodes: Sequence[NDArray[Any]] = contents.list_episodes(linked)
        for name, values in zip(EPISODES, episodes, strict=True):
            writer.add(name, EPISODES[name], values.shape, [values])
        for field, (_, leaf) in enumerate(description.leaves("obs", engine.description["obs"])):
            if leaf["frame_stack"] > 1:
                writer.add(f"shifted_{field}", np.bool_, (size,), [linked.shifts(field)])
            if engine.layout.packing.chunk_bytes[field]:
                _write_packed(engine, writer, linked, field, slots_used[f"frames_{field}"])
                continue
            frames = contents.frames(engine, field, description.frame_shape(leaf))
            shape = (slots_used[f"frames_{field}"], *frames.shape[1:])
            writer.add(
                f"frames_{field}", frames.dtype, shape, _listed(linked, field, frames, engine)
            )
    writer.finish(manifest)


def _write_packed(
    engine: Engine, writer: ArchiveWriter, linked: LinkedRows, field: int, count: int
) -> None:
    def sizes() -> Iterator[NDArray[np.uint32]]:
        return (
            contents.packed_sizes(engine, field, part) for part in _slots(linked, field, engine)
        )

    writer.add(f"sizes_{field}", np.uint32, (count,), sizes())
    total = sum(int(part.sum(dtype=np.int64)) for part in sizes())
    joined = (contents.read_packed(engine, field, part) for part in _slots(linked, field, engine))
    writer.add(f"packed_{field}", np.uint8, (total,), joined)


def _write_links_and_flags(engine: Engine, writer: ArchiveWriter, size: int) -> None:
    low_bytes = []  # kept to spare two more passes over the rows

    def links() -> Iterator[NDArray[Any]]:
        for chunk in map(_packed, live(engine, contents.bits(engine))):
            low_bytes.append(chunk.astype(np.uint8))
            yield chunk >> contents.ROW_LINK_SHIFT

    writer.add("next", np.uint32, (size,), links())
    for name, bit in FLAGS.items():
        flags = (chunk & bit != 0 for chunk in low_bytes)
        if name == "terminated" and engine.layout.mask_offset:
            flags = (chunk == 0 for chunk in live(engine, contents.masks(engine)))
        writer.add(name, np.bool_, (size,), flags)


def _packed(rows: NDArray[Any]) -> NDArray[Any]:
    packed = np.empty(rows.shape, rows.dtype)
    copy_rows(rows, packed)
    return packed


def _slots(linked: LinkedRows, field: int, engine: Engine) -> Iterator[NDArray[np.uint32]]:
    """The slots of a field's frames in the checkpoint's order, a chunk at a time."""
    rows, step = (
        CHUNK_BYTES // (8 * engine.layout.obs_columns[field].depth),
        frames_a_chunk(engine, field),
    )
    for age in range(0, engine.usage()[0], rows):
        slots = linked.list_frames(field, age, age + rows)
        for start in range(0, len(slots), step):
            yield slots[start : start + step]


def _listed(
    linked: LinkedRows, field: int, frames: NDArray[Any], engine: Engine
) -> Iterator[NDArray[Any]]:
    """A field's frames in the checkpoint's order, through one small array."""
    out = np.empty((frames_a_chunk(engine, field), *frames.shape[1:]), frames.dtype)
    for part in _slots(linked, field, engine):
        if (np.diff(part) == 1).all():  # as one environment leaves them
            yield frames[part[0] : part[-1] + 1]
        else:
            take(frames, part, out[: len(part)])
            yield out[: len(part)]
