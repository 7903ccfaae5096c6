"""Runs a library that parses files in a child process, since damage can crash or hang it."""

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

from .columns import LazyArray

_MAIN = Path(__file__).with_name("child_main.py")


class ChildFile:
    """A file as a child sees it. One child can serve many, and keeps the last one open."""

    def __init__(self, path: Path, noun: str, child: Any, *settings: Any) -> None:
        self.path, self._noun, self._child = path, noun, child
        self._opening = [os.fspath(path), *settings]

    def _ask(self, *request: Any) -> Any:
        with contextlib.suppress(OSError):  # if the child has ended, so has its answer
            self._child.stdin.write(json.dumps([self._opening, *request]).encode() + b"\n")
            self._child.stdin.flush()
        line = self._child.stdout.readline()
        if not line.endswith(b"\n"):
            raise self._unreadable(
                f"its library crashed or hung (status {self._child.wait()}), which points to "
                "damage; download or write it again"
            )
        outcome, answer = json.loads(line)
        if outcome == "missing":
            raise ImportError(f"reading {self.path} needs {answer}: pip install {answer}")
        if outcome == "failed":
            raise self._unreadable(answer)
        return answer

    def _array(self, method: str, name: str, shape: list[int], code: str, grain: int) -> LazyArray:
        read = functools.partial(self._rows, method, name, shape[1:], code)
        return LazyArray(shape, np.dtype(code), read, grain)

    def _rows(
        self, method: str, name: str, shape: list[int], code: str, start: int, stop: int
    ) -> NDArray[Any]:
        rows = np.empty((stop - start, *shape), code)
        size = self._ask(method, name, start, stop)
        if size != rows.nbytes or self._child.stdout.readinto(rows.reshape(-1).view("u1")) < size:
            raise self._unreadable(f"{name} is cut short")
        return rows

    def _bytes(self, size: int) -> bytes:
        """Those that follow an answer."""
        if len(data := self._child.stdout.read(size)) < size:
            raise self._unreadable("its library crashed")
        return bytes(data)

    def _unreadable(self, cause: str) -> ValueError:
        return ValueError(f"cannot read {self.path} as {self._noun}: {cause}")


@contextlib.contextmanager
def start_child(program: str) -> Iterator[Any]:
    """`program` is a module beside this one, with a class `Reader`."""
    settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    child: Any = subprocess.Popen(
        [sys.executable, _MAIN, program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
    )
    try:
        yield child
    finally:
        child.kill()
        with contextlib.suppress(OSError):
            child.stdin.close()
        child.stdout.close()
        child.wait()
