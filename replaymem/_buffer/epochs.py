"""One pass over the rows of a buffer that others may be adding to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.coerce import to_count, to_flag
from ..batches import Transitions

Ids = NDArray[np.int64]

_FEWEST_CHECKED = 1024  # ids at a time, so that a long run of evicted ones is soon passed


def begin(
    buffer: Any,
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
