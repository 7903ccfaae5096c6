"""How many threads copy a large batch."""

from __future__ import annotations

import os
import warnings

from ._core.read.gather import MAX_THREADS, resize_pool
from ._os.limits import cores
from ._util.coerce import to_count

_DEFAULT_MOST = 4  # a few cores already fill the memory bus


def set_threads(count: int) -> int:
    """Set how many threads copy a large batch, the caller included; 1 turns helpers off.

    The default is the environment variable ``REPLAYMEM_THREADS``, or else the number of
    usable cores, up to 4. Returns the previous setting.
    """
    return resize_pool(min(to_count("the thread count", count, 1), MAX_THREADS))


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
