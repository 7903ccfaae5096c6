"""A buffer's directory: who has it open, and whether its file can be trusted.

The system keeps a dead process's writes, but a machine that goes down keeps only some. So while
any process may write, `in-use` names the present boot. Each holds a shared lock on that file, and
the last to leave syncs the ring and removes it. Arriving and leaving lock the directory itself.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path

from ..formats.atomic import replace_atomically, sync_path
from ..formats.file_locks import locked, share
from ..formats.mapped_file import MappedFile
from .shared_memory import pid_namespace

_RING, _UNFINISHED, _IN_USE = "ring", "ring.unfinished", "in-use"


@contextlib.contextmanager
def create(folder: Path) -> Iterator[MappedFile]:
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if (folder / _RING).exists():
            advice = "It already holds a buffer; ReplayBuffer.open resumes that"
            raise FileExistsError(errno.EEXIST, advice, str(folder))
        unfinished = folder / _UNFINISHED
        unfinished.unlink(missing_ok=True)
        try:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            file = MappedFile(os.open(unfinished, flags, 0o666), folder / _RING)
            yield file
            _arrive(folder, file)
            unfinished.rename(folder / _RING)
        finally:
            unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def reopen(folder: Path, force: bool) -> Iterator[MappedFile]:
    folder = folder.resolve()
    if not (folder / _RING).is_file():
        raise FileNotFoundError(errno.ENOENT, "It holds no buffer", str(folder))
    with locked(folder):
        file = MappedFile(os.open(folder / _RING, os.O_RDWR), folder / _RING)
        file.in_use, marker = _is_in_use(folder), folder / _IN_USE
        if marker.exists() and _marked(marker)[0] != _boot() and (file.in_use or not force):
            raise ValueError(
                f"{folder} is open on another machine, or was when this one went down, so some of "
                "its rows may be torn; load a checkpoint, or take that risk with force=True"
            )
        if file.in_use and _marked(marker)[1] != pid_namespace():
            raise ValueError(
                f"{folder} is open in another container; locks name their holders by process id, "
                "so those who share a buffer must share a PID namespace"
            )
        yield file
        _arrive(folder, file)


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _marked(marker: Path) -> tuple[str, str]:
    boot, _, namespace = marker.read_text(errors="replace").partition(" ")
    return boot, namespace


def _is_in_use(folder: Path) -> bool:
    try:
        with contextlib.suppress(FileNotFoundError), locked(folder / _IN_USE, wait=False):
            pass
    except BlockingIOError:
        return True
    return False


def _arrive(folder: Path, file: MappedFile) -> None:
    if not file.in_use:
        with replace_atomically(folder / _IN_USE) as marker:
            marker.write(f"{_boot()} {pid_namespace()}".encode())
    weakref.finalize(file, _leave, folder, share(folder / _IN_USE))


def _leave(folder: Path, presence: int) -> None:
    os.close(presence)
    # It cannot wait for good: the garbage collector may run this while this thread is arriving.
    for _ in range(20):
        try:
            with locked(folder, wait=False):
                if not _is_in_use(folder):
                    sync_path(folder / _RING)
                    (folder / _IN_USE).unlink()
                    sync_path(folder)
            return
        except BlockingIOError:
            time.sleep(0.01)
        except FileNotFoundError:  # the directory has been removed, or another process was last
            return
        except OSError as error:  # this runs as a finalizer, where nobody could catch it
            warnings.warn(
                f"{folder} was not closed cleanly, so its newest rows may not be on the disk, and "
                f"after a restart it opens only with force=True: {error}",
                RuntimeWarning,
                stacklevel=1,
            )
            return
