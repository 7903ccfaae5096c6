"""The tables of a study, and how a file of format 1 gains those of format 2.

A large write is a batch: many short transactions, so that labellers get their turns in between.
Its rows carry its number, and the `live_` views show them only once that number is published.
"""

from __future__ import annotations

import sqlite3

from ..tables.vote_ids import id_key

APPLICATION_ID = int.from_bytes(b"RMst", "big")
VERSION = 2

SHUFFLED = "number * 1103515245 % 2147483647"
"""An order of the queries that has nothing to do with when they were added."""

NO_FRAMES, CHECK = -1, -2
"""These stand for the `answers` of a query that cannot be shown, or whose answer is known."""

ANSWERS = """(
    SELECT count(*) FROM live_votes
    WHERE query = queries.number AND source != 'simulated' AND choice != 'skip'
)"""
IS_CHECK = "EXISTS (SELECT 1 FROM live_gold WHERE query = queries.number)"
RECOUNT = f"""
UPDATE queries SET answers = CASE
    WHEN (SELECT count(frames) FROM clips WHERE number IN (left_clip, right_clip)) < 2
    THEN {NO_FRAMES} WHEN {IS_CHECK} THEN {CHECK} ELSE {ANSWERS}
END
"""
"""Sets how many real answers queries have. Add a WHERE."""

_ROWS = ("clips", "queries", "votes")

_FORMAT_1 = [
    """CREATE TABLE clips (
        number INTEGER PRIMARY KEY, content_key INTEGER NOT NULL,
        frames INTEGER, height INTEGER, width INTEGER
    )""",
    """CREATE TABLE contents (
        clip INTEGER PRIMARY KEY REFERENCES clips, frames BLOB, steps BLOB NOT NULL
    )""",
    """CREATE TABLE queries (
        number INTEGER PRIMARY KEY,
        left_clip INTEGER NOT NULL REFERENCES clips, right_clip INTEGER NOT NULL REFERENCES clips,
        CHECK (left_clip != right_clip)
    )""",
    "CREATE UNIQUE INDEX pairs ON queries (min(left_clip, right_clip), max(left_clip, right_clip))",
    """CREATE TABLE votes (
        number INTEGER PRIMARY KEY, query INTEGER NOT NULL REFERENCES queries, worker TEXT NOT NULL,
        choice TEXT NOT NULL CHECK (choice IN ('left', 'right', 'tie', 'skip')),
        swapped INTEGER NOT NULL, time REAL NOT NULL,
        source TEXT NOT NULL CHECK (source IN ('page', 'table', 'call', 'simulated'))
    )""",
    "CREATE INDEX votes_by_query ON votes (query, source, choice)",
    "CREATE INDEX votes_by_worker ON votes (worker, query)",
]

_FORMAT_2 = [
    *(f"ALTER TABLE {table} ADD COLUMN batch INTEGER" for table in _ROWS),
    "ALTER TABLE votes ADD COLUMN place INTEGER",
    "ALTER TABLE clips ADD COLUMN name TEXT",
    "ALTER TABLE clips ADD COLUMN name_key TEXT",
    "ALTER TABLE clips ADD COLUMN stamp INTEGER",
    """CREATE TABLE contexts (
        first_clip INTEGER, second_clip INTEGER, context TEXT NOT NULL,
        PRIMARY KEY (first_clip, second_clip)
    ) WITHOUT ROWID""",
    "CREATE UNIQUE INDEX clips_by_name ON clips (name_key) WHERE name_key IS NOT NULL",
    """CREATE TABLE gold (
        number INTEGER PRIMARY KEY, query INTEGER NOT NULL REFERENCES queries,
        choice TEXT NOT NULL CHECK (choice IN ('left', 'right', 'tie')), batch INTEGER
    )""",
    "CREATE INDEX gold_by_query ON gold (query)",
    "CREATE TABLE study AS SELECT lower(hex(randomblob(16))) AS identity",
    *(
        f"CREATE INDEX {table}_by_batch ON {table} (batch) WHERE batch IS NOT NULL"
        for table in _ROWS
    ),
    "CREATE TABLE batches (published INTEGER NOT NULL, unfinished INTEGER NOT NULL)",
    "INSERT INTO batches VALUES (0, 0)",
    *(
        f"CREATE VIEW live_{table} AS SELECT * FROM {table} "
        "WHERE coalesce(batch, 0) <= (SELECT published FROM batches)"
        for table in [*_ROWS, "gold"]
    ),
    "CREATE TABLE workers (key TEXT, name TEXT, PRIMARY KEY (key, name)) WITHOUT ROWID",
    # The rest lets the page find its next pair without counting the votes.
    "ALTER TABLE queries ADD COLUMN answers INTEGER",
    f"CREATE INDEX queries_to_offer ON queries (answers, {SHUFFLED}) WHERE answers IS NOT NULL",
    "CREATE INDEX page_votes ON votes (worker) WHERE source = 'page'",
    "CREATE TABLE levels (answers INTEGER PRIMARY KEY, queries INTEGER NOT NULL)",
    """CREATE TABLE uncounted (
        batch INTEGER, query INTEGER, PRIMARY KEY (batch, query)
    ) WITHOUT ROWID""",
    "INSERT INTO uncounted SELECT 0, number FROM queries",
    """CREATE TRIGGER level_changed AFTER UPDATE OF answers ON queries
    WHEN OLD.answers IS NOT NEW.answers BEGIN
        UPDATE levels SET queries = queries - 1 WHERE answers = OLD.answers;
        INSERT INTO levels SELECT NEW.answers, 0 WHERE NEW.answers IS NOT NULL
            AND NOT EXISTS (SELECT 1 FROM levels WHERE answers = NEW.answers);
        UPDATE levels SET queries = queries + 1 WHERE answers = NEW.answers;
    END""",
    *(
        f"CREATE TRIGGER {name} AFTER {event} WHEN {row}.batch IS NULL "
        f"BEGIN {RECOUNT} WHERE number = {row}.{column}; END"
        for name, event, row, column in [
            ("query_added", "INSERT ON queries", "NEW", "number"),
            ("query_adopted", "UPDATE OF batch ON queries", "NEW", "number"),
            ("vote_added", "INSERT ON votes", "NEW", "query"),
            ("vote_removed", "DELETE ON votes", "OLD", "query"),
        ]
    ),
]


def create(db: sqlite3.Connection) -> None:
    for statement in _FORMAT_1:
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    upgrade(db)


def upgrade(db: sqlite3.Connection) -> None:
    """Turn format 1 into format 2, inside a transaction that writes."""
    for statement in _FORMAT_2:
        db.execute(statement)
    add_workers(
        db, [name for (name,) in db.execute("SELECT DISTINCT worker FROM votes").fetchall()]
    )
    db.execute(f"PRAGMA user_version = {VERSION}")


def present_format_1(db: sqlite3.Connection) -> None:
    """Let one connection read format 1 as format 2. The file is unchanged, and may be read-only."""
    db.execute("CREATE TEMP VIEW batches AS SELECT 0 AS published, 0 AS unfinished")
    db.execute("CREATE TEMP VIEW study AS SELECT NULL AS identity")
    db.execute("CREATE TEMP TABLE contexts (first_clip, second_clip, context)")
    db.execute("CREATE TEMP TABLE gold (number, query, choice, batch)")
    db.execute("CREATE TEMP VIEW live_gold AS SELECT * FROM gold")
    for table in _ROWS:
        added = "NULL AS batch, NULL AS place, NULL AS name, NULL AS name_key, NULL AS stamp"
        db.execute(f"CREATE TEMP VIEW live_{table} AS SELECT *, {added} FROM {table}")


def add_workers(db: sqlite3.Connection, names: list[str]) -> None:
    db.executemany("INSERT OR IGNORE INTO workers VALUES (?, ?)", [(id_key(n), n) for n in names])
