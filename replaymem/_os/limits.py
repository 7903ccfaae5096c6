"""The limits that a machine, a container or `ulimit` sets, and errors that name them."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_PROCESS_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_ULIMITS = {"-v": "RLIMIT_AS", "-d": "RLIMIT_DATA", "-f": "RLIMIT_FSIZE"}


def ulimit(flag: str) -> int | None:
    """In bytes, or None if there is no such limit."""
    if sys.platform == "win32":
        return None
    import resource

    soft, _ = resource.getrlimit(getattr(resource, _ULIMITS[flag]))
    return None if soft == resource.RLIM_INFINITY else soft


def naming_ulimits(*flags: str) -> str:
    """The end of a message, which says which of these limits are set."""
    found = [f"ulimit {flag} is {size:,} bytes" for flag in flags if (size := ulimit(flag))]
    return f" ({', and '.join(found)})" if found else ""


def cores() -> int:
    """How many this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> tuple[int, str]:
    """The most memory that this process can have, and the words for what says so."""
    found = [(_physical_memory(), "the machine has")]
    found += [(size, "its control group allows") for size in _group_limits()]
    if (size := ulimit("-v")) is not None:
        found.append((size, "ulimit -v allows"))
    return min(found)


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, and then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _group_limits() -> Iterator[int]:
    """Those of this process's control group and of the groups around it, in either version."""
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = os.fsdecode(_PROCESS_GROUPS.read_bytes()).splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container sees its own group at the root, whatever the path says.
        for group in [Path(path), *Path(path).parents]:
            with contextlib.suppress(OSError, ValueError):  # no limit reads "max"
                yield int((_GROUPS / controllers / group.relative_to("/") / name).read_bytes())


def shortage(error: int, path: Path | None, outcome: str) -> Exception:
    """The exception for memory, or room in the file at `path`, that the system would not give."""
    if error == errno.EFBIG:
        cause = f"{os.strerror(error)}{naming_ulimits('-f')}; {outcome}"
        return OSError(error, cause, os.fspath(path or "shared memory"))
    if path is None or error in (errno.ENOMEM, errno.EEXIST):
        return MemoryError(f"the system refused more memory{naming_ulimits('-v', '-d')}; {outcome}")
    return OSError(error, f"{os.strerror(error)}; {outcome}", os.fspath(path))
