"""The database. Only the dispatcher's main thread writes to it."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import json
from msgspec.structs import replace

from task_agent.model.attempt import Attempt, Outcome, State
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Snapshot, TaskSpec

T = TypeVar("T")
FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE tasks (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,  -- never used twice, so a local id never names two tasks
    id TEXT UNIQUE NOT NULL,
    name TEXT NOT NULL,
    source TEXT NOT NULL,
    queue TEXT NOT NULL,
    state TEXT NOT NULL,
    outcome BLOB,
    attempts INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,    -- retries used
    interrupts INTEGER NOT NULL DEFAULT 0,  -- requeues used
    blocked INTEGER NOT NULL DEFAULT 0,     -- it waits for another task
    gpus INTEGER NOT NULL DEFAULT -1,       -- -1: as the queue says
    submitted_at REAL NOT NULL,
    ended_at REAL,
    has_files INTEGER NOT NULL DEFAULT 0,
    snapshot_store TEXT,
    spec BLOB                               -- last, so that reading the rest does not read it
);
CREATE INDEX tasks_queued ON tasks (queue, blocked, gpus, seq) WHERE state = 'queued';
CREATE INDEX tasks_by_state ON tasks (state, seq);
CREATE INDEX tasks_with_files ON tasks (queue, ended_at) WHERE has_files;
CREATE INDEX tasks_by_store ON tasks (snapshot_store);
CREATE TABLE attempts (
    task TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    number INTEGER NOT NULL,
    open INTEGER NOT NULL,  -- live, or ended and not yet reported: the leases and the outbox
    record BLOB NOT NULL,
    PRIMARY KEY (task, number)
);
CREATE INDEX attempts_open ON attempts (open) WHERE open;
CREATE TABLE dependencies (
    task TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    needs TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    PRIMARY KEY (task, needs)
);
CREATE INDEX dependencies_needs ON dependencies (needs);
CREATE TABLE memory (key TEXT PRIMARY KEY, value BLOB NOT NULL, written_at REAL NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class StoreFailed(TaskAgentError):
    """A write did not happen, most likely for lack of space. Nothing of it remains."""


class TaskRow(NamedTuple):
    seq: int
    id: str
    name: str
    source: str
    queue: str
    state: State
    outcome: Outcome | None
    attempts: int
    failures: int
    interrupts: int
    blocked: bool
    gpus: int
    submitted_at: float
    ended_at: float | None


class Store:
    def __init__(self, folder: Path, read_only: bool = False) -> None:
        path = folder / "tasks.db"
        if not read_only and not path.exists():
            path.touch(0o600)
        # A reader with nothing to read gets an empty database.
        self._db = sqlite3.connect(path if path.exists() else ":memory:", isolation_level=None, timeout=30)
        try:
            version = self._value("PRAGMA user_version")
        except sqlite3.DatabaseError as error:
            hint = "check for free space; if it is damaged, restore it or move it away, which leaves the tasks' files"
            raise TaskAgentError(f"{path} cannot be read: {error}", hint) from error
        if version > FORMAT_VERSION:
            self._db.close()
            raise TaskAgentError(
                f"{path} has format {version}, and this task-agent reads up to {FORMAT_VERSION}",
                "install the newer task-agent again; nothing was changed",
            )
        if version == 0:
            self._db.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
        self._db.executescript(f"PRAGMA foreign_keys = ON; PRAGMA query_only = {read_only}")
        self.open_attempts = self._read_open_attempts()
        self.revision = 0  # goes up with every write

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """All or nothing. Without `durable`, a power loss may undo it, but never half of it."""
        if self._db.in_transaction:
            yield
            return
        before = dict(self.open_attempts)
        try:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._db.execute("BEGIN IMMEDIATE")
            yield
            self._db.commit()
            self.revision += 1
        except BaseException as error:
            self._db.rollback()
            self.open_attempts = before
            if isinstance(error, sqlite3.OperationalError):
                hint = "free some space: `task-agent cache prune` does"
                raise StoreFailed(f"the database cannot be written: {error}", hint) from error
            raise

    def _value(self, query: str, *parameters: Any) -> Any:
        row = self._db.execute(query, parameters).fetchone()
        return row and row[0]

    def _column(self, query: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self._db.execute(query, parameters)]

    # Tasks

    def _tasks(self, condition: str, *parameters: Any) -> list[TaskRow]:
        rows = self._db.execute(f"SELECT {', '.join(TaskRow._fields)} FROM tasks WHERE {condition}", parameters)
        found = [TaskRow._make(row) for row in rows]
        return [row._replace(state=State(row.state), outcome=_outcome(row.outcome)) for row in found]

    def find(self, id: str) -> TaskRow | None:
        return next(iter(self._tasks("id = ?", id)), None)

    def task(self, id: str) -> TaskRow:
        if row := self.find(id):
            return row
        raise InvalidSpec(f"there is no task {id!r}", "`task-agent ls` lists the ids")

    def tasks(
        self, states: Sequence[State], queue: str | None, limit: int | None = None, oldest: bool = False, after: int = 0
    ) -> list[TaskRow]:
        """The newest, or the oldest."""
        conditions = ["(?1 IS NULL OR queue = ?1)", "seq > ?2"]
        if states:
            conditions.append(f"state IN ({', '.join('?' * len(states))})")
        query = f"{' AND '.join(conditions)} ORDER BY seq {'ASC' if oldest else 'DESC'} LIMIT ?"
        return self._tasks(query, queue, after, *states, limit or -1)

    def spec(self, id: str) -> TaskSpec | None:
        stored = self._value("SELECT spec FROM tasks WHERE id = ?", id)
        return json.decode(stored, type=TaskSpec) if stored else None

    def add_task(self, id: str | None, source: str, queue: str, now: float, spec: TaskSpec | None = None) -> str:
        """Without an id, its id is its number."""
        seq = self._db.execute(
            "INSERT INTO tasks (id, name, source, queue, state, submitted_at) VALUES (?, '', ?, ?, 'queued', ?)",
            (id or "", source, queue, now),
        ).lastrowid
        if id is None:
            id = str(seq)
            self._db.execute("UPDATE tasks SET id = ? WHERE seq = ?", (id, seq))
        if spec:
            store = spec.code.store if isinstance(spec.code, Snapshot) else None
            gpus = -1 if spec.gpus is None else spec.gpus
            self.change(id, name=spec.name, spec=spec, gpus=gpus, snapshot_store=store)
        return id

    def skip_ids(self, up_to: int) -> None:
        if up_to > (self._value("SELECT seq FROM sqlite_sequence") or 0):
            with self.transaction():
                self._db.execute("DELETE FROM sqlite_sequence")
                self._db.execute("INSERT INTO sqlite_sequence VALUES ('tasks', ?)", (up_to,))

    def change(self, id: str, **columns: Any) -> None:
        values = [json.encode(value) if isinstance(value, Outcome | TaskSpec) else value for value in columns.values()]
        self._db.execute(f"UPDATE tasks SET {', '.join(f'{name} = ?' for name in columns)} WHERE id = ?", (*values, id))

    def remove_task(self, id: str) -> None:
        self._db.execute("DELETE FROM tasks WHERE id = ?", (id,))

    def heads(self, queue: str) -> list[tuple[str, int]]:
        """The oldest ready task for each number of GPUs that is asked for, oldest first."""
        found, gpus = [], -2
        query = """SELECT seq, id, gpus FROM tasks INDEXED BY tasks_queued
            WHERE state = 'queued' AND queue = ? AND blocked = 0 AND gpus > ? ORDER BY gpus, seq LIMIT 1"""
        while row := self._db.execute(query, (queue, gpus)).fetchone():
            found.append(row)
            gpus = row[2]
        return [(id, gpus) for _, id, gpus in sorted(found)]

    def queued_counts(self) -> dict[str, int]:
        query = "SELECT queue, count(*) FROM tasks INDEXED BY tasks_queued WHERE state = 'queued' GROUP BY queue"
        return dict(self._db.execute(query))

    def with_files(self, queue: str, ended_before: float) -> list[str]:
        query = "SELECT id FROM tasks WHERE has_files AND queue = ? AND ended_at < ? LIMIT 500"
        return self._column(query, queue, ended_before)

    def uses_snapshots(self, store: str) -> bool:
        return bool(self._value("SELECT 1 FROM tasks WHERE snapshot_store = ?", store))

    # Dependencies

    def add_dependency(self, task: str, needs: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO dependencies VALUES (?, ?)", (task, needs))

    def needs(self, task: str) -> list[TaskRow]:
        return self._tasks("id IN (SELECT needs FROM dependencies WHERE task = ?)", task)

    def waiting_for(self, task: str) -> list[str]:
        query = "SELECT id FROM dependencies JOIN tasks ON id = task WHERE needs = ? AND +state = 'queued'"
        return self._column(query, task)

    # Attempts

    def _read_open_attempts(self) -> dict[str, Attempt]:
        records = self._column("SELECT record FROM attempts WHERE open ORDER BY rowid")
        return {attempt.id: attempt for attempt in (json.decode(record, type=Attempt) for record in records)}

    def attempt(self, task: str, number: int) -> Attempt | None:
        if held := self.open_attempts.get(f"{task}.{number}"):
            return held
        record = self._value("SELECT record FROM attempts WHERE task = ? AND number = ?", task, number)
        return json.decode(record, type=Attempt) if record else None

    def put_attempt(self, attempt: Attempt, open: bool = True) -> None:
        if open:
            self.open_attempts[attempt.id] = attempt
        else:  # what is only history is kept small, and free of the queue's secrets
            del self.open_attempts[attempt.id]
            queue = QueueSettings(name=attempt.queue.name, source=attempt.queue.source, backend=attempt.queue.backend)
            attempt = replace(attempt, queue=queue, spec=None)
        self._db.execute(
            "INSERT INTO attempts VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET open = ?3, record = ?4",
            (attempt.task, attempt.number, open, json.encode(attempt)),
        )

    def remove_attempt(self, attempt: Attempt) -> None:
        del self.open_attempts[attempt.id]
        self._db.execute("DELETE FROM attempts WHERE task = ? AND number = ?", (attempt.task, attempt.number))

    # Everything else

    def recall(self, key: str, kind: type[T]) -> T | None:
        stored = self._value("SELECT value FROM memory WHERE key = ?", key)
        return json.decode(stored, type=kind) if stored else None

    def remember(self, key: str, value: Any) -> None:
        """None forgets it."""
        with self.transaction():
            self._db.execute("DELETE FROM memory WHERE key = ?", (key,))
            if value is not None:
                self._db.execute("INSERT INTO memory VALUES (?, ?, strftime('%s'))", (key, json.encode(value)))

    def forget_old(self, prefix: str, before: float) -> None:
        with self.transaction(durable=False):
            self._db.execute("DELETE FROM memory WHERE key GLOB ? AND written_at < ?", (f"{prefix}*", before))


def _outcome(stored: Any) -> Outcome | None:
    return json.decode(stored, type=Outcome) if stored else None
