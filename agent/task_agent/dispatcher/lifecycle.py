"""Every change of a task's or an attempt's state, each in one transaction."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from task_agent.dispatcher.requests.file_use import tasks_used_by
from task_agent.dispatcher.requests.sweeps import next_tasks, sweep_size
from task_agent.dispatcher.scheduling.scheduler import Group
from task_agent.dispatcher.store import NewTask, Store, StoreFailed, Submission, Sweep, TaskRow
from task_agent.model.attempt import Attempt, Moment, Outcome, Progress, Reason, State, Stop
from task_agent.model.errors import InvalidSpec
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths

MAX_REQUEUES = 3


def as_number(task: str) -> int:
    """The id as a number, if a local task could have it, and otherwise 0."""
    return int(task) if task.isascii() and task.isdecimal() and len(task) < 19 and task[0] != "0" else 0


class Ledger:
    """A task that was submitted here has its spec in the database, and waits there between attempts.

    Any other waits at its source. It is known here from its first claim on, and has the state of its last attempt.
    """

    def __init__(self, store: Store, paths: Paths, clock: Clock) -> None:
        self.store = store
        self._paths, self._clock = paths, clock

    def live(self) -> list[Attempt]:
        """The attempts that have not ended. The last thing that they do, syncing their files, needs no GPU."""
        return [attempt for attempt in self.store.open_attempts.values() if not attempt.outcome]

    def leases(self) -> list[Attempt]:
        """The attempts that hold GPUs or a slot."""
        return [attempt for attempt in self.store.open_attempts.values() if attempt.holds_gpus]

    def submit(self, specs: Sequence[TaskSpec], submission: Submission, after: Sequence[str]) -> list[str]:
        """Queues the tasks, and returns their ids. `after` has whole ids."""
        with self.store.transaction():
            batch = self.store.reserve_seqs(len(specs))
            self.store.dependencies.add(batch, after)
            tasks = [NewTask(seq, str(seq), spec) for seq, spec in enumerate(specs, batch)]
            self._add(tasks, submission, batch)
        return [task.id for task in tasks]

    def accept_sweep(
        self, template: TaskSpec, grid: dict[str, tuple[str, ...]], submission: Submission, after: Sequence[str]
    ) -> Sweep:
        """Accepts all its tasks at once, and gives them their ids. `write_sweep` gives them their rows."""
        size = sweep_size(grid)
        with self.store.transaction():
            self.store.db.count(last_sweep=1)
            sweep = Sweep(
                self.store.db.counters.last_sweep, self.store.reserve_seqs(size), size, submission, template, grid
            )
            self.store.put_sweep(sweep, unwritten=size)
            self.store.dependencies.add(sweep.first_seq, after)
        return sweep

    def write_sweep(self, sweep: Sweep) -> int:
        """Writes the next few of its tasks that have no row yet, and returns how many are left."""
        if unwritten := self.store.unwritten(sweep.first_seq):
            tasks = next_tasks(sweep, sweep.size - unwritten)
            unwritten -= len(tasks)
            with self.store.transaction():
                self._add(tasks, sweep.submission, sweep.first_seq, sweep.id)
                self.store.put_sweep(sweep, unwritten)
        return unwritten

    def _add(self, tasks: Sequence[NewTask], submission: Submission, batch: int, sweep: int | None = None) -> None:
        blocked = bool(self.store.dependencies.unfinished(batch, limit=1))
        self.store.add_tasks(tasks, submission, batch, sweep, blocked)
        for task in tasks:
            assert task.spec
            self.note_file_use(task.id, task.spec, submission.paths)
        self.review([batch])

    def note_file_use(self, task: str, spec: TaskSpec, real_paths: Sequence[str] = ()) -> None:
        if used := tasks_used_by(spec, self._paths, real_paths):
            self.store.file_uses.add((task, other) for other in used)

    def lease(self, task: str, queue: QueueSettings, group: Group) -> Attempt:
        """Journals the intent to take a task. From here until the attempt releases them, its GPUs are nobody else's."""
        now = self._clock.wall()
        with self.store.transaction():
            row = self.store.find(task) or self.add_foreign(task, Submission(queue.source, queue.name, now))
            progress = Progress(boot_id=self._clock.boot_id())
            attempt = Attempt(task, row.attempts + 1, queue, group.worker, group.gpus, now, progress=progress)
            self.store.put_attempt(attempt)
            self.store.change(task, state=State.PREPARING, queue=queue.name, attempts=attempt.number, ended_at=None)
        return attempt

    def add_foreign(self, task: str, submission: Submission) -> TaskRow:
        """Gives a row to a task whose id is its source's. If that id is a number, no local task will get it."""
        count = max(1, as_number(task) - self.store.db.counters.last_seq)
        seq = self.store.reserve_seqs(count) + count - 1
        self.store.add_tasks([NewTask(seq, task)], submission, batch=seq)
        return self.store.task(task)

    def claimed(self, id: str, spec: TaskSpec) -> None:
        attempt = self.store.open_attempts[id]
        with self.store.transaction():
            self.store.put_attempt(replace(attempt, spec=spec))
            self.store.change(attempt.task, name=spec.name, outcome=None)
            self.note_file_use(attempt.task, spec)

    def unclaimed(self, id: str) -> None:
        """Undoes the lease."""
        attempt = self.store.open_attempts[id]
        with self.store.transaction():
            self.store.remove_attempt(attempt)
            if self.store.has_spec(attempt.task):
                self.store.change(attempt.task, state=State.QUEUED, attempts=attempt.number - 1)
                if attempt.stop and attempt.stop.reason is Reason.ABORTED:
                    self._withdraw([self.store.task(attempt.task)])
            elif earlier := self.store.attempt(attempt.task, attempt.number - 1):
                ended_at = earlier.progress.ended_at
                self.store.change(attempt.task, state=earlier.state, attempts=earlier.number, ended_at=ended_at)
            else:
                self.store.remove_tasks([attempt.task])

    def advance(self, id: str, progress: Progress) -> None:
        """Takes in a worker's record. The attempt's folder has it too, so only the end needs to be durable here."""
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
                    self.store.change(attempt.task, state=attempt.state)

    def stop(self, id: str, stop: Stop) -> None:
        attempt = self.store.open_attempts.get(id)
        if attempt and not attempt.outcome:
            attempt = replace(attempt, stop=stop.merged_with(attempt.stop, attempt.queue.stop_grace_s))
            with suppress(StoreFailed), self.store.transaction():
                self.store.put_attempt(attempt)
            # Also if that failed: the task that fills the disk is the one that most needs stopping.
            self.store.open_attempts[id] = attempt

    def reported(self, id: str, outcome: Outcome | None = None) -> None:
        if attempt := self.store.open_attempts.get(id):
            with self.store.transaction():
                if outcome:
                    attempt = replace(attempt, progress=replace(attempt.progress, outcome=outcome))
                    self.store.change(attempt.task, state=outcome.state, outcome=outcome)
                self.store.put_attempt(attempt, open=False)

    def abort(self, tasks: Sequence[str], grace_s: float | None = None) -> None:
        """Takes whole ids. A task that has ended, or was removed, stays as it is."""
        rows = self.store.named(tasks, missing_ok=True)
        for row in rows:
            self.stop(f"{row.id}.{row.attempts}", Stop(Reason.ABORTED, "aborted on request", grace_s))
        self._withdraw(rows)

    def _withdraw(self, rows: Sequence[TaskRow]) -> None:
        if queued := [row.id for row in rows if row.state is State.QUEUED]:
            with self.store.transaction():
                self.store.db.count(withdrawals=1)
                self.end(queued, Outcome(Reason.ABORTED, "aborted while it was queued"))

    def retry(self, task: str) -> int:
        """Queues an ended task again, and returns the number that its next attempt will have."""
        with self.store.transaction():
            row = self.store.task(task)
            if not row.state.ended:
                raise InvalidSpec(f"task {row.id} is {row.state}", "wait for it, or abort it first")
            if self.store.spec(row.id) is None:
                if row.source == "local":
                    raise InvalidSpec(f"the command of task {row.id} was lost with the database", "submit it again")
                raise InvalidSpec(f"task {row.id} came from {row.source}", "enqueue it again there")
            if obstacle := self.store.dependencies.obstacle(row.batch):
                raise InvalidSpec(
                    f"task {row.id} comes after task {obstacle[0]}, which {obstacle[1]}", "retry that first"
                )
            self.store.change(row.id, state=State.QUEUED, outcome=None, ended_at=None, failures=0, interrupts=0)
            self._update_blocked([row.batch, *self.store.dependencies.waiting_for([row.id])])
        return row.attempts + 1

    def check_removable(self, tasks: Collection[str]) -> None:
        """Raises InvalidSpec if one of them is under way."""
        for attempt in self.store.open_attempts.values():
            task = attempt.task
            if task in tasks and attempt.outcome:
                raise InvalidSpec(f"task {task} has yet to be reported to {attempt.queue.source}", "try again later")
            if task in tasks:
                raise InvalidSpec(f"task {task} is {attempt.state}", f"end it first: task-agent abort {task}")
        for sweep in self.store.unwritten_sweeps():
            for task in self.store.dependencies.of(sweep.first_seq):
                if task in tasks:
                    raise InvalidSpec(f"a sweep that comes after task {task} is being stored", "try again later")

    def remove(self, tasks: Sequence[str]) -> None:
        """Takes whole ids."""
        self.check_removable(set(tasks))
        with self.store.transaction():
            self._withdraw(
                self.store.named(tasks, missing_ok=True)
            )  # so that what waits for one does not run without it
            self.store.db.count(withdrawals=1)
            self.store.remove_tasks(tasks)

    def _end_attempt(self, attempt: Attempt, outcome: Outcome) -> None:
        row = self.store.task(attempt.task)
        counters = {"failures": row.failures, "interrupts": row.interrupts}
        retries = (
            attempt.queue.retries if attempt.spec is None or attempt.spec.retries is None else attempt.spec.retries
        )
        aborted = attempt.stop is not None and attempt.stop.reason is Reason.ABORTED
        if aborted or attempt.spec is None or outcome.state is not State.FAILED:
            again = False
        elif not outcome.reason.is_interruption:
            counters["failures"] += 1
            again = row.failures < retries
        elif attempt.progress.handle is None:  # its command never started
            again = True
        else:
            counters["interrupts"] += 1
            again = (outcome.never_ran or attempt.queue.on_interrupt == "requeue") and row.interrupts < MAX_REQUEUES
        self.store.put_attempt(replace(attempt, again=again))
        self.store.change(attempt.task, **(counters if again else dict.fromkeys(counters, 0)))
        if attempt.progress.output_count or attempt.progress.kept_files:
            self.store.change(attempt.task, has_files=True)
        if again and self.store.has_spec(attempt.task):
            self.store.change(attempt.task, state=State.QUEUED)
        else:
            self.end([attempt.task], outcome, attempt.progress.ended)

    def end(self, tasks: Sequence[str], outcome: Outcome, at: Moment | None = None) -> None:
        """Ends tasks that have no live attempt, and frees or fails those that come after them."""
        self.store.end_tasks(tasks, outcome, at or self._clock.now())
        waiting = self.store.dependencies.waiting_for(tasks)
        if outcome.state is State.COMPLETED:  # which fails nobody, so their other dependencies need not all be read
            self._update_blocked(waiting)
        else:
            self.review(waiting)

    def review(self, batches: Sequence[int]) -> None:
        """Frees or fails their queued tasks according to those that they come after, and so on down the line."""
        pending = list(batches)
        for batch in pending:
            if not (obstacle := self.store.dependencies.obstacle(batch)):
                self._update_blocked([batch])
            elif queued := self.store.queued_in(batch):
                outcome = Outcome(Reason.DEPENDENCY_FAILED, f"task {obstacle[0]} {obstacle[1]}")
                self.store.end_tasks(queued, outcome, self._clock.now())
                pending += self.store.dependencies.waiting_for(queued)

    def _update_blocked(self, batches: Sequence[int]) -> None:
        for batch in batches:
            self.store.set_blocked(batch, bool(self.store.dependencies.unfinished(batch, limit=1)))
