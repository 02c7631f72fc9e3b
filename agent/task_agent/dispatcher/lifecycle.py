"""The state machine of tasks and attempts. Every change of state is made here, each in one transaction."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from task_agent.dispatcher.coroutines import Coroutine
from task_agent.dispatcher.file_use import tasks_used_by
from task_agent.dispatcher.scheduling.scheduler import Group
from task_agent.dispatcher.store import NewTask, Store, StoreFailed, Submission, Sweep, TaskRow
from task_agent.dispatcher.store.rows import local_number
from task_agent.dispatcher.sweeps import next_tasks, sweep_size
from task_agent.model.attempt import Attempt, Moment, Outcome, Progress, Reason, State, Stop
from task_agent.model.errors import Conflict, InvalidSpec
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths

MAX_REQUEUES = 3


class Lifecycle:
    """Moves tasks and attempts from state to state. Methods take whole ids, not prefixes, unless they say otherwise.

    A local task, one that was submitted here, has its spec in the database and waits there between attempts. A foreign
    task waits at its source. It has a row from its first lease on, with the state of its last attempt.
    """

    def __init__(self, store: Store, paths: Paths, clock: Clock) -> None:
        self.store = store
        self._paths, self._clock = paths, clock

    # Submitting

    def submit(self, specs: Sequence[TaskSpec], submission: Submission, after: Sequence[str]) -> list[str]:
        """Queue the tasks as one batch that comes after the tasks `after`, and return their ids."""
        with self.store.transaction():
            batch = self.store.reserve_seqs(len(specs))
            self.store.dependencies.add(batch, after)
            tasks = [NewTask(seq, str(seq), spec) for seq, spec in enumerate(specs, batch)]
            self._add(tasks, submission, batch)
        return [task.id for task in tasks]

    def accept_sweep(
        self, template: TaskSpec, grid: dict[str, tuple[str, ...]], submission: Submission, after: Sequence[str]
    ) -> Sweep:
        """Store a sweep and reserve the ids of all its tasks. `write_sweep` must follow, to give them rows."""
        size = sweep_size(grid)
        with self.store.transaction():
            sweep_id, first_seq = self.store.reserve_sweep_id(), self.store.reserve_seqs(size)
            sweep = Sweep(sweep_id, first_seq, size, submission, template, grid)
            self.store.put_sweep(sweep, unwritten=size)
            self.store.dependencies.add(sweep.first_seq, after)
        return sweep

    def write_sweep(self, sweep: Sweep) -> Coroutine[None]:
        """Write the rows that the sweep's tasks still lack, one chunk a step. Several callers may do so at once."""
        while unwritten := self.store.unwritten_count(sweep.first_seq):
            tasks = next_tasks(sweep, sweep.size - unwritten)
            unwritten -= len(tasks)
            with self.store.transaction():
                self._add(tasks, sweep.submission, sweep.first_seq, sweep.id)
                self.store.put_sweep(sweep, unwritten)
            if unwritten:
                yield 0

    def write_unfinished_sweeps(self) -> Coroutine[None]:
        """Finish the sweeps that a crash or a full disk cut short."""
        for sweep in self.store.unwritten_sweeps():
            yield from self.write_sweep(sweep)

    def _add(self, tasks: Sequence[NewTask], submission: Submission, batch: int, sweep: int | None = None) -> None:
        blocked = bool(self.store.dependencies.unfinished(batch, limit=1))
        self.store.add_tasks(tasks, submission, batch, sweep, blocked)
        for task in tasks:
            assert task.spec
            self.note_file_use(task.id, task.spec, submission.paths)
        self.settle_dependencies([batch])

    def note_file_use(self, task: str, spec: TaskSpec, real_paths: Sequence[str] = ()) -> None:
        """Record which other tasks' files this one uses, so that `rm` and `keep_outputs` spare them."""
        if used := tasks_used_by(spec, self._paths, real_paths):
            self.store.file_uses.add((task, other) for other in used)

    # An attempt, from its lease to its report

    def lease(self, task: str, queue: QueueSettings, group: Group) -> Attempt:
        """Create the task's next attempt, before its source is asked for the task. The attempt now holds the GPUs."""
        now = self._clock.wall()
        with self.store.transaction():
            row = self.store.find(task) or self.add_foreign(task, Submission(queue.source, queue.name, now))
            progress = Progress(boot_id=self._clock.boot_id())
            attempt = Attempt(task, row.attempts + 1, queue, group.worker, group.gpus, now, progress=progress)
            self.store.put_attempt(attempt)
            self.store.update_task(
                task, state=State.PREPARING, queue=queue.name, attempts=attempt.number, ended_at=None
            )
        return attempt

    def add_foreign(self, task: str, submission: Submission) -> TaskRow:
        """Add a row for a task whose id comes from its source. If that id is a number, no local task will get it."""
        count = max(1, (local_number(task) or 0) - self.store.db.counters.last_seq)
        seq = self.store.reserve_seqs(count) + count - 1
        self.store.add_tasks([NewTask(seq, task)], submission, batch=seq)
        return self.store.task(task)

    def claimed(self, id: str, spec: TaskSpec) -> None:
        """Give a leased attempt its spec, after which it is sent to its worker."""
        attempt = self.store.open_attempts[id]
        with self.store.transaction():
            self.store.put_attempt(replace(attempt, spec=spec))
            self.store.update_task(attempt.task, name=spec.name, outcome=None)
            self.note_file_use(attempt.task, spec)

    def unclaimed(self, id: str) -> None:
        """Undo a lease whose task could not be claimed."""
        attempt = self.store.open_attempts[id]
        with self.store.transaction():
            self.store.remove_attempt(attempt)
            if self.store.has_spec(attempt.task):
                self.store.update_task(attempt.task, state=State.QUEUED, attempts=attempt.number - 1)
                row = self.store.task(attempt.task)
                if attempt.stop and attempt.stop.reason is Reason.ABORTED:
                    self._abort_queued([row])
                self.settle_dependencies([row.batch])
            elif earlier := self.store.attempt(attempt.task, attempt.number - 1):
                ended_at = earlier.progress.ended_at
                self.store.update_task(attempt.task, state=earlier.state, attempts=earlier.number, ended_at=ended_at)
            else:
                self.store.remove_tasks([attempt.task])

    def advance(self, id: str, progress: Progress) -> None:
        """Store an attempt's progress. Only its end is written durably, since its folder has the record too."""
        attempt = self.store.open_attempts.get(id)
        if attempt is None or attempt.outcome or attempt.progress == progress:
            return
        state_before, attempt = attempt.state, replace(attempt, progress=progress)
        with self.store.transaction(durable=attempt.outcome is not None):
            if attempt.outcome:
                self._end_attempt(attempt, attempt.outcome)
            else:
                self.store.put_attempt(attempt)
                if attempt.state is not state_before:
                    self.store.update_task(attempt.task, state=attempt.state)

    def stop(self, id: str, stop: Stop) -> None:
        """Ask a live attempt to stop. A later request can only shorten its grace."""
        attempt = self.store.open_attempts.get(id)
        if attempt and not attempt.outcome:
            attempt = replace(attempt, stop=stop.merged_with(attempt.stop, attempt.queue.stop_grace_s))
            with suppress(StoreFailed), self.store.transaction():
                self.store.put_attempt(attempt)
            # Also if that failed: the task that fills the disk is the one that most needs stopping.
            self.store.open_attempts[id] = attempt

    def reported(self, id: str, outcome: Outcome | None = None) -> None:
        """Close an ended attempt that its source has reported. An `outcome` replaces the recorded one."""
        if attempt := self.store.open_attempts.get(id):
            with self.store.transaction():
                if outcome:
                    attempt = replace(attempt, progress=replace(attempt.progress, outcome=outcome))
                    self.store.update_task(attempt.task, state=outcome.state, outcome=outcome)
                self.store.put_attempt(attempt, open=False)

    # What users ask for

    def abort(self, tasks: Sequence[str], grace_s: float | None = None) -> None:
        """Stop the tasks that are under way, and end those that are queued. Any other is left as it is."""
        rows = self.store.named(tasks, missing_ok=True)
        for row in rows:
            self.stop(f"{row.id}.{row.attempts}", Stop(Reason.ABORTED, "aborted on request", grace_s))
        self._abort_queued(rows)

    def _abort_queued(self, rows: Sequence[TaskRow]) -> None:
        queued = [row.id for row in rows if row.state is State.QUEUED]
        if queued:
            with self.store.transaction():
                self.store.count_withdrawal()
                self._end_tasks(queued, Outcome(Reason.ABORTED, "aborted while it was queued"))

    def retry(self, task: str) -> int:
        """Queue an ended task again, and return the number of its next attempt. Takes a prefix. Raises Conflict."""
        with self.store.transaction():
            row = self.store.task(task)
            if not row.state.ended:
                raise Conflict(f"task {row.id} is {row.state}", "wait for it, or abort it first")
            if self.store.spec(row.id) is None:
                if row.source == "local":
                    raise InvalidSpec(f"the command of task {row.id} was lost with the database", "submit it again")
                raise InvalidSpec(f"task {row.id} came from {row.source}", "enqueue it again there")
            if failed := self.store.dependencies.first_failed(row.batch):
                problem = f"task {row.id} comes after task {failed.task}, which {failed.state}"
                raise Conflict(problem, "retry that first")
            self.store.update_task(row.id, state=State.QUEUED, outcome=None, ended_at=None, failures=0, interrupts=0)
            self._update_blocked([row.batch, *self.store.dependencies.waiting_for([row.id])])
        return row.attempts + 1

    def check_removable(self, tasks: Collection[str]) -> None:
        """Raise Conflict if any of the tasks is under way, unreported, or awaited by an unwritten sweep."""
        for attempt in self.store.open_attempts.values():
            task = attempt.task
            if task in tasks and attempt.outcome:
                raise Conflict(f"task {task} has yet to be reported to {attempt.queue.source}", "try again later")
            if task in tasks:
                raise Conflict(f"task {task} is {attempt.state}", f"end it first: task-agent abort {task}")
        for sweep in self.store.unwritten_sweeps():
            for task in self.store.dependencies.of(sweep.first_seq):
                if task in tasks:
                    raise Conflict(f"a sweep that comes after task {task} is being stored", "try again later")

    def remove(self, tasks: Sequence[str]) -> None:
        """Delete the tasks' rows, but not their files. Raises Conflict as `check_removable` does."""
        self.check_removable(set(tasks))
        with self.store.transaction():
            # Aborted first, so that a task that comes after one of them does not run without it.
            self._abort_queued(self.store.named(tasks, missing_ok=True))
            self.store.count_withdrawal()
            self.store.remove_tasks(tasks)

    # Endings, and what follows from them

    def _end_attempt(self, attempt: Attempt, outcome: Outcome) -> None:
        row = self.store.task(attempt.task)
        again, failures, interrupts = _next_try(row, attempt, outcome)
        self.store.put_attempt(replace(attempt, again=again))
        self.store.update_task(row.id, failures=failures if again else 0, interrupts=interrupts if again else 0)
        if attempt.progress.output_count or attempt.progress.kept_files:
            self.store.update_task(row.id, has_files=True)
        if again and self.store.has_spec(row.id):
            self.store.update_task(row.id, state=State.QUEUED)
            self.settle_dependencies([row.batch])  # a task that it comes after may have been retried meanwhile
        else:
            self._end_tasks([row.id], outcome, attempt.progress.ended)

    def _end_tasks(self, tasks: Sequence[str], outcome: Outcome, at: Moment | None = None) -> None:
        """End tasks that have no live attempt, and unblock or fail those that come after them."""
        self.store.end_tasks(tasks, outcome, at or self._clock.now())
        waiting = self.store.dependencies.waiting_for(tasks)
        if outcome.state is State.COMPLETED:  # that fails nobody, so their other dependencies need not all be read
            self._update_blocked(waiting)
        else:
            self.settle_dependencies(waiting)

    def settle_dependencies(self, batches: Sequence[int]) -> None:
        """Block, unblock or fail the batches' queued tasks according to their dependencies. Failures cascade."""
        pending = list(batches)
        for batch in pending:
            failed = self.store.dependencies.first_failed(batch)
            if not failed:
                self._update_blocked([batch])
            elif queued := self.store.queued_in(batch):
                outcome = Outcome(Reason.DEPENDENCY_FAILED, f"task {failed.task} {failed.state}")
                self.store.end_tasks(queued, outcome, self._clock.now())
                pending += self.store.dependencies.waiting_for(queued)

    def _update_blocked(self, batches: Sequence[int]) -> None:
        for batch in batches:
            self.store.set_blocked(batch, bool(self.store.dependencies.unfinished(batch, limit=1)))


def _next_try(row: TaskRow, attempt: Attempt, outcome: Outcome) -> tuple[bool, int, int]:
    """Return whether the task runs again after this outcome, and how many retries and requeues it has then used."""
    was_aborted = attempt.stop is not None and attempt.stop.reason is Reason.ABORTED
    if was_aborted or attempt.spec is None or outcome.state is not State.FAILED:
        return False, row.failures, row.interrupts
    if not outcome.reason.is_interruption:
        retries = attempt.queue.retries if attempt.spec.retries is None else attempt.spec.retries
        return row.failures < retries, row.failures + 1, row.interrupts
    if attempt.progress.handle is None:  # its command never started
        return True, row.failures, row.interrupts
    may_requeue = outcome.never_ran or attempt.queue.on_interrupt == "requeue"
    return may_requeue and row.interrupts < MAX_REQUEUES, row.failures, row.interrupts + 1
