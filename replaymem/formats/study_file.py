"""The SQLite file of a study: its schema, and transactions on it.

It uses a rollback journal, so the one file holds every committed vote even after a crash.
"""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

__all__: list[str] = []

_MAGIC = b"SQLite format 3\0"
_APPLICATION_ID = int.from_bytes(b"RMst", "big")
_VERSION = 1
_PATIENCE_SECONDS = 60

_SCHEMA = """
CREATE TABLE clips (
    number INTEGER PRIMARY KEY, content_key INTEGER NOT NULL,
    frames INTEGER, height INTEGER, width INTEGER
);
CREATE TABLE contents (clip INTEGER PRIMARY KEY REFERENCES clips, frames BLOB, steps BLOB NOT NULL);
CREATE TABLE queries (
    number INTEGER PRIMARY KEY,
    left_clip INTEGER NOT NULL REFERENCES clips, right_clip INTEGER NOT NULL REFERENCES clips,
    CHECK (left_clip != right_clip)
);
CREATE UNIQUE INDEX pairs ON queries (min(left_clip, right_clip), max(left_clip, right_clip));
CREATE TABLE votes (
    number INTEGER PRIMARY KEY, query INTEGER NOT NULL REFERENCES queries, worker TEXT NOT NULL,
    choice TEXT NOT NULL CHECK (choice IN ('left', 'right', 'tie', 'skip')),
    swapped INTEGER NOT NULL, time REAL NOT NULL,
    source TEXT NOT NULL CHECK (source IN ('page', 'table', 'call', 'simulated'))
);
CREATE INDEX votes_by_query ON votes (query, source, choice);
CREATE INDEX votes_by_worker ON votes (worker, query)
"""


def is_sqlite(path: Path) -> bool:
    if not path.is_file():  # reading a pipe would use it up
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def prepare(path: Path, create: bool) -> None:
    """Check that the file is a study, first making it one if it is missing or empty."""
    if create and not path.exists():
        path.touch()
    is_empty = path.stat().st_size == 0  # closing a handle of ours would drop SQLite's locks
    with transaction(path, write=create and is_empty) as db:
        if create and is_empty and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {_VERSION}")
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise ValueError(f"{path} is not a study")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
            raise ValueError(f"{path} is a study of format {version}, from a newer replaymem")


def check_integrity(path: Path) -> None:
    with transaction(path) as db:
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise ValueError(f"{path} is damaged: {verdict}")


@contextlib.contextmanager
def transaction(path: Path, write: bool = False) -> Iterator[sqlite3.Connection]:
    """A connection of its own, so that any thread or process may ask. It syncs before it ends."""
    try:
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode=rw", timeout=_PATIENCE_SECONDS, isolation_level=None, uri=True
        )
        with contextlib.closing(connection) as db:
            db.execute("PRAGMA synchronous = EXTRA")
            db.execute("PRAGMA fullfsync = ON")
            db.execute("PRAGMA foreign_keys = ON")
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db
            db.execute("COMMIT")
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot use the study {path}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise ValueError(f"{path} is damaged, or not a study: {error}") from error
