"""Transactions on the SQLite file of a study.

It uses a rollback journal, so the one file holds every committed vote even after a crash.
"""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, TypeVar
from urllib.parse import quote

from ..._files.identify import ForeignFileError, refuse_foreign
from ..._os.forks import no_fork
from ..._util.interrupts import Cleanup
from . import study_schema

_Result = TypeVar("_Result")

_PATIENCE_SECONDS = 60
# SQLite's own waits are kept short, since neither Ctrl-C nor a fork can get in during one.
_BEGIN_SECONDS, _COMMIT_SECONDS = 0.1, 0.5


def prepare(path: Path, create: bool) -> None:
    """Check that the file is a study, first making it one if it is missing or empty."""
    if create and not path.exists():
        path.touch()
    is_empty = path.stat().st_size == 0  # closing a handle of ours would drop SQLite's locks

    def check(db: sqlite3.Connection) -> None:
        if create and is_empty and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            study_schema.create(db)
        if db.execute("PRAGMA application_id").fetchone()[0] != study_schema.APPLICATION_ID:
            other = "an empty file" if is_empty else "another SQLite database"
            raise ForeignFileError(f"{path} is not a study, but {other}")
        _version(db, path)

    if path.is_dir():
        refuse_foreign(path, "a study")
    _transact(path, check, create and is_empty)


def read(path: Path, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """`work(db, *arguments)` in a transaction. It may be run again, and must keep no cursor."""

    def run(db: sqlite3.Connection) -> _Result:
        if _version(db, path) == 1:
            study_schema.present_format_1(db)
        return work(db, *arguments)

    return _transact(path, run, False)


def write(path: Path, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """As `read`, in a transaction that is on the disk when this returns."""

    def run(db: sqlite3.Connection) -> _Result:
        if _version(db, path) == 1:
            study_schema.upgrade(db)
        return work(db, *arguments)

    return _transact(path, run, True)


def select(path: Path, query: str, *values: Any) -> Any:
    """The rows of one query."""
    return read(path, lambda db: db.execute(query, values).fetchall())


def _version(db: sqlite3.Connection, path: Path) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > study_schema.VERSION:
        raise ValueError(f"{path} is a study of format {version}, from a newer replaymem")
    return version


def _transact(path: Path, work: Callable[[sqlite3.Connection], _Result], writes: bool) -> _Result:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            # SQLite notes its locks in memory, so a forked child would take them for its own.
            with no_fork():
                return _attempt(path, work, writes)
        except sqlite3.OperationalError as error:
            if "is locked" not in str(error) or time.monotonic() > deadline:
                raise OSError(f"cannot use the study {path}: {error}") from error
        except sqlite3.DatabaseError as error:
            if "not a database" in str(error):
                refuse_foreign(path, "a study")
            raise ValueError(f"{path} is damaged, or not a study: {error}") from error
        time.sleep(0.001)


def _uri(path: PurePath) -> str:
    """SQLite refuses a host, so the server of a Windows share stays a part of the path."""
    return f"file:///{quote(os.fsencode(path.as_posix().removeprefix('/')), '/:')}?mode=rw"


def _attempt(path: Path, work: Callable[[sqlite3.Connection], _Result], writes: bool) -> _Result:
    """On a connection of its own, so that any thread or process may ask."""
    db = sqlite3.connect(_uri(path), timeout=_BEGIN_SECONDS, isolation_level=None, uri=True)
    with Cleanup(db.close):
        db.execute("PRAGMA synchronous = EXTRA")
        db.execute("PRAGMA fullfsync = ON")
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("PRAGMA cache_size = -65536")  # KiB; spilling would shut readers out early
        db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        result = work(db)
        db.execute(f"PRAGMA busy_timeout = {int(1000 * _COMMIT_SECONDS)}")
        db.execute("COMMIT")
    return result
