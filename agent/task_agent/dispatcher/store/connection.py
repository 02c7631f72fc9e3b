"""The SQLite connection: statements, transactions, and rebuilding a file that is outdated, damaged or gone."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, Literal, NoReturn, TypeVar

from msgspec import MsgspecError, convert
from msgspec.structs import replace

from task_agent.dispatcher.store.errors import StoreDamaged, StoreFailed, is_corruption, is_environmental
from task_agent.dispatcher.store.files import MISSING, OLDER_COPY, DatabaseFiles
from task_agent.dispatcher.store.migrations import FORMAT_VERSION, empty_database, format_of, migrate
from task_agent.dispatcher.store.readable_rows import ReadableRows, copy_readable_rows, drop_undecodable_rows
from task_agent.dispatcher.store.rows import Counters, pack, unpack
from task_agent.model.base import Value
from task_agent.node.paths import Paths

T = TypeVar("T")


class Rebuild(Value, frozen=True):
    """Why the file was rebuilt. Remembered under "rebuild" until the rows have been restored from the folders."""

    damage: str
    damaged_tables: frozenset[str] = frozenset()
    kept_in: str | None = None  # the folder with the damaged files


class Database:
    """With `read_only` no file is changed: one that needs a migration or a rebuild is copied into memory instead."""

    def __init__(self, paths: Paths, read_only: bool) -> None:
        self.files = DatabaseFiles(paths)
        self.revision = 0  # goes up with every write
        self.rebuilds = 0
        self.damage: str | None = None  # found, and yet to be repaired
        self.needs_check = True  # its pages have not been checked since it was opened, or written by somebody else
        self.write_failure: str | None = None  # why the last write failed, if it did
        self.format_on_disk = FORMAT_VERSION
        self._paths, self._read_only = paths, read_only
        with self._reporting_file_errors():
            if not read_only:
                self.files.install_replacement()  # after a crash in the middle of a rebuild
            try:
                self._open()
            except StoreDamaged as error:
                self._rebuild(error.damage)
            except sqlite3.OperationalError:
                if not read_only:
                    raise
                self._rebuild()  # on a disk that is read-only or full, only a copy can be opened

    def _open(self) -> None:
        self._db, version = self.files.open()
        if version != FORMAT_VERSION:
            self._db.close()
            return self._rebuild()  # which migrates it
        try:
            self._configure()
        except StoreDamaged:
            self._db.close()
            raise

    def _configure(self) -> None:
        if self._read_only:
            self.run("PRAGMA query_only = ON")
        else:
            self.run("PRAGMA journal_mode = WAL")
            self.run("PRAGMA secure_delete = ON")  # a removed task's variables may hold secrets
        self.counters = self.recall("counters", Counters) or Counters()
        self._file_versions = self.files.versions()
        self.damage = None

    def rebuild(self, damage: str) -> None:
        """Replace the file by one with every row that can be read, from it or through the open connection."""
        with self._reporting_file_errors():
            self._rebuild(damage, self._db)
        self.revision += 1
        self.rebuilds += 1

    def _rebuild(self, damage: str | None = None, still_open: sqlite3.Connection | None = None) -> None:
        copy = self._copy_into_memory(damage, still_open)
        if not self._read_only:
            with closing(copy):
                self.files.write_replacement(copy)
        if still_open:
            still_open.close()
        if self._read_only:
            self._db = copy
        else:
            self.files.install_replacement()
            self._db, _ = self.files.open()
        self._configure()

    def _copy_into_memory(self, damage: str | None, still_open: sqlite3.Connection | None) -> sqlite3.Connection:
        """Return the readable rows in the current format, with a `Rebuild` record if there was any damage."""
        has_files = still_open or any(self.files.versions())
        if has_files:
            found = copy_readable_rows(self.files.path, still_open)
        else:
            found = ReadableRows(empty_database(FORMAT_VERSION), 0, set())
        db = found.db
        if self._read_only:
            self.format_on_disk = format_of(db)
        migrate(db, None if self._read_only else self._paths)
        damaged_tables = frozenset(found.damaged_tables | drop_undecodable_rows(db))
        if damage or damaged_tables:
            kept_in = str(self.files.keep_copy()) if has_files and not self._read_only else None
            rebuild = Rebuild(damage or "some rows could not be read", damaged_tables, kept_in)
            db.execute("INSERT OR REPLACE INTO memory VALUES ('rebuild', ?, 0)", (pack(rebuild),))
        return db

    @contextmanager
    def _reporting_file_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            hint = "check that its disk is writable and has free space"
            raise StoreFailed(f"{self.files.path} cannot be opened or rebuilt: {error}", hint) from error

    def close(self) -> None:
        self._db.close()

    def check_files(self) -> None:
        """Set `needs_check` if somebody else has written the files, and `damage` if they are gone, replaced or cut."""
        before, now = self._file_versions, self.files.versions()
        self._file_versions = now
        self.damage = self.damage or now.damage_since(before)
        self.needs_check |= before != now

    def doubt(self) -> str | None:
        """Return why a reader may find tasks missing or out of date, if there is a reason."""
        rebuild, seen = self.recall("rebuild", Rebuild), self.files.read_counters()
        if rebuild and (seen or rebuild.damage != MISSING):  # with no counters either, no daemon has run yet
            return rebuild.damage
        stored = self.recall("counters", Counters) or Counters()
        return OLDER_COPY if seen and seen.commits > stored.commits else None

    def raise_damage(self, damage: str) -> NoReturn:
        """Note that the rows are wrong, so that the database gets rebuilt, and raise StoreDamaged."""
        self.damage = self.damage or damage
        raise StoreDamaged(damage)

    def checkpoint(self) -> bool:
        """Move the write-ahead log into the file and empty it. Return False at once if a reader is in the way."""
        self.run("PRAGMA busy_timeout = 0")
        try:
            with self._own_write():
                return not self.value("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.run("PRAGMA busy_timeout = 30000")

    def vacuum(self) -> None:
        """Rewrite every page. Zeroing a deleted row misses the copies that SQLite left when it moved the row."""
        with self._own_write():
            self.run("VACUUM")

    @contextmanager
    def _own_write(self) -> Iterator[None]:
        """Keep the block's changes to the files from being taken for somebody else's."""
        self.check_files()
        if self.damage:  # what is written now would be lost with the file
            raise StoreDamaged(self.damage)
        try:
            yield
        finally:
            self._file_versions = self.files.versions()

    @property
    def in_transaction(self) -> bool:
        return self._db.in_transaction

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """Make the block atomic. Without `durable`, a power loss may undo it, but never half of it."""
        before = self.counters
        with self._own_write():
            try:
                self.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self.run("BEGIN IMMEDIATE")
                changes = self._db.total_changes
                yield
                has_written = changes != self._db.total_changes or before != self.counters
                if durable and has_written:
                    self.advance_counter("commits")
                    self.remember("counters", self.counters)
                self.run("COMMIT")
            except BaseException as error:
                self._db.rollback()
                self.counters = before
                if type(error) is StoreFailed:
                    self.write_failure = error.message
                raise
        if has_written:
            self.revision += 1
            self.write_failure = None
        if self.counters != before:
            self.files.write_counters(self.counters)

    def advance_counter(self, name: Literal["last_seq", "last_sweep", "commits", "withdrawals"], by: int = 1) -> None:
        """Add to a counter. Call it within a durable transaction, which stores the counters."""
        self.counters = replace(self.counters, **{name: getattr(self.counters, name) + by})

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        """Set `damage` if the block finds any, and turn SQLite's errors into StoreFailed or StoreDamaged."""
        try:
            yield
        except StoreDamaged as error:
            self.damage = self.damage or error.damage
            raise
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if is_environmental(error):
                hint = "check that the disk is writable; `task-agent cache prune` frees space"
                raise StoreFailed(f"the database cannot be written: {error}", hint) from error
            if is_corruption(error):
                self.raise_damage(str(error))
            raise  # the statement itself was wrong

    def run(self, statement: str, *parameters: Any) -> None:
        self.rows(statement, *parameters)

    def run_many(self, statement: str, parameters: Iterable[Sequence[Any]]) -> None:
        with self.noting_damage():
            self._db.executemany(statement, parameters)

    def rows(self, query: str, *parameters: Any) -> list[Any]:
        with self.noting_damage():
            return self._db.execute(query, parameters).fetchall()

    def column(self, query: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self.rows(query, *parameters)]

    def value(self, query: str, *parameters: Any) -> Any:
        return next(iter(self.column(query, *parameters)), None)

    def records(self, kind: type[T], query: str, *parameters: Any) -> list[T]:
        """Return the decoded values of the query's first column."""
        with self.noting_damage():
            return [unpack(stored, kind) for stored in self.column(query, *parameters)]

    def recall(self, key: str, kind: type[T]) -> T | None:
        """Return a remembered value. None if there is none, or if it has another type, as in an earlier release."""
        for value in self.records(object, "SELECT value FROM memory WHERE key = ?", key):
            with suppress(MsgspecError):
                return convert(value, kind, str_keys=True)
        return None

    def remember(self, key: str, value: Any) -> None:
        upsert = "INSERT INTO memory VALUES (?1, ?2, strftime('%s')) ON CONFLICT DO UPDATE SET value = ?2"
        self.run(upsert, key, pack(value))
