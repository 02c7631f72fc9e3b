"""The queries and updates of tasks, sweeps, attempts and remembered values. The rules are in `lifecycle`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, Unpack

from msgspec.structs import replace

from task_agent.dispatcher.store.connection import Database
from task_agent.dispatcher.store.errors import StoreDamaged
from task_agent.dispatcher.store.relations import IN_LIST, Dependencies, FileUses, json_list
from task_agent.dispatcher.store.rows import (
    TASK_COLUMNS,
    NewTask,
    Submission,
    Sweep,
    TaskChanges,
    TaskRow,
    local_number,
    pack,
    read_resources,
    read_task,
)
from task_agent.model.attempt import Attempt, Moment, Outcome, State
from task_agent.model.errors import InvalidSpec, NoSuchTask
from task_agent.model.resources import ResourceRequest
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Snapshot, TaskSpec
from task_agent.node.paths import Paths

T = TypeVar("T")
MIN_NUMERIC_PREFIX = 4


class Store:
    """Typed access to the database. Any method may raise StoreFailed or StoreDamaged.

    `open_attempts` has the attempts that are live, or ended and not yet reported, by id. It is kept in memory.
    """

    def __init__(self, paths: Paths, read_only: bool = False) -> None:
        self.db = Database(paths, read_only)
        self.dependencies = Dependencies(self.db)
        self.file_uses = FileUses(self.db)
        self.open_attempts = self.retry_after_rebuild(self._read_open_attempts)

    @property
    def revision(self) -> int:
        """A number that goes up with every write."""
        return self.db.revision

    def close(self) -> None:
        self.db.close()

    def retry_after_rebuild(self, read: Callable[[], T]) -> T:
        """Call `read`. If it finds damage, rebuild the database and call it again. For readers and for start-up."""
        try:
            return read()
        except StoreDamaged as error:
            self.db.rebuild(error.damage)
        return read()

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """Make the block atomic, with its changes to `open_attempts`. A nested transaction joins the outer one."""
        if self.db.in_transaction:
            yield
            return
        before = dict(self.open_attempts)
        try:
            with self.db.transaction(durable):
                yield
        except BaseException:
            self.open_attempts = before
            raise

    # Tasks

    def select(self, condition: str, *parameters: Any) -> list[TaskRow]:
        """Return the tasks that meet an SQL condition."""
        rows = self.db.rows(f"SELECT {TASK_COLUMNS} FROM tasks WHERE {condition}", *parameters)
        with self.db.noting_damage():
            return [read_task(row) for row in rows]

    def find(self, id: str) -> TaskRow | None:
        return next(iter(self.select("id = ?", id)), None)

    def task(self, id: str) -> TaskRow:
        """Return the task with this id, or the only foreign task whose id begins with it. Raises NoSuchTask."""
        if row := self.find(id):
            return row
        # The number of a local task that was removed, or a mistyped one, must not stand for some server's task.
        number = local_number(id)
        was_local = number is not None and number <= self.db.counters.last_seq
        is_short_number = id.isdecimal() and len(id) < MIN_NUMERIC_PREFIX
        rows = []
        if id.isalnum() and not (was_local or is_short_number):
            rows = self.select("id > ?1 AND id < ?1 || '~' AND id != CAST(seq AS TEXT) ORDER BY id LIMIT 9", id)
        if len(rows) > 1:
            candidates = ", ".join(row.id for row in rows[:8]) + (" and more" if len(rows) > 8 else "")
            raise InvalidSpec(f"the ids of several tasks begin with {id}: {candidates}", "give more of the id")
        if not rows:
            raise NoSuchTask(f"there is no task {id!r}", "`task-agent ls` lists the ids")
        return rows[0]

    def named(self, ids: Sequence[str], missing_ok: bool = False) -> list[TaskRow]:
        """Return the task for each id or prefix. With `missing_ok`, prefixes and unknown ids are left out."""
        found = {row.id: row for row in self.select(f"id {IN_LIST}", json_list(ids))}
        return [found.get(id) or self.task(id) for id in ids if id in found or not missing_ok]

    def existing(self, ids: Sequence[str]) -> list[str]:
        return self.db.column(f"SELECT id FROM tasks WHERE id {IN_LIST}", json_list(ids))

    def tasks(
        self,
        states: Sequence[State],
        queue: str | None,
        limit: int | None = None,
        oldest: bool = False,
        beyond: int | None = None,
    ) -> list[TaskRow]:
        """Return up to `limit` matching tasks, newest first unless `oldest` is set, starting past the seq `beyond`."""
        conditions = ["(?1 IS NULL OR queue = ?1)", "seq > ?2" if oldest else "seq < ?2"]
        if states:
            conditions.append(f"state IN ({', '.join('?' * len(states))})")
        start = beyond or (0 if oldest else 1 << 62)
        query = f"{' AND '.join(conditions)} ORDER BY seq {'ASC' if oldest else 'DESC'} LIMIT ?"
        return self.select(query, queue, start, *states, -1 if limit is None else limit)

    def ended_from(self, source: str, after_seq: int, limit: int) -> list[TaskRow]:
        """Return one page of the source's ended tasks, oldest first."""
        condition = "source = ? AND seq > ? AND +state IN ('completed', 'failed', 'stopped') ORDER BY seq LIMIT ?"
        return self.select(condition, source, after_seq, limit)

    def spec(self, id: str) -> TaskSpec | None:
        """Return a local task's spec, or None for a foreign task."""
        return next(iter(self.db.records(TaskSpec, "SELECT spec FROM specs WHERE task = ?", id)), None)

    def has_spec(self, id: str) -> bool:
        return bool(self.db.value("SELECT 1 FROM specs WHERE task = ?", id))

    def reserve_seqs(self, count: int) -> int:
        """Reserve that many numbers that no task has ever had, and return the first."""
        self.db.advance_counter("last_seq", count)
        return self.db.counters.last_seq - count + 1

    def count_withdrawal(self) -> None:
        """Note that this transaction aborts queued tasks or removes tasks, which no folder will show."""
        self.db.advance_counter("withdrawals")

    def add_tasks(
        self,
        tasks: Sequence[NewTask],
        submission: Submission,
        batch: int,
        sweep: int | None = None,
        blocked: bool = False,
    ) -> None:
        """Add the tasks as queued. One that has a row already, as after a recovery, keeps it."""

        def columns(task: NewTask) -> tuple[Any, ...]:
            spec, params = task.spec, pack(task.params) if task.params else None
            store = spec.code.store if spec and isinstance(spec.code, Snapshot) else None
            resources = pack(ResourceRequest(spec.gpus if spec else None))
            return task.seq, task.id, spec.name if spec else "", resources, params, store

        shared = submission.source, submission.queue, submission.at, submission.owner, submission.project
        self.db.run_many(
            """INSERT OR IGNORE INTO tasks (
                seq, id, name, resources, params, snapshot_store, source, queue, submitted_at, owner, project,
                batch, sweep, blocked, position, state
            ) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?1, 'queued')""",
            [(*columns(task), *shared, batch, sweep, blocked) for task in tasks],
        )
        specs = [(task.id, submission.queue, pack(task.spec)) for task in tasks if task.spec]
        self.db.run_many("INSERT OR REPLACE INTO specs VALUES (?, ?, ?)", specs)

    def update_task(self, id: str, **columns: Unpack[TaskChanges]) -> None:
        values = [pack(value) if isinstance(value, Outcome) else value for value in columns.values()]
        self.db.run(f"UPDATE tasks SET {', '.join(f'{name} = ?' for name in columns)} WHERE id = ?", *values, id)

    def end_tasks(self, ids: Sequence[str], outcome: Outcome, at: Moment) -> None:
        changes = "state = ?, outcome = ?, blocked = 0, ended_at = ?, ended_boot = ?, ended_uptime = ?"
        values = outcome.state, pack(outcome), at.wall, at.boot_id, at.uptime
        self.db.run(f"UPDATE tasks SET {changes} WHERE id {IN_LIST}", *values, json_list(ids))

    def queued_in(self, batch: int) -> list[str]:
        return self.db.column("SELECT id FROM tasks WHERE batch = ? AND state = 'queued'", batch)

    def set_blocked(self, batch: int, blocked: bool) -> None:
        query = "UPDATE tasks SET blocked = ? WHERE batch = ? AND state = 'queued' AND blocked = ?"
        self.db.run(query, blocked, batch, not blocked)

    def remove_tasks(self, ids: Sequence[str]) -> None:
        """Delete all that is stored about the tasks, and about each batch or sweep that has no task left."""
        these = json_list(ids)
        batches = json_list(self.db.column(f"SELECT DISTINCT batch FROM tasks WHERE id {IN_LIST}", these))
        for table, column in (
            ("tasks", "id"),
            ("specs", "task"),
            ("attempts", "task"),
            ("dependencies", "needs"),
            ("file_uses", "task"),
            ("file_uses", "uses"),
        ):
            self.db.run(f"DELETE FROM {table} WHERE {column} {IN_LIST}", these)
        emptied = """SELECT each.value FROM json_each(?) AS each
            WHERE NOT EXISTS (SELECT 1 FROM tasks WHERE batch = each.value)
            AND NOT EXISTS (SELECT 1 FROM sweeps WHERE batch = each.value AND unwritten)"""
        for table in ("dependencies", "sweeps"):
            self.db.run(f"DELETE FROM {table} WHERE batch IN ({emptied})", batches)

    def heads(self, queue: str) -> list[tuple[str, ResourceRequest]]:
        """Return the queue's first ready task for each distinct request for resources, in the order of the queue."""
        query = """SELECT -priority, position, id, resources FROM tasks INDEXED BY tasks_queued
            WHERE state = 'queued' AND queue = ? AND blocked = 0 AND held = 0 AND resources > ?
            ORDER BY resources, priority DESC, position LIMIT 1"""
        found: list[Any] = []
        last_resources = b""  # each query skips along the index to the next distinct request
        with self.db.noting_damage():
            while rows := self.db.rows(query, queue, last_resources):
                last_resources = rows[0][-1]
                read_resources(last_resources)  # a damaged index could lead round in circles
                if rows[0] in found:
                    raise StoreDamaged("the index of queued tasks is out of order")
                found += rows
        return [(id, read_resources(resources)) for *_, id, resources in sorted(found)]

    def queued_counts(self) -> dict[str, int]:
        query = "SELECT queue, count(*) FROM tasks INDEXED BY tasks_queued WHERE state = 'queued' GROUP BY queue"
        return dict(self.db.rows(query))

    def expired(self, queue: str, before: Moment, limit: int) -> list[TaskRow]:
        """Return tasks that have files and ended before then.

        A task is left out while its files are used by one that is unfinished or has files itself.
        """
        condition = """has_files AND queue = ? AND CASE WHEN ended_boot = ? THEN ended_uptime < ? ELSE ended_at < ? END
            AND +state IN ('completed', 'failed', 'stopped')
            AND NOT EXISTS (
                SELECT 1 FROM file_uses JOIN tasks AS user ON user.id = file_uses.task
                WHERE file_uses.uses = tasks.id AND (user.has_files OR user.state IN ('queued', 'preparing', 'running'))
            ) LIMIT ?"""
        return self.select(condition, queue, before.boot_id, before.uptime, before.wall, limit)

    def uses_snapshots(self, store: str) -> bool:
        return bool(self.db.value("SELECT 1 FROM tasks WHERE snapshot_store = ? LIMIT 1", store))

    # Sweeps

    def reserve_sweep_id(self) -> int:
        self.db.advance_counter("last_sweep")
        return self.db.counters.last_sweep

    def put_sweep(self, sweep: Sweep, unwritten: int) -> None:
        record = pack(sweep if unwritten else replace(sweep, grid={}))
        self.db.run("INSERT OR REPLACE INTO sweeps VALUES (?, ?, ?, ?)", sweep.id, sweep.first_seq, unwritten, record)

    def unwritten_sweeps(self) -> list[Sweep]:
        return self.db.records(Sweep, "SELECT record FROM sweeps WHERE unwritten")

    def unwritten_count(self, batch: int) -> int:
        """Return how many of the batch's tasks have no row yet."""
        return int(self.db.value("SELECT unwritten FROM sweeps WHERE batch = ?", batch) or 0)

    # Attempts

    def _read_open_attempts(self) -> dict[str, Attempt]:
        attempts = self.db.records(Attempt, "SELECT record FROM attempts WHERE open")
        return {attempt.id: attempt for attempt in attempts}

    def live_attempts(self) -> list[Attempt]:
        """Return the attempts that have not ended."""
        return [attempt for attempt in self.open_attempts.values() if not attempt.outcome]

    def leases(self) -> list[Attempt]:
        """Return the attempts that hold GPUs or a slot. A live one that is only syncing its files holds neither."""
        return [attempt for attempt in self.open_attempts.values() if attempt.holds_gpus]

    def attempt(self, task: str, number: int) -> Attempt | None:
        if held := self.open_attempts.get(f"{task}.{number}"):
            return held
        query = "SELECT record FROM attempts WHERE task = ? AND number = ?"
        return next(iter(self.db.records(Attempt, query, task, number)), None)

    def put_attempt(self, attempt: Attempt, open: bool = True) -> None:
        if open:
            self.open_attempts[attempt.id] = attempt
        else:  # what is only history is kept small, and free of the queue's secrets
            self.open_attempts.pop(attempt.id, None)
            queue = QueueSettings(name=attempt.queue.name, source=attempt.queue.source, backend=attempt.queue.backend)
            attempt = replace(attempt, queue=queue, spec=None)
        upsert = """INSERT INTO attempts (task, number, open, record) VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET open = ?3, record = ?4"""
        self.db.run(upsert, attempt.task, attempt.number, open, pack(attempt))

    def remove_attempt(self, attempt: Attempt) -> None:
        del self.open_attempts[attempt.id]
        self.db.run("DELETE FROM attempts WHERE task = ? AND number = ?", attempt.task, attempt.number)

    def closed_in_old_layout(self, limit: int) -> list[str]:
        """Return the ids of closed attempts whose records may still be where format 1 kept them."""
        return self.db.column("SELECT task || '.' || number FROM attempts WHERE old_layout AND open = 0 LIMIT ?", limit)

    def leave_old_layout(self, attempt_ids: Sequence[str]) -> None:
        query = "UPDATE attempts SET old_layout = 0 WHERE task = ? AND number = ?"
        self.db.run_many(query, (id.split(".") for id in attempt_ids))

    # Remembered values: the table `memory`, a map from keys to JSON

    def recall(self, key: str, kind: type[T]) -> T | None:
        return self.db.recall(key, kind)

    def remember(self, key: str, value: Any) -> None:
        """Store a value durably, or delete the key if the value is None."""
        with self.transaction():
            if value is None:
                self.db.run("DELETE FROM memory WHERE key = ?", key)
            else:
                self.db.remember(key, value)

    def forget_old(self, prefix: str, before: float, keep: int) -> None:
        """Delete the keys with this prefix that were first stored before that wall time, except the `keep` newest."""
        newest = "SELECT rowid FROM memory WHERE key GLOB ?1 ORDER BY rowid DESC LIMIT ?3"
        with self.transaction(durable=False):
            query = f"DELETE FROM memory WHERE key GLOB ?1 AND written_at < ?2 AND rowid NOT IN ({newest})"
            self.db.run(query, f"{prefix}*", before, keep)
