"""The connection: transactions, and rebuilding the file when it is of an older format, damaged or gone."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from msgspec import MsgspecError, convert
from msgspec.structs import replace

from task_agent.dispatcher.store.errors import StoreDamaged, StoreFailed, is_corruption, is_environmental
from task_agent.dispatcher.store.files import MISSING, OLDER_COPY, DatabaseFiles
from task_agent.dispatcher.store.migrations import FORMAT_VERSION, empty_database, format_of, migrate
from task_agent.dispatcher.store.rows import Counters, pack, unpack
from task_agent.dispatcher.store.readable_rows import Salvaged, drop_unreadable, salvage
from task_agent.model.task import Value
from task_agent.node.paths import Paths

T = TypeVar("T")
_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError)


class Rebuild(Value, frozen=True):
    """Remembered under "rebuild", until the rows have been held against the attempts' folders."""

    damage: str
    damaged_tables: frozenset[str] = frozenset()
    kept_in: str = ""  # the folder with the damaged files


class Database:
    """A reader changes no file. It gets a copy in memory of one that would have to be migrated or rebuilt."""

    def __init__(self, paths: Paths, read_only: bool) -> None:
        self.files = DatabaseFiles(paths)
        self.revision = 0  # goes up with every write
        self.rebuilds = 0
        self.damage = ""  # found, and yet to be repaired
        self.needs_check = True  # its pages have not been checked since it was opened, or written by somebody else
        self.write_failure = ""  # why the last write failed, if it did
        self.format_on_disk = FORMAT_VERSION
        self._paths, self._read_only = paths, read_only
        with self._reporting_file_errors():
            if not read_only:
                self.files.install_replacement()  # after a crash in the middle of a rebuild
            try:
                self._db, version = self.files.open()
                self._prepare(version)
            except StoreDamaged as error:
                self._rebuild(error.damage, None)
            except sqlite3.OperationalError:
                if not read_only:
                    raise
                self._rebuild("", None)  # on a disk that is read-only or full, only a copy can be opened

    def _prepare(self, version: int) -> None:
        try:
            if version == FORMAT_VERSION:
                return self._configure()
        except StoreDamaged:
            self._db.close()
            raise
        self._db.close()
        self._rebuild("", None)

    def _configure(self) -> None:
        if self._read_only:
            self.run("PRAGMA query_only = ON")
        else:
            self.rows("PRAGMA journal_mode = WAL")
            self.rows("PRAGMA secure_delete = ON")  # a removed task's variables may hold secrets
        self.counters = self.recall("counters", Counters) or Counters()
        self._stamps = self.files.stamps()
        self.damage = ""

    def rebuild(self, damage: str) -> None:
        """Replaces the file by one with every row that can be read, from it or through the open connection."""
        with self._reporting_file_errors():
            self._rebuild(damage, self._db)
        self.revision += 1
        self.rebuilds += 1

    def _rebuild(self, damage: str, still_open: sqlite3.Connection | None) -> None:
        has_files = still_open or any(stamp.inode for stamp in self.files.stamps())
        found = (
            salvage(self.files.path, still_open) if has_files else Salvaged(empty_database(FORMAT_VERSION), 0, set())
        )
        db, stored_format = found.db, format_of(found.db)
        migrate(db, None if self._read_only else self._paths)
        damaged_tables = frozenset(found.damaged_tables | drop_unreadable(db))
        if damage or damaged_tables:
            kept_in = str(self.files.keep_copy()) if has_files and not self._read_only else ""
            rebuild = Rebuild(damage or "some rows could not be read", damaged_tables, kept_in)
            db.execute("INSERT OR REPLACE INTO memory VALUES ('rebuild', ?, 0)", (pack(rebuild),))
        if self._read_only:
            self._db, self.format_on_disk = db, stored_format
        else:
            self.files.write_replacement(db)
            db.close()
            if still_open:
                still_open.close()
            self.files.install_replacement()
            self._db, _ = self.files.open()
        self._configure()

    @contextmanager
    def _reporting_file_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            hint = "check that its disk is writable and has free space"
            raise StoreFailed(f"{self.files.path} cannot be opened or rebuilt: {error}", hint) from error

    def close(self) -> None:
        self._db.close()

    def look_at_files(self) -> None:
        """Sets `needs_check` if somebody else has written them, and `damage` if they were deleted, replaced or cut."""
        before, self._stamps = self._stamps, self.files.stamps()
        for old, new in zip(before, self._stamps, strict=True):
            if old.inode not in (0, new.inode):
                self.damage = self.damage or ("it was replaced" if new.inode else MISSING)
        if self._stamps[0].size < before[0].size:
            self.damage = self.damage or "it was cut short"
        self.needs_check |= before != self._stamps

    def doubt(self) -> str:
        """For a reader: why tasks may be missing or out of date, if there is a reason."""
        rebuild, seen = self.recall("rebuild", Rebuild), self.files.read_counters()
        if rebuild and (seen or rebuild.damage != MISSING):  # with no counters either, no daemon has run yet
            return rebuild.damage
        return OLDER_COPY if seen and seen.commits > (self.recall("counters", Counters) or Counters()).commits else ""

    def report_damage(self, damage: str) -> NoReturn:
        """For a caller that has found the rows to be wrong."""
        self.damage = self.damage or damage
        raise StoreDamaged(damage)

    def checkpoint(self) -> bool:
        """Moves the log into the file and empties it. False if a reader is in the way, for which it does not wait."""
        self.run("PRAGMA busy_timeout = 0")
        try:
            with self._own_write():
                return not self.value("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.run("PRAGMA busy_timeout = 30000")

    def vacuum(self) -> None:
        """Writes every page anew. Zeroing a deleted row misses the copies that SQLite left when it moved the row."""
        with self._own_write():
            self.run("VACUUM")

    @contextmanager
    def _own_write(self) -> Iterator[None]:
        self.look_at_files()
        if self.damage:  # what is written now would be lost with the file
            raise StoreDamaged(self.damage)
        try:
            yield
        finally:
            self._stamps = self.files.stamps()

    @property
    def in_transaction(self) -> bool:
        return self._db.in_transaction

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """All or nothing. Without `durable`, a power loss may undo it, but never half of it."""
        before = self.counters
        with self._own_write():
            try:
                self.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self.run("BEGIN IMMEDIATE")
                changes = self._db.total_changes
                yield
                has_written = changes != self._db.total_changes or before != self.counters
                if durable and has_written:
                    self.count(commits=1)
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
            self.write_failure = ""
        if self.counters != before:
            self.files.write_counters(self.counters)

    def count(self, **amounts: int) -> None:
        """Adds to the counters of these names, within a durable transaction."""
        self.counters = replace(
            self.counters, **{name: getattr(self.counters, name) + n for name, n in amounts.items()}
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Notes the damage that decoding rows finds."""
        try:
            yield
        except StoreDamaged as error:
            self.damage = self.damage or error.damage
            raise

    def _raise_ours(self, error: Exception) -> NoReturn:
        """Raises StoreFailed or StoreDamaged for an error of SQLite's, unless the statement itself was wrong."""
        if is_environmental(error):
            hint = "check that the disk is writable; `task-agent cache prune` frees space"
            raise StoreFailed(f"the database cannot be written: {error}", hint) from error
        if is_corruption(error):
            self.report_damage(str(error))
        raise error

    def run(self, statement: str, *parameters: Any) -> int:
        """Returns the number of rows that were changed."""
        try:
            return self._db.execute(statement, parameters).rowcount
        except _ERRORS as error:
            self._raise_ours(error)

    def run_many(self, statement: str, parameters: Iterable[Sequence[Any]]) -> None:
        try:
            self._db.executemany(statement, parameters)
        except _ERRORS as error:
            self._raise_ours(error)

    def rows(self, query: str, *parameters: Any) -> list[Any]:
        try:
            return self._db.execute(query, parameters).fetchall()
        except _ERRORS as error:
            self._raise_ours(error)

    def column(self, query: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self.rows(query, *parameters)]

    def value(self, query: str, *parameters: Any) -> Any:
        return next(iter(self.column(query, *parameters)), None)

    def records(self, kind: type[T], query: str, *parameters: Any) -> list[T]:
        """The packed values in the query's first column."""
        with self.reading():
            return [unpack(stored, kind) for stored in self.column(query, *parameters)]

    def recall(self, key: str, kind: type[T]) -> T | None:
        """None also if the value is of another type, as one of an earlier release may be."""
        for value in self.records(object, "SELECT value FROM memory WHERE key = ?", key):
            with suppress(MsgspecError):
                return convert(value, kind, str_keys=True)
        return None

    def remember(self, key: str, value: Any) -> None:
        upsert = "INSERT INTO memory VALUES (?1, ?2, strftime('%s')) ON CONFLICT DO UPDATE SET value = ?2"
        self.run(upsert, key, pack(value))
