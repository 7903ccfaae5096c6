"""asv benchmarks of `ReplayMemory`, with plain NumPy beside it."""

from __future__ import annotations

from ..workloads.memory import BATCH, MEMORIES, SHAPES, episode, full_memory


class Speed:
    params = (list(MEMORIES), list(SHAPES))
    param_names = ("memory", "states")

    def setup(self, kind: str, states: str) -> None:
        self.memory = full_memory(kind, SHAPES[states])
        self.episode = episode(SHAPES[states])

    def time_add_episode(self, kind: str, states: str) -> None:
        self.memory.add_episode(*self.episode)

    def time_batch(self, kind: str, states: str) -> None:
        self.memory.batch(BATCH)


class Footprint:
    params = Speed.params
    param_names = Speed.param_names

    def peakmem_full_memory(self, kind: str, states: str) -> None:
        full_memory(kind, SHAPES[states]).batch(BATCH)


class Growth:
    params = ([10_000, 100_000, 1_000_000, 10_000_000],)
    param_names = ("capacity",)

    def setup(self, capacity: int) -> None:
        self.memory = full_memory("replaymem", SHAPES["poses"], capacity)
        self.episode = episode(SHAPES["poses"])

    def time_add_episode(self, capacity: int) -> None:
        self.memory.add_episode(*self.episode)

    def time_batch(self, capacity: int) -> None:
        self.memory.batch(BATCH)

    def peakmem_batch(self, capacity: int) -> None:
        self.memory.batch(BATCH)
