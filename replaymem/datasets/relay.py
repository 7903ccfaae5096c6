"""Lets a load read its next block while another thread adds the last one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._os import limits


class Relay(contextlib.AbstractContextManager["Relay"]):
    """Runs calls one after another. Of its errors and the caller's, the earliest is raised."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "replaymem-add")  # its thread starts lazily
        self._has_thread = limits.cores() > 1
        self._running: Future[Any] | None = None

    def __exit__(self, kind: Any, *_: object) -> None:
        self._pool.shutdown()
        if kind is None or issubclass(kind, Exception):  # Ctrl-C goes before all
            self._wait()

    def run(self, call: Callable[[], Any], waits: bool) -> None:
        """With `waits`, it and all earlier calls have ended when this returns."""
        self._wait()
        if self._has_thread and not waits:
            with contextlib.suppress(RuntimeError):  # if no thread can be started
                self._running = self._pool.submit(call)
                return
            self._has_thread = False
        call()

    def _wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()
