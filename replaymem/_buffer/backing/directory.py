"""A buffer's directory: who has it open, and whether its file can be trusted.

The system keeps a dead process's writes, but a machine that goes down keeps only some. So while
any process may write, `in-use` names the present boot. Each holds a shared lock on that file, and
the last to leave syncs the ring and removes it. Arriving and leaving lock the directory itself.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._files.mapped_file import MappedFile
from ..._files.places import RING, refuse_a_second
from ..._os import locks
from ..._os.atomic import replace_atomically, sync_path
from ..._os.locks import locked
from ..._os.processes import boot_id, pid_namespace
from ..._util.interrupts import Descriptor
from . import format_1

_UNFINISHED, _IN_USE = "ring.unfinished", "in-use"
_closing = threading.local()


@contextlib.contextmanager
def create(folder: Path) -> Iterator[MappedFile]:
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        refuse_a_second(folder)
        unfinished = folder / _UNFINISHED
        unfinished.unlink(missing_ok=True)
        try:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            file = MappedFile(Descriptor(os.open, unfinished, flags, 0o666), folder / RING)
            yield file
            _arrive(folder, file)
            unfinished.rename(folder / RING)
        finally:
            unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def reopen(folder: Path, force: bool) -> Iterator[MappedFile]:
    folder = folder.resolve()
    if not (folder / RING).is_file():
        raise FileNotFoundError(errno.ENOENT, "It holds no buffer", str(folder))
    with locked(folder):
        file = MappedFile(Descriptor(os.open, folder / RING, os.O_RDWR), folder / RING)
        file.in_use, marker = _is_in_use(folder), folder / _IN_USE
        if marker.exists() and _marked(marker)[0] != boot_id() and (file.in_use or not force):
            raise ValueError(
                f"{folder} is open on another machine, or was when this one went down, so some of "
                "its rows may be torn; load a checkpoint, or take that risk with force=True"
            )
        if file.in_use and _marked(marker)[1] != pid_namespace():
            raise ValueError(
                f"{folder} is open in another container; locks name their holders by process id, "
                "so those who share a buffer must share a PID namespace"
            )
        yield (file := _up_to_date(file, folder / RING))
        _arrive(folder, file)


def _up_to_date(file: MappedFile, ring: Path) -> MappedFile:
    with file.naming_faults():
        file.read_preface()
        if file.version > 1 or file.in_use:
            return file
        target = ring.resolve()
        format_1.migrate(file, target, target.with_name(_UNFINISHED))
    return MappedFile(Descriptor(os.open, ring, os.O_RDWR), ring)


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
            marker.write(f"{boot_id()} {pid_namespace()}".encode())
            with contextlib.suppress(OSError):  # so that whoever may open the ring may lock this
                os.fchmod(marker.fileno(), stat.S_IMODE(os.fstat(file.descriptor).st_mode))
    weakref.finalize(file, _on_release, folder, locks.share(folder / _IN_USE))


def depart_after(release: Callable[[], None]) -> None:
    """Leave the directories that `release` lets go of, here where errors and Ctrl-C get through."""
    departures: list[tuple[Path, Descriptor]] = []
    try:
        _closing.departures = departures
        release()
    finally:
        _closing.departures = None
    for departure in departures:
        _leave(*departure)


def _on_release(folder: Path, presence: Descriptor) -> None:
    if (departures := getattr(_closing, "departures", None)) is not None:
        departures.append((folder, presence))
        return
    try:
        _leave(folder, presence)
    except OSError as error:  # this runs as a finalizer, where nobody could catch it
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _leave(folder: Path, presence: Descriptor) -> None:
    presence.close()
    # It cannot wait for good: the garbage collector may run this while this thread is arriving.
    for _ in range(20):
        try:
            with locked(folder, wait=False):
                if not _is_in_use(folder):
                    sync_path(folder / RING)
                    (folder / _IN_USE).unlink()
                    sync_path(folder)
            return
        except BlockingIOError:
            time.sleep(0.01)
        except FileNotFoundError:  # the directory has been removed, or another process was last
            return
        except OSError as error:
            cause = (
                f"{error.strerror}; it was not closed cleanly, so its newest rows may not be on "
                "the disk, and after a restart it opens only with force=True"
            )
            raise OSError(error.errno, cause, str(folder)) from error
