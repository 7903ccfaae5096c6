"""Tells users early that a buffer cannot fit."""

from __future__ import annotations

import os
import warnings

from ._core.engine import Engine


def warn_if_larger_than_ram(engine: Engine, frames: int) -> None:
    """Memory is touched only as rows arrive, so the shortage would otherwise come hours in."""
    needed = engine.bytes_for(engine.capacity, [frames] * len(engine.keys))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        warnings.warn(
            f"this buffer needs at least {needed / 1e9:,.1f} GB when full, "
            f"and the machine has {installed / 1e9:,.1f} GB",
            RuntimeWarning,
            stacklevel=3,
        )
