"""The statistics by which LeRobot normalises a feature."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_NUMBERS = 1 << 21
_PIXELS_A_SIDE = 32


class Statistics:
    """For each place on the last axis. Those of a camera are of a grid of pixels, from 0 to 1.

    It is told how many rows will come, so that it can draw evenly for the quantiles.
    """

    def __init__(self, rows: int, is_camera: bool, random: np.random.Generator) -> None:
        self._rows, self._is_camera, self._random = rows, is_camera, random
        self._count, self._sample = 0, list[NDArray[Any]]()
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._min: Any = np.inf
        self._max: Any = -np.inf

    def add(self, rows: NDArray[Any]) -> None:
        if self._is_camera:
            down, across = (max(side // _PIXELS_A_SIDE, 1) for side in rows.shape[1:3])
            rows = rows[:, ::down, ::across] / 255
        values = rows.reshape(-1, rows.shape[-1] if rows.ndim > 1 else 1).astype(np.float64)
        share = min(_SAMPLE_NUMBERS / (self._rows * math.prod(rows.shape[1:])), 1)
        is_drawn = self._random.random(len(values)) < share
        is_drawn[0] |= not self._count
        self._sample.append(values[is_drawn])
        self._min = np.minimum(self._min, values.min(0))
        self._max = np.maximum(self._max, values.max(0))
        mean, total = values.mean(0), self._count + len(values)
        shift, weight = mean - self._mean, len(values) / total
        self._squares += ((values - mean) ** 2).sum(0) + shift**2 * self._count * weight
        self._mean, self._count = self._mean + shift * weight, total

    def results(self) -> dict[str, list[Any]]:
        quantiles = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
        found = {"min": self._min, "max": self._max, "mean": self._mean}
        found["std"] = np.sqrt(self._squares / self._count)
        found |= dict(zip(_QUANTILES, quantiles, strict=True))
        shape = (-1, 1, 1) if self._is_camera else (-1,)
        lists = {name: values.reshape(shape).tolist() for name, values in found.items()}
        return lists | {"count": [self._rows]}
