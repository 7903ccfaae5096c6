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
from ..._core.store.layout import OLDEST_AGE
from ..._files.archive import ArchiveReader
from ..._options import spec
from ..._util.coerce import to_real
from .. import building
from .members import FrameListing, frames_a_chunk, live


class UnfitError(Exception):
    """The file is sound, but its rows do not suit the new options. A reader would blame it."""


def fit_options(saved: spec.Spec, changes: spec.Spec) -> spec.Spec:
    options = spec.changed(saved, changes)
    if changes:
        try:
            building.lay_out(options)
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
        first_ids, steps, tracks, breaks = episodes
        oldest = np.sort(np.unique(self._numbers[dropped:], return_index=True)[1]) + dropped
        numbers = self._numbers[oldest]
        steps = steps[numbers] + self._depths[oldest]
        return [first_ids[numbers], steps, tracks[numbers], breaks[numbers]]

    def number_frames(self, depth: int, listing: FrameListing) -> tuple[NDArray[Any], NDArray[Any]]:
        """In the file's order of frames: each row's two states, and the frame before each frame.

        An episode's first frame has itself before it.
        """
        new_frames = np.broadcast_to(np.where(listing.shifts, 1, depth), self.links.shape)
        brought, oldest = new_frames.copy(), np.flatnonzero(self._depths == 0)
        brought[oldest] += depth + np.int64(listing.bases)
        next_states = np.cumsum(brought) - 1
        states, linking = next_states - new_frames, np.flatnonzero(self.links)
        states[linking + self.links[linking]] = next_states[linking]
        before = np.arange(listing.count) - 1
        before[next_states - new_frames + 1] = states
        before[(next_states - brought + 1)[oldest]] += 1
        return np.stack([states, next_states], axis=1), before


def read_frames(
    engine: Engine, reader: ArchiveReader, chains: Chains, dropped: int, listing: FrameListing
) -> None:
    """Store only those that the rows which are kept need."""
    field, slot = listing.field, 0
    states, before = chains.number_frames(engine.layout.obs_columns[field].depth, listing)
    needed = _give_slots(engine, field, states[dropped:], before)
    follows = (needed[before] & (before != np.arange(len(before))))[needed]
    for frames in _saved_frames(reader, listing, frames_a_chunk(engine, field), needed, before):
        stop = slot + len(frames)
        if engine.layout.packing.chunk_bytes[field]:
            contents.pack_frames(engine, field, slot, frames, follows[slot:stop])
        else:
            contents.frames(engine, field, listing.shape)[slot:stop] = frames
        slot = stop


def _give_slots(
    engine: Engine, field: int, states: NDArray[Any], before: NDArray[Any]
) -> NDArray[np.bool_]:
    """Point the rows at slots, and link those. Returns which of the file's frames fill them."""
    needed, frames = np.zeros(len(before), bool), states.ravel()
    for _ in range(engine.layout.obs_columns[field].depth):
        needed[frames], frames = True, before[frames]
    slots = np.maximum(np.cumsum(needed) - 1, 0)
    contents.restore_slots(engine, f"frames_{field}", int(np.count_nonzero(needed)))
    contents.pool_bytes(engine, f"frames_{field}")[0].view(np.uint32)[:] = slots[before[needed]]
    for chunk in live(engine, contents.state_slots(engine, field, writable=True)):
        chunk[...], states = slots[states[: len(chunk)]], states[len(chunk) :]
    return needed


def _saved_frames(
    reader: ArchiveReader,
    listing: FrameListing,
    step: int,
    needed: NDArray[np.bool_],
    before: NDArray[Any],
) -> Iterator[NDArray[Any]]:
    """Those that are needed, whole, however they were saved."""
    shape, store = listing.shape, listing.store
    if listing.sizes is None:
        for start in range(0, listing.count, step):
            wanted = needed[start : start + step]
            yield reader.read(store, (len(wanted), *shape))[wanted]
        return
    decoded, is_base = needed.copy(), np.zeros(listing.count, bool)
    for _ in range(OLDEST_AGE):
        is_base[before[decoded & (listing.ages > 0)]] = True
        decoded |= is_base
    bases: dict[int, bytes] = {}  # at most one for each episode that is under way
    for start in range(0, listing.count, step):
        ends = np.cumsum(listing.sizes[start : start + step], dtype=np.int64)
        pieces, frames = np.split(reader.read(np.uint8, (ends[-1],)), ends[:-1]), []
        for n in (start + np.flatnonzero(decoded[start : start + step])).tolist():
            base = bases.pop(before[n], b"") if listing.ages[n] else None
            frame = contents.decode_frame(
                pieces[n - start].tobytes(), math.prod(shape) * store.itemsize, base
            )
            if is_base[n]:
                bases[n] = frame
            if needed[n]:
                frames.append(frame)
        yield np.frombuffer(b"".join(frames), store).reshape(-1, *shape)
