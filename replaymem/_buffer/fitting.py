"""Tells users early that a buffer cannot fit, or takes more room than they meant it to."""

from __future__ import annotations

import warnings

from .._core.store.engine import Engine
from .._core.store.layout import Layout
from .._os import limits

_SURELY_FITS = 1 << 24  # so that a small buffer reads no file
_FEWEST_SHIFTS = 0.05  # of the rows; values that stand still look like shifts in any order


def _shortfall(needed: int) -> str | None:
    if needed <= _SURELY_FITS:
        return None
    most, source = limits.memory()
    if needed <= most:
        return None
    return (
        f"this buffer needs at least {needed / 1e9:,.1f} GB when full, "
        f"and {source} {most / 1e9:,.1f} GB"
    )


def warn_if_larger_than_ram(layout: Layout, frames: int) -> None:
    """Memory is touched only as rows arrive, so the shortage would otherwise come hours in."""
    whole = [0 if packed else frames for packed in layout.packing.chunk_bytes]
    if message := _shortfall(layout.bytes_for(layout.capacity, whole)):
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def check_rows_fit_in_ram(layout: Layout) -> None:
    """Shared rows are allocated at once, and asking for too many would get a process killed."""
    if message := _shortfall(layout.bytes_for(layout.capacity)):
        raise MemoryError(message)


def warn_unless_histories_shift(engine: Engine) -> None:
    """A flat vector's shape cannot show that its order was given wrongly, but its frames can."""
    columns = enumerate(engine.layout.obs_columns)
    flat = {n: column for n, column in columns if column.depth > 1 and len(column.shape) == 1}
    if not flat:
        return
    rows, used = engine.usage()
    if engine.counters()["tail"]:  # frames of evicted rows may linger, and spoil the count
        return
    for field, column in flat.items():
        saved = (rows + used["episodes"]) * column.depth - used[f"frames_{field}"]
        if column.frame_bytes and saved < _FEWEST_SHIFTS * rows * (column.depth - 1):
            warnings.warn(
                f"next_{column.name} is hardly ever {column.name} shifted by one step, so it takes "
                f"{column.depth} times the memory that it could; if it lies term by term, give "
                "frame_stack a History with the size of each term, in order",
                RuntimeWarning,
                stacklevel=2,
            )
