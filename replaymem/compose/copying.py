"""`extend_from`: copies the episodes of any buffer into another, a part at a time.

What is left of a partly evicted episode becomes a whole one. If memory or the disk runs out, a
`RuntimeError` says how many rows were copied. Rows go through a temporary file if the source cannot
be paused or is a view of the target, or if a rate limit makes the copy wait. A `ShardedBuffer`
cannot be paused, so another writer's episode may split a long one there.
"""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._util.coerce import brief, to_numbers
from .._util.errors import WouldWaitError
from .._util.nested import map_arrays, match_fields
from .._util.picking import AsStored
from .._util.tensors import to_host
from ..batches import Steps
from ..blocks import NO_ROW
from ..fields import Field, Text
from ..protocol import BasicReplay, Ids, check_replay, hooks, parts_of
from .epochs import read_in_parts, rows_a_chunk
from .pausing import alone_in, pause_for_copy

Part = tuple[Steps, Any]  # and the steps' priorities, or None

_LOCATED_AT_ONCE = 1 << 16


def extend_from(target: BasicReplay, source: BasicReplay, defaults: Any) -> int:
    check_replay("source", source)
    if not hooks(target)._takes_copies():
        raise TypeError(
            f"a {type(target).__name__} cannot take whole episodes; extend a ReplayBuffer"
            + (", and pass it to DeviceBuffer.from_buffer" if hooks(target)._device() else "")
        )
    count = _copy(target, source, _match(target.fields, source.fields, defaults))
    if count and any(hooks(part)._has_learnt_rewards() for part in parts_of(source)):
        target.update([], reward=[])  # which marks the target's too
    return count


def _copy(target: BasicReplay, source: BasicReplay, fillers: dict[str, Any]) -> int:
    with contextlib.ExitStack() as pauses:
        stands_still = pause_for_copy(pauses, source, target)
        ids, starts = _in_order(source)
        if stands_still:
            for part in _read(source, target, ids, starts, fillers):
                hooks(target)._add_copies(*part, NO_ROW, rehearses=True)
            with contextlib.suppress(WouldWaitError):  # which only the first part can raise
                return _write(target, _read(source, target, ids, starts, fillers))
        # Its rows could be evicted before their turn, even by this very copy. Or the target's rate
        # limit waits for draws, which may need the source.
        with tempfile.TemporaryFile() as spool:
            count = 0
            for part in _read(source, target, ids, starts, fillers):
                hooks(target)._add_copies(*part, NO_ROW, rehearses=True)
                pickle.dump(part, spool, pickle.HIGHEST_PROTOCOL)
                count += 1
            pauses.close()
            spool.seek(0)
            return _write(target, (pickle.load(spool) for _ in range(count)))


def _match(fields: dict[str, Any], given: dict[str, Any], defaults: Any) -> dict[str, Any]:
    """Refuses fields that do not fit. Returns one row's value of each extra that is lacking."""
    extras, defaults = fields["extras"], {} if defaults is None else defaults
    if not isinstance(defaults, Mapping):
        raise TypeError(f"defaults must be a dict of extras, got {brief(defaults)}")
    values = match_fields("defaults", extras, defaults, _to_row, True)
    pairs = [(name, fields[name], given[name]) for name in ["obs", "action"]]
    for key, field in extras.items():
        if key in given["extras"]:
            pairs.append((f"extras[{key!r}]", field, given["extras"][key]))
        elif key not in values:
            raise ValueError(f"the source has no extra {key!r}; give it a value in defaults=")
    for name, *both in pairs:
        ours, theirs = (map_arrays(_form, part) for part in both)
        if ours != theirs:
            raise ValueError(
                f"the source's {name} has shape {brief(theirs)}, and this buffer's {brief(ours)}"
            )
    return {key: value for key, value in values.items() if key not in given["extras"]}


def _form(field: Field) -> Any:
    return "text" if isinstance(field, Text) else list(field.shape)


def _to_row(name: str, field: Field, value: Any) -> Any:
    if isinstance(field, Text) and not isinstance(value, str):
        raise ValueError(f"{name} must be a str, got {brief(value)}")
    row = np.array(value, object) if isinstance(field, Text) else to_numbers(name, value)
    if row.shape not in [(), field.shape]:
        raise ValueError(f"{name} has shape {row.shape}, expected {field.shape} or one number")
    return np.broadcast_to(row, field.shape)


def _in_order(source: BasicReplay) -> tuple[Ids, Ids]:
    """Its rows, episode after episode, and the places at which the episodes start."""

    def locate(ids: Ids) -> Ids:
        where = source.locate(ids).map(to_host)
        return np.stack([ids, where.step, where.episode])

    found = read_in_parts(source, to_host(source.ids()), _LOCATED_AT_ONCE, locate)
    ids, steps, episodes = np.concatenate([np.empty((3, 0), np.int64), *found], axis=1)
    order = np.lexsort([steps, episodes])
    return ids[order], np.unique(episodes[order], return_index=True)[1]


def _read(
    source: BasicReplay, target: BasicReplay, ids: Ids, starts: Ids, fillers: dict[str, Any]
) -> Iterator[Part]:
    """In each part, `first` marks the steps that do not go on from the one before."""
    extras = [("extras", key) for key in target.fields["extras"] if key not in fillers]
    fields: list[Any] = ["obs", "action", "reward", "next_obs", "terminated", "truncated", *extras]
    if names := _equal_jpegs(source, target):
        fields.append(AsStored(names))
    keeps_priorities = source.alpha is not None and target.alpha is not None

    def read(rows: Ids) -> Any:
        priorities = to_host(source.priorities(rows)) if keeps_priorities else None
        return source.take(rows, fields).map(to_host), source.locate(rows).map(to_host), priorities

    size, last = rows_a_chunk(source.fields), (-1, -2)
    for run in runs_of(ids, starts, size):
        for steps, where, priorities in read_in_parts(source, run, size, read):
            steps.first = np.diff(where.episode, prepend=last[0]) != 0
            steps.first |= np.diff(where.step, prepend=last[1]) != 1
            last = where.episode[-1], where.step[-1]
            steps.extras = (steps.extras or {}) | _repeated(fillers, len(steps))
            yield steps, priorities


def _equal_jpegs(source: BasicReplay, target: BasicReplay) -> list[str]:
    """The fields whose frames need not be decoded, and so lose nothing more."""
    theirs = [hooks(part)._jpeg_leaves() for part in parts_of(source)]
    ours = hooks(target)._jpeg_leaves().items()
    return [name for name, leaf in ours if all(each.get(name) == leaf for each in theirs)]


def _repeated(row: Any, count: int) -> Any:
    return map_arrays(lambda a: None if a is None else np.broadcast_to(a, (count, *a.shape)), row)


def runs_of(ids: Ids, starts: Ids, size: int) -> Iterator[Ids]:
    """Whole episodes that fit in one part together, or else one that is longer."""
    bounds, start = np.append(starts, len(ids)), 0
    while start < len(starts):
        stop = max(int(bounds.searchsorted(bounds[start] + size, "right")) - 1, start + 1)
        yield ids[bounds[start] : bounds[stop]]
        start = stop


def _write(target: BasicReplay, parts: Iterable[Part]) -> int:
    previous, count = NO_ROW, 0
    with alone_in(target):
        try:
            for steps, priorities in parts:
                previous = hooks(target)._add_copies(steps, priorities, previous)
                count += len(steps)
        except (MemoryError, OSError) as error:  # which may say that nothing was added
            if count:
                raise RuntimeError(f"only {count:,} rows were copied; then: {error}") from error
            raise
    return count
