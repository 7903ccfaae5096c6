"""One pass over the rows of a buffer that others may be adding to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.coerce import to_count, to_flag, to_rewards
from .._util.nested import leaves
from ..batches import Transitions
from ..protocol import BasicReplay, Ids

LiveTest = Callable[[Ids], NDArray[np.bool_]]

_FEWEST_CHECKED = 1024  # ids at a time, so that a long run of evicted ones is soon passed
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
    are_live: LiveTest,
    generator: Callable[[], np.random.Generator],
) -> Iterator[Transitions]:
    """Checks the arguments and lists the rows now, and not when the first batch is asked for."""
    size, shuffles = to_count("batch_size", batch_size, 1), to_flag("shuffle", shuffle)
    buffer.get([], n_step, gamma)
    order = buffer.ids()
    if shuffles:
        generator().shuffle(order)
    return _batches(order, size, lambda ids: buffer.get(ids, n_step, gamma), are_live)


def relabel(
    buffer: BasicReplay, fn: Callable[[Transitions], ArrayLike], are_live: LiveTest
) -> None:
    """One update at the end makes all the changes, so that none is made if `fn` fails."""
    ids, done = buffer.ids(), 0
    rewards = np.empty(len(ids), np.float32)
    for batch in _batches(ids, rows_a_chunk(buffer.fields), buffer.get, are_live):
        rows = slice(done, done := done + len(batch))
        ids[rows] = batch.ids  # which closes the gaps that evicted rows leave
        rewards[rows] = to_rewards("reward", fn(batch), len(batch))
    live = are_live(ids[:done])  # the others would count as stale updates
    ids, rewards = ids[:done][live], rewards[:done][live]
    buffer.update(ids, reward=rewards)


def _batches(
    order: Ids, size: int, get: Callable[[Ids], Transitions], are_live: LiveTest
) -> Iterator[Transitions]:
    pending, step = order[:0], max(size, _FEWEST_CHECKED)
    while len(order) or len(pending):
        if len(pending) < size and len(order):
            ahead, order = np.concatenate([pending, order[:step]]), order[step:]
            pending = ahead[are_live(ahead)]
            continue
        try:
            batch = get(pending[:size])
        except ValueError:
            if (live := are_live(pending)).all():
                raise
            pending = pending[live]
        else:
            pending = pending[size:]
            yield batch
