"""Reads HDF5 files through a child process, since a damaged one can crash or hang the library."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.optional import needs
from .columns import BEST_RATIO, MAX_ARRAYS, LazyArray, check_size

_CHILD = Path(__file__).with_name("hdf5_child.py")


class HDF5File:
    def __init__(self, path: Path, child: Any) -> None:
        self.path, self._child = path, child

    def names(self, group: str) -> list[str]:
        """What lies directly in a group. Nothing does, if there is no such group."""
        return list(self._ask("names", group))

    def is_array(self, name: str) -> bool:
        return bool(self._ask("is_array", name))

    def attributes(self, group: str) -> dict[str, Any]:
        """Each of its attributes: the value if that is one bool or real number, and else None."""
        return dict(self._ask("attributes", group))

    def texts(self, name: str) -> list[str]:
        return list(self._ask("texts", name))

    def columns(self, group: str) -> dict[str, LazyArray]:
        """Every array at any depth below a group, by its path from there."""
        columns = {}
        for name, shape, code, grain in self._ask("arrays", group, MAX_ARRAYS):
            read = functools.partial(self._rows, f"{group}/{name}", shape[1:], code)
            columns[name] = LazyArray(shape, np.dtype(code), read, grain)
        check_size(self.path, columns.values())
        return columns

    def _rows(self, name: str, shape: list[int], code: str, start: int, stop: int) -> NDArray[Any]:
        rows = np.empty((stop - start, *shape), code)
        size = self._ask("rows", name, start, stop)
        if size != rows.nbytes or self._child.stdout.readinto(rows.reshape(-1).view("u1")) < size:
            raise ValueError(f"cannot read {self.path} as an HDF5 file: {name} is cut short")
        return rows

    def _ask(self, *request: Any) -> Any:
        with contextlib.suppress(OSError):  # if the child has ended, so has its answer
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
            self._child.stdin.flush()
        line = self._child.stdout.readline()
        if not line.endswith(b"\n"):
            raise ValueError(
                f"cannot read {self.path} as an HDF5 file: the HDF5 library crashed or hung "
                f"(status {self._child.wait()}), which points to damage"
            )
        succeeded, answer = json.loads(line)
        if not succeeded:
            raise ValueError(f"cannot read {self.path} as an HDF5 file: {answer}")
        return answer


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[HDF5File]:
    with needs(f"{path} is an HDF5 file, and reading it", "h5py"):
        import h5py  # noqa: F401

    settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    child: Any = subprocess.Popen(
        [sys.executable, _CHILD],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
    )
    try:
        file = HDF5File(path, child)
        file._ask("open", os.fspath(path), BEST_RATIO * path.stat().st_size)
        yield file
    finally:
        child.kill()
        with contextlib.suppress(OSError):
            child.stdin.close()
        child.stdout.close()
        child.wait()
