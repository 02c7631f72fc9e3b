"""The queues that are being served. Applies each change of the settings or the GPUs to workers and sources."""

import logging
from collections.abc import Callable, Iterator

from task_agent.dispatcher.active_settings import ActiveSettings
from task_agent.dispatcher.scheduling.gpus import GpuMonitor
from task_agent.dispatcher.scheduling.placement import Placement, place_all
from task_agent.dispatcher.sources.contract import WorkerInfo
from task_agent.dispatcher.sources.manager import SourceManager
from task_agent.dispatcher.store import Store
from task_agent.dispatcher.worker_pool import WorkerPool
from task_agent.model.attempt import Attempt, State
from task_agent.model.errors import InvalidSpec, on_one_line
from task_agent.model.settings import Settings
from task_agent.model.units import format_list
from task_agent.protocol.loop import Loop

MAX_NAMED_TASKS = 8
log = logging.getLogger(__name__)


class Queues:
    def __init__(
        self,
        loop: Loop,
        store: Store,
        config: ActiveSettings,
        gpus: GpuMonitor,
        workers: WorkerPool,
        sources: SourceManager,
    ) -> None:
        self._store, self._config, self._gpus, self._workers, self._sources = store, config, gpus, workers, sources
        self.placements: dict[str, Placement] = {}  # by the queue's name
        self.notices: list[str] = []  # about queues that the last start or reload removed, and stranded tasks
        self._sources_updated_for: tuple[int, list[str]] | None = None  # the store's revision, and the workers' names
        config.on_change, gpus.on_change = self._reconfigure, self._place
        self._configure()
        store.retry_after_rebuild(self._update_notices)
        loop.every(2, config.drop_abandoned_profiles)
        loop.every(5, self._detect_missing_gpus)

    def reload(self, load: Callable[[], Settings] | None = None) -> list[str]:
        """Read the configuration files again, and return the notices. Raises InvalidConfig."""
        self._config.reload(load)
        self._update_notices()
        return self.notices

    def local_names(self) -> list[str]:
        """Return the names of the queues to which tasks can be submitted."""
        return [name for name, each in self.placements.items() if self._sources.takes_submissions(each.queue)]

    def problem(self, name: str) -> str | None:
        """Return why the queue can start no task, if there is a reason."""
        placement = self.placements.get(name)
        if not placement:
            return f'the queue "{name}" is no longer configured; the task is kept until it is again'
        problem = placement.problem or self._sources.problem(placement.queue) or self._workers.queue_problem(name)
        return on_one_line(problem) if problem else None

    def update_sources(self) -> None:
        """Give each source its open attempts and its workers, if they may have changed."""
        state = self._store.revision, list(self._workers.by_name)
        if self._sources_updated_for == state:
            return
        succeeded = []
        for kind in self._sources.by_kind:
            attempts = [attempt for attempt in self._store.open_attempts.values() if attempt.queue.source == kind]
            succeeded.append(self._sources.update(kind, attempts, list(self._workers_of(kind, attempts))))
        self._sources_updated_for = state if all(succeeded) else None

    def _workers_of(self, kind: str, attempts: list[Attempt]) -> Iterator[WorkerInfo]:
        for worker in self._workers.by_name.values():
            serves = [name for name, queue in worker.queues.items() if queue.source == kind]
            has_attempts_of = {attempt.queue.name for attempt in attempts if attempt.worker == worker.name}
            if serves or has_attempts_of:
                yield WorkerInfo(worker.name, worker.gpus, (*serves, *sorted(has_attempts_of.difference(serves))))
        for name, placement in self.placements.items():
            if placement.queue.source == kind and placement.pool and not placement.groups:
                yield WorkerInfo(placement.pool_name, placement.pool, (name,))

    def _reconfigure(self) -> None:
        self._configure()
        self._gpus.detect_again()

    def _configure(self) -> None:
        queues, metrics = self._config.queues, self._config.agent.metrics
        self._workers.other_children = [("metrics", metrics.address, str(metrics.port))] if metrics.port else []
        self._gpus.configure(self._config.agent.gpus)
        self._place()
        # A source that has no queue left still has to report its open attempts.
        kinds = {queue.source for queue in queues} | self._sources.by_kind.keys()
        kinds |= {attempt.queue.source for attempt in self._store.open_attempts.values()}
        for kind in kinds:
            self._sources.configure(kind, [queue for queue in queues if queue.source == kind])
        log.info("serving %s", ", ".join(self.placements))

    def _place(self) -> None:
        self.placements = place_all(self._config.queues, self._gpus.inventory)
        self._workers.configure(self.placements)
        self._sources_updated_for = None

    def _detect_missing_gpus(self) -> None:
        """Detect the GPUs again while any is missing, since a driver may come up after the daemon has."""
        has_undetected = any(not gpu.name for gpu in self._gpus.inventory.gpus)
        if has_undetected or any(each.problem for each in self.placements.values()):
            self._gpus.detect_again()

    def _update_notices(self) -> None:
        counts = self._store.queued_counts()
        removed = {*self._config.removed_queues, *counts} - self.placements.keys()
        self.notices = [self._removal_notice(name, counts.get(name, 0)) for name in sorted(removed)]
        for name, count in counts.items():
            if name in self.placements:
                self.notices += self._stranding_notices(name, count)
        for notice in self.notices:
            log.warning("%s", notice)

    def _removal_notice(self, name: str, queued: int) -> str:
        line = f'the queue "{name}" has been removed'
        if name == "default":
            line += " (it is built in only while queues.d has no file; default.conf with `gpu_groups = auto` keeps it)"
        if queued:
            line += f", which strands {self._name_queued_tasks(name, queued)} until it is configured again"
        return line

    def _stranding_notices(self, name: str, queued: int) -> Iterator[str]:
        """Yield a line for each kind of queued task that this queue, though still configured, can no longer run."""
        placement = self.placements[name]
        if name not in self.local_names():
            tasks = self._name_queued_tasks(name, queued)
            yield f'the queue "{name}" now takes its tasks from {placement.queue.source}, which strands {tasks}'
            return
        for task, resources in self._store.heads(name):
            try:
                placement.demand(task, resources.gpus)
            except InvalidSpec as error:
                yield f"task {task} is stranded, with any like it: {error.message}"

    def _name_queued_tasks(self, queue: str, count: int) -> str:
        first = [row.id for row in self._store.tasks([State.QUEUED], queue, MAX_NAMED_TASKS, oldest=True)]
        return f"task {format_list(first, count)}"
