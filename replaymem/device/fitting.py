"""How many rows fit in so much memory, and a refusal that says so."""

from __future__ import annotations

import bisect
from typing import Any

import torch

from .._options.spec import MAX_CAPACITY, Spec
from .._os import limits
from .rings import Rings

_SHORTAGES = "memory", "Invalid buffer size"  # the second is that of Apple's GPUs
_SAFE_SHARE = 0.9  # batches and models need room too


def bytes_for(spec: Spec, capacity: int, slots: list[int] | None = None) -> int:
    return Rings(spec | {"capacity": capacity}, "meta", slots).nbytes


def capacity_for(spec: Spec, budget: int) -> int:
    """The largest that fits, or 0."""
    capacities = range(spec["num_envs"], MAX_CAPACITY + 1, spec["num_envs"])

    def is_too_large(capacity: int) -> bool:
        try:
            return bytes_for(spec, capacity) > budget
        except ValueError:
            return True

    return int(bisect.bisect_left(capacities, True, key=is_too_large) * spec["num_envs"])


def allocate(spec: Spec, device: Any, slots: list[int] | None) -> Rings:
    needed = bytes_for(spec, spec["capacity"], slots)
    if device.type != "cpu" or needed <= _room(device):  # a host would promise more than it has
        try:
            return Rings(spec, device, slots)
        except RuntimeError as error:
            if not any(words in str(error) for words in _SHORTAGES):
                raise
    room = _room(device)
    fits = capacity_for(spec, int(room * _SAFE_SHARE))
    raise MemoryError(
        f"a buffer of {spec['capacity']:,} rows takes {needed / 1e9:,.2f} GB, and {device} has "
        f"room for {room / 1e9:,.2f}. That would hold capacity={fits:,}, and "
        "more with store='float16' or 'bfloat16', or with the frame_stack of any history"
    )


def _room(device: Any) -> int:
    if device.type == "cpu":
        return limits.memory()[0]
    backend = getattr(torch, device.type)
    backend.empty_cache()
    if device.type == "mps":
        return int(backend.recommended_max_memory() - backend.driver_allocated_memory())
    return int(backend.mem_get_info(device)[0])
