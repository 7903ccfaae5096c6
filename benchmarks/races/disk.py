"""A buffer on disk that is eight times the memory allowed, beside NumPy's memmap.

It needs the right to make a control group, as root has, and 5 GB in the temporary folder.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ..timing import Row, race
from ..workloads.buffer import WORKLOADS, adder, full_buffer

CAP_BYTES = 256 << 20
WORKLOAD = WORKLOADS["atari"]._replace(capacity=8 * CAP_BYTES // 84**2)


@contextlib.contextmanager
def _memory_cap() -> Iterator[Path]:
    """A control group inside this process's own. A process joins by writing to the path."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    old = "memory" in groups
    own = f"/sys/fs/cgroup/memory{groups['memory']}" if old else f"/sys/fs/cgroup{groups['']}"
    group = Path(own, f"replaymem-{os.getpid()}")
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(CAP_BYTES))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def _capped(members: Path, folder: str) -> list[Row]:
    members.write_text(str(os.getpid()))
    buffer = full_buffer(WORKLOAD, directory=folder)
    frames = np.memmap(Path(folder, "frames"), np.uint8, "w+", shape=(WORKLOAD.capacity, 84, 84))
    rng, add = np.random.default_rng(0), adder(buffer.add, WORKLOAD, lambda *step: step)
    newest = rng.integers(256, size=(84, 84), dtype=np.uint8)

    def plain_sample() -> object:
        rows = rng.integers(len(frames) - 4, size=(WORKLOAD.batch, 1)) + np.arange(4)
        return frames[rows], frames[rows + 1]

    def lap(write: object) -> float:
        started = time.perf_counter()
        for row in range(len(frames)):
            write(row)
        return 1e6 * (time.perf_counter() - started) / len(frames)

    lap(lambda row: frames.__setitem__(row, newest))
    ours, plain = lap(lambda row: add()), lap(lambda row: frames.__setitem__(row, newest))
    title = "On disk, 8 times a memory cap"
    os.sync()
    sample = partial(buffer.sample, WORKLOAD.batch)
    rows = race(f"{title}: sample 32 Atari stacks", sample, {"np.memmap": plain_sample})
    return [Row(f"{title}: add, past the wrap", ours, "np.memmap", plain), *rows]


def compare() -> Iterator[Row]:
    with contextlib.ExitStack() as held:
        try:
            members = held.enter_context(_memory_cap())
        except (KeyError, OSError) as error:
            print(f"The disk benchmark cannot cap memory here: {error}", file=sys.stderr)
            return
        folder = held.enter_context(tempfile.TemporaryDirectory())
        pool = multiprocessing.get_context("spawn").Pool(1)
        held.callback(pool.join)
        held.callback(pool.terminate)
        yield from pool.apply_async(_capped, (members, folder)).get(timeout=900)
