"""Fits what a checkpoint holds to another capacity, alpha or compression, a chunk at a time."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.export import contents
from ..._core.store.engine import Engine
from ..._core.store.layout import PACKED_SIZES
from ..._util.coerce import to_real
from ..._util.optional import needs
from ...formats.archive import ArchiveReader
from .. import description, spec
from .members import frames_a_chunk, live


class UnfitError(Exception):
    """The file is sound, but its rows do not suit the new options. A reader would blame it."""


def fit_options(saved: spec.Spec, changes: spec.Spec) -> spec.Spec:
    options = spec.changed(saved, changes)
    if changes:
        try:
            spec.lay_out(options)
        except ValueError as error:
            raise UnfitError(error) from None
    return options


def largest_mass(priority: Any, alpha: Any) -> float:
    with np.errstate(over="ignore"):
        mass = float(np.float64(to_real("max_priority", priority)) ** alpha)
    if mass > contents.LARGEST_MASS:
        raise UnfitError(
            f"its largest priority is {priority}, and to the power alpha={alpha} that passes the "
            f"limit of {contents.LARGEST_MASS}"
        )
    return mass


def reweigh(masses: NDArray[Any], saved: float | None, alpha: Any, largest: float) -> NDArray[Any]:
    """Under an alpha of 0 only the zeros were kept, so the other rows count as new."""
    with np.errstate(over="ignore", under="ignore"):
        weighed = masses ** (alpha / saved) if saved else largest
    return np.where(masses > 0, np.clip(weighed, sys.float_info.min, largest), 0)


class Chains:
    """How all the rows of a file link into episodes."""

    def __init__(self, links: NDArray[np.uint32]) -> None:
        self.links = links
        self._numbers, self._depths = contents.follow_links(links)
        self.episode_count = len(links) - int(np.count_nonzero(self._depths))

    def keep(self, dropped: int, *episodes: NDArray[Any]) -> list[NDArray[Any]]:
        """The file's arrays of episodes, as they would be without its oldest rows."""
        first_ids, steps, tracks = episodes
        oldest = np.sort(np.unique(self._numbers[dropped:], return_index=True)[1]) + dropped
        numbers = self._numbers[oldest]
        return [first_ids[numbers], steps[numbers] + self._depths[oldest], tracks[numbers]]

    def number_frames(self, depth: int, shifts: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """In the file's order of frames: each row's two states, and the frame before each frame."""
        new_frames = np.broadcast_to(np.where(shifts, 1, depth), self.links.shape)
        next_states = np.cumsum(new_frames + depth * (self._depths == 0)) - 1
        states, linking = next_states - new_frames, np.flatnonzero(self.links)
        states[linking + self.links[linking]] = next_states[linking]
        before = np.maximum(np.arange(next_states.max(initial=-1) + 1) - 1, 0)
        before[next_states - new_frames + 1] = states
        return np.stack([states, next_states], axis=1), before


def read_frames(
    engine: Engine,
    reader: ArchiveReader,
    chains: Chains,
    dropped: int,
    field: int,
    leaf: description.Description,
    shifts: Any,
) -> None:
    """Store only those that the rows which are kept need."""
    needed = _give_slots(engine, chains, dropped, field, shifts)
    shape, slot = description.frame_shape(leaf), 0
    for frames in _saved_frames(engine, reader, field, leaf, needed):
        if not len(frames):
            continue
        if engine.layout.packing.chunk_bytes[field]:
            contents.write_packed(engine, field, slot, *_pack(frames))
        else:
            contents.frames(engine, field, shape)[slot : slot + len(frames)] = frames
        slot += len(frames)


def _give_slots(
    engine: Engine, chains: Chains, dropped: int, field: int, shifts: Any
) -> NDArray[np.bool_]:
    """Point the rows at slots, and link those. Returns which of the file's frames fill them."""
    depth = engine.layout.obs_columns[field].depth
    states, before = chains.number_frames(depth, shifts)
    needed, frames = np.zeros(len(before), bool), states[dropped:].ravel()
    for _ in range(depth):
        needed[frames], frames = True, before[frames]
    slots = np.maximum(np.cumsum(needed) - 1, 0)
    contents.restore_slots(engine, f"frames_{field}", int(np.count_nonzero(needed)))
    contents.pool_bytes(engine, f"frames_{field}")[0].view(np.uint32)[:] = slots[before[needed]]
    for chunk in live(engine, contents.state_slots(engine, field, writable=True)):
        chunk[...] = slots[states[dropped : dropped + len(chunk)]]
        dropped += len(chunk)
    return needed


def _saved_frames(
    engine: Engine,
    reader: ArchiveReader,
    field: int,
    leaf: description.Description,
    needed: NDArray[np.bool_],
) -> Iterator[NDArray[Any]]:
    """Those that are needed, whole, however they were saved."""
    shape, store = description.frame_shape(leaf), np.dtype(leaf["store"])
    size, step = math.prod(shape) * store.itemsize, frames_a_chunk(engine, field)
    chunks = [slice(start, start + step) for start in range(0, len(needed), step)]
    if not (reader.manifest.get("compress") and size in PACKED_SIZES):
        reader.begin(f"frames_{field}", store, (len(needed), *shape))
        yield from (reader.read(store, (len(needed[c]), *shape))[needed[c]] for c in chunks)
        return
    sizes = reader.array(f"sizes_{field}", np.uint32, needed.shape)
    reader.begin(f"packed_{field}", np.uint8, (int(sizes.sum(dtype=np.int64)),))
    for chunk in chunks:
        ends = np.cumsum(sizes[chunk], dtype=np.int64)
        pieces = np.split(reader.read(np.uint8, (ends[-1],)), ends[:-1])
        joined = b"".join(_unpack(pieces[n], size) for n in np.flatnonzero(needed[chunk]))
        yield np.frombuffer(joined, store).reshape(-1, *shape)


def _lz4() -> Any:
    with needs("A checkpoint with compressed frames", "lz4"):
        import lz4.block
    return lz4.block


def _unpack(stored: NDArray[np.uint8], size: int) -> bytes:
    lz4 = _lz4()
    try:
        frame: bytes = stored.tobytes() if len(stored) == size else lz4.decompress(stored, size)
    except lz4.LZ4BlockError:
        frame = b""
    if len(frame) != size:
        raise ValueError("a frame does not decompress")
    return frame


def _pack(frames: NDArray[Any]) -> tuple[list[int], NDArray[np.uint8]]:
    lz4, whole = _lz4(), [frame.tobytes() for frame in frames]
    stored = [min(frame, lz4.compress(frame, store_size=False), key=len) for frame in whole]
    return list(map(len, stored)), np.frombuffer(b"".join(stored), np.uint8)
