"""Incremental saves beside whole ones: the bytes that they write and keep, and their time."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaymem import Field, ReplayBuffer

from ..timing import Row, median_microseconds, seconds
from .peers import ALPHA
from .scaling import play_at_random, recorded

SAVES, LAPS = 7, 10
Adder = Callable[[int], object]


def simulated(capacity: int, width: int = 17, envs: int = 500) -> tuple[ReplayBuffer, Adder]:
    """No row recurs, since a folder would hold equal pieces once."""
    fields = Field((width,), "float32"), Field((6,), "float32")
    buffer = ReplayBuffer(capacity, *fields, num_envs=envs, alpha=ALPHA, seed=0)
    rng = np.random.default_rng(0)
    obs = rng.random((envs, width), np.float32)

    def add(rows: int) -> None:
        nonlocal obs
        for _ in range(rows // envs):
            following, rest = rng.random(obs.shape, np.float32), rng.random((envs, 8), np.float32)
            ends = rest[:, 7] < 1 / 500
            buffer.add_vector(obs, rest[:, :6], rest[:, 6], following, ends, ends & False)
            obs = following

    return buffer, add


def _emulated(game: str, capacity: int) -> tuple[ReplayBuffer, Adder]:
    envs = recorded(game, capacity, compress=True, alpha=ALPHA)
    return envs.buffer, partial(play_at_random, envs)


def learn(buffer: ReplayBuffer, add: Adder, share: float) -> None:
    """Replace a share of the rows, and give every row a new priority, as a network's error."""
    add(round(share * buffer.capacity))
    rng = np.random.default_rng(buffer.stats()["added"])
    buffer.update_priorities(buffer.ids(), rng.lognormal(-2, 1.5, len(buffer)).astype(np.float32))


def _files(folder: Path) -> dict[tuple[str, int], int]:
    return {(p.name, p.stat().st_mtime_ns): p.stat().st_size for p in folder.iterdir()}


def timed_save(buffer: ReplayBuffer, folder: Path) -> tuple[float, int]:
    """Its seconds, and the bytes of the files that it wrote."""
    before = _files(folder)
    taken = seconds(partial(buffer.save, folder, incremental=True), 1)
    return taken, sum(size for file, size in _files(folder).items() if file not in before)


def _rounds(buffer: ReplayBuffer, add: Adder, place: Path) -> list[float]:
    """The medians of an incremental save's seconds and bytes, and of a whole one's."""
    folder, file, found = place / "folder", place / "whole.npz", []
    learn(buffer, add, 1.1)
    buffer.save(folder, incremental=True)
    for _ in range(SAVES):
        learn(buffer, add, 0.02)
        ours, whole = timed_save(buffer, folder), seconds(partial(buffer.save, file), 1)
        found.append([*ours, whole, file.stat().st_size])
    return [statistics.median(column) for column in zip(*found, strict=True)]


def _written(title: str, buffer: ReplayBuffer, add: Adder, place: Path) -> Iterator[Row]:
    _, written, _, size = _rounds(buffer, add, place)
    yield Row(f"Written after 2% of {title}", written / 1e3, "a whole save", size / 1e3, "kB")


def _timed(title: str, buffer: ReplayBuffer, add: Adder, place: Path) -> Iterator[Row]:
    ours, _, whole, _ = _rounds(buffer, add, place)
    yield Row(f"Save after 2% of {title}", 1000 * ours, "a whole save", 1000 * whole, "ms")
    loads = {name: partial(ReplayBuffer.load, place / name) for name in ["folder", "whole.npz"]}
    joined, load = median_microseconds(loads, SAVES).values()
    yield Row(f"Load the folder of {title}", joined / 1000, "the file", load / 1000, "ms")


def _laps(title: str, buffer: ReplayBuffer, add: Adder, place: Path) -> Iterator[Row]:
    for _ in range(5 * LAPS):
        learn(buffer, add, 0.2)
        buffer.save(place / "folder", incremental=True)
    buffer.save(place / "whole.npz")
    held, size = sum(_files(place / "folder").values()), (place / "whole.npz").stat().st_size
    yield Row(f"The folder after ten laps of {title}", held / 1e3, "the file", size / 1e3, "kB")


def _run(*races: tuple[Any, str, Any]) -> Iterator[Row]:
    for measure, title, build in races:
        # Not the system's temporary folder, which is often in memory.
        with tempfile.TemporaryDirectory(dir=".") as place:
            yield from measure(title, *build(), Path(place))


def sizes() -> Iterator[Row]:
    return _run(
        (_written, "50k compressed stacks of Pong", partial(_emulated, "pong", 50_000)),
        (_written, "50k compressed stacks of Seaquest", partial(_emulated, "seaquest", 50_000)),
        (_written, "1M of 17 float32", partial(simulated, 1_000_000)),
        (_laps, "4k compressed stacks of Seaquest", partial(_emulated, "seaquest", 4000)),
        (_laps, "100k of 17 float32", partial(simulated, 100_000)),
    )


def times() -> Iterator[Row]:
    return _run(
        (_timed, "1M of 17 float32", partial(simulated, 1_000_000)),
        (_timed, "250k of 376 float32", partial(simulated, 250_000, 376)),
    )
