"""What Linux tells, through `/proc`, of processes and of the files that they have open."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def boot_id() -> str:
    """It changes whenever the machine starts."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def pid_namespace(process: str = "self") -> str | None:
    with contextlib.suppress(OSError):
        return str(Path(f"/proc/{process}/ns/pid").readlink())
    return None


def link_to(descriptor: int | str, process: str = "self") -> Path:
    """A symbolic link to a file that a process has open. Opening it opens the file anew."""
    return Path(f"/proc/{process}/fd/{descriptor}")


def is_in_our_namespace(link: Path) -> bool:
    """Whether the process that has this link numbers processes as this one does."""
    return pid_namespace(link.parts[2]) == pid_namespace()


def links_of_this_user() -> Iterator[Path]:
    for process in Path("/proc").iterdir():
        with contextlib.suppress(OSError):
            if process.name.isdigit() and process.stat().st_uid == os.geteuid():
                yield from (process / "fd").iterdir()
