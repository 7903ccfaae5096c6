"""`ReplayMemory` in plain NumPy: the benchmarks' fair baseline and the tests' oracle."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

import numpy as np


class NumpyMemory:
    """The same algorithm with a deque for its free list. It checks no input."""

    def __init__(
        self,
        buffer_size: int,
        state_shape: tuple[int, ...],
        action_dim: int,
        load_factor: float = 1.5,
        dtype: Any = np.float16,
    ) -> None:
        self.buffer_size = buffer_size
        self.slot_count = int(buffer_size * load_factor)
        self.state = np.zeros((max(self.slot_count, 2 * buffer_size + 1), *state_shape), dtype)
        self.state_1_idx = np.zeros(buffer_size, np.int32)
        self.state_2_idx = np.zeros(buffer_size, np.int32)
        self.action = np.zeros((buffer_size, action_dim), np.float32)
        self.reward = np.zeros((buffer_size, 1), np.float32)
        self.terminal_mask = np.zeros((buffer_size, 1), np.float32)
        self.ends_episode = [False] * buffer_size
        self.free = deque(range(self.slot_count))
        self.insert = 0
        self.full = False
        self.stats: Counter[str] = Counter()

    def _store(self, state: Any) -> int:
        if not self.free:
            self.free.append(self.slot_count)
            self.slot_count += 1
        slot = self.free.popleft()
        self.state[slot] = state
        return slot

    def add_episode(self, initial_state: Any, steps: Any) -> None:
        self.stats[">add_episode"] += 1
        self.stats[">add"] += len(steps)
        slot = self._store(initial_state)
        for number, (action, reward, state) in enumerate(steps, 1):
            row = self.insert
            if self.full:
                self.free.append(int(self.state_1_idx[row]))
                if self.ends_episode[row]:
                    self.free.append(int(self.state_2_idx[row]))
                    self.stats["cache_evicted_s2"] += 1
            self.ends_episode[row] = number == len(steps)
            self.state_1_idx[row] = slot
            self.action[row] = action
            self.reward[row] = reward
            self.terminal_mask[row] = number < len(steps)
            self.state_2_idx[row] = slot = self._store(state)
            self.insert = (row + 1) % self.buffer_size
            self.full = self.full or self.insert == 0

    def size(self) -> int:
        return self.buffer_size if self.full else self.insert

    def batch(self, batch_size: Any = None) -> tuple[Any, ...]:
        self.stats[">batch"] += 1
        rows = np.random.randint(0, self.size(), batch_size)
        return (
            self.state[self.state_1_idx[rows]],
            self.action[rows],
            self.reward[rows],
            self.terminal_mask[rows],
            self.state[self.state_2_idx[rows]],
        )
