"""Streams an engine's live rows, as they were at one instant, into a checkpoint."""

from __future__ import annotations

import logging
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import BinaryIO

import numpy as np

from ..._core.export.contents import Snapshot
from ..._core.store.engine import Engine
from ..._os.atomic import replace_atomically
from ...formats.archive import ArchiveWriter, Form
from ...formats.versions import CHECKPOINT
from .. import description, spec
from .members import EPISODES, FLAGS, columns
from .stalls import blocks_of

_saved_by_handlers: set[str] = set()


def write(engine: Engine, file: BinaryIO) -> None:
    """With writes paused, which suits a copy in memory, and waits for no save."""
    with engine.paused():
        _write(engine, Snapshot(engine, False), file)


def save(engine: Engine, path: str, on_begun: Callable[[], object] = tuple) -> None:
    """Writes go on meanwhile. Saves take turns up to their renames, so the newest comes last."""
    target = os.path.realpath(path)
    if engine.is_saving:  # this is a signal's handler, and the save that it interrupted must wait
        with replace_atomically(path) as file:
            write(engine, file)
        _saved_by_handlers.add(target)
        return
    with engine.saving(), replace_atomically(path) as file:
        _saved_by_handlers.discard(target)
        snapshot = Snapshot(engine, True)
        on_begun()
        _write(engine, snapshot, file)
    if target in _saved_by_handlers:  # a newer file has just been replaced
        save(engine, path)


def save_in_background(engine: Engine, path: str) -> Future[None]:
    """Returns once the instant is fixed. If Ctrl-C comes sooner, nothing is saved."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    begun: Future[None] = Future()
    engines = [engine]  # so that a closed buffer is gone by the time that the future is done

    def run() -> None:
        try:
            save(engines.pop(), path, lambda: begun.set_result(None))
        except BaseException as error:
            if not begun.cancelled():  # nobody may ever ask the future
                logging.getLogger("replaymem").error("Saving %s failed: %r", path, error)
            _drop_locals(error)
            future.set_exception(error)
        else:
            future.set_result(None)

    try:
        # Python waits for no thread that starts once it has begun to exit.
        if engine.is_saving or not threading.main_thread().is_alive():
            run()
        else:
            threading.Thread(target=run, name="replaymem-save", daemon=False).start()
        wait([begun, future], return_when=FIRST_COMPLETED)
    finally:
        begun.cancel()  # if the save has yet to begin, `set_result` then stops it
    return future


def _drop_locals(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _write(engine: Engine, snapshot: Snapshot, file: BinaryIO) -> None:
    writer, forms = ArchiveWriter(file, CHECKPOINT), _forms(engine, snapshot)
    with blocks_of(snapshot, forms) as blocks:
        writer.add_together(forms, blocks)
    state = {"counters": snapshot.counters, "random_state": snapshot.random_state}
    writer.finish(spec.of_engine(engine) | state)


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
