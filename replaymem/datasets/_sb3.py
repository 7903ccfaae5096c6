"""The steps in the ring of a Stable-Baselines3 buffer, oldest first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats.columns import Column, holds_rows
from ._table import Table, flags_from

_NEEDED = ["observations", "actions", "rewards", "dones", "pos", "full"]


def sb3(name: str, attributes: dict[str, Any]) -> Iterator[Table]:
    if missing := [key for key in _NEEDED if attributes.get(key) is None]:
        raise ValueError(f"{name} holds no replay buffer of Stable-Baselines3: it lacks {missing}")
    shape: Any = getattr(attributes["dones"], "shape", ())
    position = attributes["pos"]
    if len(shape) != 2 or not isinstance(position, int | np.integer):
        raise ValueError(f"{name} is damaged: its dones or its pos are of the wrong kind")
    (size, envs), position, is_full = shape, int(position), attributes["full"] is True
    if not (0 <= position < size and envs):
        raise ValueError(f"{name} is damaged: its pos is {position:,}, in {size:,} rows")
    # Without next_observations, the newest step's outcome has overwritten the observation at pos.
    is_lean = attributes.get("next_observations") is None
    first, count = (position + is_lean, size - is_lean) if is_full else (0, position)

    def unrolled(key: str, array: Any, turns: int) -> Column:
        is_array = isinstance(array, Column | np.ndarray) and holds_rows(array)
        if not is_array or array.shape[:2] != shape:
            raise ValueError(f"{name} is damaged: its {key} are not numbers that lead with {shape}")
        return _unrolled(array, first, turns)

    def part(key: str, turns: int = count) -> Any:
        if isinstance(found := attributes.get(key), dict):
            return {str(sub): unrolled(key, array, turns) for sub, array in found.items()}
        return None if found is None else unrolled(key, found, turns)

    obs, next_obs = part("observations", count + is_lean), part("next_observations")
    dones, timeouts = part("dones"), part("timeouts")
    table = Table(name, obs, part("actions"), part("rewards"), dones, timeouts, next_obs, envs=envs)
    if timeouts is not None:
        table.terminated = flags_from(
            table.rows, lambda rows: (dones[rows] != 0) & (timeouts[rows].ravel() == 0)
        )
    yield table


def _unrolled(ring: Any, first: int, turns: int) -> Column:
    """So many turns from `first` on and round the end, with a row for each environment in each."""
    size, envs, *shape = ring.shape

    def read(start: int, stop: int) -> NDArray[Any]:
        begin = (first + start // envs) % size
        end = begin + (stop - start) // envs
        rows = (
            ring[begin:end] if end <= size else np.concatenate([ring[begin:], ring[: end - size]])
        )
        return np.reshape(rows, (stop - start, *shape))

    return Column([turns * envs, *shape], ring.dtype, read, envs)
