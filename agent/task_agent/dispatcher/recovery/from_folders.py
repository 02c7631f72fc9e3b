"""Restoring the rows of a rebuilt or outdated database from the records in the attempts' folders."""

import logging
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import astuple, replace

from task_agent.dispatcher.lifecycle import Lifecycle
from task_agent.dispatcher.store import NewTask, Submission, TaskRow
from task_agent.dispatcher.store.rows import Counters, local_number
from task_agent.model.attempt import Attempt, Outcome, Progress, Reason, State
from task_agent.model.settings import QueueSettings
from task_agent.node.attempts import live_attempts
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.disk.files import read_json
from task_agent.node.paths import Paths

LOST = Outcome(Reason.INTERRUPTED, "its record was lost with the database")
MAY_HAVE_RUN = Outcome(
    Reason.INTERRUPTED, "the database lost what became of it, so it may have run or been aborted; `retry` queues it"
)
log = logging.getLogger(__name__)


@dataclass
class RestoredTasks:
    """The ids of the tasks that a recovery touched, by what became of them."""

    live: list[str] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # numbers that were given out since, and of which nothing is left


class RowRestorer:
    """Call its methods within a durable transaction. `seen` is the copy of the counters outside the database."""

    def __init__(self, paths: Paths, lifecycle: Lifecycle, clock: Clock) -> None:
        self._paths, self._lifecycle, self._clock = paths, lifecycle, clock
        self._store, self._db = lifecycle.store, lifecycle.store.db
        self._restored = RestoredTasks()

    def restore_all(
        self, seen: Counters | None, missed_withdrawals: bool, damaged_tables: Collection[str]
    ) -> RestoredTasks:
        """Make every task's rows agree with its folders, and fail the queued tasks that cannot be trusted to run.

        `missed_withdrawals` means that tasks were aborted or removed which the database may still have as queued.
        """
        last_known = self._db.counters.last_seq or self._db.value("SELECT coalesce(max(seq), 0) FROM tasks")
        self.skip_used_ids(seen)
        last_given = self._db.counters.last_seq
        # A running dispatcher knows these better than the file does.
        for attempt in list(self._store.open_attempts.values()):
            self._store.put_attempt(attempt)
        self.restore_live_attempts()
        doubtful = """SELECT task FROM specs UNION SELECT task FROM attempts EXCEPT SELECT id FROM tasks
            UNION SELECT id FROM tasks
            WHERE state IN ('preparing', 'running') OR state != 'queued' AND outcome IS NULL"""
        tasks = {*self._db.column(doubtful), *_names_in(self._paths.records)}
        well_formed = [task for task in tasks if isinstance(task, str) and task.isalnum()]
        for task in sorted(well_formed, key=lambda task: local_number(task) or 0):
            self._restore_task(task, missed_withdrawals)

        self._fail_queued("id NOT IN (SELECT task FROM specs)", LOST)
        if "dependencies" in damaged_tables:
            self._fail_queued("blocked", LOST)
        if missed_withdrawals:
            self._fail_queued("TRUE", MAY_HAVE_RUN)
            for sweep in self._store.unwritten_sweeps():
                self._store.put_sweep(sweep, unwritten=0)
        self._lifecycle.settle_dependencies(self._store.dependencies.batches())

        present = set(self._db.column("SELECT seq FROM tasks WHERE seq > ?", last_known))
        newest = range(max(last_known, last_given - 1_000_000) + 1, last_given + 1)
        self._restored.missing = [str(seq) for seq in newest if seq not in present]
        return self._restored

    def skip_used_ids(self, seen: Counters | None) -> None:
        """Advance the counters past every id that was provably used. A mere name in the tasks folder is no proof."""
        used = [self._db.value("SELECT coalesce(max(seq), 0) FROM tasks")]
        used += _numbers(_names_in(self._paths.records))
        used += _numbers(map(str, self._db.column("SELECT task FROM specs EXCEPT SELECT id FROM tasks")))
        used += (sweep.first_seq + sweep.size - 1 for sweep in self._store.unwritten_sweeps())
        if seen is None:  # as when the database was lost before the upgrade from format 1
            numbers = _numbers(_names_in(self._paths.tasks))
            used += (number for number in numbers if os.path.exists(self._paths.tasks / f"{number}/1/setup.log"))
        shown = Counters(max(used), self._db.value("SELECT coalesce(max(id), 0) FROM sweeps"))
        self._db.counters = Counters(*map(max, astuple(self._db.counters), astuple(shown), astuple(seen or shown)))

    def restore_live_attempts(self) -> None:
        """Restore the attempts that a worker has taken and the database does not know, each with its lease."""
        for attempt in live_attempts.registered(self._paths):
            row = self._store.find(attempt.task)
            is_known = self._store.attempt(attempt.task, attempt.number) or (row and row.attempts > attempt.number)
            if is_known or not self._folder(attempt.task, attempt.number).path.is_dir():  # that one was removed
                continue
            self._store.put_attempt(attempt)
            self._restore_task(attempt.task, missed_withdrawals=False)

    def _restore_task(self, task: str, missed_withdrawals: bool) -> None:
        """Make the task's row and its attempts agree with each other and with its folders."""
        row = self._store.find(task)
        stored = self._db.column("SELECT number FROM attempts WHERE task = ?", task)
        if not (row or stored or local_number(task)):
            return  # only its server knows it; if it comes again, its folders are set aside
        numbers = _numbers(_names_in(self._paths.records / task))
        begun = [number for number in numbers if self._folder(task, number).progress.exists()]
        last = max([row.attempts if row else 0, *stored, *begun])
        latest = self._store.attempt(task, last)
        is_outdated = row is None or row.attempts < last
        row = row or self._add_row(task, latest)
        for number in sorted({*stored, *begun, last} - {0}):
            attempt = self._store.attempt(task, number)
            is_gone = missed_withdrawals and not self._folder(task, number).path.is_dir()
            is_unclaimable = attempt and not attempt.spec and row.source == "local" and not self._store.has_spec(task)
            cannot_be_live = number < last or is_gone or is_unclaimable
            if attempt is None or (attempt.id in self._store.open_attempts and cannot_be_live):
                self._close_attempt(row, number, attempt)
        self._store.update_task(task, attempts=last)
        latest = self._store.attempt(task, last)
        if latest and not latest.outcome:
            self._mark_live(row, latest, is_outdated)
        elif is_outdated or row.state in (State.PREPARING, State.RUNNING) or (row.state.ended and not row.outcome):
            self._mark_ended(row, latest, is_outdated)

    def _add_row(self, task: str, latest: Attempt | None) -> TaskRow:
        if latest:
            submission = Submission(latest.queue.source, latest.queue.name, latest.created_at)
        else:
            queue = self._db.value("SELECT queue FROM specs WHERE task = ?", task)
            submission = Submission("local", queue or "", self._clock.wall())
        seq = local_number(task)
        if not seq or self._store.select("seq = ?", seq):
            return self._lifecycle.add_foreign(task, submission)
        self._store.reserve_seqs(max(0, seq - self._db.counters.last_seq))
        self._store.add_tasks([NewTask(seq, task, self._store.spec(task))], submission, batch=seq)
        return self._store.task(task)

    def _close_attempt(self, row: TaskRow, number: int, known: Attempt | None) -> None:
        """Record an attempt as ended, with the outcome that its folder has."""
        queue = QueueSettings(name=row.queue, source=row.source)
        attempt = known or Attempt(row.id, number, queue, "", (), row.submitted_at)
        progress = read_json(self._folder(row.id, number).progress, Progress) or attempt.progress
        if not (progress.outcome and progress.ended_at):
            progress = replace(progress, outcome=LOST, ended_at=self._clock.wall())
        self._store.put_attempt(replace(attempt, progress=progress), open=False)
        if progress.output_count or progress.kept_files:
            self._store.update_task(row.id, has_files=True)

    def _mark_live(self, row: TaskRow, attempt: Attempt, is_outdated: bool) -> None:
        """Make the row that of a task whose last attempt is still under way."""
        if attempt.spec and row.source == "local" and not self._store.has_spec(row.id):
            submission = Submission(row.source, row.queue, row.submitted_at)
            self._store.add_tasks([NewTask(row.seq, row.id, attempt.spec)], submission, row.batch)
        self._store.update_task(row.id, state=attempt.state, outcome=None, ended_at=None, blocked=False)
        if is_outdated:
            # How many retries it has used is not known, and must not be taken for none.
            self._store.update_task(row.id, failures=attempt.number - 1, interrupts=attempt.number - 1)
        if attempt.spec:
            self._store.update_task(row.id, name=attempt.spec.name)
            self._lifecycle.note_file_use(row.id, attempt.spec)
        if row.id not in self._restored.live:
            self._restored.live.append(row.id)
            log.info("task %s: attempt %d is still under way", row.id, attempt.number)

    def _mark_ended(self, row: TaskRow, latest: Attempt | None, is_outdated: bool) -> None:
        outcome = latest.outcome if latest and latest.outcome else LOST
        if row.state.ended and not is_outdated and outcome.state is not row.state:  # only its reason was lost
            outcome = replace(LOST, reason=Reason.ABORTED) if row.state is State.STOPPED else LOST
        ended = latest.progress.ended if latest else None
        self._store.end_tasks([row.id], outcome, ended or self._clock.now())
        (self._restored.failed if outcome == LOST else self._restored.ended).append(row.id)

    def _fail_queued(self, condition: str, outcome: Outcome) -> None:
        tasks = self._db.column(f"SELECT id FROM tasks WHERE state = 'queued' AND {condition} ORDER BY seq")
        self._store.end_tasks(tasks, outcome, self._clock.now())
        self._restored.failed += tasks

    def _folder(self, task: str, number: int) -> AttemptFolder:
        return AttemptFolder.of(self._paths, f"{task}.{number}")


def _numbers(names: Iterable[str]) -> list[int]:
    return list(filter(None, map(local_number, names)))


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
