"""An engine's rows as blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._core.export import contents
from .._core.export.snapshot import Snapshot
from .._core.store.engine import Engine
from ..blocks import Block, Export, Mark
from .building import spec_of
from .stalls import read_ahead

_Result = TypeVar("_Result")
_BLOCK_BYTES = 32 << 20


def while_paused(
    engine: Engine,
    use: Callable[[Export], _Result],
    since: Mark | None,
    with_slots: bool,
    resumes: bool,
) -> _Result:
    if since is not None and engine.layout.mask_offset:
        raise ValueError("a ReplayMemory's arrays can be written to without its knowing")
    since = since or Mark()
    with engine.paused():
        tail, *progress = contents.progress(engine)
        snapshot = Snapshot(engine, False, since.head, with_slots, resumes)
        export = _describe(engine, snapshot, iter(snapshot.read, None))
        export.first, export.mark = max(tail, since.head), Mark(*progress)
        export.changed = functools.partial(_changed, engine, since, export.mark, tail)
        return use(export)


def beside_writers(engine: Engine, use: Callable[[Export], _Result]) -> _Result:
    if engine.is_saving:
        raise RuntimeError("cannot save a buffer from inside the call that is saving it")
    with engine.saving(), read_ahead(snapshot := Snapshot(engine, True)) as blocks:
        return use(_describe(engine, snapshot, blocks))


def _describe(engine: Engine, snapshot: Snapshot, blocks: Iterator[Block]) -> Export:
    counters, lengths = snapshot.counters, {"episode_first": snapshot.episode_count}
    for field, packed_bytes in enumerate(snapshot.packed_bytes):
        lengths[f"frames_{field}"] = snapshot.frame_counts[field]
        lengths[f"slots_{field}"] = snapshot.slot_counts[field]
        if packed_bytes is not None:
            lengths[f"packed_{field}"] = packed_bytes
    state = snapshot.random_state
    return Export(spec_of(engine), counters, state, counters["tail"], blocks, lengths=lengths)


def views_of(engine: Engine, part: str) -> dict[str, NDArray[Any]]:
    """The members of a part that can change, by position. Columns are rows of bytes."""
    layout = engine.layout
    if part == "reward":
        return {"reward": contents.rewards(engine)}
    if part == "priority":
        return {"mass": contents.masses(engine), "priority": contents.kept_priorities(engine)}
    places = list(enumerate(zip(layout.packing.column_offsets, layout.row_columns, strict=True)))
    return {
        f"column_{number}": contents.records(engine)[:, offset : offset + column.frame_bytes]
        for number, (offset, column) in places[len(layout.paths["action"]) :]
    }


def _changed(engine: Engine, since: Mark, now: Mark, tail: int, part: str) -> Iterator[Block]:
    capacity, (rewrite_log, mass_log) = engine.layout.capacity, contents.logs(engine)
    log, start, stop = {
        "extras": (rewrite_log, since.rewrites, now.rewrites),
        "priority": (mass_log, since.mass_changes, now.mass_changes),
        "reward": (mass_log[:0], 0, engine.counters()["relabelled"]),  # they have no log
    }[part]
    if start == stop:
        return
    if 0 < stop - start <= len(log):
        positions = np.unique(log[np.arange(start, stop) % len(log)]).astype(np.int64)
        ids = tail + (positions - tail) % capacity
    else:
        ids = np.arange(tail, since.head)
    ids, views = ids[ids < since.head], views_of(engine, part)
    rows = _BLOCK_BYTES // engine.layout.packing.record_bytes + 1
    for some in (ids[first : first + rows] for first in range(0, len(ids), rows)):
        block = {name: view[some % capacity].ravel() for name, view in views.items()}
        if part == "extras" and engine.layout.text_columns:
            block |= contents.texts(engine, some)
        yield {"ids": some} | block
