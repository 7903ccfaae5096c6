"""Numbers the names of clips and workers, in arrays that one long name does not widen."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LONG_NAME, _MUCH_PADDING = 64, 1 << 16  # in characters


def name_array(names: Sequence[str], places: NDArray[Any] | None = None) -> NDArray[Any]:
    """`names[places]` as NumPy strings, or as objects if a very long one would waste much room."""
    chosen = np.arange(len(names)) if places is None else places
    lengths = np.array([len(name) for name in names], np.int64)[chosen]
    longest, total = lengths.max(initial=0), lengths.sum()
    is_even = longest <= _LONG_NAME or longest * len(lengths) - total <= max(total, _MUCH_PADDING)
    return np.array(names, str if is_even else object)[chosen]


def number_names(names: Iterable[str]) -> tuple[list[str], NDArray[np.intp]]:
    """The distinct names in sorted order, and each entry's place among them."""
    listed = list(names)
    ranks = {name: rank for rank, name in enumerate(sorted(set(listed)))}
    return list(ranks), np.fromiter(map(ranks.__getitem__, listed), np.intp, len(listed))


def number_values(
    name: str, values: ArrayLike, count: int
) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """As `number_names`, for a caller's numbers or strings."""
    # As NumPy strings, a list of names would take the longest one's room for each.
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.shape != (count,):
        raise ValueError(f"{name} has shape {array.shape}, and needs {count} entries")
    if array.dtype == object:
        if any(value is None or value != value for value in array):
            raise ValueError(f"{name} has a missing value")
        if any(isinstance(value, str) for value in array):
            names, places = number_names(map(str, array))
            return name_array(names), places
        array = np.array(array.tolist())
    if array.ndim != 1 or array.dtype.kind not in "biufSUT":
        raise ValueError(f"{name} must be numbers or strings, got {array.dtype}")
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError(f"{name} has a missing value")
    return np.unique(array, return_inverse=True)
