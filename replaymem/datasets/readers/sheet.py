"""`Sheet`: the columns of a CSV, parquet or Arrow file, whose cells may be empty or hold text."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .columns import LazyArray


class Sheet(NamedTuple):
    columns: dict[str, LazyArray]
    """Numbers, with zeros in empty cells, or strings."""
    gaps: dict[str, LazyArray]
    """For each column that has empty cells, their flags."""
    faults: dict[str, str]
    """For each column that is not all numbers, what it has instead, such as "'x' in line 7"."""
    place: Callable[[int], str]
    """What to call a row, such as "line 7"."""
