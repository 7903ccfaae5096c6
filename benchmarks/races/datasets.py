"""Loading a D4RL file: its time against reading the arrays, and its memory at two sizes."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from replaymem import datasets

from ..timing import Row, median_microseconds

ROWS = 1_000_000  # as in D4RL's usual files
_BLOCK, _EPISODE = 100_000, 1000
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


def _write(path: Path, rows: int) -> Path:
    import h5py

    rng = np.random.default_rng(0)
    states = rng.random((_BLOCK + 1, 17), np.float32)
    block = {"observations": states[:-1], "next_observations": states[1:]}
    block |= {"actions": states[1:, :6], "rewards": states[1:, 0]}
    block |= {
        "terminals": np.zeros(_BLOCK, bool),
        "timeouts": np.r_[1 : _BLOCK + 1] % _EPISODE == 0,
    }
    with h5py.File(path, "w") as file:
        for name, array in block.items():
            column = file.create_dataset(name, (rows, *array.shape[1:]), array.dtype)
            for start in range(0, rows, _BLOCK):
                column[start : start + _BLOCK] = array
    return path


def _read_whole(path: Path) -> object:
    import h5py

    with h5py.File(path) as file:
        return {name: array[:] for name, array in file.items()}


def _extra_megabytes(path: Path) -> list[float]:
    printed = subprocess.check_output([sys.executable, "-c", _MEASURE, path], text=True)
    return [int(size) / 1e6 for size in printed.split()]


def compare() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        usual, large = _write(Path(folder, "usual"), ROWS), _write(Path(folder, "large"), 10 * ROWS)
        calls = {"": partial(datasets.load, usual), "h5py": partial(_read_whole, usual)}
        ours, plain = (time / 1000 for time in median_microseconds(calls, 5).values())
        yield Row("Load 1M rows of D4RL", ours, "reading the arrays with h5py", plain, "ms")
        parts = ["Memory besides the buffer", "Memory of the HDF5 library's process"]
        sizes = zip(parts, _extra_megabytes(large), _extra_megabytes(usual), strict=True)
        for part, at_large, at_usual in sizes:
            yield Row(f"{part}, at 10M rows", at_large, "1M rows", at_usual, "MB")
