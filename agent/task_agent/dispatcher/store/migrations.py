"""The migrations from each stored format to the next.

They run on a copy in memory, which then replaces the file in one rename. A crash before that leaves the old file as it
was, and they run again, so what a migration does to folders must be safe to repeat.
"""

import sqlite3
from collections.abc import Callable
from typing import NamedTuple

from task_agent.dispatcher.store import format_1, format_2
from task_agent.node.paths import Paths


class Migration(NamedTuple):
    tables: Callable[[sqlite3.Connection], None]
    folders: Callable[[sqlite3.Connection, Paths], None] | None = None


# The Nth gives format N. One that has been released never changes.
MIGRATIONS = (Migration(format_1.create), Migration(format_2.convert_tables, format_2.convert_folders))
FORMAT_VERSION = len(MIGRATIONS)


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def migrate(db: sqlite3.Connection, paths: Paths | None, up_to: int = FORMAT_VERSION) -> None:
    """Run the migrations that `db` lacks. Without `paths`, as for a reader, no folder is touched."""
    for version in range(format_of(db) + 1, up_to + 1):
        migration = MIGRATIONS[version - 1]
        migration.tables(db)
        if migration.folders and paths:
            migration.folders(db, paths)
        db.execute(f"PRAGMA user_version = {version}")


def empty_database(version: int) -> sqlite3.Connection:
    """Return a database in memory, laid out like a new file of that format."""
    db = sqlite3.connect(":memory:", isolation_level=None)
    migrate(db, None, version)
    if version > 1:  # such files are written by VACUUM INTO, which drops sqlite_sequence and has its own order of pages
        db.execute("VACUUM")
    return db


def schema_of(db: sqlite3.Connection) -> set[str]:
    return {sql for (sql,) in db.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")}
