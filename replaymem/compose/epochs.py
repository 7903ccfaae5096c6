"""One pass over the rows of a buffer that others may be adding to.

No rank's batch is empty: one with too few rows repeats a row, and the newest rows stand in for a
batch that has been evicted.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._util.coerce import to_count, to_flag, to_rewards, to_seed
from .._util.nested import leaves
from .._util.tensors import to_host
from ..batches import Transitions
from ..protocol import BasicReplay, Ids, are_live, generator_of
from .episodes import undisturbed

_Part = TypeVar("_Part")

_FEWEST_CHECKED = 1024  # ids at a time, so that a long run of evicted ones is soon passed
_MOST_CHECKS = 64  # of a whole pass, since a buffer may have to list its rows for each
_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 4096  # modest, since a model is often run on each chunk


def rows_a_chunk(fields: dict[str, Any]) -> int:
    """How many to read at a time, in a pass whose caller names no batch size."""
    arrays = leaves((fields, fields["obs"]))
    row_bytes = sum(field.dtype.itemsize * math.prod(field.shape) for field in arrays)
    return min(_CHUNK_BYTES // (row_bytes or 1) or 1, _CHUNK_ROWS)


def begin(
    buffer: BasicReplay,
    batch_size: int,
    shuffle: bool,
    n_step: int,
    gamma: float,
    seed: int | None,
    rank: int,
    world: int,
    start: int,
) -> Iterator[Transitions]:
    """Checks the arguments and lists the rows now, and not when the first batch is asked for."""
    size, shuffles = to_count("batch_size", batch_size, 1), to_flag("shuffle", shuffle)
    world, start, sequence = to_count("world", world, 1), to_count("start", start), to_seed(seed)
    rank = to_count("rank", rank, 0, world - 1)
    if shuffles and seed is None and (world > 1 or start):
        raise ValueError("world= and start= need a seed, so that every call has the same order")
    buffer.get(np.empty(0, np.int64), n_step, gamma)
    order = np.array(to_host(buffer.ids()))
    if shuffles:
        (generator_of(buffer) if seed is None else np.random.default_rng(sequence)).shuffle(order)

    def get(ids: Ids) -> Transitions:
        return buffer.get(ids, n_step, gamma)

    if world == 1:
        return read_in_parts(buffer, order[start * size :], size, get)
    return (_read_some(buffer, ids, get) for ids in _deal(order, size, rank, world)[start:])


def _deal(order: Ids, size: int, rank: int, world: int) -> list[Ids]:
    """A rank's batches. A row is repeated only for a rank that has fewer rows than batches."""
    count = -(-len(order) // (size * world))
    own = order[rank::world]
    if len(own) < count:
        own = np.append(own, order[rank % len(order)])
    starts = np.minimum(np.arange(count) * size, len(own) - count + np.arange(count))
    return np.split(own, starts[1:]) if count else []


def _read_some(buffer: BasicReplay, ids: Ids, get: Callable[[Ids], Transitions]) -> Transitions:
    """The other ranks wait for this batch, so the newest rows stand in if all its own are gone."""
    with contextlib.suppress(ValueError):
        return get(ids)
    for batch in read_in_parts(buffer, ids, len(ids), get):
        return batch
    return undisturbed(buffer, lambda: get(to_host(buffer.ids())[-len(ids) :]))


def relabel(buffer: BasicReplay, fn: Callable[[Transitions], ArrayLike]) -> None:
    """One update at the end makes all the changes, so that none is made if `fn` fails."""
    ids, done = buffer.ids(), 0
    rewards = np.empty(len(ids), np.float32)
    for batch in read_in_parts(buffer, ids, rows_a_chunk(buffer.fields), buffer.get):
        rows = slice(done, done := done + len(batch))
        ids[rows] = batch.ids  # which closes the gaps that evicted rows leave
        rewards[rows] = to_rewards("reward", fn(batch), len(batch))
    live = are_live(buffer, ids[:done])  # the others would count as stale updates
    ids, rewards = ids[:done][live], rewards[:done][live]
    buffer.update(ids, reward=rewards)


def read_in_parts(
    buffer: BasicReplay, order: Ids, size: int, read: Callable[[Ids], _Part]
) -> Iterator[_Part]:
    """Rows that are evicted before their turn are skipped. Only the last part is short."""
    pending, step = order[:0], max(size, _FEWEST_CHECKED, len(order) // _MOST_CHECKS)
    while len(order) or len(pending):
        if len(pending) < size and len(order):
            ahead, order = np.concatenate([pending, order[:step]]), order[step:]
            pending = ahead[are_live(buffer, ahead)]
            continue
        try:
            part = read(pending[:size])
        except ValueError:
            if (live := are_live(buffer, pending)).all():
                raise
            pending = pending[live]
        else:
            pending = pending[size:]
            yield part
