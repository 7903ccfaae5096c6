"""Tells users early that a buffer cannot fit."""

from __future__ import annotations

import os
import warnings

from ._core.engine import Engine


def _shortfall(needed: int) -> str | None:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed <= installed:
        return None
    return (
        f"this buffer needs at least {needed / 1e9:,.1f} GB when full, "
        f"and the machine has {installed / 1e9:,.1f} GB"
    )


def warn_if_larger_than_ram(engine: Engine, frames: int) -> None:
    """Memory is touched only as rows arrive, so the shortage would otherwise come hours in."""
    whole = [0 if packed else frames for packed in engine.packed]
    if message := _shortfall(engine.bytes_for(engine.capacity, whole)):
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def check_rows_fit_in_ram(engine: Engine) -> None:
    """Shared rows are allocated at once, and asking for too many would get a process killed."""
    if message := _shortfall(engine.bytes_for(engine.capacity, [])):
        raise MemoryError(message)
