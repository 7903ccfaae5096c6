"""The `ReplayMemory` workloads, and their race against plain NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from replaymem import ReplayMemory

from ..timing import Row, race
from .numpy_memory import NumpyMemory

CAPACITY = 22_000
BATCH = 128
EPISODE_STEPS = 9
SHAPES = {"poses": (2, 2, 7), "pixels": (50, 50, 3, 1, 2)}
MEMORIES = {"replaymem": ReplayMemory, "numpy": NumpyMemory}


def episode(shape: tuple[int, ...]) -> tuple[Any, list[Any]]:
    rng = np.random.default_rng(0)
    states = [rng.random(shape, np.float32) for _ in range(EPISODE_STEPS + 1)]
    return states[0], [(rng.random((1, 2), np.float32), 1.0, state) for state in states[1:]]


def full_memory(kind: str, shape: tuple[int, ...], capacity: int = CAPACITY) -> Any:
    """A memory that has wrapped, and has used every slot."""
    memory = MEMORIES[kind](capacity, shape, 2)
    arguments = episode(shape)
    for _ in range(3 * capacity // (2 * EPISODE_STEPS) + 1):
        memory.add_episode(*arguments)
    return memory


def compare() -> Iterator[Row]:
    for name in ["poses", "pixels"]:
        shape = SHAPES[name]
        ours, theirs = full_memory("replaymem", shape), full_memory("numpy", shape)
        arguments = episode(shape)
        yield from race(
            f"`add_episode`, states {shape}",
            partial(ours.add_episode, *arguments),
            {"NumPy": partial(theirs.add_episode, *arguments)},
        )
        yield from race(
            f"`batch`, states {shape}",
            partial(ours.batch, BATCH),
            {"NumPy": partial(theirs.batch, BATCH)},
        )
