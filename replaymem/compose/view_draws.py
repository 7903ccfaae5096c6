"""Draws the ids of a view from any buffer, through the protocol alone.

The buffer's own draws are rejected while that is cheap. Otherwise the view's rows are listed and
weighed. Both give one distribution, in which the importance weights undo only the priorities.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.errors import NothingToDrawError
from .._util.tensors import place, to_host
from ..protocol import Ids, hooks, importance_weights
from .view_rows import ViewRows

_SPARE_DRAWS = 64
_MOST_DRAWS = 1 << 24


class ViewDraw:
    """One draw."""

    def __init__(
        self, rows: ViewRows, shape: tuple[int, ...], after: int, across: bool, beta: float
    ) -> None:
        self._rows, self._buffer, self._shape = rows, rows.buffer, shape
        self._after, self._across, self._beta = after, across, beta
        self._among: Ids | None = None  # the view's newest rows, if it must keep to those

    def run(
        self, newest: int | None, make_generator: Callable[[], np.random.Generator]
    ) -> tuple[Any, Any]:
        """It must be the first read of its pause, since it may wait for a rate limit."""
        own, count = hooks(self._buffer), math.prod(self._shape)
        counted, _ = self._buffers_draw(count)  # which the limit takes for the view's
        try:
            self._among = None if newest is None else self._rows.newest(newest)
            generator = make_generator()
            if own._draws_by_priority():
                most = 0 if newest else min(self._rows.count(), _MOST_DRAWS)
                drawn = self._by_rejection(most, generator)
            elif not (drawn := self._by_rejection(_MOST_DRAWS + 2 * count, generator)):
                raise NothingToDrawError("the buffer's own rule hardly ever draws from the view")
            ids, weight = drawn or self._by_listing(generator)
        except BaseException:
            own._uncount(counted)
            raise
        return place(ids, own._device()), place(weight, own._device())

    def _buffers_draw(self, count: int) -> tuple[Ids, NDArray[np.float32]]:
        options: dict[str, Any] = {"after": self._after, "across": self._across, "beta": self._beta}
        ids, weight = self._buffer.sample_ids(count, **options)
        return to_host(ids), to_host(weight)

    def _by_rejection(self, most: int, generator: np.random.Generator) -> tuple[Ids, Any] | None:
        """Each round starts anew, since only the weights of one draw can be compared."""
        count = math.prod(self._shape)
        size = 2 * count + _SPARE_DRAWS
        while size <= most:
            ids, weight = self._buffers_draw(size)
            hooks(self._buffer)._uncount(ids)
            distinct, which = np.unique(ids, return_inverse=True)
            chances = self._rows.chances(distinct, self._after, self._across)
            if self._among is not None:
                chances *= np.isin(distinct, self._among)
            passed = np.flatnonzero(generator.random(size) < chances[which])
            if len(passed) >= max(count, 1):
                kept = generator.choice(passed, self._shape, replace=False)  # they may be in order
                return ids[kept], weight[kept] / weight[kept].max(-1, keepdims=True, initial=0)
            if not len(passed) and not hooks(self._buffer)._draws_by_priority():
                self._list()  # which refuses, if no row would do
            size = max(2 * size, (count + count // 2 + 8) * size // (len(passed) + 1))
        return None

    def _by_listing(self, generator: np.random.Generator) -> tuple[Ids, Any]:
        ids, chances, masses = self._list()
        drawn = generator.choice(len(ids), self._shape, p=chances / chances.sum())
        return ids[drawn], importance_weights(masses[drawn], self._beta)

    def _list(self) -> tuple[Ids, NDArray[np.float64], NDArray[np.float64]]:
        """The view's rows, their chances, and the part of those that their priorities give."""
        if not len(ids := self._rows.ids() if self._among is None else self._among):
            raise NothingToDrawError(
                "cannot sample from an empty view: none of its episodes has a live row"
            )
        masses, alpha = np.ones(len(ids)), self._buffer.alpha
        if alpha is not None:
            priorities = to_host(self._buffer.priorities(ids)).astype(np.float64)
            masses = np.where(priorities > 0, priorities**alpha, 0)
        chances = self._rows.chances(ids, self._after, self._across) * masses
        if chances.any():
            return ids, chances, masses
        if not self._after:
            raise NothingToDrawError("cannot sample: each row of the view has priority or weight 0")
        raise NothingToDrawError(
            f"no {'environment' if self._across else 'episode'} in the view has {self._after + 1} "
            "consecutive steps to draw; ask for fewer, or draw windows with pad=True"
        )
