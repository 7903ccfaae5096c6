"""The groups of races, each of which runs in a process of its own."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from . import (
    aggregation_workloads,
    buffer_races,
    checkpoint_races,
    disk_races,
    memory_workloads,
    prefs_workloads,
    ray_races,
    sb3_training,
    scaling_races,
    stats_workloads,
    study_races,
)
from .timing import Row, keep_freed_memory

GROUPS = {
    "memory": memory_workloads.compare,
    "peers": buffer_races.against_peers,
    "last-axis": buffer_races.last_axis,
    "limits": buffer_races.against_limits,
    "size": buffer_races.resident_memory,
    "checkpoints": checkpoint_races.compare,
    "compression": scaling_races.compression,
    "sharing": scaling_races.sharing,
    "disk": disk_races.compare,
    "ray": ray_races.compare,
    "prefs": prefs_workloads.compare,
    "aggregation": aggregation_workloads.compare,
    "study": study_races.compare,
    "stats": stats_workloads.compare,
    "sb3": sb3_training.compare,
}


def _rows(group: str) -> list[Row]:
    keep_freed_memory()
    return list(GROUPS[group]())


def measure(group: str) -> list[Row]:
    """No group inherits another's heap or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_rows, group).result()
