"""The two ways in which the database fails."""

import sqlite3

from task_agent.model.errors import TaskAgentError

# The file is sound, and the trouble is around it.
_ENVIRONMENTAL = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
)


class StoreFailed(TaskAgentError):
    """A write did not happen, most likely for lack of space. Nothing of it remains."""


class StoreDamaged(StoreFailed):
    """What was read is not what was written. The call may be repeated once the database has been rebuilt."""

    def __init__(self, damage: str) -> None:
        super().__init__(f"the database is damaged: {damage}", "the daemon rebuilds it, if the disk has room for that")
        self.damage = damage


def is_environmental(error: Exception) -> bool:
    """Return whether the disk or another process is to blame, and not the file's content."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _ENVIRONMENTAL


def is_corruption(error: Exception) -> bool:
    """Return whether the file's content is to blame, and not the statement."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    # SQLite's message may quote damaged bytes, and then cannot be decoded.
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or isinstance(error, UnicodeDecodeError)
