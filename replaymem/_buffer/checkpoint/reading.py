"""Streams a checkpoint into a fresh engine, whose options may differ from those that were saved."""

from __future__ import annotations

import contextlib
import math
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._core.arrays import copy_rows
from ..._core.export import contents
from ..._core.export.contents import LinkedRows
from ..._core.store.engine import Engine
from ..._core.store.layout import OLDEST_AGE
from ..._files.archive import ArchiveReader
from ..._files.versions import CHECKPOINT
from ..._options import description, spec
from .. import backing
from . import refitting
from .members import (
    EPISODES,
    FLAGS,
    FrameListing,
    columns,
    frames_a_chunk,
    holds_packed,
    list_frames,
    live,
)

_BEST_RATIO = 256 * (OLDEST_AGE + 1)  # LZ4's, on the key frames alone


def count_rows(reader: ArchiveReader) -> int:
    rows: int = reader.manifest["counters"]["head"] - reader.manifest["counters"]["tail"]
    if not 0 <= rows <= reader.size:
        raise ValueError(f"it claims {rows:,} rows in {reader.size:,} bytes")
    return rows


def check_sizes(reader: ArchiveReader) -> None:
    """Refuse fields that the file is too small to hold, before any memory is laid out for them."""
    fields, rows = reader.manifest["fields"], count_rows(reader)
    leaves = [
        leaf for name in ["action", "extras"] for _, leaf in description.leaves(name, fields[name])
    ]
    for index, leaf in enumerate(leaves):
        reader.require(f"column_{index}", leaf["store"], (rows, *leaf["shape"]))
    for field, (_, leaf) in enumerate(description.leaves("obs", fields["obs"])):
        fewest = rows + leaf["frame_stack"] if rows else 0
        size = np.dtype(leaf["store"]).itemsize * math.prod(description.frame_shape(leaf))
        if holds_packed(reader, leaf):
            reader.require(f"sizes_{field}", np.uint32, (fewest,))
            reader.require(f"packed_{field}", np.uint8, (fewest, size // _BEST_RATIO))
        else:
            reader.require(
                f"frames_{field}", leaf["store"], (fewest, *description.frame_shape(leaf))
            )


def read(
    file: BinaryIO, name: str, shared: bool, directory: backing.Folder | None, changes: spec.Spec
) -> Engine:
    backing.check_place(shared, directory)
    try:
        # The checksum is compared first, and only then does a directory get its buffer.
        with contextlib.ExitStack() as created, ArchiveReader(file, name, CHECKPOINT) as reader:
            check_sizes(reader)
            saved, seed = spec.from_manifest(reader.manifest)
            # So that processes which attach do not draw what those of the saved run drew.
            path = (*seed.spawn_key, reader.manifest["counters"]["head"])
            seed = np.random.SeedSequence(seed.entropy, spawn_key=path)
            options = refitting.fit_options(saved, changes)
            engine = created.enter_context(backing.create(options, seed, shared, directory))
            _fill(engine, reader)
            if _terms(options["limit"]) != _terms(saved["limit"]):
                contents.restart_limit(engine)
    except refitting.UnfitError as error:
        raise ValueError(f"cannot load {name} with {changes}: {error}") from None
    return engine


def _terms(limit: dict[str, Any] | None) -> Any:
    """What the counts of a rate limit are kept under."""
    return limit and (limit["samples_per_add"], limit["min_size"])


def _fill(engine: Engine, reader: ArchiveReader) -> None:
    """The oldest rows are dropped if the engine has no room for them."""
    size, counters = count_rows(reader), dict(reader.manifest["counters"])
    if size > reader.manifest["capacity"]:
        raise ValueError(f"it claims {size:,} rows, which is more than its capacity")
    dropped = max(size - engine.layout.capacity, 0)
    rows = _Rows(reader, size, dropped)
    tail = counters["tail"] + dropped
    contents.restore_ids(engine, tail, counters["head"], counters.get("known_from", 0))
    contents.restore_random_state(engine, reader.manifest["random_state"])
    for name, view in columns(engine).items():
        if name == "mass":
            _read_masses(engine, rows, counters)
            continue
        rows.begin(name, view.dtype, view.shape[1:])
        for chunk in live(engine, view):
            copy_rows(reader.read(chunk.dtype, chunk.shape), chunk)
    if engine.alpha is None:
        counters |= {"max_priority": 1, "max_mass": 1}
    contents.restore_counters(engine, counters)

    leaves = [leaf for _, leaf in description.leaves("obs", engine.description["obs"])]
    repacks = engine.layout.compress != bool(reader.manifest.get("compress"))
    chains = (
        refitting.Chains(reader.array("next", np.uint32, (size,))) if dropped or repacks else None
    )
    _read_bits(engine, rows, None if chains is None else chains.links[dropped:])
    # A file without this counter is from when only a written mask terminated such a row.
    if counters.get("has_cuts", True) and _terminates_in_mid_episode(engine):
        contents.note_cuts(engine)
    linked = LinkedRows(engine)
    if reader.manifest["version"] == 1:
        contents.restore_unknown_episodes(linked)
    else:
        shape = ((chains or linked).episode_count,)
        episodes = [
            reader.array(name, dtype, shape)
            if name != "episode_break" or reader.has(name)
            else np.zeros(shape, dtype)
            for name, dtype in EPISODES.items()
        ]
        contents.restore_episodes(
            linked, *(chains.keep(dropped, *episodes) if chains else episodes)
        )
    for field, leaf in enumerate(leaves):
        listing = list_frames(reader, field, leaf, size, (chains or linked).episode_count)
        if chains is None:
            _read_frames(engine, reader, linked, listing)
        else:
            refitting.read_frames(engine, reader, chains, dropped, listing)


class _Rows:
    """The members that have an entry for each row."""

    def __init__(self, reader: ArchiveReader, size: int, dropped: int) -> None:
        self.reader, self.size, self._dropped = reader, size, dropped

    def begin(self, name: str, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> None:
        """Move on to the first row that is kept."""
        self.reader.begin(name, dtype, (self.size, *shape))
        self.reader.skip(dtype, (self._dropped, *shape))


def _read_masses(engine: Engine, rows: _Rows, counters: dict[str, Any]) -> None:
    saved_alpha = rows.reader.manifest["alpha"]
    if saved_alpha != engine.alpha:
        counters["max_mass"] = refitting.largest_mass(counters["max_priority"], engine.alpha)
    if saved_alpha is not None:
        rows.begin("mass", np.float64)
    for chunk in live(engine, contents.masses(engine)):
        masses = np.ones(chunk.shape)
        if saved_alpha is not None:
            rows.reader.read_into(masses)
        if not 0 <= masses.min() <= masses.max() <= contents.LARGEST_MASS:
            raise ValueError("a priority is out of range")
        if saved_alpha != engine.alpha:
            masses = refitting.reweigh(masses, saved_alpha, engine.alpha, counters["max_mass"])
        chunk[...] = masses


def _read_bits(engine: Engine, rows: _Rows, links: NDArray[np.uint32] | None) -> None:
    """`links` are those of the rows that are kept, if they have been read already."""
    bits, start = contents.bits(engine), 0
    if links is None:
        rows.begin("next", np.uint32)
    for chunk in live(engine, bits):
        stop = start + len(chunk)
        part = rows.reader.read(np.uint32, chunk.shape) if links is None else links[start:stop]
        # The clamp keeps a wild link wild through the shift, for LinkedRows to refuse.
        chunk[...], start = np.minimum(part, rows.size) << contents.ROW_LINK_SHIFT, stop
    for name, bit in FLAGS.items():
        rows.begin(name, np.bool_)
        for chunk in live(engine, bits):
            chunk[np.flatnonzero(rows.reader.read(np.bool_, chunk.shape))] |= bit


def _terminates_in_mid_episode(engine: Engine) -> bool:
    chunks, flag = live(engine, contents.bits(engine)), FLAGS["terminated"]
    return any((bits[bits & flag > 0] >> contents.ROW_LINK_SHIFT).any() for bits in chunks)


def _read_frames(
    engine: Engine, reader: ArchiveReader, linked: LinkedRows, listing: FrameListing
) -> None:
    """All of them, in the form that they were saved in."""
    field = listing.field
    contents.restore_slots(engine, f"frames_{field}", listing.count)
    linked.number_frames(field, listing.shifts, listing.bases)
    if listing.sizes is None:
        reader.read_into(contents.frames(engine, field, listing.shape))
        return
    step = frames_a_chunk(engine, field)
    for start in range(0, listing.count, step):
        sizes, ages = listing.sizes[start : start + step], listing.ages[start : start + step]
        joined = reader.read(np.uint8, (sizes.sum(dtype=np.int64),))
        contents.write_packed(engine, field, start, sizes, ages, joined)
    contents.check_chains(engine, field)
