"""How many threads copy a large batch, and encode or decode JPEG frames."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from ._core.read.gather import MAX_THREADS, resize_pool
from ._os.limits import cores
from ._util.coerce import to_count

_DEFAULT_MOST = 4  # a few cores already fill the memory bus
_count = 1


def set_threads(count: int) -> int:
    """Set how many threads copy a large batch, the caller included; 1 turns helpers off.

    As many encode and decode JPEG frames, but in a PyTorch `DataLoader`'s worker only one does.
    The default is the environment variable ``REPLAYMEM_THREADS``, or else the number of
    usable cores, up to 4. Returns the previous setting.
    """
    global _count
    _count = min(to_count("the thread count", count, 1), MAX_THREADS)
    return resize_pool(_count)


def in_parallel(work: Callable[..., object], calls: Iterable[tuple[Any, ...]], most: int) -> None:
    """For work that releases the GIL. The helpers end with the call, so a fork finds none."""
    pending, errors = collections.deque(calls), []

    def work_on() -> None:
        while True:
            try:
                arguments = pending.popleft()
            except IndexError:
                return
            work(*arguments)

    def help_out() -> None:
        try:
            work_on()
        except Exception as error:
            errors.append(error)
            pending.clear()

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can be started
            for _ in range(0 if most < 2 or _is_loader_worker() else min(most, _count) - 1):
                (helper := threading.Thread(target=help_out, name="replaymem helper")).start()
                helpers.append(helper)
        work_on()
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]


def _is_loader_worker() -> bool:
    """Its siblings use the other cores."""
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return worker_info is not None and worker_info() is not None


def _default_count() -> int:
    setting = os.environ.get("REPLAYMEM_THREADS", "").strip()
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if setting:
        warnings.warn(
            f"REPLAYMEM_THREADS must be a positive integer, so {setting!r} is ignored",
            RuntimeWarning,
            stacklevel=1,
        )
    return min(cores(), _DEFAULT_MOST)


set_threads(_default_count())
