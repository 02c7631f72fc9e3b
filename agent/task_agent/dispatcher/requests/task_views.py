"""Building what clients see of tasks and their logs. It needs only the store, so it also works with no daemon."""

import sys
import time
from collections.abc import Callable, Iterator
from itertools import pairwise

from msgspec.structs import asdict, replace

from task_agent.dispatcher.coroutines import CHUNK
from task_agent.dispatcher.store import Store, TaskRow
from task_agent.model.attempt import Attempt, Reason, State
from task_agent.model.errors import InvalidSpec
from task_agent.model.logs import Chunk, Cursor
from task_agent.model.secrets import mask_secrets, task_secrets
from task_agent.model.task import InPlace
from task_agent.model.views import AttemptView, TaskDetail, TaskView
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import boot_id
from task_agent.node.logs.reading import read_log
from task_agent.node.paths import Paths
from task_agent.protocol.messages import ListTasks, ReadLog


class TaskViews:
    """Reads tasks from the store.

    `why_queued` says what holds up a task that is ready to run, and `why_stalled` what holds up a live attempt.
    """

    def __init__(
        self,
        paths: Paths,
        store: Store,
        why_queued: Callable[[TaskRow], str],
        why_stalled: Callable[[Attempt], str | None] = lambda attempt: None,
    ) -> None:
        self._paths = paths
        self._store = store
        self._why_queued, self._why_stalled = why_queued, why_stalled

    def list_tasks(self, request: ListTasks) -> list[TaskView]:
        return oldest_first({seq: view for page in self.pages(request) for seq, view in page.items()})

    def summary(self, row: TaskRow, waiting: str | None = None) -> TaskView:
        """Return the task as `ls` shows it. Pass `waiting` if the reason why it waits is known already."""
        attempt = None if row.state is State.QUEUED else self._store.attempt(row.id, row.attempts)
        outcome = row.outcome if row.state.ended else None
        last_phase = attempt.progress.phases[-1:] if attempt and attempt.outcome and row.ended_at else ()
        return TaskView(
            id=row.id,
            name=row.name,
            queue=row.queue,
            state=row.state,
            reason=outcome.reason if outcome else None,
            message=outcome.message if outcome else "",
            exit_code=outcome.exit_code if outcome else None,
            worker=attempt.worker if attempt else None,
            gpus=tuple(gpu.id for gpu in attempt.gpus) if attempt else (),
            workdir=attempt.progress.workdir if attempt else None,
            attempts=row.attempts,
            submitted_at=row.submitted_at,
            started_at=attempt.progress.started_at if attempt else None,
            ended_at=last_phase[0].started_at if last_phase else row.ended_at,  # the clean-up is not its time
            waiting=self._waiting(row, attempt) if waiting is None else waiting,
        )

    def _waiting(self, row: TaskRow, attempt: Attempt | None) -> str:
        """Return the text of the field `waiting`, which is empty unless something holds the task up."""
        if row.state is not State.QUEUED:
            return (self._why_stalled(attempt) or attempt.progress.waiting) if attempt and not attempt.outcome else ""
        if row.blocked:
            unfinished = self._store.dependencies.unfinished(row.batch, limit=9)
            return f"it comes after task {', '.join(unfinished[-8:])}{' and more' * (len(unfinished) > 8)}"
        return self._why_queued(row)

    def pages(self, request: ListTasks) -> Iterator[dict[int, TaskView]]:
        """Yield the tasks to list, by sequence number, in pages that are each quick to read."""
        beyond = self._store.task(request.after).seq if request.after and request.oldest else None
        wanted = request.limit or sys.maxsize
        while wanted > 0:
            rows = self._store.tasks(request.states, request.queue, min(wanted, CHUNK), request.oldest, beyond)
            yield self._summaries(rows)
            if len(rows) < CHUNK:
                break
            beyond, wanted = rows[-1].seq, wanted - len(rows)
        # However many newer ones wait, those that are under way are listed.
        live = [state for state in (State.PREPARING, State.RUNNING) if state in (request.states or State)]
        if live and not request.oldest:
            yield self._summaries(self._store.tasks(live, request.queue))

    def _summaries(self, rows: list[TaskRow]) -> dict[int, TaskView]:
        reasons: dict[object, str] = {}  # one for each kind of queued task, not one for each task
        views = {}
        for row in rows:
            kind = row.batch if row.blocked else (row.queue, row.source, row.resources)
            if row.state is State.QUEUED and kind not in reasons:
                reasons[kind] = self._waiting(row, None)
            views[row.seq] = self.summary(row, reasons[kind] if row.state is State.QUEUED else None)
        return views

    def detail(self, task: str) -> TaskDetail:
        """Return the task as `show` shows it. Raises NoSuchTask."""
        row = self._store.task(task)
        stored = (self._store.attempt(row.id, number) for number in range(1, row.attempts + 1))
        attempts = [attempt for attempt in stored if attempt]
        last = attempts[-1] if attempts else None
        spec = self._store.spec(row.id) or (last.spec if last else None)
        return TaskDetail(
            **asdict(self.summary(row)),
            command=mask_secrets(spec.command.argv("python"), task_secrets(spec)) if spec else (),
            in_place=bool(spec and isinstance(spec.code, InPlace)),
            after=tuple(self._store.dependencies.of(row.batch)),
            output_dir=str(AttemptFolder.of(self._paths, f"{row.id}.1").output),
            outputs=last.progress.outputs if last else (),
            output_count=last.progress.output_count if last else 0,
            outputs_in=last.progress.outputs_in if last else None,
            left_behind=spec.left_behind if spec else (),
            history=tuple(self._attempt_view(attempt) for attempt in attempts),
        )

    def _attempt_view(self, attempt: Attempt) -> AttemptView:
        progress, outcome = attempt.progress, attempt.outcome
        marks = [*((phase.name, phase.started_at) for phase in progress.phases), ("", progress.ended_at or time.time())]
        phases: dict[str, float] = {}
        for (name, began), (_, ended) in pairwise(marks):
            phases[name] = round(phases.get(name, 0) + max(0, ended - began), 4)  # the clock may have been set back
        return AttemptView(
            number=attempt.number,
            state=attempt.state,
            reason=outcome.reason if outcome else None,
            exit_code=outcome.exit_code if outcome else None,
            worker=attempt.worker,
            gpus=tuple(gpu.id for gpu in attempt.gpus),
            folder=str(self._folder(attempt).path),
            phases=phases,
            facts=progress.facts,
        )

    def log_reader(self, request: ReadLog) -> Callable[[], Chunk]:
        """Look the task up now, and return a function that reads the next chunk of its log, on any thread."""
        row, cursor = self._store.task(request.task), request.cursor
        if not (request.later_attempts or request.follow) and cursor.attempt > max(row.attempts, 1):
            raise InvalidSpec(f"task {row.id} has had {row.attempts} attempts", "leave --attempt out to see them all")
        attempt = self._store.attempt(row.id, cursor.attempt)
        if attempt is None:
            waiting = "" if row.state.ended else f"queued: {self._waiting(row, None)}"
            return lambda: Chunk(b"", cursor, done=row.state.ended, activity=waiting)
        folder, outcome = self._folder(attempt), attempt.outcome
        interrupted = outcome.reason is Reason.INTERRUPTED if outcome else attempt.progress.boot_id != boot_id()
        phases = attempt.progress.phases
        phase = (phases[-1].name if phases else "starting") if attempt.state is State.PREPARING else ""
        activity = self._waiting(row, attempt) or phase
        is_last = row.state.ended and cursor.attempt >= row.attempts

        def read() -> Chunk:
            chunk = read_log(folder, cursor, outcome is not None, keep_zeros=not interrupted)
            if not chunk.data and folder.has_format_1:  # its records may have been moved since the look-up
                chunk = read_log(self._folder(attempt), cursor, outcome is not None, keep_zeros=not interrupted)
            if not chunk.done:
                return replace(chunk, activity=activity)
            return Chunk(b"", Cursor(cursor.attempt + 1), done=is_last) if request.later_attempts else chunk

        return read

    def _folder(self, attempt: Attempt) -> AttemptFolder:
        folder = AttemptFolder.of(self._paths, attempt.id)
        # No daemon has migrated this state folder yet.
        return folder._replace(path=folder.workspace) if self._store.db.format_on_disk == 1 else folder


def oldest_first(views: dict[int, TaskView]) -> list[TaskView]:
    """Return the views in the order of their keys, which are the tasks' sequence numbers."""
    return [views[seq] for seq in sorted(views)]
