"""Reads each field at its own offsets from some rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._util.batching import in_shape
from .._util.coerce import brief, to_batch_shape, to_indexes
from .._util.nested import tuple_like
from .._util.picking import NAMES
from ..batches import BatchSize, Chunks
from ..protocol import BasicReplay, Hooks, Ids, hooks, parts_of, pause, sample_each_batch
from .episodes import undisturbed, unless_disturbed

Offsets = Mapping[Any, Any]

_UPDATED = frozenset(["reward", "extras"])


class _Read(NamedTuple):
    """The fields that have the same offsets, which one walk and one copy serve."""

    moves: Ids
    keys: list[Any]
    names: set[str]


def sample_at(
    buffer: BasicReplay, batch_size: BatchSize, offsets: Offsets, after: int = 0, beta: float = 0.4
) -> Chunks:
    shape, reads = to_batch_shape("batch_size", batch_size), plan(offsets)

    def draw() -> Chunks:
        ids = None
        try:
            with pause(buffer):
                ids, weight = sample_each_batch(buffer, shape, after=after, beta=beta)
                walks = [buffer.walk(ids[:, None], read.moves) for read in reads]
            return in_shape(_copy(buffer, ids, weight, reads, walks), shape)
        except BaseException:
            if ids is not None:
                hooks(buffer)._uncount(ids)
            raise

    return _run(buffer, reads, draw)


def take_at(buffer: BasicReplay, ids: Any, offsets: Offsets) -> Chunks:
    reads = plan(offsets)

    def take() -> Chunks:
        with pause(buffer):
            rows = buffer.take(ids, [])
            walks = [buffer.walk(rows.ids[..., None], read.moves) for read in reads]
        return _copy(buffer, rows.ids, rows.weight, reads, walks)

    return _run(buffer, reads, take)


def _run(buffer: BasicReplay, reads: list[_Read], call: Callable[[], Chunks]) -> Chunks:
    """Its copies stay out of the pause if they may, or a loader's workers would take turns.

    Our buffers on the host refuse a row that has gone. No update may come between two copies.
    """
    needs_pause = hooks(buffer)._device() is not None
    for part in parts_of(buffer):
        needs_pause |= not isinstance(part, Hooks)
    needs_pause |= len([read for read in reads if read.names & _UPDATED]) > 1
    return (undisturbed if needs_pause else unless_disturbed)(buffer, call)


def plan(offsets: Offsets) -> list[_Read]:
    """Refuses bad offsets. Whether a path leads anywhere is for `take` to say."""
    if not isinstance(offsets, Mapping):
        raise TypeError(
            f"offsets must be a dict such as {{'obs': [-1, 0], 'action': range(16)}}, "
            f"got {brief(offsets)}"
        )
    listed = [(key, _to_moves(key, given)) for key, given in offsets.items()]
    return _group(tuple(listed))


def _to_moves(key: Any, given: Any) -> Any:
    """Something hashable, whose entries are integers."""
    if type(given) is range and given:
        return given
    if type(given) is list and set(map(type, given)) == {int}:
        return tuple(given)
    moves = to_indexes(f"offsets[{key!r}]", given)
    if moves.ndim != 1 or not len(moves):
        raise ValueError(f"offsets[{key!r}] must list one or more integers, got {brief(given)}")
    return tuple(moves.tolist())


@functools.lru_cache(maxsize=32)  # a training loop gives the same ones each time
def _group(offsets: tuple[tuple[Any, Any], ...]) -> list[_Read]:
    if not offsets:
        raise ValueError("offsets names no field")
    reads: dict[bytes, _Read] = {}
    paths = [key if isinstance(key, tuple) and key else (key,) for key, _ in offsets]
    for path, (key, given) in zip(paths, offsets, strict=True):
        if path[0] not in NAMES:
            raise ValueError(
                f"offsets has the key {brief(key)}; each must be one of {list(NAMES)}, or a path "
                "such as ('obs', 'pixels')"
            )
        moves = to_indexes(f"offsets[{key!r}]", given)
        read = reads.setdefault(moves.tobytes(), _Read(moves, [], set()))
        read.keys.append(key)
        read.names.add(path[0])
    for one, other in itertools.permutations(paths, 2):
        if other[: len(one)] == one:
            raise ValueError(f"offsets names {brief(other)} twice, since it lies in {brief(one)}")
    return list(reads.values())


def _copy(buffer: BasicReplay, ids: Any, weight: Any, reads: list[_Read], walks: Any) -> Chunks:
    parts, masks = dict.fromkeys(NAMES), {}
    for (_, keys, names), (rows, valid) in zip(reads, walks, strict=True):
        steps = buffer.take(rows, keys)
        for number, key in enumerate(keys):
            masks[key] = valid | False if number else valid  # an array of its own
        for name in names:
            parts[name] = _united(parts[name], getattr(steps, name))
    columns: list[Any] = [*parts.values(), ids, weight, masks]
    return Chunks(*columns)


def _united(some: Any, others: Any) -> Any:
    """Two picks of one field, which share no array."""
    if some is None or others is None:
        return others if some is None else some
    if isinstance(some, dict):
        return {key: _united(some.get(key), others.get(key)) for key in some | others}
    return tuple_like(some, map(_united, some, others))
