"""The groups of races, each of which runs in a process of its own."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from .races import (
    buffer,
    cameras,
    checkpoint,
    datasets,
    device,
    disk,
    episodes,
    gpu,
    increments,
    link,
    ray,
    sb3_training,
    scaling,
    simulator,
    study,
)
from .timing import Row, keep_freed_memory
from .workloads import aggregation, memory, prefs, stats

GROUPS = {
    "memory": memory.compare,
    "peers": buffer.against_peers,
    "last-axis": buffer.last_axis,
    "simulator": simulator.compare,
    "limits": buffer.against_limits,
    "windows": episodes.hard_cases,
    "chunks": episodes.chunks_and_finals,
    "views": episodes.views,
    "episode-peers": episodes.against_peers,
    "size": buffer.resident_memory,
    "checkpoints": checkpoint.compare,
    "save-waits": checkpoint.waits,
    "increments": increments.sizes,
    "increment-times": increments.times,
    "datasets": datasets.compare,
    "cameras": cameras.compare,
    "compression": scaling.compression,
    "sharing": scaling.sharing,
    "disk": disk.compare,
    "gpu": gpu.compare,
    "cpu-sampler": gpu.on_a_cpu,
    "device-size": device.size,
    "device": device.on_a_cpu,
    "device-gpu": device.on_a_gpu,
    "link": link.compare,
    "ray": ray.compare,
    "prefs": prefs.compare,
    "aggregation": aggregation.compare,
    "study": study.compare,
    "stats": stats.compare,
    "sb3": sb3_training.compare,
}
LONG = ["aggregation", "study", "sb3"]  # which time whole jobs, and run only when they are named


def _rows(group: str) -> list[Row]:
    keep_freed_memory()
    return list(GROUPS[group]())


def measure(group: str) -> list[Row]:
    """No group inherits another's heap or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_rows, group).result()
