"""A thousand environments and huge batches, against plain NumPy arrays that check nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from replaymem import Field, ReplayBuffer, set_threads

from ..timing import Call, Row, race
from ..workloads.buffer import EPISODE_STEPS, SIMULATOR, full_buffer, vector_steps

ADDS = [(48, EPISODE_STEPS), (48, 20), (4, 200)]  # floats of an observation, steps of an episode
LAPS, MANY_LAPS = 8, 100  # episodes that end anywhere could scatter the frames more in every lap
STEPS_A_LAP = SIMULATOR.capacity // SIMULATOR.envs


def _steps(floats: int, episode_steps: int) -> list[tuple[Any, ...]]:
    return vector_steps(SIMULATOR._replace(shape=(floats,)), episode_steps)


def worn_add(floats: int, episode_steps: int, laps: int = LAPS, locates: bool = False) -> Call:
    """If it `locates` a row after each add, the index never lags."""
    fields = Field(floats, "float32"), Field(SIMULATOR.action_dim, "float32")
    buffer = ReplayBuffer(SIMULATOR.capacity, *fields, num_envs=SIMULATOR.envs)
    steps = itertools.cycle(_steps(floats, episode_steps))
    add = itertools.starmap(buffer.add_vector, steps).__next__
    for _ in range(laps * STEPS_A_LAP):
        add()
    newest = itertools.count(laps * SIMULATOR.capacity, SIMULATOR.envs)
    return (lambda: (add(), buffer.locate(next(newest)))) if locates else add


def sampler() -> Call:
    return partial(full_buffer(SIMULATOR).sample, SIMULATOR.batch)


def plain_calls(floats: int, episode_steps: int) -> dict[str, Call]:
    steps, rng = _steps(floats, episode_steps), np.random.default_rng(0)
    columns = [np.concatenate([values] * STEPS_A_LAP) for values in steps[0]]
    batch = [np.ones_like(column[: SIMULATOR.batch]) for column in columns]
    starts = itertools.cycle(range(0, SIMULATOR.capacity, SIMULATOR.envs))

    def add(*step: Any) -> None:
        start = next(starts)
        rows = slice(start, start + SIMULATOR.envs)
        for column, values in zip(columns, step, strict=True):
            column[rows] = values

    def sample() -> None:
        rows = rng.integers(SIMULATOR.capacity, size=SIMULATOR.batch)
        for column, out in zip(columns, batch, strict=True):
            np.take(column, rows, axis=0, out=out, mode="clip")  # "raise" would copy `out`

    return {"add": itertools.starmap(add, itertools.cycle(steps)).__next__, "sample": sample}


def compare_adds() -> Iterator[Row]:
    for floats, steps, laps in [*((*add, LAPS) for add in ADDS), (*ADDS[0], MANY_LAPS)]:
        title = f"`add_vector`: 1,024 of {floats} float32, episodes of {steps}, after {laps} laps"
        slices = {"NumPy's slices": plain_calls(floats, steps)["add"]}
        yield from race(title, worn_add(floats, steps, laps), slices)
    title = "`add_vector` as in the first, and `locate` after each"
    slices = {"NumPy's slices alone": plain_calls(*ADDS[0])["add"]}
    yield from race(title, worn_add(*ADDS[0], locates=True), slices)


def compare() -> Iterator[Row]:
    title, sample = f"Sample {SIMULATOR.title}", sampler()
    takes = {"`np.take`": plain_calls(*ADDS[0])["sample"]}
    yield from race(title, sample, takes)
    threads = set_threads(1)
    yield from race(f"{title}, on one thread", sample, takes)
    set_threads(threads)
    yield from compare_adds()
