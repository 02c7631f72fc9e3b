"""The database's files: opening them, replacing them in one step, and the copy of the counters that lies elsewhere."""

import os
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from task_agent.dispatcher.store.errors import StoreDamaged, is_environmental
from task_agent.dispatcher.store.migrations import FORMAT_VERSION, format_of
from task_agent.dispatcher.store.readable_rows import connect, has_schema
from task_agent.dispatcher.store.rows import Counters, pack, unpack
from task_agent.model.errors import TaskAgentError
from task_agent.node.disk.files import fsync_path, remove_tree
from task_agent.node.paths import Paths

MISSING = "it was missing"
OLDER_COPY = "it was an older copy, or had lost the end of its log"
_MAX_FORMAT = 100  # a higher number is a damaged header, not a later release
_COUNTERS_BYTES = 160


class FileVersion(NamedTuple):
    """Enough of a file's status to notice that somebody else has replaced or written it."""

    inode: int
    size: int
    modified_ns: int


class FileVersions(NamedTuple):
    """None for a file that does not exist."""

    database: FileVersion | None
    log: FileVersion | None

    def damage_since(self, before: "FileVersions") -> str | None:
        for old, new in zip(before, self, strict=True):
            if old and not new:
                return MISSING
            if old and new and old.inode != new.inode:
                return "it was replaced"
        if before.database and self.database and self.database.size < before.database.size:
            return "it was cut short"
        return None


class DatabaseFiles:
    def __init__(self, paths: Paths) -> None:
        self.path = paths.internal / "tasks.db"
        self._log = paths.internal / "tasks.db-wal"
        self._replacement = paths.internal / "tasks.db.new"
        self._counters = paths.records.with_name("counters")

    def open(self) -> tuple[sqlite3.Connection, int]:
        """Return a connection and the file's format. Raises StoreDamaged, or TaskAgentError for a newer format."""
        if not self.path.is_file():
            raise StoreDamaged(MISSING)
        if self.path.stat().st_size == 0:  # SQLite would delete the log, which may hold most of the rows
            raise StoreDamaged("it was empty")
        db = connect(self.path)
        try:
            version = format_of(db)
            if FORMAT_VERSION < version <= _MAX_FORMAT:
                raise TaskAgentError(
                    f"{self.path} has format {version}, and this task-agent reads up to {FORMAT_VERSION}",
                    "install the newer task-agent again; nothing was changed",
                )
            if not has_schema(db, version):
                raise StoreDamaged("its tables are not those of its format")
        except BaseException as error:
            db.close()
            if isinstance(error, sqlite3.DatabaseError | UnicodeDecodeError) and not is_environmental(error):
                raise StoreDamaged(str(error)) from error
            raise
        return db, version

    def refuse_newer_format(self) -> None:
        """Raise TaskAgentError if a later release wrote the file. Damage is ignored, as the dispatcher repairs it."""
        with suppress(StoreDamaged, sqlite3.OperationalError):
            self.open()[0].close()

    def find_damage(self, commits: int) -> str | None:
        """Check every page, and that the file has seen that many commits. Slow, and safe on any thread."""
        try:
            with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True, timeout=30)) as db:
                (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
                if verdict != "ok":
                    return str(verdict).splitlines()[-1]
                stored = db.execute("SELECT value FROM memory WHERE key = 'counters'").fetchone()
            counters = unpack(stored[0], Counters) if stored else Counters()
            return OLDER_COPY if counters.commits < commits else None
        except StoreDamaged as error:
            return error.damage
        except (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError) as error:
            return None if is_environmental(error) else str(error)

    def versions(self) -> FileVersions:
        return FileVersions(_version(self.path), _version(self._log))

    def write_replacement(self, db: sqlite3.Connection) -> None:
        """Save `db` as the next database, with none of the bytes of deleted rows. `install_replacement` follows."""
        draft = self.path.with_name("tasks.db.draft")
        remove_tree(draft)
        draft.touch(0o600)
        try:
            db.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(draft),))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(self._replacement)
        finally:
            draft.unlink(missing_ok=True)
        fsync_path(self.path.parent)

    def install_replacement(self) -> None:
        """Put the saved replacement in the database's place, if there is one."""
        if self._replacement.is_file():
            # The old log goes first: applied to the new file, it would wreck it.
            for old in (self._log, self.path.with_name("tasks.db-shm"), self.path):
                remove_tree(old)
            fsync_path(self.path.parent)
            self._replacement.replace(self.path)
            fsync_path(self.path.parent)

    def keep_copy(self) -> Path:
        """Copy whichever of the files exist into a new recovery folder, and return that."""
        folder = self.new_recovery_folder()
        try:
            for file in (self.path, self._log):
                if file.is_file():
                    shutil.copy(file, folder)
        except OSError:
            remove_tree(folder)
            raise
        return folder

    def new_recovery_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix=time.strftime("recovery-%Y%m%d-%H%M%S-"), dir=self.path.parent))

    def read_counters(self) -> Counters | None:
        """Return the counters after the last durable commit, unless their copy is gone or damaged."""
        try:
            return unpack(self._counters.read_bytes().rstrip(), Counters)
        except (OSError, StoreDamaged):
            return None

    def write_counters(self, counters: Counters) -> None:
        """Overwrite the copy in place, which is quick and needs no free space. One that lags behind does no harm."""
        with suppress(OSError):
            self._counters.parent.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(self._counters, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(pack(counters).ljust(_COUNTERS_BYTES))
                file.truncate()


def _version(path: Path) -> FileVersion | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns)
