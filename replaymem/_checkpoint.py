"""Streams an engine's live rows into a checkpoint, and back into a fresh engine."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import _blueprint, _layout
from ._core import restore, views
from ._core.chains import Chains
from ._core.engine import Engine
from ._core.layout import PACKED_SIZES
from ._core.packed_io import packed_sizes, read_packed, write_packed
from ._core.priorities import MAX_MASS
from ._core.rows import copy_rows, take
from ._core.storage import Storage
from .formats.checkpoint import CheckpointReader, CheckpointWriter

_CHUNK_BYTES = 1 << 19  # stays in cache from being gathered to being written
_BEST_RATIO = 256  # of LZ4
_FLAGS = {"terminated": views.ROW_TERMINATED, "truncated": views.ROW_TRUNCATED}


def write(storage: Storage, file: BinaryIO) -> None:
    engine, writer = storage.engine, CheckpointWriter(file)
    with engine.paused():
        manifest = _blueprint.of_storage(storage) | {
            "counters": engine.counters(),
            "random_state": engine.random_state,
        }
        size, frame_counts = engine.usage()
        for name, view in _columns(engine).items():
            writer.add(name, view.dtype, (size, *view.shape[1:]), map(_packed, _live(engine, view)))
        _write_links_and_flags(engine, writer, size)
        chains = Chains(engine)
        for key, (_, leaf) in enumerate(_layout.leaves("obs", storage.layout["obs"])):
            if leaf["frame_stack"] > 1:
                writer.add(f"shifted_{key}", np.bool_, (size,), [chains.shifts(key)])
            if engine.packed[key]:
                _write_packed(engine, writer, chains, key, frame_counts[key])
                continue
            frames = views.frames(engine, key, _layout.frame_shape(leaf))
            shape = (frame_counts[key], *frames.shape[1:])
            writer.add(f"frames_{key}", frames.dtype, shape, _listed(chains, key, frames, engine))
    writer.finish(manifest)


def _write_packed(
    engine: Engine, writer: CheckpointWriter, chains: Chains, key: int, count: int
) -> None:
    def sizes() -> Iterator[NDArray[np.uint32]]:
        return (packed_sizes(engine, key, part) for part in _slots(chains, key, engine))

    writer.add(f"sizes_{key}", np.uint32, (count,), sizes())
    total = sum(int(part.sum(dtype=np.int64)) for part in sizes())
    joined = (read_packed(engine, key, part) for part in _slots(chains, key, engine))
    writer.add(f"packed_{key}", np.uint8, (total,), joined)


def _write_links_and_flags(engine: Engine, writer: CheckpointWriter, size: int) -> None:
    low_bytes = []  # kept to spare two more passes over the rows

    def links() -> Iterator[NDArray[Any]]:
        for chunk in map(_packed, _live(engine, views.bits(engine))):
            low_bytes.append(chunk.astype(np.uint8))
            yield chunk >> views.ROW_LINK_SHIFT

    writer.add("next", np.uint32, (size,), links())
    for name, bit in _FLAGS.items():
        flags = (chunk & bit != 0 for chunk in low_bytes)
        if name == "terminated" and engine.masked:
            flags = (chunk == 0 for chunk in _live(engine, views.masks(engine)))
        writer.add(name, np.bool_, (size,), flags)


def check_sizes(reader: CheckpointReader) -> None:
    """Refuse fields that the file is too small to hold, before any memory is laid out for them."""
    fields, rows = reader.manifest["fields"], reader.rows
    columns = [
        leaf for name in ["action", "extras"] for _, leaf in _layout.leaves(name, fields[name])
    ]
    for index, leaf in enumerate(columns):
        reader.require(f"column_{index}", leaf["store"], (rows, *leaf["shape"]))
    for key, (_, leaf) in enumerate(_layout.leaves("obs", fields["obs"])):
        fewest = rows + leaf["frame_stack"] if rows else 0
        size = np.dtype(leaf["store"]).itemsize * math.prod(_layout.frame_shape(leaf))
        if reader.manifest.get("compress") and size in PACKED_SIZES:
            reader.require(f"sizes_{key}", np.uint32, (fewest,))
            reader.require(f"packed_{key}", np.uint8, (fewest, size // _BEST_RATIO))
        else:
            reader.require(f"frames_{key}", leaf["store"], (fewest, *_layout.frame_shape(leaf)))


def fill(storage: Storage, reader: CheckpointReader) -> None:
    engine, size, counters = storage.engine, reader.rows, reader.manifest["counters"]
    restore.restore_ids(engine, counters["tail"], counters["head"])
    restore.restore_random_state(engine, reader.manifest["random_state"])
    for name, view in _columns(engine).items():
        reader.begin(name, view.dtype, (size, *view.shape[1:]))
        for chunk in _live(engine, view):
            values = reader.read(chunk.dtype, chunk.shape)
            if name == "mass" and not 0 <= values.min() <= values.max() <= MAX_MASS:
                raise ValueError("a priority is out of range")
            copy_rows(values, chunk)
    restore.restore_counters(engine, counters)

    bits = views.bits(engine)
    reader.begin("next", np.uint32, (size,))
    for chunk in _live(engine, bits):
        # The clamp keeps a wild link wild through the shift, for Chains to refuse.
        chunk[...] = np.minimum(reader.read(np.uint32, chunk.shape), size) << views.ROW_LINK_SHIFT
    for name, bit in _FLAGS.items():
        reader.begin(name, np.bool_, (size,))
        for chunk in _live(engine, bits):
            chunk[np.flatnonzero(reader.read(np.bool_, chunk.shape))] |= bit

    chains = Chains(engine)
    for key, (_, leaf) in enumerate(_layout.leaves("obs", storage.layout["obs"])):
        stacked = leaf["frame_stack"] > 1
        shifts = reader.array(f"shifted_{key}", np.bool_, (size,)) if stacked else False
        shifted, frame_shape = int(np.count_nonzero(shifts)), _layout.frame_shape(leaf)
        count = (chains.count + size - shifted) * leaf["frame_stack"] + shifted
        if engine.packed[key]:
            sizes = reader.array(f"sizes_{key}", np.uint32, (count,))
            reader.begin(f"packed_{key}", np.uint8, (int(sizes.sum(dtype=np.int64)),))
        else:
            reader.begin(f"frames_{key}", leaf["store"], (count, *frame_shape))
        restore.restore_slots(engine, key, count)
        chains.number_frames(key, shifts)
        if engine.packed[key]:
            _read_packed(engine, reader, key, sizes)
        else:
            reader.read_into(views.frames(engine, key, frame_shape))


def _read_packed(engine: Engine, reader: CheckpointReader, key: int, sizes: NDArray[Any]) -> None:
    step = _frames_a_chunk(engine, key)
    for start in range(0, len(sizes), step):
        part = sizes[start : start + step]
        write_packed(engine, key, start, part, reader.read(np.uint8, (part.sum(dtype=np.int64),)))


def _columns(engine: Engine) -> dict[str, NDArray[Any]]:
    """The members that are stored just as the rows hold them."""
    columns: dict[str, NDArray[Any]] = {"reward": views.rewards(engine)}
    for index in range(len(engine.columns)):
        columns[f"column_{index}"] = views.column(engine, index)
    if engine.alpha is not None:
        columns["mass"] = views.masses(engine)
    return columns


def _live(engine: Engine, view: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """A view's live rows, oldest first, a slice at a time."""
    counters = engine.counters()
    next_id, rows = counters["tail"], _CHUNK_BYTES // view.strides[0] + 1
    while next_id < counters["head"]:
        start = next_id % engine.capacity
        chunk = view[start : start + min(rows, counters["head"] - next_id)]
        yield chunk
        next_id += len(chunk)


def _packed(rows: NDArray[Any]) -> NDArray[Any]:
    packed = np.empty(rows.shape, rows.dtype)
    copy_rows(rows, packed)
    return packed


def _frames_a_chunk(engine: Engine, key: int) -> int:
    return _CHUNK_BYTES // max(engine.keys[key].frame_bytes, 1) + 1


def _slots(chains: Chains, key: int, engine: Engine) -> Iterator[NDArray[np.uint32]]:
    """The slots of a key's frames in the checkpoint's order, a chunk at a time."""
    rows, step = _CHUNK_BYTES // (8 * engine.keys[key].depth), _frames_a_chunk(engine, key)
    for age in range(0, engine.usage()[0], rows):
        slots = chains.list_frames(key, age, age + rows)
        for start in range(0, len(slots), step):
            yield slots[start : start + step]


def _listed(
    chains: Chains, key: int, frames: NDArray[Any], engine: Engine
) -> Iterator[NDArray[Any]]:
    """A key's frames in the checkpoint's order, through one small array."""
    out = np.empty((_frames_a_chunk(engine, key), *frames.shape[1:]), frames.dtype)
    for part in _slots(chains, key, engine):
        if (np.diff(part) == 1).all():  # as one environment leaves them
            yield frames[part[0] : part[-1] + 1]
        else:
            take(frames, part, out[: len(part)])
            yield out[: len(part)]
