"""One pass over the rows of a buffer that others may be adding to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._util.coerce import to_count, to_flag
from .._util.nested import leaves
from ..batches import Transitions
from ..protocol import Ids, Replay

_FEWEST_CHECKED = 1024  # ids at a time, so that a long run of evicted ones is soon passed
_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 4096  # modest, since a model is often run on each chunk


def rows_a_chunk(fields: dict[str, Any]) -> int:
    """How many to read at a time, in a pass whose caller names no batch size."""
    arrays = leaves((fields, fields["obs"]))
    row_bytes = sum(field.dtype.itemsize * math.prod(field.shape) for field in arrays)
    return min(_CHUNK_BYTES // (row_bytes or 1) or 1, _CHUNK_ROWS)


def begin(
    buffer: Replay,
    batch_size: int,
    shuffle: bool,
    n_step: int,
    gamma: float,
    still_live: Callable[[Ids], Ids],
    generator: Callable[[], np.random.Generator],
) -> Iterator[Transitions]:
    """Checks the arguments and lists the rows now, and not when the first batch is asked for."""
    size, shuffles = to_count("batch_size", batch_size, 1), to_flag("shuffle", shuffle)
    buffer.get([], n_step, gamma)
    order = buffer.ids()
    if shuffles:
        generator().shuffle(order)
    return _batches(order, size, lambda ids: buffer.get(ids, n_step, gamma), still_live)


def _batches(
    order: Ids, size: int, get: Callable[[Ids], Transitions], still_live: Callable[[Ids], Ids]
) -> Iterator[Transitions]:
    pending, step = order[:0], max(size, _FEWEST_CHECKED)
    while len(order) or len(pending):
        if len(pending) < size and len(order):
            pending, order = still_live(np.concatenate([pending, order[:step]])), order[step:]
            continue
        try:
            batch = get(pending[:size])
        except ValueError:
            if len(live := still_live(pending)) == len(pending):
                raise
            pending = live
        else:
            pending = pending[size:]
            yield batch
