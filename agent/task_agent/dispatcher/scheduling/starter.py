"""Starting the next task: collect the sources' offers, ask the scheduler, lease the GPUs, and claim the task."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from task_agent.dispatcher import task_files
from task_agent.dispatcher.scheduling.scheduler import Demand, Group, Lease, schedule
from task_agent.dispatcher.store import StoreDamaged
from task_agent.dispatcher.store.files import OLDER_COPY
from task_agent.model.attempt import Attempt, Gpu, State
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.settings import QueueSettings
from task_agent.node.attempts.folder import AttemptFolder

if TYPE_CHECKING:
    from task_agent.dispatcher.dispatcher import Dispatcher

Lane = tuple[str, int | None]  # a queue, and the GPUs that a task asks for. Lanes of equal priority take turns.


class TaskStarter:
    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher, self._paths, self._store = dispatcher, dispatcher.paths, dispatcher.store
        self._queues, self._sources, self._gpus = dispatcher.queues, dispatcher.sources, dispatcher.gpus
        self._last_turn: dict[Lane, int] = {}

    def start_next(self) -> None:
        """Lease GPUs for at most one task, and ask its source to claim it."""
        dispatcher = self._dispatcher
        if dispatcher.gate.is_paused or dispatcher.recovery.in_doubt:
            return
        lanes = dict(self._demands())
        leases = [Lease(each.queue.name, each.worker, each.gpus, each.queue.slots) for each in self._store.leases()]
        decision = schedule(list(lanes), leases, [Gpu(id) for id in self._gpus.problems()])
        if decision is None:
            return
        dispatcher.folder_modes.restore()
        if dispatcher.gate.blocked_reason():
            return
        demand, group = decision
        is_leased_already = any(lease.worker == group.worker for lease in leases)
        if not is_leased_already and self._gpus.needs_reading(group.gpus):
            return self._gpus.start_reading()  # somebody may have started on them; its end is an event that retries
        self._gpus.note_lease(group.gpus)
        try:
            attempt = self._lease(demand.task, self._queues.placements[demand.queue].queue, group)
        except StoreDamaged:
            return dispatcher.loop.soon(dispatcher.recovery.step)
        except (TaskAgentError, OSError) as error:
            return self._sources.postpone(demand.task, demand.queue, error)
        self._last_turn[lanes[demand]] = max(self._last_turn.values(), default=0) + 1
        if not self._sources.takes_submissions(attempt.queue):  # its source may put files there before it answers
            with suppress(OSError):  # tried again with the answer, where a failure is handled
                AttemptFolder.of(self._paths, attempt.id).create()
        self._sources.claim(attempt)

    def _lease(self, task: str, queue: QueueSettings, group: Group) -> Attempt:
        row = self._store.find(task)
        if self._sources.takes_submissions(queue):
            # The last defence against running a task twice, should the checks of the database have missed something.
            has_run = row and AttemptFolder.of(self._paths, f"{task}.{row.attempts + 1}").progress.exists()
            if not row or row.state is not State.QUEUED or has_run:
                self._store.db.raise_damage(OLDER_COPY)
        elif self._store.has_spec(task):
            raise InvalidSpec("a task that was submitted on this machine has the same id")
        if not (row and row.attempts):
            task_files.move_foreign_folders_aside(self._paths, task)
        return self._dispatcher.lifecycle.lease(task, queue, group)

    def _demands(self) -> Iterator[tuple[Demand, Lane]]:
        """Yield each task that could start if there were room."""
        taken = {attempt.task for attempt in self._store.open_attempts.values()}
        for name, placement in self._queues.placements.items():
            for offer in self._sources.offers(placement.queue):
                if offer.task in taken:
                    continue
                lane = name, offer.gpus
                try:
                    demand = placement.demand(offer.task, offer.gpus, self._last_turn.get(lane, 0))
                except InvalidSpec:  # it waits for a reload that makes room for it, and `show` says so
                    continue
                if not (demand.pool and self._dispatcher.workers.queue_problem(name)):
                    yield self._without_failing_workers(demand), lane

    def _without_failing_workers(self, demand: Demand) -> Demand:
        workers, queue = self._dispatcher.workers, demand.queue
        starting = workers.starting(queue)
        groups = [g for g in demand.groups if g.worker in starting or not workers.queue_problem(queue, g.worker)]
        # A group that is made on demand may have a worker already, and that may be silent.
        return replace(demand, groups=tuple(groups), awaited_workers=(*starting, *workers.silent()))
