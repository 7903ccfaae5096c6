"""Streams an engine's live rows, as they were at one instant, into a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from ..._core.export.contents import Snapshot
from ..._core.store.engine import Engine
from ..._files.archive import ArchiveWriter, Form
from ..._files.versions import CHECKPOINT
from ..._options import description
from ..._os.atomic import replace_atomically
from .. import building
from .members import EPISODES, FLAGS, columns
from .stalls import blocks_of


def write(engine: Engine, file: BinaryIO) -> None:
    """With writes paused, which suits a copy in memory, and waits for no save."""
    with engine.paused():
        _write(engine, Snapshot(engine, False), file, tuple)


def write_to_path(engine: Engine, path: str, report: Callable[[], object] = tuple) -> None:
    """Writes go on meanwhile. Saves take turns up to their renames, so the newest comes last.

    `report` is called once the instant is fixed and as the work goes on, and stops it by raising.
    """
    if engine.is_saving:
        raise RuntimeError("cannot save a buffer from inside the call that is saving it")
    with engine.saving(), replace_atomically(path) as file:
        snapshot = Snapshot(engine, True)
        report()
        _write(engine, snapshot, file, report)
        report()


def _write(
    engine: Engine, snapshot: Snapshot, file: BinaryIO, report: Callable[[], object]
) -> None:
    writer, forms = ArchiveWriter(file, CHECKPOINT), _forms(engine, snapshot)
    with blocks_of(snapshot, forms) as blocks:
        writer.add_together(forms, ((report(), block)[1] for block in blocks))
    state = {"counters": snapshot.counters, "random_state": snapshot.random_state}
    writer.finish(building.spec_of(engine) | state)


def _forms(engine: Engine, snapshot: Snapshot) -> dict[str, Form]:
    """Each member's dtype and shape, in the file's order."""
    rows, episodes = snapshot.counters["head"] - snapshot.counters["tail"], snapshot.episode_count
    forms: dict[str, Form] = {
        name: (view.dtype, (rows, *view.shape[1:])) for name, view in columns(engine).items()
    }
    forms |= {"next": (np.uint32, (rows,))} | dict.fromkeys(FLAGS, (np.bool_, (rows,)))
    forms |= {name: (dtype, (episodes,)) for name, dtype in EPISODES.items()}
    for field, (_, leaf) in enumerate(description.leaves("obs", engine.description["obs"])):
        frames, packed_bytes = snapshot.frame_counts[field], snapshot.packed_bytes[field]
        if leaf["frame_stack"] > 1:
            forms[f"shifted_{field}"] = np.bool_, (rows,)
        if packed_bytes is None:
            forms[f"frames_{field}"] = leaf["store"], (frames, *description.frame_shape(leaf))
            continue
        forms[f"bases_{field}"] = np.uint8, (episodes,)
        forms[f"sizes_{field}"] = np.uint32, (frames,)
        forms[f"ages_{field}"] = np.uint8, (frames,)
        forms[f"packed_{field}"] = np.uint8, (packed_bytes,)
    return forms
