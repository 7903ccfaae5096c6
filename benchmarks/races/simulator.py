"""A thousand environments and huge batches, against plain NumPy arrays that check nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from replaymem import set_threads

from ..timing import Call, Row, race
from ..workloads.buffer import EPISODE_STEPS, SIMULATOR, full_buffer, vector_steps

WORN_STEPS = 100_000_000


def calls() -> dict[str, Call]:
    buffer, steps = full_buffer(SIMULATOR), itertools.cycle(vector_steps(SIMULATOR))
    return {
        "add": itertools.starmap(buffer.add_vector, steps).__next__,
        "sample": partial(buffer.sample, SIMULATOR.batch),
    }


def _worn_add() -> Call:
    """Episodes that end anywhere scatter the frames over their pool, a little more in every lap."""
    buffer, rng = full_buffer(SIMULATOR), np.random.default_rng(0)
    steps = [
        (*step[:4], rng.random(SIMULATOR.envs) < 1 / EPISODE_STEPS, step[5])
        for step in vector_steps(SIMULATOR) * 250
    ]
    add = itertools.starmap(buffer.add_vector, itertools.cycle(steps)).__next__
    for _ in range(WORN_STEPS // SIMULATOR.envs):
        add()
    return add


def _plain_calls() -> dict[str, Call]:
    steps, rng = vector_steps(SIMULATOR), np.random.default_rng(0)
    laps = SIMULATOR.capacity // SIMULATOR.envs
    columns = [np.concatenate([values] * laps) for values in steps[0]]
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


def compare() -> Iterator[Row]:
    ours, plain = calls(), _plain_calls()
    title, takes = f"Sample {SIMULATOR.title}", {"`np.take`": plain["sample"]}
    yield from race(title, ours["sample"], takes)
    threads = set_threads(1)
    yield from race(f"{title}, on one thread", ours["sample"], takes)
    set_threads(threads)
    title = "`add_vector`: 1,024 environments of 48 float32"
    slices = {"NumPy's slices": plain["add"]}
    yield from race(title, ours["add"], slices)
    yield from race(f"{title}, after {WORN_STEPS:,} steps", _worn_add(), slices)
