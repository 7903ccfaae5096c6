"""Puts blocks into an engine, whose options may differ from those of the buffer that they left."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .. import checkpoint
from .._core.export import restore
from .._core.export.appending import LARGEST_MASS, Appender
from .._core.store.engine import Engine
from .._options import spec
from .._util.coerce import to_count, to_real
from ..blocks import Block, Export, Exporting
from . import backing, building
from .exporting import views_of

_Buffer = TypeVar("_Buffer", bound=Exporting)


class _UnfitError(Exception):
    """The file is sound, but its rows do not suit the new options. A reader would blame it."""


def load(
    hold: Callable[[Engine], _Buffer],
    source: contextlib.AbstractContextManager[checkpoint.Reader],
    name: str,
    changes: spec.Spec,
    shared: bool = False,
    directory: backing.Folder | None = None,
) -> _Buffer:
    """A checkpoint, in the buffer that `hold` gives for a new engine."""
    backing.check_place(shared, directory)
    try:
        # The checksum is compared first, and only then does a directory get its buffer.
        with contextlib.ExitStack() as created, source as reader:
            saved, state = reader.export(), reader.manifest["random_state"]
            # So that processes which attach do not draw what those of the saved run drew.
            path = (*state["spawn_key"], saved.counters["head"])
            seed = np.random.SeedSequence(state["entropy"], spawn_key=path)
            options = spec.changed(saved.spec, changes)
            try:
                building.lay_out(options)
            except ValueError as error:
                raise (_UnfitError(error) if changes else error) from None
            buffer = hold(created.enter_context(backing.create(options, seed, shared, directory)))
            buffer._import(saved)
    except _UnfitError as error:
        raise ValueError(f"cannot load {name} with {changes}: {error}") from None
    return buffer


def take_in(engine: Engine, export: Export) -> None:
    saved, counters = export.spec, dict(export.counters)
    if saved["fields"] != engine.description:
        raise ValueError("these rows have other fields than the buffer")
    largest = to_real("max_priority", counters["max_priority"])
    if engine.alpha is None:
        counters |= {"max_priority": 1, "max_mass": 1}
    elif engine.alpha != saved["alpha"]:
        counters["max_mass"] = _largest_mass(largest, engine.alpha)
    ids = counters["tail"], export.first, counters["head"]
    tail, first, head = (to_count("the first id", id, most=1 << 62) for id in ids)
    recodes = saved["compress"] != engine.layout.compress
    appender = Appender(engine, tail, first, head, recodes, saved["alpha"], largest)
    for part in ["extras", "reward", "priority"] if first > tail else []:
        _overwrite(engine, export, part)
    dropped = head - first - engine.layout.capacity
    for block in export.added:
        appender.append(_with_texts_stored(engine, block, max(dropped, 0)))
        dropped -= len(block["next"])
    # A file without this counter is from when only a written mask terminated such a row.
    may_have_cuts = first > tail or appender.terminates_in_mid_episode
    counters["has_cuts"] = counters.get("has_cuts", 1) and may_have_cuts
    restore.restore_counters(engine, counters)
    restore.restore_random_state(engine, export.random_state)
    appender.finish()
    if engine.layout.text_columns:
        restore.recount_texts(engine)
    if _terms(engine.limit) != _terms(saved["limit"]):
        restore.restart_limit(engine)


def _overwrite(engine: Engine, export: Export, part: str) -> None:
    for block in export.changed(part):
        if part == "priority" and engine.alpha != export.spec["alpha"]:
            raise ValueError("later rows need the alpha of the earlier")
        block = _with_texts_stored(engine, block) if part == "extras" else block
        positions = block["ids"] % engine.layout.capacity
        for name, view in views_of(engine, part).items():
            view[positions] = block[name].reshape(len(positions), *view.shape[1:])


def _with_texts_stored(engine: Engine, block: Block, dropped: int = 0) -> Block:
    """The texts of the first rows take no room, if so many will be dropped."""
    block = dict(block)
    for number in engine.layout.text_columns:
        texts = block[name := f"column_{number}"].copy()
        texts[:dropped] = ""
        block[name] = restore.store_texts(engine, name, texts)
    return block


def _largest_mass(priority: float, alpha: float) -> float:
    if alpha * math.log(max(priority, 1)) > math.log(LARGEST_MASS):
        raise _UnfitError(
            f"its largest priority is {priority}, and to the power alpha={alpha} that passes the "
            f"limit of {LARGEST_MASS}"
        )
    return math.pow(priority, alpha)


def _terms(limit: dict[str, Any] | None) -> Any:
    """What the counts of a rate limit are kept under."""
    return limit and (limit["samples_per_add"], limit["min_size"])
