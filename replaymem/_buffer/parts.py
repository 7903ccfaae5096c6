"""What a buffer tells others, and hears from them, so that several can be sampled as one."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.api.buffer import BufferCore
from .._core.export import contents


class Part:
    """One of those buffers. A row's mass is its priority to the power alpha, or else 1."""

    def __init__(self, buffer: BufferCore) -> None:
        self._engine = buffer._engine

    def mass(self, after: int, across: bool, newest: int | None) -> float:
        """That of all the rows that `sample_ids` would draw among."""
        rows = self._engine.layout.capacity
        return contents.drawable_mass(
            self._engine, after, across, rows if newest is None else min(newest, rows)
        )

    def masses(self, ids: NDArray[np.int64]) -> NDArray[np.float64]:
        if self._engine.alpha is None:
            return np.ones(len(ids))
        return contents.masses(self._engine)[ids % self._engine.layout.capacity]

    def ceiling(self) -> tuple[float, float]:
        """The priority that new rows get, and its mass."""
        counters = self._engine.counters()
        return counters["max_priority"], counters["max_mass"]

    def raise_ceiling(self, priority: float, mass: float) -> None:
        contents.raise_ceiling(self._engine, priority, mass)

    @property
    def stream(self) -> dict[str, Any]:
        """The state of its random stream, as plain data."""
        return self._engine.random_state

    @stream.setter
    def stream(self, state: dict[str, Any]) -> None:
        contents.restore_random_state(self._engine, state)
