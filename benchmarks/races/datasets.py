"""Loading a D4RL file: its time against reading the arrays, and its memory at two sizes."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from replaymem import datasets

from ..timing import Row, median_microseconds
from ..workloads.datasets import ROWS, write_d4rl

# The peak of resident memory above what stays, and the HDF5 library's process's whole peak.
_MEASURE = """
import re, resource, sys, h5py, tqdm, replaymem
def resident(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = resident("VmRSS")
buffer = replaymem.datasets.load(sys.argv[1])
child = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(resident("VmHWM") - before - buffer.nbytes, child)
"""


def _read_whole(path: Path) -> object:
    import h5py

    with h5py.File(path) as file:
        return {name: array[:] for name, array in file.items()}


def _extra_megabytes(path: Path) -> list[float]:
    printed = subprocess.check_output([sys.executable, "-c", _MEASURE, path], text=True)
    return [int(size) / 1e6 for size in printed.split()]


def _race(title: str, path: Path, rounds: int) -> Row:
    calls = {"": partial(datasets.load, path), "h5py": partial(_read_whole, path)}
    ours, plain = (time / 1000 for time in median_microseconds(calls, rounds).values())
    return Row(title, ours, "reading the arrays with h5py", plain, "ms")


def compare() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        usual = write_d4rl(Path(folder, "usual"))
        yield _race("Load 1M rows of D4RL", usual, 9)
        yield _race("The same, in gzip", write_d4rl(Path(folder, "gzip"), compression="gzip"), 3)
        large = write_d4rl(Path(folder, "large"), 10 * ROWS)
        parts = ["Memory besides the buffer", "Memory of the HDF5 library's process"]
        sizes = zip(parts, _extra_megabytes(large), _extra_megabytes(usual), strict=True)
        for part, at_large, at_usual in sizes:
            yield Row(f"{part}, at 10M rows", at_large, "1M rows", at_usual, "MB")
