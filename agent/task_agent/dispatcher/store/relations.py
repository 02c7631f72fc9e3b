"""How tasks are tied to each other: by `--after`, and by using each other's files.

The tasks of one submit, a batch, share their dependencies. A sweep of N after M tasks takes M rows, not N times M.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import json

from task_agent.dispatcher.store.connection import Database

# A condition on a column. Its one parameter is a list of any length, as `json_list` gives it.
IN_LIST = "IN (SELECT value FROM json_each(?))"
_NEEDED = "FROM dependencies LEFT JOIN tasks ON id = needs WHERE dependencies.batch = ?"


def json_list(values: Iterable[str | int]) -> str:
    return json.encode(list(values)).decode()


class FailedDependency(NamedTuple):
    task: str
    state: str  # "failed", "stopped" or "was lost"


class Dependencies:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, batch: int, needs: Sequence[str]) -> None:
        self._db.run(
            f"INSERT INTO dependencies (batch, needs) SELECT ?, id FROM tasks WHERE id {IN_LIST} ORDER BY seq",
            batch,
            json_list(needs),
        )

    def of(self, batch: int) -> list[str]:
        """Return the tasks that the batch comes after."""
        return self._db.column("SELECT needs FROM dependencies WHERE batch = ? ORDER BY rowid", batch)

    def unfinished(self, batch: int, limit: int) -> list[str]:
        """Return the newest of the tasks that the batch still waits for. Those end last, so the search is short."""
        query = f"""SELECT needs {_NEEDED} AND +state IN ('queued', 'preparing', 'running')
            ORDER BY dependencies.rowid DESC LIMIT ?"""
        return self._db.column(query, batch, limit)[::-1]

    def first_failed(self, batch: int) -> FailedDependency | None:
        """Return a task that the batch comes after and that will not complete, if there is one."""
        query = f"SELECT needs, coalesce(state, 'was lost') {_NEEDED}"
        query += " AND (state IS NULL OR kind = 'after' AND state IN ('failed', 'stopped')) LIMIT 1"
        return next(map(FailedDependency._make, self._db.rows(query, batch)), None)

    def waiting_for(self, tasks: Sequence[str]) -> list[int]:
        """Return the batches that come after any of these tasks, and have queued tasks."""
        # Not EXISTS: recent versions of SQLite make that a join, which reads the whole batch for each dependency.
        query = f"""SELECT DISTINCT batch FROM dependencies WHERE needs {IN_LIST}
            AND (SELECT 1 FROM tasks WHERE tasks.batch = dependencies.batch AND state = 'queued' LIMIT 1)"""
        return self._db.column(query, json_list(tasks))

    def batches(self) -> list[int]:
        return self._db.column("SELECT DISTINCT batch FROM dependencies")


class FileUses:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, uses: Iterable[tuple[str, str]]) -> None:
        """Store pairs of a task and another whose files it uses."""
        pairs = [(user, used) for user, used in uses if user != used]
        self._db.run_many("INSERT OR IGNORE INTO file_uses VALUES (?, ?)", pairs)

    def users(self, tasks: Sequence[str]) -> list[tuple[str, str]]:
        """Return a pair (user, used) for each use of these tasks' files."""
        query = f"SELECT task, uses FROM file_uses JOIN tasks ON id = task WHERE uses {IN_LIST} ORDER BY seq"
        return self._db.rows(query, json_list(tasks))
