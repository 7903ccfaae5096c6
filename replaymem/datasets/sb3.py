"""The steps in the ring of a Stable-Baselines3 buffer, oldest first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.nested import leaves, map_arrays
from .._util.pickling import CONTENTS
from ..buffer import ReplayBuffer
from .readers.columns import LazyArray, holds_rows, paths_in
from .table import Table, Tables, flags_from

_NEEDED = ["observations", "actions", "rewards", "dones", "pos", "full"]
_MOST_SCALED = 1.001


def sb3(name: str, attributes: dict[str, Any], actions: str | None) -> Tables:
    if actions not in (None, "env", "scaled"):
        raise ValueError(f"actions must be 'env' or 'scaled', got {actions!r}")
    ours = _our_buffer(attributes)
    are_alike = attributes.get("handle_timeout_termination") is False
    bounds = _bounds_to_scale_to(name, attributes.get("action_space"))
    if bounds is not None and actions is None:
        raise ValueError(
            f"{name} has an action space from {bounds[0].min():g} to {bounds[1].max():g}, and "
            "Stable-Baselines3 stores actions scaled to ±1; pass actions='env' (or --actions) for "
            "those that the environment got, or actions='scaled' for the stored ones"
        )

    def tables() -> Iterator[Table]:
        found = [_of_stock(name, attributes)] if ours is None else _of_ours(name, ours, are_alike)
        for table in found:
            if bounds is not None and actions == "env":
                table.action = _unscaled(name, table.action, bounds)
            yield table

    return tables


def _bounds_to_scale_to(name: str, space: Any) -> Any:
    """A box's low and high, unless scaling would change nothing or could not have been done."""
    found: list[Any] = [getattr(space, key, None) for key in ["low", "high"]]
    if not all(isinstance(bound, LazyArray | np.ndarray) for bound in found):
        return None
    low, high = (np.ravel(b if isinstance(b, np.ndarray) else b[:]) for b in found)
    if low.shape != high.shape or {low.dtype.kind, high.dtype.kind} - set("biuf"):
        raise ValueError(f"{name} is damaged: its action space has unfit bounds")
    is_unit = (low == -1).all() and (high == 1).all()
    return None if is_unit or not np.isfinite([low, high]).all() else (low, high)


def _unscaled(name: str, scaled: Any, bounds: Any) -> LazyArray:
    low, high = bounds
    if not isinstance(scaled, LazyArray) or np.prod(scaled.shape[1:]) != low.size:
        raise ValueError(f"{name} is damaged: its actions do not fit its action space")

    def read(start: int, stop: int) -> Any:
        rows = scaled[start:stop]
        if abs(rows).max() > _MOST_SCALED:
            raise ValueError("an action lies beyond ±1, so none was scaled; pass actions='scaled'")
        # In the order of its `unscale_action`, so that the result is the same to the bit.
        return (low + 0.5 * (rows.reshape(len(rows), -1) + 1.0) * (high - low)).reshape(rows.shape)

    return LazyArray(scaled.shape, scaled.dtype, read)


def _of_stock(name: str, attributes: dict[str, Any]) -> Table:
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

    def unrolled(key: str, array: Any, turns: int) -> LazyArray:
        is_array = isinstance(array, LazyArray | np.ndarray) and holds_rows(array)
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
    notes_timeouts = attributes.get("handle_timeout_termination", not is_lean) is not False
    table.marks_ends_alike, table.is_headless = timeouts is None or not notes_timeouts, first > 0
    return table


def _our_buffer(attributes: dict[str, Any]) -> ReplayBuffer | None:
    """replaymem's class for Stable-Baselines3 holds a `ReplayBuffer`, pickled as a checkpoint."""
    if (checkpoint := getattr(attributes.get("_buffer"), CONTENTS, None)) is None:
        return None
    buffer = ReplayBuffer.__new__(ReplayBuffer)
    buffer.__setstate__({CONTENTS: checkpoint})
    return buffer


def _of_ours(name: str, buffer: ReplayBuffer, are_alike: bool) -> Iterator[Table]:
    """One table if its environments took turns throughout, and else one for each episode."""
    ids, envs = buffer.ids(), buffer.num_envs
    at = buffer.locate(ids)
    terminated = buffer.take(ids, ["terminated"]).terminated
    truncated = buffer.take(ids, ["truncated"]).truncated | ((at.after == 0) & ~terminated)
    goes_on = terminated & (at.after > 0)
    in_turns = np.array_equal(at.env, np.tile(np.arange(envs), len(ids) // envs))
    groups = [np.arange(len(ids))]
    if not in_turns or (envs > 1 and goes_on.any()):
        order, envs = np.argsort(at.episode, kind="stable"), 1
        groups = np.split(order, np.flatnonzero(np.diff(at.episode[order])) + 1)
    for rows in groups:
        obs, action, reward, next_obs, extras = (
            _columns(buffer, ids[rows], part)
            for part in ["obs", "action", "reward", "next_obs", "extras"]
        )
        flags = terminated[rows], truncated[rows]
        table = Table(name, obs, action, reward, *flags, next_obs, dict(paths_in(extras)), envs)
        table.goes_on, table.marks_ends_alike = goes_on[rows], are_alike
        table.is_headless = bool(at.step[rows[:envs]].any())
        yield table


def _columns(buffer: ReplayBuffer, ids: NDArray[np.int64], part: str) -> Any:
    def taken(start: int, stop: int) -> Any:
        return getattr(buffer.take(ids[start:stop], [part]), part)

    def column(empty: NDArray[Any]) -> LazyArray:
        number, shape = next(numbers), (len(ids), *empty.shape[1:])
        return LazyArray(shape, empty.dtype, lambda start, stop: leaves(taken(start, stop))[number])

    numbers = itertools.count()
    return map_arrays(column, taken(0, 0))


def _unrolled(ring: Any, first: int, turns: int) -> LazyArray:
    """So many turns from `first` on and round the end, with a row for each environment in each."""
    size, envs, *shape = ring.shape

    def read(start: int, stop: int) -> NDArray[Any]:
        begin = (first + start // envs) % size
        end = begin + (stop - start) // envs
        rows = (
            ring[begin:end] if end <= size else np.concatenate([ring[begin:], ring[: end - size]])
        )
        return np.reshape(rows, (stop - start, *shape))

    return LazyArray([turns * envs, *shape], ring.dtype, read, envs)
