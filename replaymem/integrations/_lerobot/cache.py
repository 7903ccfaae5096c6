"""Keeps loaded datasets on disk, each under a name that says what it was made from.

The name has a digest of the folder's path and the options, and one of its files' states. So an
entry never changes, and a changed dataset finds none.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import __version__
from ..._os import locks
from ..._os.folders import create_folder_atomically
from ...buffer import ReplayBuffer

_NO_DATA = re.compile(r"\.git|\.cache|\.replaymem-.*|replaymem-[0-9a-f]{16}-.*")
_READERS = "readers"  # a file that each user of an entry holds a shared lock on


def cached(
    cache: Path, root: Path, options: Any, load: Callable[[Path], ReplayBuffer]
) -> ReplayBuffer:
    """`load` fills a directory. It is called only if nobody has done so for these files."""
    cache.mkdir(parents=True, exist_ok=True)
    family = f"replaymem-{_digest((str(root.resolve()), options))}"
    with locks.locked_by_name(cache / f"{family}-lock", 0o666):
        entry = cache / f"{family}-{(state := _state_of(root))}"
        for other in set(cache.glob(f"{family}-{'?' * len(state)}")) - {entry}:
            with contextlib.suppress(OSError), locks.locked(other / _READERS, wait=False):
                shutil.rmtree(other)
        if not (entry / _READERS).exists():
            # One name for all states, so that a killed load's remains are found again.
            shutil.rmtree(fresh := cache / f"{family}-new", ignore_errors=True)
            with create_folder_atomically(fresh) as folder:
                load(folder).close()
                if _state_of(root) != state:
                    raise ValueError(f"{root} changed while it was read; try again")
                (folder / _READERS).touch()
            shutil.rmtree(entry, ignore_errors=True)
            fresh.rename(entry)
        # Nothing is written after the sync, so a machine that went down has torn no row.
        buffer = ReplayBuffer.open(entry, force=True)
        weakref.finalize(buffer, locks.share(entry / _READERS).close)
        return buffer


def _state_of(root: Path) -> str:
    """A file's change time moves with any write, even if its size and its date are put back."""
    files = []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not _NO_DATA.fullmatch(name)]
        for path in (Path(folder, name) for name in names if not _NO_DATA.fullmatch(name)):
            with contextlib.suppress(OSError):  # a link may lead nowhere
                about = path.stat()
                place = str(path.relative_to(root))
                files.append((place, about.st_size, about.st_mtime_ns, about.st_ctime_ns))
    return _digest((__version__, sorted(files)))


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
