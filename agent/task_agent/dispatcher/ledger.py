"""Every change of a task's or an attempt's state, each in one transaction."""

import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from task_agent.dispatcher.scheduler import Group
from task_agent.dispatcher.store import Store, StoreFailed
from task_agent.host.processes import boot_id
from task_agent.model.attempt import Attempt, Outcome, Progress, Reason, State, Stop
from task_agent.model.errors import InvalidSpec
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec

MAX_REQUEUES = 3


class Ledger:
    """A task that was submitted here has its spec in the database, and waits there between attempts.

    Any other waits at its source. It is known here from its first claim on, and has the state of its last attempt.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def live(self) -> list[Attempt]:
        return [attempt for attempt in self.store.open_attempts.values() if not attempt.outcome]

    def open_attempt_of(self, task: str) -> Attempt | None:
        return next((attempt for attempt in self.store.open_attempts.values() if attempt.task == task), None)

    def submit(self, specs: Sequence[TaskSpec], queue: QueueSettings, after: Sequence[str]) -> list[str]:
        with self.store.transaction():
            needed = [self.store.task(id).id for id in after]
            ids = [self.store.add_task(None, queue.source, queue.name, time.time(), spec) for spec in specs]
            for id in ids if needed else ():
                for needs in needed:
                    self.store.add_dependency(id, needs)
                self._review([id])
        return ids

    def lease(self, task: str, queue: QueueSettings, group: Group) -> Attempt:
        """Journals the intent to take a task. From here to the attempt's end, its GPUs are nobody else's."""
        now = time.time()
        with self.store.transaction():
            row = self.store.find(task) or self.store.task(self.store.add_task(task, queue.source, queue.name, now))
            progress = Progress(boot_id=boot_id())
            attempt = Attempt(task, row.attempts + 1, queue, group.worker, group.gpus, now, progress=progress)
            self.store.put_attempt(attempt)
            self.store.change(task, state=State.PREPARING, queue=queue.name, attempts=attempt.number, ended_at=None)
        return attempt

    def claimed(self, id: str, spec: TaskSpec) -> None:
        attempt = self.store.open_attempts[id]
        with self.store.transaction():
            self.store.put_attempt(replace(attempt, spec=spec))
            self.store.change(attempt.task, name=spec.name, outcome=None)

    def unclaimed(self, id: str) -> None:
        attempt = self.store.open_attempts[id]
        with self.store.transaction():
            self.store.remove_attempt(attempt)
            if earlier := self.store.attempt(attempt.task, attempt.number - 1):
                ended_at = earlier.progress.ended_at
                self.store.change(attempt.task, state=earlier.state, attempts=earlier.number, ended_at=ended_at)
            else:
                self.store.remove_task(attempt.task)

    def advance(self, id: str, progress: Progress) -> None:
        """Takes in a worker's record. The attempt's folder has it too, so only the end needs to be durable here."""
        attempt = self.store.open_attempts.get(id)
        if attempt is None or attempt.outcome or attempt.progress == progress:
            return
        attempt = replace(attempt, progress=progress)
        with self.store.transaction(durable=attempt.outcome is not None):
            if attempt.outcome:
                self._end_attempt(attempt, attempt.outcome)
            else:
                self.store.put_attempt(attempt)
                self.store.change(attempt.task, state=attempt.state)

    def stop(self, id: str, stop: Stop) -> None:
        attempt = self.store.open_attempts.get(id)
        if attempt and not attempt.outcome:
            attempt = replace(attempt, stop=stop.after(attempt.stop, attempt.queue.stop_grace_s))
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
        """A task that has ended stays as it is."""
        rows = [self.store.task(task) for task in tasks]
        for row in rows:
            self.stop(f"{row.id}.{row.attempts}", Stop(Reason.ABORTED, "aborted on request", grace_s))
        with self.store.transaction():
            queued = [row.id for row in rows if row.state is State.QUEUED]
            for task in queued:
                self._end_task(task, Outcome(Reason.ABORTED, "aborted while it was queued"))
            self._review([waiting for task in queued for waiting in self.store.waiting_for(task)])

    def retry(self, task: str) -> int:
        """Queues an ended task again, and returns the number that its next attempt will have."""
        with self.store.transaction():
            row = self.store.task(task)
            if not row.state.ended:
                raise InvalidSpec(f"task {task} is {row.state}", "wait for it, or abort it first")
            if self.store.spec(task) is None:
                raise InvalidSpec(f"task {task} came from {row.source}", "enqueue it again there")
            for needed in self.store.needs(task):
                if needed.state in (State.FAILED, State.STOPPED):
                    raise InvalidSpec(
                        f"task {task} comes after task {needed.id}, which {needed.state}", "retry that first"
                    )
            self.store.change(task, state=State.QUEUED, outcome=None, ended_at=None, failures=0, interrupts=0)
            self._review([task, *self.store.waiting_for(task)])
        return row.attempts + 1

    def remove(self, task: str) -> None:
        with self.store.transaction():
            row = self.store.task(task)
            if attempt := self.open_attempt_of(task):
                if attempt.outcome:
                    raise InvalidSpec(f"task {task} has yet to be reported to {row.source}", "try again later")
                raise InvalidSpec(f"task {task} is {row.state}", f"end it first: task-agent abort {task}")
            self.abort([task])  # so that what waits for it does not run without it
            self.store.remove_task(task)

    def _end_attempt(self, attempt: Attempt, outcome: Outcome) -> None:
        row = self.store.task(attempt.task)
        counters = {"failures": row.failures, "interrupts": row.interrupts}
        retries = (
            attempt.queue.retries if attempt.spec is None or attempt.spec.retries is None else attempt.spec.retries
        )
        aborted = attempt.stop is not None and attempt.stop.reason is Reason.ABORTED
        if aborted or attempt.spec is None or outcome.state is not State.FAILED:
            again = False
        elif not outcome.reason.interrupts:
            counters["failures"] += 1
            again = row.failures < retries
        elif attempt.progress.handle is None:  # its command never started
            again = True
        else:
            counters["interrupts"] += 1
            again = (outcome.never_ran or attempt.queue.on_interrupt == "requeue") and row.interrupts < MAX_REQUEUES
        self.store.put_attempt(replace(attempt, again=again))
        self.store.change(attempt.task, **(counters if again else dict.fromkeys(counters, 0)))
        if attempt.progress.output_count:
            self.store.change(attempt.task, has_files=True)
        if again and self.store.spec(attempt.task):
            self.store.change(attempt.task, state=State.QUEUED)
        else:
            self._end_task(attempt.task, outcome)
            self._review(self.store.waiting_for(attempt.task))

    def _end_task(self, task: str, outcome: Outcome) -> None:
        self.store.change(task, state=outcome.state, outcome=outcome, ended_at=time.time(), blocked=False)

    def _review(self, waiting: list[str]) -> None:
        """Frees or fails queued tasks according to those that they come after, and so on down the line."""
        for task in waiting:
            needed = self.store.needs(task)
            if not (bad := [row for row in needed if row.state in (State.FAILED, State.STOPPED)]):
                self.store.change(task, blocked=any(row.state is not State.COMPLETED for row in needed))
            elif self.store.task(task).state is State.QUEUED:
                self._end_task(task, Outcome(Reason.DEPENDENCY_FAILED, f"task {bad[0].id} {bad[0].state}"))
                waiting.extend(self.store.waiting_for(task))
