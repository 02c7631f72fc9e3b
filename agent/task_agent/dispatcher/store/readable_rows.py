"""Copying every row that can still be read out of a database file, into a new database in memory."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from task_agent.dispatcher.store.errors import StoreDamaged, is_environmental
from task_agent.dispatcher.store.migrations import FORMAT_VERSION, empty_database, format_of, schema_of
from task_agent.dispatcher.store.rows import TASK_COLUMNS, Sweep, read_task, unpack
from task_agent.model.attempt import Attempt, Outcome
from task_agent.model.task import TaskSpec

PAGE_BYTES = 4096
_PAGE_COUNT_OFFSET = 28  # in the file's header
_MAX_ROWS_A_PAGE = 512


class ReadableRows(NamedTuple):
    db: sqlite3.Connection
    rows: int
    damaged_tables: set[str]


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, timeout=30)
    db.text_factory = lambda data: data.decode(errors="replace")  # or one damaged name would fail every listing
    return db


def has_schema(db: sqlite3.Connection, version: int) -> bool:
    return 0 < version <= FORMAT_VERSION and _expected_schema(version) <= schema_of(db)


@cache
def _expected_schema(version: int) -> set[str]:
    with closing(empty_database(version)) as model:
        return schema_of(model)


def copy_readable_rows(path: Path, still_open: sqlite3.Connection | None = None) -> ReadableRows:
    """Try several ways to read the file, and return the copy with the most rows, in the file's own format.

    `still_open` is a connection to it, through which even a deleted file can be read.
    """
    copies = []
    with closing(_copies(path, still_open)) as candidates:
        for copy in candidates:
            copies.append(copy)
            if not copy.damaged_tables:
                break
    best = max(copies, key=lambda copy: (not copy.damaged_tables, copy.rows))
    for copy in copies:
        if copy is not best:
            copy.db.close()
    return best


def _copies(path: Path, still_open: sqlite3.Connection | None) -> Generator[ReadableRows, None, None]:
    if still_open:
        yield _copy_rows(still_open, FORMAT_VERSION)
    with _scratch_copy(path) as copy, closing(connect(copy)) as db:
        try:
            db.execute("PRAGMA writable_schema = ON")  # makes SQLite read a file that was cut short
            version = format_of(db)
            is_recognised = has_schema(db, version)
        except (sqlite3.DatabaseError, UnicodeDecodeError):
            is_recognised = False
        if is_recognised:
            yield _copy_rows(db, version)
            return
    # With its header or schema gone, nothing says which format it had.
    for version in range(FORMAT_VERSION, 0, -1):
        with _scratch_copy(path) as copy:
            _restore_schema(copy, version)
            with closing(connect(copy)) as db:
                db.execute("PRAGMA writable_schema = ON")
                found = _copy_rows(db, version)
        yield found._replace(damaged_tables=found.damaged_tables | {"sqlite_master"})


@contextmanager
def _scratch_copy(path: Path) -> Iterator[Path]:
    """Yield a temporary copy of the file and its log, since opening a database may change it and delete its log."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        copy.touch()
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError, IsADirectoryError):
                shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
        yield copy


def _restore_schema(path: Path, version: int) -> None:
    """Overwrite the header and the schema with a new database's. A format's tables always begin on the same pages."""
    with closing(empty_database(version)) as model:
        roots = {page for (page,) in model.execute("SELECT rootpage FROM sqlite_master")}
        image = model.serialize()
    with path.open("r+b") as file:
        for offset in range(0, len(image), PAGE_BYTES):
            if offset // PAGE_BYTES + 1 not in roots:
                file.seek(offset)
                file.write(image[offset : offset + PAGE_BYTES])
        file.seek(_PAGE_COUNT_OFFSET)
        file.write(bytes(4))  # zero means "go by the size of the file"


def _copy_rows(source: sqlite3.Connection, version: int) -> ReadableRows:
    target, copied, damaged = empty_database(version), 0, set()
    target.execute("BEGIN")
    for (table,) in target.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY name").fetchall():
        target.execute(f"DELETE FROM {table}")
        columns = [name for (name,) in target.execute("SELECT name FROM pragma_table_info(?)", (table,))]
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"
        for row in _readable_rows(source, table, columns):
            if row is None:
                damaged.add(table)
                continue
            try:
                copied += target.execute(insert, row).rowcount
            except sqlite3.IntegrityError:
                damaged.add(table)
    target.commit()
    return ReadableRows(target, copied, damaged)


def _readable_rows(db: sqlite3.Connection, table: str, columns: list[str]) -> Iterator[tuple[Any, ...] | None]:
    """Yield the table's rows, and None wherever some cannot be read."""
    select = f"SELECT rowid, {', '.join(columns)} FROM {table} NOT INDEXED"
    last, misses = 0, 0
    while last < 1 << 62:
        # Python reads one row ahead, so the row before a damaged one is only had by asking for it alone.
        limit = 1 if misses else -1
        try:
            rows = 0
            for rowid, *values in db.execute(f"{select} WHERE rowid >= ? ORDER BY rowid LIMIT ?", (last + 1, limit)):
                rows += 1
                if rowid <= last:
                    raise sqlite3.DatabaseError("rows are out of order")
                last = rowid
                yield tuple(values)
            if limit < 0 or not rows:
                return
            misses = 1
        except (sqlite3.DatabaseError, MemoryError, UnicodeDecodeError) as error:
            if is_environmental(error):
                raise
            yield None
            # One row at a time across a damaged page, then in growing strides across what a lost inner page led to.
            if misses:
                last += int(1.02 ** max(misses - _MAX_ROWS_A_PAGE, 0))
            misses += 1


def drop_undecodable_rows(db: sqlite3.Connection) -> set[str]:
    """Delete the rows that do not decode from a database in the current format. Return the tables that had some."""
    damaged = set()
    # A task's outcome is also in its last attempt, so it alone need not take the row with it.
    for rowid in _failing_rowids(db, "SELECT rowid, outcome FROM tasks WHERE outcome IS NOT NULL", _blob_of(Outcome)):
        db.execute("UPDATE tasks SET outcome = NULL WHERE rowid = ?", (rowid,))
        damaged.add("tasks")
    checks = {
        "tasks": (TASK_COLUMNS, read_task),
        "specs": ("spec", _blob_of(TaskSpec)),
        "sweeps": ("record", _blob_of(Sweep)),
        "attempts": ("task, number, record", _check_attempt),
        "memory": ("value", _blob_of(object)),
    }
    for table, (columns, check) in checks.items():
        for rowid in _failing_rowids(db, f"SELECT rowid, {columns} FROM {table}", check):
            db.execute(f"DELETE FROM {table} WHERE rowid = ?", (rowid,))
            damaged.add(table)
    return damaged


def _failing_rowids(db: sqlite3.Connection, query: str, check: Callable[[tuple[Any, ...]], object]) -> list[int]:
    found = []
    for row in db.execute(query):
        try:
            check(row[1:])
        except StoreDamaged:
            found.append(row[0])
    return found


def _blob_of(kind: type[Any]) -> Callable[[tuple[Any, ...]], object]:
    return lambda row: unpack(row[0], kind)


def _check_attempt(row: tuple[Any, ...]) -> None:
    attempt = unpack(row[2], Attempt)
    if (attempt.task, attempt.number) != row[:2]:
        raise StoreDamaged(f"attempt {attempt.id} is filed under another task")
