"""Tells users early that a buffer cannot fit."""

from __future__ import annotations

import warnings

from .._core.store.layout import Layout
from .._os import limits

_SURELY_FITS = 1 << 24  # so that a small buffer reads no file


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
