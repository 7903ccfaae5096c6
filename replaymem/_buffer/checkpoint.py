"""Streams an engine's live rows into a checkpoint, and back into a fresh engine."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import copy_rows, take
from .._core.export import contents
from .._core.export.contents import LinkedRows
from .._core.store.engine import Engine
from .._core.store.layout import PACKED_SIZES
from ..formats.archive import ArchiveReader, ArchiveWriter
from ..formats.versions import CHECKPOINT
from . import description, spec

_CHUNK_BYTES = 1 << 19  # stays in cache from being gathered to being written
_BEST_RATIO = 256  # of LZ4
_FLAGS = {"terminated": contents.ROW_TERMINATED, "truncated": contents.ROW_TRUNCATED}
_EPISODES = {"episode_first": np.int64, "episode_step": np.int64, "episode_track": np.uint32}


def write(engine: Engine, file: BinaryIO) -> None:
    writer = ArchiveWriter(file, CHECKPOINT)
    with engine.paused():
        manifest = spec.of_engine(engine) | {
            "counters": engine.counters(),
            "random_state": engine.random_state,
        }
        size, slots_used = engine.usage()
        for name, view in _columns(engine).items():
            writer.add(name, view.dtype, (size, *view.shape[1:]), map(_packed, _live(engine, view)))
        _write_links_and_flags(engine, writer, size)
        linked = LinkedRows(engine)
        for name, values in zip(_EPISODES, contents.list_episodes(linked), strict=True):
            writer.add(name, _EPISODES[name], values.shape, [values])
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
        for chunk in map(_packed, _live(engine, contents.bits(engine))):
            low_bytes.append(chunk.astype(np.uint8))
            yield chunk >> contents.ROW_LINK_SHIFT

    writer.add("next", np.uint32, (size,), links())
    for name, bit in _FLAGS.items():
        flags = (chunk & bit != 0 for chunk in low_bytes)
        if name == "terminated" and engine.layout.mask_offset:
            flags = (chunk == 0 for chunk in _live(engine, contents.masks(engine)))
        writer.add(name, np.bool_, (size,), flags)


def count_rows(reader: ArchiveReader) -> int:
    rows: int = reader.manifest["counters"]["head"] - reader.manifest["counters"]["tail"]
    if not 0 <= rows <= reader.size:
        raise ValueError(f"it claims {rows:,} rows in {reader.size:,} bytes")
    return rows


def check_sizes(reader: ArchiveReader) -> None:
    """Refuse fields that the file is too small to hold, before any memory is laid out for them."""
    fields, rows = reader.manifest["fields"], count_rows(reader)
    columns = [
        leaf for name in ["action", "extras"] for _, leaf in description.leaves(name, fields[name])
    ]
    for index, leaf in enumerate(columns):
        reader.require(f"column_{index}", leaf["store"], (rows, *leaf["shape"]))
    for field, (_, leaf) in enumerate(description.leaves("obs", fields["obs"])):
        fewest = rows + leaf["frame_stack"] if rows else 0
        size = np.dtype(leaf["store"]).itemsize * math.prod(description.frame_shape(leaf))
        if reader.manifest.get("compress") and size in PACKED_SIZES:
            reader.require(f"sizes_{field}", np.uint32, (fewest,))
            reader.require(f"packed_{field}", np.uint8, (fewest, size // _BEST_RATIO))
        else:
            reader.require(
                f"frames_{field}", leaf["store"], (fewest, *description.frame_shape(leaf))
            )


def fill(engine: Engine, reader: ArchiveReader) -> None:
    size, counters = count_rows(reader), reader.manifest["counters"]
    contents.restore_ids(engine, counters["tail"], counters["head"], counters.get("known_from", 0))
    contents.restore_random_state(engine, reader.manifest["random_state"])
    for name, view in _columns(engine).items():
        reader.begin(name, view.dtype, (size, *view.shape[1:]))
        for chunk in _live(engine, view):
            values = reader.read(chunk.dtype, chunk.shape)
            if name == "mass" and not 0 <= values.min() <= values.max() <= contents.LARGEST_MASS:
                raise ValueError("a priority is out of range")
            copy_rows(values, chunk)
    contents.restore_counters(engine, counters)

    bits = contents.bits(engine)
    reader.begin("next", np.uint32, (size,))
    for chunk in _live(engine, bits):
        # The clamp keeps a wild link wild through the shift, for LinkedRows to refuse.
        chunk[...] = (
            np.minimum(reader.read(np.uint32, chunk.shape), size) << contents.ROW_LINK_SHIFT
        )
    for name, bit in _FLAGS.items():
        reader.begin(name, np.bool_, (size,))
        for chunk in _live(engine, bits):
            chunk[np.flatnonzero(reader.read(np.bool_, chunk.shape))] |= bit

    linked = LinkedRows(engine)
    if reader.manifest["version"] == 1:
        contents.restore_unknown_episodes(linked)
    else:
        shape = (linked.episode_count,)
        contents.restore_episodes(
            linked, *(reader.array(*kept, shape) for kept in _EPISODES.items())
        )
    for field, (_, leaf) in enumerate(description.leaves("obs", engine.description["obs"])):
        stacked = leaf["frame_stack"] > 1
        shifts = reader.array(f"shifted_{field}", np.bool_, (size,)) if stacked else False
        shifted, frame_shape = int(np.count_nonzero(shifts)), description.frame_shape(leaf)
        count = (linked.episode_count + size - shifted) * leaf["frame_stack"] + shifted
        if engine.layout.packing.chunk_bytes[field]:
            sizes = reader.array(f"sizes_{field}", np.uint32, (count,))
            reader.begin(f"packed_{field}", np.uint8, (int(sizes.sum(dtype=np.int64)),))
        else:
            reader.begin(f"frames_{field}", leaf["store"], (count, *frame_shape))
        contents.restore_slots(engine, f"frames_{field}", count)
        linked.number_frames(field, shifts)
        if engine.layout.packing.chunk_bytes[field]:
            _read_packed(engine, reader, field, sizes)
        else:
            reader.read_into(contents.frames(engine, field, frame_shape))


def _read_packed(engine: Engine, reader: ArchiveReader, field: int, sizes: NDArray[Any]) -> None:
    step = _frames_a_chunk(engine, field)
    for start in range(0, len(sizes), step):
        part = sizes[start : start + step]
        contents.write_packed(
            engine, field, start, part, reader.read(np.uint8, (part.sum(dtype=np.int64),))
        )


def _columns(engine: Engine) -> dict[str, NDArray[Any]]:
    """The members that are stored just as the rows hold them."""
    columns: dict[str, NDArray[Any]] = {"reward": contents.rewards(engine)}
    for index in range(len(engine.layout.row_columns)):
        columns[f"column_{index}"] = contents.column(engine, index)
    if engine.alpha is not None:
        columns["mass"] = contents.masses(engine)
    return columns


def _live(engine: Engine, view: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """A view's live rows, oldest first, a slice at a time."""
    counters = engine.counters()
    next_id, rows = counters["tail"], _CHUNK_BYTES // view.strides[0] + 1
    while next_id < counters["head"]:
        start = next_id % engine.layout.capacity
        chunk = view[start : start + min(rows, counters["head"] - next_id)]
        yield chunk
        next_id += len(chunk)


def _packed(rows: NDArray[Any]) -> NDArray[Any]:
    packed = np.empty(rows.shape, rows.dtype)
    copy_rows(rows, packed)
    return packed


def _frames_a_chunk(engine: Engine, field: int) -> int:
    return _CHUNK_BYTES // max(engine.layout.obs_columns[field].frame_bytes, 1) + 1


def _slots(linked: LinkedRows, field: int, engine: Engine) -> Iterator[NDArray[np.uint32]]:
    """The slots of a field's frames in the checkpoint's order, a chunk at a time."""
    rows, step = (
        _CHUNK_BYTES // (8 * engine.layout.obs_columns[field].depth),
        _frames_a_chunk(engine, field),
    )
    for age in range(0, engine.usage()[0], rows):
        slots = linked.list_frames(field, age, age + rows)
        for start in range(0, len(slots), step):
            yield slots[start : start + step]


def _listed(
    linked: LinkedRows, field: int, frames: NDArray[Any], engine: Engine
) -> Iterator[NDArray[Any]]:
    """A field's frames in the checkpoint's order, through one small array."""
    out = np.empty((_frames_a_chunk(engine, field), *frames.shape[1:]), frames.dtype)
    for part in _slots(linked, field, engine):
        if (np.diff(part) == 1).all():  # as one environment leaves them
            yield frames[part[0] : part[-1] + 1]
        else:
            take(frames, part, out[: len(part)])
            yield out[: len(part)]
