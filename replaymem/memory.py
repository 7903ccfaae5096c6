"""`ReplayMemory`: the drop-in face of the engine."""

from __future__ import annotations

import math
import numbers
import os
import pickle
import sys
import time
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._buffer import memory_pickle, travel
from ._buffer.fitting import warn_if_larger_than_ram
from ._core.api.faces import MemoryCore
from ._core.export import contents
from ._core.store.layout import MAX_CAPACITY
from ._util.coerce import to_count, to_dtype, to_numbers, to_shape, to_stored
from ._util.errors import ContractError
from ._util.pickling import CONTENTS
from .buffer import ReplayBuffer

_MAX_SLOTS = 2**31 - 1  # slot numbers are int32


class _WritableView(property):
    """A view whose assignment copies into it, which `memory.reward *= 2` relies on."""

    def __set__(self, memory: ReplayMemory, value: ArrayLike) -> None:
        view = self.__get__(memory)
        array = to_numbers("the new value", value)
        if array.dtype != view.dtype:
            array = to_stored("the new value", array, array.shape, view.dtype)
        view[...] = array


class ReplayMemory(travel.Traveller, MemoryCore):
    """A ring of transitions, added an episode at a time, that stores each state once.

    A row holds the numbers of two slots in one state array, and consecutive rows share a slot.
    Sampling uses NumPy's global stream, so `np.random.seed` makes a run repeatable.

    An episode longer than the ring keeps its last steps. A batch has float32 actions, and float32
    rewards and masks of shape ``(n, 1)``. `batch` calls `random_indexes`, so a subclass can replace
    that. `stats` counts `>add_episode`, `>add`, `>batch` and `cache_evicted_s2`. `state`, `action`,
    `reward` and `terminal_mask` are writable views of the storage.

    Parameters
    ----------
    buffer_size : int
        How many transitions it holds.
    state_shape : tuple of int
    action_dim : int
    load_factor : float
        The state array has ``int(buffer_size * load_factor)`` slots, and grows past that
        if episodes are so short that they need more. At least 1.5.
    dtype : dtype
        How states are stored and returned.

    Examples
    --------
    >>> memory = ReplayMemory(100, state_shape=(2,), action_dim=1)
    >>> memory.add_episode([0, 0], [(1, 0.5, [1, 1]), (0, 2.0, [2, 2])])
    >>> batch = memory.batch(idxs=[0, 1])
    >>> batch.state_2.tolist(), batch.terminal_mask.tolist()
    ([[1.0, 1.0], [2.0, 2.0]], [[1.0], [0.0]])
    """

    def __init__(
        self,
        buffer_size: int,
        state_shape: int | tuple[int, ...] | list[int],
        action_dim: int,
        load_factor: float = 1.5,
        *,
        dtype: DTypeLike = np.float16,
    ) -> None:
        buffer_size = to_count("buffer_size", buffer_size, 1, MAX_CAPACITY)
        if not isinstance(load_factor, numbers.Real):
            raise TypeError(f"load_factor must be a number, got {load_factor!r}")
        if not 1.5 <= load_factor < math.inf:
            raise ContractError(f"load_factor must be at least 1.5 and finite, got {load_factor}")
        self._allocate(
            buffer_size,
            to_shape("state_shape", state_shape),
            to_count("action_dim", action_dim),
            to_dtype("dtype", dtype),
            to_count("buffer_size * load_factor", int(buffer_size * load_factor), most=_MAX_SLOTS),
            _seed_from_global_stream(),
        )
        warn_if_larger_than_ram(self._engine.layout, self.state_buffer_size)

    @property
    def buffer(self) -> ReplayBuffer:
        """A `ReplayBuffer` over the same storage, for n-step returns, sequences and checkpoints.

        It refuses adds and `clear`, and `terminated` is ``terminal_mask == 0``.
        """
        buffer: ReplayBuffer | None = self._buffer
        if buffer is None or buffer.closed:
            buffer = self._buffer = ReplayBuffer._of_memory(self._engine)
        return buffer

    @property
    def buffer_size(self) -> int:
        """How many transitions it holds when full."""
        return self._engine.layout.capacity

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one state."""
        return self._engine.layout.obs_columns[0].shape

    @property
    def state_buffer_size(self) -> int:
        """The number of state slots, not counting spare ones."""
        return self._engine.layout.eager

    @property
    def insert(self) -> int:
        """The position that the next transition goes to."""
        return self._engine.counters()["head"] % self.buffer_size

    @property
    def full(self) -> bool:
        """Whether the next episode will overwrite the oldest transitions."""
        return self.size() == self.buffer_size

    @_WritableView
    def state(self) -> NDArray[Any]:
        """The state slots, with any spare ones that have been used."""
        return contents.frames(self._engine, 0, self.state_shape)

    @_WritableView
    def action(self) -> NDArray[np.float32]:
        """Each row's action."""
        return contents.column(self._engine, 0)

    @_WritableView
    def reward(self) -> NDArray[np.float32]:
        """Each row's reward, as a column."""
        return contents.rewards(self._engine)[:, np.newaxis]

    @_WritableView
    def terminal_mask(self) -> NDArray[np.float32]:
        """A column that is 0 where a row ends its episode, and 1 elsewhere."""
        return contents.masks(self._engine)[:, np.newaxis]

    @property
    def state_1_idx(self) -> NDArray[np.int32]:
        """The slot of each row's first state. Read-only."""
        return contents.state_slots(self._engine, 0)[:, 0]

    @property
    def state_2_idx(self) -> NDArray[np.int32]:
        """The slot of each row's second state. Read-only."""
        return contents.state_slots(self._engine, 0)[:, 1]

    @property
    def state_free_slots(self) -> list[int]:
        """A fresh list of the free slots, in the order that they will be taken."""
        with self._engine.paused():
            high_water, freed = contents.freed_slots(self._engine, 0)
        return [*range(high_water, self.state_buffer_size), *freed.tolist()]

    def current_stats(self) -> dict[str, int]:
        """`stats` as a plain dict, with the number of `free_slots`."""
        with self._engine.paused():
            used = self._engine.usage()[1]["frames_0"]
            return {**self.stats, "free_slots": len(self.state) - used}

    def dump(self) -> None:
        """Print the cursor, the free slots and every row."""
        print(f"insert {self.insert}")
        print(f"full? {self.full}")
        print(f"state free slots {_as_ranges(self.state_free_slots)}")
        for row in range(self.size()):
            first, second = self.state_1_idx[row], self.state_2_idx[row]
            print(
                f"row {row}: state_1 slot {first}, action {self.action[row].tolist()}, "
                f"reward {self.reward[row, 0]}, terminal_mask {self.terminal_mask[row, 0]}, "
                f"state_2 slot {second}"
            )

    def reset_from_event_log(self, log_file: str | os.PathLike[str]) -> None:
        """Append the episodes of an event log, up to the one that fills the memory.

        Pixels are stored as values from 0 to 1, or from 0 to 255 in an integer `dtype`.

        Raises
        ------
        ValueError
            If a record is cut, damaged or of another shape. The error gives its byte offset,
            and the episodes before it stay in the memory.
        """
        from .formats.event_log import read_episodes

        started = time.perf_counter()
        episodes = events = 0
        raw_pixels = self.state.dtype.kind in "iu"
        for episode in read_episodes(log_file, self.state_shape, raw_pixels=raw_pixels):
            steps = list(zip(episode.actions, episode.rewards, episode.states[1:], strict=True))
            try:
                self.add_episode(episode.states[0], steps)
            except ValueError as error:
                raise ValueError(f"{episode.origin}: {error}") from error
            episodes += 1
            events += len(episode.states)
            if self.full:
                break
        print(
            f"read {episodes} episodes ({events} events) from {log_file} "
            f"in {time.perf_counter() - started:.2f} seconds",
            file=sys.stderr,
        )

    def _capture(self) -> dict[str, Any]:
        return memory_pickle.capture(self)

    def _restore(self, captured: Any) -> None:
        memory_pickle.restore(self, captured)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if CONTENTS not in state and "state_free_slots" in state:
            state[CONTENTS] = memory_pickle.take_from_old_module(state, _seed_from_global_stream())
        super().__setstate__(state)

    def __repr__(self) -> str:
        state = self._engine.layout.obs_columns[0]
        return (
            f"<{type(self).__name__}: {self.size():,} of {self.buffer_size:,} transitions, "
            f"{state.dtype} states of shape {state.shape}>"
        )


def _seed_from_global_stream() -> np.random.SeedSequence:
    """A seed that follows `np.random.seed` and takes nothing from the stream."""
    state = pickle.dumps(np.random.get_state(legacy=False), protocol=4)
    return np.random.SeedSequence(zlib.crc32(state))


def _as_ranges(slots: list[int]) -> str:
    runs: list[list[int]] = []
    for slot in slots:
        if runs and slot == runs[-1][1] + 1:
            runs[-1][1] = slot
        else:
            runs.append([slot, slot])
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in runs) or "none"
