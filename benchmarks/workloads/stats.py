"""Running statistics, beside the same arithmetic in NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from replaymem import RunningStats
from replaymem.stats import NumpySharedRunningStats

from ..timing import Row, race


class NumpyStats:
    """Float64 moments of the batch, merged pairwise. `einsum` is NumPy's fastest way to square."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self.m2 = 0, np.zeros(width), np.zeros(width)

    def update(self, batch: Any) -> None:
        values = batch.astype(np.float64)
        mean = values.mean(axis=0)
        values -= mean
        delta, total = mean - self.mean, self.count + len(batch)
        self.mean = self.mean + delta * (len(batch) / total)
        self.m2 = self.m2 + np.einsum("ij,ij->j", values, values)
        self.m2 += delta**2 * (self.count * len(batch) / total)
        self.count = total


def humanoid_batch() -> Any:
    return np.random.default_rng(0).normal(size=(256, 376)).astype(np.float32)


def compare() -> Iterator[Row]:
    batch, drop_in = humanoid_batch(), NumpySharedRunningStats("obs")
    drop_in.set_params([376])
    rival = {"NumPy": partial(NumpyStats(376).update, batch)}
    for name, push in [("RunningStats", RunningStats(376).update), ("The drop-in", drop_in.push)]:
        yield from race(f"{name}: push 256 x 376 float32", partial(push, batch), rival)
