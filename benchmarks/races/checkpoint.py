"""Checkpoints against writing and reading one array of as many bytes, and who waits for them."""

from __future__ import annotations

import os
import tempfile
import time
import tracemalloc
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from replaymem import ReplayBuffer

from ..timing import Call, Row, median_microseconds, seconds
from ..workloads.buffer import WORKLOADS, Workload, adder, aged_priorities, full_buffer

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
            yield Row(f"{verb} {title}", mine / 1000, name, taken / 1000, 1 / 1.5, "ms")
    extra = max(extra_bytes(save), extra_bytes(load)) / 1e6
    yield Row(f"Extra memory to save or load {title}", extra, "the target", 100, 1, "MB")


def compare() -> Iterator[Row]:
    for name, title in TITLES.items():
        # Not the system's temporary folder, which is often in memory.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            yield from _compare(title, full_buffer(WORKLOADS[name]), Path(folder))


def _stepper(buffer: ReplayBuffer, workload: Workload, learns: bool) -> Callable[[], float]:
    """Each call adds a step, and returns the seconds of the longest call that it made."""
    add, errors = adder(buffer.add, workload, lambda *step: step), aged_priorities(workload.batch)

    def learn() -> None:
        buffer.update_priorities(buffer.sample(workload.batch).ids, errors)

    return lambda: max(seconds(call, 1) for call in [add, learn][: 1 + learns])


def longest_wait(buffer: ReplayBuffer, workload: Workload, path: Path, learns: bool) -> float:
    """In ms, of the call that starts a save and of a loop that runs flat out until it ends."""
    step, started = _stepper(buffer, workload, learns), time.perf_counter()
    saving = buffer.save(path, wait=False)
    longest = time.perf_counter() - started
    while not saving.done():
        longest = max(longest, step())
    saving.result()
    return 1000 * longest


def waits() -> Iterator[Row]:
    for name, capacity in [("atari", 285_000), ("small", 19_000_000)]:
        workload = WORKLOADS[name]._replace(capacity=capacity)
        with tempfile.TemporaryDirectory(dir=".") as folder:
            buffer, path = full_buffer(workload, alpha=0.6), Path(folder, "buffer.npz")
            whole = 1000 * seconds(partial(buffer.save, path), 1)
            saved = f"{path.stat().st_size / 1e9:.1f} GB of {name} rows are saved"
            for learns, loop in enumerate(["adds", "adds, samples and updates"]):
                longest = max(longest_wait(buffer, workload, path, bool(learns)) for _ in range(3))
                title = f"The longest call of a loop that {loop} while {saved}, in three saves"
                yield Row(title, longest, "the target", 50, 1, "ms")
            yield Row(title, longest, "a whole save", whole, None, "ms")
