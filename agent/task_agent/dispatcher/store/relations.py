"""How tasks are tied to each other: by `--after`, and by using each other's files.

The tasks of one submit, a batch, share their dependencies. A sweep of N after M tasks takes M rows, not N times M.
"""

from collections.abc import Iterable, Sequence

from msgspec import json

from task_agent.dispatcher.store.connection import Database

# A condition on a column. Its one parameter is a list of any length, as `listed` gives it.
AMONG = "IN (SELECT value FROM json_each(?))"
_NEEDED = "FROM dependencies LEFT JOIN tasks ON id = needs WHERE dependencies.batch = ?"


def listed(values: Iterable[str | int]) -> str:
    return json.encode(list(values)).decode()


class Dependencies:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, batch: int, needs: Sequence[str]) -> None:
        self._db.run(
            f"INSERT INTO dependencies (batch, needs) SELECT ?, id FROM tasks WHERE id {AMONG} ORDER BY seq",
            batch,
            listed(needs),
        )

    def of(self, batch: int) -> list[str]:
        return self._db.column("SELECT needs FROM dependencies WHERE batch = ? ORDER BY rowid", batch)

    def unfinished(self, batch: int, limit: int) -> list[str]:
        """The newest of the tasks that the batch still waits for. Those end last, so the search for one is short."""
        query = (
            f"SELECT needs {_NEEDED} AND +state IN ('queued', 'preparing', 'running') ORDER BY dependencies.rowid DESC"
        )
        return self._db.column(f"{query} LIMIT ?", batch, limit)[::-1]

    def obstacle(self, batch: int) -> tuple[str, str] | None:
        """The id and the state of a task that the batch comes after, and that will not complete."""
        query = f"SELECT needs, coalesce(state, 'was lost') {_NEEDED}"
        query += " AND (state IS NULL OR kind = 'after' AND state IN ('failed', 'stopped')) LIMIT 1"
        return next(iter(self._db.rows(query, batch)), None)

    def waiting_for(self, tasks: Sequence[str]) -> list[int]:
        """The batches that come after any of these tasks, and have queued tasks."""
        query = f"""SELECT DISTINCT batch FROM dependencies WHERE needs {AMONG}
            AND EXISTS (SELECT 1 FROM tasks WHERE tasks.batch = dependencies.batch AND state = 'queued')"""
        return self._db.column(query, listed(tasks))

    def batches(self) -> list[int]:
        return self._db.column("SELECT DISTINCT batch FROM dependencies")


class FileUses:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, uses: Iterable[tuple[str, str]]) -> None:
        """Each pair is a task, and another whose files it uses."""
        self._db.run_many(
            "INSERT OR IGNORE INTO file_uses VALUES (?, ?)", (pair for pair in uses if pair[0] != pair[1])
        )

    def users(self, tasks: Sequence[str]) -> list[tuple[str, str]]:
        """Each task that uses the files of one of these, with that one."""
        query = f"SELECT task, uses FROM file_uses JOIN tasks ON id = task WHERE uses {AMONG} ORDER BY seq"
        return self._db.rows(query, listed(tasks))
