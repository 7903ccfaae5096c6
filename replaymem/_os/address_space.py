"""Finds addresses for a buffer that may not reserve its worst case, as under `ulimit -v`."""

from __future__ import annotations

import contextlib
import itertools
import secrets
from pathlib import Path

from . import limits

_ALIGNMENT = 1 << 21
_NEGLIGIBLE = 1024  # reserving less than this fraction of the limit does no harm


def unreserved_range(size: int) -> int:
    """Where so many unused bytes start, or 0 if they should be reserved in the usual way.

    The range lies deep in the widest gap between mappings. The system fills a gap from its ends,
    and the limit keeps it from ever getting that far.
    """
    limit = limits.ulimit("-v")
    if limit is None or size <= limit // _NEGLIGIBLE:
        return 0
    with contextlib.suppress(OSError):  # only Linux lists its mappings
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        mappings = [
            [int(end, 16) for end in line.split()[0].split(b"-")]
            for line in lines
            if not line.endswith(b"[vsyscall]")  # which lies beyond all usable addresses
        ]
        gaps = itertools.pairwise([[0, 0], *mappings])
        width, start = max((after[0] - before[1], before[1]) for before, after in gaps)
        if (slack := width - size) > 4 * _ALIGNMENT:
            return (start + slack // 4 + secrets.randbelow(slack // 2)) // _ALIGNMENT * _ALIGNMENT
    return 0
