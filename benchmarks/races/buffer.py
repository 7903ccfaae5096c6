"""`ReplayBuffer` against other libraries, and against what the hardware allows."""

from __future__ import annotations

import importlib.util
import itertools
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

from replaymem import ReplayBuffer, set_threads

from ..timing import Call, Row, race
from ..workloads.buffer import (
    WORKLOADS,
    Workload,
    adder,
    full_buffer,
    resident_bytes,
    resident_bytes_per_transition,
)
from . import peers

SMALL, LARGE, ATARI = WORKLOADS["small"], WORKLOADS["large"], WORKLOADS["atari"]


def calls(buffer: ReplayBuffer, workload: Workload) -> dict[str, Call]:
    """Wrapped just as the peers' calls are."""
    errors = peers.priorities(workload)
    return {
        "add": adder(buffer.add, workload, lambda *step: (*step, False)),
        "sample": partial(buffer.sample, workload.batch),
        "sequences": partial(buffer.sample_sequences, 32, 25),
        "update": lambda: buffer.update_priorities(buffer.sample(workload.batch).ids, errors),
    }


def _against_peers(
    workload: Workload, races: dict[str, str], prioritized: bool = False
) -> Iterator[Row]:
    ours = calls(full_buffer(workload, alpha=peers.ALPHA if prioritized else None), workload)
    theirs = {name: build(workload, prioritized) for name, build in peers.installed().items()}
    for call, title in races.items():
        rivals = {name: offered[call] for name, offered in theirs.items() if offered}
        yield from race(title, ours[call], rivals)


def against_peers() -> Iterator[Row]:
    if not peers.installed():
        print("no peer is installed: install the bench extra", file=sys.stderr)
        return
    for workload in WORKLOADS.values():
        races = {"sample": f"Sample {workload.title}"}
        if workload is SMALL:
            races["add"] = "Add one step: 17 float32"
        yield from _against_peers(workload, races)
    title = f"Prioritized: sample {SMALL.title}, and update"
    yield from _against_peers(SMALL, {"update": title}, prioritized=True)


def cold_copy(size: int) -> Call:
    """Copies `size` contiguous bytes that are never in cache."""
    pieces = np.ones(((1 << 30) // size, size), np.uint8)
    out, sources = np.empty(size, np.uint8), itertools.cycle(pieces)
    return lambda: np.copyto(out, next(sources))


def _on_one_thread(workload: Workload) -> list[Row]:
    sample = calls(full_buffer(workload), workload)["sample"]
    copy = cold_copy(2 * sample().obs.nbytes)
    threads = set_threads(1)
    rows = race(f"One thread: {workload.title}", sample, {"a cold copy": copy})
    set_threads(threads)
    return rows


def _widening() -> list[Row]:
    sample = calls(full_buffer(LARGE, widen_to="float32"), LARGE)["sample"]
    states = np.ones((LARGE.capacity + 1, *LARGE.shape), np.float16)
    states[:] = sample().obs[0]

    def gather() -> object:
        rows = np.random.randint(0, LARGE.capacity, LARGE.batch)
        return states[rows].astype(np.float32), states[rows + 1].astype(np.float32)

    return race(f"Widened to float32: {LARGE.title}", sample, {"NumPy": gather})


def against_limits() -> Iterator[Row]:
    yield from _on_one_thread(LARGE)
    yield from _on_one_thread(ATARI)
    yield from _widening()
    buffer = full_buffer(SMALL)
    usual = calls(buffer, SMALL)
    three_steps = partial(buffer.sample, SMALL.batch, n_step=3)
    yield from race(f"`n_step=3`: {SMALL.title}", three_steps, {"1 step": usual["sample"]})
    if importlib.util.find_spec("torch"):
        title, as_tensors = f"`torch()`: {SMALL.title}", lambda: buffer.sample(SMALL.batch).torch()
        yield from race(title, as_tensors, {"NumPy arrays": usual["sample"]})
    tenfold = calls(full_buffer(SMALL._replace(capacity=10 * SMALL.capacity)), SMALL)
    for call in ["sample", "sequences", "add"]:
        yield from race(f"Capacity 10M: {call}", tenfold[call], {"1M": usual[call]})


def resident_memory() -> Iterator[Row]:
    if sys.platform != "linux":
        return
    title, ours = "Resident memory of an Atari transition", resident_bytes_per_transition(ATARI)
    yield Row(title, ours, "a frame", 84 * 84, "B")
    builders = {
        "SB3": lambda workload: peers.installed()["SB3"](workload, False),
        "SB3, optimize_memory_usage": peers.sb3_sharing_states,
        "cpprb, next_of and stack_compress": peers.cpprb_sharing_frames,
    }
    for name, build in builders.items():
        if name.partition(",")[0] in peers.installed():
            held = build(ATARI)
            before = resident_bytes()
            del held
            yield Row(title, ours, name, (before - resident_bytes()) / ATARI.capacity, "B")


def last_axis() -> Iterator[Row]:
    """Atari stacks as Stable-Baselines3's wrappers and TensorFlow lay them out."""
    if "cpprb" not in peers.installed():
        return
    buffer = full_buffer(ATARI, stack_axis=-1)
    rivals = {
        "cpprb": peers.installed()["cpprb"](ATARI, False)["sample"],
        "cpprb, next_of and stack_compress": peers.cpprb_sharing_frames(ATARI)["sample"],
    }
    title = f"Sample {ATARI.title}, on the last axis"
    yield from race(title, partial(buffer.sample, ATARI.batch), rivals)
