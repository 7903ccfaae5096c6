"""What both kinds of statistics do with a batch."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.coerce import to_reals
from .._core.errors import ContractError
from .._core.moments import Moments

Bounds = tuple[ArrayLike | None, ArrayLike | None]


def summarize(batch: ArrayLike, shape: tuple[int, ...]) -> Moments:
    array = batch if type(batch) is np.ndarray else to_reals("the batch", batch)
    if array.ndim == 0 or array.shape[1:] != shape:
        expected = ", ".join(["n", *map(str, shape)]) if shape else "n,"
        raise ContractError(f"the batch has shape {array.shape}, expected ({expected})")
    return Moments.of(array)


def standardize(
    values: NDArray[Any], mean: NDArray[Any], scale: NDArray[Any], bounds: Bounds | None
) -> NDArray[np.float64]:
    result: NDArray[np.float64] = np.subtract(values, mean, dtype=np.float64) / scale
    low, high = (None, None) if bounds is None else bounds
    if low is None and high is None:
        return result
    clipped: NDArray[np.float64] = np.clip(result, low, high)
    return clipped
