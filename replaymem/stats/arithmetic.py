"""What both kinds of statistics do with a batch."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.moments import Moments
from .._util.coerce import to_real, to_reals
from .._util.errors import ContractError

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


def to_bounds(name: str, clip: Any) -> Bounds | None:
    if clip is None:
        return None
    if not isinstance(clip, tuple | list) and np.ndim(clip) == 0:
        limit = np.inf if clip == np.inf else to_real(name, clip)
        return -limit, limit
    if len(clip) != 2:
        raise ValueError(f"{name} must be a number or a pair (low, high), got {clip!r}")
    low = -np.inf if clip[0] is None else to_reals(name, clip[0])
    high = np.inf if clip[1] is None else to_reals(name, clip[1])
    if not np.all(np.less_equal(low, high)):
        raise ValueError(f"{name} must be a pair (low, high) with low at most high, got {clip!r}")
    return low, high
