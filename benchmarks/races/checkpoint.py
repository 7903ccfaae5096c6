"""Checkpoints against writing and reading one array of as many bytes."""

from __future__ import annotations

import os
import tempfile
import tracemalloc
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from replaymem import ReplayBuffer

from ..timing import Call, Row, median_microseconds
from ..workloads.buffer import WORKLOADS, full_buffer

ROUNDS = 7
TITLES = {"small": "1M of 17 float32", "atari": "50k Atari stacks"}


def extra_bytes(call: Call) -> int:
    """The most that a call allocates besides a buffer's own storage."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _save_array(path: Path, array: np.ndarray) -> None:
    with path.open("wb") as file:
        np.save(file, array)
        file.flush()
        os.fsync(file.fileno())


def _compare(title: str, buffer: ReplayBuffer, folder: Path) -> Iterator[Row]:
    ours, theirs = folder / "buffer.npz", folder / "array.npy"
    save, load = partial(buffer.save, ours), partial(ReplayBuffer.load, ours)
    save()
    array = np.fromfile(ours, np.uint8)
    saves = {"": save, "`np.save` and fsync": partial(_save_array, theirs, array)}
    loads = {
        "": load,
        "`np.load` and CRC-32": lambda: zlib.crc32(np.load(theirs)),
        "`np.load` and XXH3": lambda: xxhash.xxh3_128_digest(np.load(theirs)),
    }
    for verb, calls in [("Save", saves), ("Load", loads)]:
        times = median_microseconds(calls, ROUNDS)
        mine = times.pop("")
        for name, time in times.items():
            yield Row(f"{verb} {title}", mine / 1000, name, time / 1000, 1 / 1.5, "ms")
    extra = max(extra_bytes(save), extra_bytes(load)) / 1e6
    yield Row(f"Extra memory to save or load {title}", extra, "the target", 100, 1, "MB")


def compare() -> Iterator[Row]:
    for name, title in TITLES.items():
        # Not the system's temporary folder, which is often in memory.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            yield from _compare(title, full_buffer(WORKLOADS[name]), Path(folder))
