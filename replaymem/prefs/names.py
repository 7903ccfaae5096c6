"""Arrays of names in which one long name does not widen every entry."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
