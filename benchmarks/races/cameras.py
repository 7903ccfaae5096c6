"""Loading a LeRobot folder, and the size of its rows: python -m benchmarks.races.cameras FOLDER.

As a group of `make bench`, it films a folder of its own. Each load is timed against PyAV decoding
the same videos once, to RGB arrays that it does not keep. Both sides have the same cores.
"""

from __future__ import annotations

import argparse
import logging
import os
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import replaymem as rm

from ..timing import Call, Row, keep_freed_memory, seconds
from ..workloads.cameras import SMALL, film, recording

ROUNDS = 3
_RIVAL = "PyAV decoding to RGB"


def _decode(folder: Path) -> None:
    import av

    for path in folder.glob("videos/**/*.mp4"):
        with av.open(str(path)) as video:
            video.streams.video[0].thread_type = "AUTO"
            for frame in video.decode(video=0):
                frame.to_ndarray(format="rgb24")


def _race(calls: dict[str, Call], cores: set[int]) -> Iterator[Row]:
    os.sched_setaffinity(0, cores)
    rm.set_threads(len(cores))
    rounds = [[seconds(call, 1) for call in calls.values()] for _ in range(ROUNDS)]
    times = dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    rival, where = times.pop(_RIVAL), "one core" if len(cores) == 1 else f"{len(cores)} cores"
    for name, taken in times.items():
        yield Row(f"Load {name}, on {where}", taken, _RIVAL, rival, "s")


def on_folder(folder: Path) -> Iterator[Row]:
    load = partial(rm.datasets.load, folder)
    small = partial(load, store=rm.Jpeg(90), resize=SMALL)
    ours, exact = (buffer.nbytes / len(buffer) for buffer in [small(), load(resize=SMALL)])
    yield Row("A row at 224x224 as JPEG, all in", ours, "exact frames", exact, "bytes")
    calls: dict[str, Call] = {_RIVAL: partial(_decode, folder), "exact frames": load}
    calls |= {"as JPEG": partial(load, store=rm.Jpeg(90)), "as JPEG at 224x224": small}
    cores = os.sched_getaffinity(0)
    yield from _race(calls, {min(cores)})
    yield from _race(calls, cores)


def compare() -> Iterator[Row]:
    logging.disable()
    with tempfile.TemporaryDirectory(dir=".") as place:
        rm.datasets.save(recording(film(600, (480, 640))), folder := Path(place, "robot"), fps=30)
        yield from on_folder(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a LeRobot dataset with videos")
    keep_freed_memory()
    logging.disable()
    for row in on_folder(parser.parse_args().folder):
        print(row.line(), flush=True)
