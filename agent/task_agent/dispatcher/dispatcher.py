"""The dispatcher proper: from settings, offers and leases to claims."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache

from task_agent.dispatcher import queues as queue_changes
from task_agent.dispatcher.recovery import state_folder
from task_agent.dispatcher import task_files
from task_agent.dispatcher.circus_client import CircusControl
from task_agent.dispatcher.active_settings import Configuration
from task_agent.dispatcher.coroutines import Job, Jobs
from task_agent.dispatcher.lifecycle import Ledger
from task_agent.dispatcher.recovery.database import Recovery
from task_agent.dispatcher.scheduling.gpus import Detection, GpuWatch, detect, survey
from task_agent.dispatcher.scheduling.placement import Machine, Placement, place_all
from task_agent.dispatcher.scheduling.scheduler import Demand, Group, Lease, schedule
from task_agent.dispatcher.sources.contract import WorkerInfo
from task_agent.dispatcher.sources.manager import Sources
from task_agent.dispatcher.sources.context import SourceLink
from task_agent.dispatcher.statistics import count
from task_agent.dispatcher.store import Store, StoreDamaged, StoreFailed, Sweep
from task_agent.dispatcher.store.files import OLDER_COPY
from task_agent.dispatcher.worker_pool import Workers
from task_agent.model.attempt import Attempt, Gpu, Progress, Reason, State, Stop
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.settings import QueueSettings
from task_agent.model.views import Statistics
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.disk.files import write_atomically
from task_agent.node.disk.space import folder_low_on_space
from task_agent.node.paths import Paths
from task_agent.plugins import load_plugin
from task_agent.protocol.loop import Loop

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, paths: Paths, loop: Loop, clock: Clock, circus: CircusControl) -> None:
        self.paths, self.loop, self.clock = paths, loop, clock
        self.folder_modes = state_folder.FolderModes(paths)
        self.jobs = Jobs(loop)
        self.store = Store(paths)
        self.ledger = Ledger(self.store, paths, clock)
        self.recovery = Recovery(paths, loop, self.ledger, clock)
        self.store.despite_damage(self._repair_files)  # before a worker can make up a new id for the agent
        self.workers = Workers(paths, loop, clock, circus, self._advance)
        self.statistics = Statistics()
        self.sources = Sources(SourceLink(paths, loop, self.ledger), self.ledger, clock)
        self.placements: dict[str, Placement] = {}
        self.machine = Machine()
        self.draining = self._is_shutting_down() or bool(
            self.store.despite_damage(lambda: self.store.recall("draining", bool))
        )
        self._withholding = 0
        self._turns: dict[tuple[str, int | None], int] = {}
        self._turn_numbers = itertools.count(1)
        self._told_sources: object = None
        self._gpu_watch = GpuWatch(loop)
        self._detected = detect()
        self.config = self.store.despite_damage(lambda: Configuration(paths, self.store, self._reconfigure))
        self._configure()
        self.notices: list[str] = []  # about the queues that the last start or reload took away
        self.store.despite_damage(self._note_queue_changes)
        loop.every(0.5, self.folder_modes.restore)
        loop.every(2, self.config.drop_abandoned_profiles)
        loop.every(2, self._look_at_gpus)
        loop.every(2, self._repair_files)
        loop.every(2, self._try_writing_again)
        loop.every(2, lambda: self.jobs.start(self._write_sweeps(), "sweeps"))
        loop.every(5, self._look_for_gpus)

    def close(self) -> None:
        """Leaves a database that is whole without its log, so that a copy of that one file is."""
        self.sources.close()
        self.store.db.look_at_files()
        self.recovery.repair()
        self.loop.guarded(self.store.db.checkpoint)

    def _is_shutting_down(self) -> bool:
        try:
            return self.paths.interrupted.read_bytes().strip() == self.clock.boot_id().encode()
        except OSError:
            return False

    def _repair_files(self) -> None:
        state_folder.repair_files(self.paths)
        try:
            state_folder.keep_agent_id(self.paths, self.store)
        except StoreDamaged:
            raise
        except (StoreFailed, OSError):  # the disk is full or read-only, which `hold_up` says
            return

    def _try_writing_again(self) -> None:
        """Nothing is started after a failed write until one has succeeded, and there may be no other to try."""
        if self.store.db.write_failure:
            with suppress(StoreFailed):
                self.store.remember("written again", self.clock.now())

    def reload(self) -> list[str]:
        """Returns the notices."""
        self.config.reload()
        self._note_queue_changes()
        return self.notices

    def _note_queue_changes(self) -> None:
        local = [name for name, each in self.placements.items() if self.sources.takes_submissions(each.queue)]
        removed = {*self.config.removed_queues, *self.store.queued_counts()} - self.placements.keys()
        self.notices = queue_changes.removed_queues(self.store, removed)
        self.notices += queue_changes.stranded_tasks(self.store, self.placements, local)
        for notice in self.notices:
            log.warning("%s", notice)

    def write_sweep(self, sweep: Sweep) -> Job[None]:
        while self.ledger.write_sweep(sweep):
            yield 0

    def _write_sweeps(self) -> Job[None]:
        """Finishes those that a crash or a full disk cut short."""
        for sweep in self.store.unwritten_sweeps():
            yield from self.write_sweep(sweep)

    @contextmanager
    def withholding_starts(self) -> Iterator[None]:
        """For a job that spans turns, in which the tasks that it has yet to reach must not start."""
        self._withholding += 1
        try:
            yield
        finally:
            self._withholding -= 1

    def set_draining(self, draining: bool) -> None:
        self.store.remember("draining", draining)
        self.paths.interrupted.unlink(missing_ok=True)
        self.draining = draining

    def interrupt(self) -> list[str]:
        """Stops what would die with this machine, and returns those attempts."""
        self.draining = True
        write_atomically(self.paths.interrupted, self.clock.boot_id().encode())
        here = [each for each in self.ledger.live() if not load_plugin("backend", each.queue.backend).places_tasks]
        for attempt in here:
            self.ledger.stop(attempt.id, Stop(Reason.INTERRUPTED, "the machine or the service was being shut down"))
        return [attempt.id for attempt in here]

    def _reconfigure(self) -> None:
        self._configure()
        self._detect_again()

    def _configure(self) -> None:
        metrics = self.config.agent.metrics
        self.workers.others = [("metrics", metrics.address, str(metrics.port))] if metrics.port else []
        self._place(survey(self.config.agent.gpus, self._detected))
        queues = (*self.config.queues, *(attempt.queue for attempt in self.store.open_attempts.values()))
        for kind in {queue.source for queue in queues} | self.sources.by_kind.keys():
            self.sources.configure(kind, [queue for queue in self.config.queues if queue.source == kind])
        log.info("serving %s", ", ".join(self.placements))

    def _place(self, machine: Machine) -> None:
        self.machine = machine
        self.placements = place_all(self.config.queues, machine)
        self.workers.configure(self.placements)
        self._told_sources = None

    def _look_for_gpus(self) -> None:
        """A driver may come up after the daemon has."""
        if any(each.problem for each in self.placements.values()) or not all(gpu.name for gpu in self.machine.gpus):
            self._detect_again()

    def _detect_again(self) -> None:
        def adopt(found: Detection) -> None:
            if found.gpus or not self._detected.gpus:  # a driver that fails for a while takes no GPU away
                self._detected = found
                if (machine := survey(self.config.agent.gpus, found)) != self.machine:
                    self._place(machine)

        self.loop.one_at_a_time("detect", detect, adopt)

    def _look_at_gpus(self) -> None:
        if any(gpu.name for gpu in self.machine.gpus):
            leased = [gpu for attempt in self.ledger.leases() for gpu in attempt.gpus]
            self._gpu_watch.look(leased, self.config.agent.gpus)

    def gpu_problems(self) -> dict[str, str]:
        return self._gpu_watch.problems(self.machine.gpus)

    def hold_up(self) -> str:
        """Why nothing at all is started just now."""
        return "the daemon is drained; `task-agent resume` ends that" if self.draining else self.disk_problem()

    def disk_problem(self) -> str:
        if problem := state_folder.read_only_disk(self.paths) or self.recovery.problem:
            return problem
        if folder := folder_low_on_space(self.paths, self.config.agent.disk):
            advice = "`task-agent rm ID` and `task-agent cache prune` free space"
            return f"the disk that holds {folder} is nearly full; {advice}"
        return self.store.db.write_failure

    def queue_problem(self, name: str) -> str:
        if not (placement := self.placements.get(name)):
            return f'the queue "{name}" is no longer configured; the task is kept until it is again'
        problem = placement.problem or self.sources.problem(placement.queue) or self.workers.problem(name)
        return problem.replace("\nhint: ", "; ")

    def work(self) -> float:
        """Acts on the state, after each turn of the loop. Returns the seconds until it has to again."""
        before = self.store.revision, self._withholding
        self.recovery.keep_up()
        self.loop.guarded(self.sources.release_failed_claims)
        self._update_sources()
        self.loop.guarded(self._claim_next)
        self.workers.synchronise(self.ledger.live())
        wait_s = self.jobs.step()
        # What has changed may allow more, but requests get their turn first.
        return wait_s if before == (self.store.revision, self._withholding) else 0

    def _update_sources(self) -> None:
        if self._told_sources == (state := (self.store.revision, list(self.workers.by_name))):
            return
        told = []
        for kind in self.sources.by_kind:
            attempts = [attempt for attempt in self.store.open_attempts.values() if attempt.queue.source == kind]
            told.append(self.sources.update(kind, attempts, self._workers_of(kind, attempts)))
        self._told_sources = state if all(told) else None

    def _workers_of(self, kind: str, attempts: list[Attempt]) -> list[WorkerInfo]:
        workers = []
        for worker in self.workers.by_name.values():
            held = {attempt.queue.name for attempt in attempts if attempt.worker == worker.name}
            queues = [name for name, queue in worker.queues.items() if queue.source == kind]
            if names := (*queues, *sorted(held.difference(queues))):
                workers.append(WorkerInfo(worker.name, worker.gpus, names))
        for name, placement in self.placements.items():
            if placement.queue.source == kind and placement.pool and not placement.groups:
                workers.append(WorkerInfo(placement.pool_name, placement.pool, (name,)))
        return workers

    def _claim_next(self) -> None:
        if self._withholding or self.recovery.in_doubt:
            return
        demands = dict(self._demands())
        leases = [Lease(each.queue.name, each.worker, each.gpus, each.queue.slots) for each in self.ledger.leases()]
        decision = schedule(list(demands), leases, [Gpu(id) for id in self.gpu_problems()])
        if decision is None:
            return
        self.folder_modes.restore()
        if self.hold_up():
            return
        demand, group = decision
        is_ours = any(lease.worker == group.worker for lease in leases)
        if any(gpu.name for gpu in group.gpus) and not (is_ours or self._gpu_watch.just_read(group.gpus)):
            return self._look_at_gpus()  # somebody may have started on them; the reading's end brings us back here
        self._gpu_watch.leasing(group.gpus)
        try:
            attempt = self._lease(demand.task, self.placements[demand.queue].queue, group)
        except StoreDamaged:
            return self.loop.soon(self.recovery.keep_up)
        except (TaskAgentError, OSError) as error:
            return self.sources.postpone(demand.task, demand.queue, error)
        self._turns[demand.queue, demands[demand]] = next(self._turn_numbers)
        if not self.sources.takes_submissions(attempt.queue):  # its source may put files there before it answers
            with suppress(OSError):  # tried again with the answer, where a failure is dealt with
                AttemptFolder.of(self.paths, attempt.id).create()
        self.sources.claim(attempt)

    def _lease(self, task: str, queue: QueueSettings, group: Group) -> Attempt:
        row = self.store.find(task)
        if self.sources.takes_submissions(queue):
            # The last defence against running a task twice, should the checks of the file have missed something.
            has_run = row and AttemptFolder.of(self.paths, f"{task}.{row.attempts + 1}").progress.exists()
            if not row or row.state is not State.QUEUED or has_run:
                self.store.db.report_damage(OLDER_COPY)
        elif self.store.has_spec(task):
            raise InvalidSpec("a task that was submitted on this machine has the same id")
        if not (row and row.attempts):
            task_files.set_aside(self.paths, task)
        return self.ledger.lease(task, queue, group)

    def _demands(self) -> Iterator[tuple[Demand, int | None]]:
        """What could start if there were room, each with the number of GPUs that its task asks for."""
        taken = {attempt.task for attempt in self.store.open_attempts.values()}
        for name, placement in self.placements.items():
            for offer in self.sources.offers(placement.queue):
                if offer.task in taken:
                    continue
                try:
                    demand = placement.demand(offer.task, offer.gpus, self._turns.get((name, offer.gpus), 0))
                except InvalidSpec:  # it waits for a reload that makes room for it, and `show` says so
                    continue
                if not (demand.pool and self.workers.problem(name)):
                    starting = self.workers.starting(name)
                    groups = (
                        g for g in demand.groups if g.worker in starting or not self.workers.problem(name, g.worker)
                    )
                    # A group that is made on demand may have a worker already, and that may be silent.
                    yield (
                        replace(demand, groups=tuple(groups), starting=(*starting, *self.workers.silent())),
                        offer.gpus,
                    )

    def _advance(self, id: str, progress: Progress) -> None:
        if id not in self.store.open_attempts and not progress.ended_at:
            self.recovery.adopt_live_attempts()
        before = self.store.open_attempts.get(id)
        try:
            self.ledger.advance(id, progress)
        except Exception as error:  # the worker reports it again
            cause = error.message if isinstance(error, StoreFailed) else repr(error)
            return _log_once(f"task {id.partition('.')[0]}: its progress is not recorded yet: {cause}")
        if before and not before.outcome and (after := self.store.open_attempts[id]).state is not before.state:
            count(self.statistics, before, after, self.store.task(after.task).submitted_at)
            log.info("task %s, attempt %d, on %s: %s", after.task, after.number, after.worker, after.state)


@lru_cache(64)
def _log_once(line: str) -> None:
    log.error("%s", line)
