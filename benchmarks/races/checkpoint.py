"""Checkpoints against writing and reading one array of as many bytes, and who waits for them."""

from __future__ import annotations

import os
import tempfile
import time
import tracemalloc
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from replaymem import ReplayBuffer

from ..timing import Call, Row, median_microseconds, seconds
from ..workloads.buffer import WORKLOADS, Workload, adder, full_buffer
from .peers import ALPHA, priorities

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
        for name, taken in times.items():
            yield Row(f"{verb} {title}", mine / 1000, name, taken / 1000, "ms")
    extra = max(extra_bytes(save), extra_bytes(load)) / 1e6
    yield Row(f"Extra memory to save or load {title}", extra, "the file", array.nbytes / 1e6, "MB")


def compare() -> Iterator[Row]:
    for name, title in TITLES.items():
        # Not the system's temporary folder, which is often in memory.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            yield from _compare(title, full_buffer(WORKLOADS[name]), Path(folder))


def longest_waits(
    buffer: ReplayBuffer, workload: Workload, path: Path, learns: bool
) -> dict[str, float]:
    """In ms, for each call of a loop that runs flat out during a save, and for the save's start."""
    calls, errors = {"add": adder(buffer.add, workload, lambda *s: s)}, priorities(workload)
    if learns:
        calls["sample and update"] = lambda: buffer.update_priorities(
            buffer.sample(workload.batch).ids, errors
        )
    started = time.perf_counter()
    saving = buffer.save(path, wait=False)
    longest = {"start": time.perf_counter() - started} | dict.fromkeys(calls, 0.0)
    while not saving.done():
        longest |= {name: max(longest[name], seconds(call, 1)) for name, call in calls.items()}
    saving.result()
    return {name: 1000 * wait for name, wait in longest.items()}


def waits() -> Iterator[Row]:
    for name, capacity in [("atari", 285_000), ("small", 19_000_000)]:
        workload = WORKLOADS[name]._replace(capacity=capacity)
        with tempfile.TemporaryDirectory(dir=".") as folder:
            buffer, path = full_buffer(workload, alpha=ALPHA), Path(folder, "buffer.npz")
            whole = 1000 * seconds(partial(buffer.save, path), 1)
            saved = f"{path.stat().st_size / 1e9:.1f} GB of {name} rows"
            for learns in [False, True]:
                runs = [longest_waits(buffer, workload, path, learns) for _ in range(3)]
                for call in runs[0]:
                    title = f"Three saves of {saved}{', learning' * learns}: the longest {call}"
                    longest = max(run[call] for run in runs)
                    yield Row(title, longest, "a whole save", whole, "ms")
