"""The dispatcher proper: from settings, offers and leases to claims."""

import itertools
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from task_agent.dispatcher.configuration import Configuration
from task_agent.dispatcher.gpu_watch import Detection, GpuWatch, detect, survey
from task_agent.dispatcher.ledger import Ledger
from task_agent.dispatcher.placement import Machine, Placement, place_all
from task_agent.dispatcher.scheduler import Demand, Lease, schedule
from task_agent.dispatcher.source_link import SourceLink
from task_agent.dispatcher.statistics import count
from task_agent.dispatcher.store import Store
from task_agent.dispatcher.workers import Workers
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.disk import short_of_room
from task_agent.host.files import write_whole
from task_agent.host.paths import Paths
from task_agent.host.plugins import load_plugin
from task_agent.host.processes import boot_id
from task_agent.ipc.loop import Loop
from task_agent.model.attempt import Gpu, Progress, Reason, Stop
from task_agent.model.errors import InvalidSpec
from task_agent.model.views import Statistics
from task_agent.sources.contract import Source, WorkerInfo

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, paths: Paths, loop: Loop) -> None:
        self.paths = paths
        self.loop = loop
        self.store = Store(paths.internal)
        # Folders can outlive a database that was replaced, and a new task must not find an old one's result there.
        numbers = (int(name) for name in os.listdir(paths.tasks) if name.isdecimal() and len(name) < 19)
        self.store.skip_ids(max(numbers, default=0))
        self.ledger = Ledger(self.store)
        self.workers = Workers(paths, loop, self._advance)
        self.statistics = Statistics()
        self.sources: dict[str, Source] = {}
        self.placements: dict[str, Placement] = {}
        self.machine = Machine()
        shutting_down = self.paths.interrupted.exists() and self.paths.interrupted.read_text().strip() == boot_id()
        self.draining = shutting_down or bool(self.store.recall("draining", bool))
        self._link = SourceLink(paths, loop, self.ledger)
        self._turns: dict[tuple[str, int | None], int] = {}
        self._clock = itertools.count(1)
        self._told_sources: object = None
        self._gpu_watch = GpuWatch(loop)
        self._detected = detect()
        self.config = Configuration(paths, self.store, self._reconfigure)
        self._configure()
        loop.every(2, self.config.drop_abandoned_profiles)
        loop.every(2, self._look_at_gpus)
        loop.every(5, self._look_for_gpus)

    def set_draining(self, draining: bool) -> None:
        self.store.remember("draining", draining)
        self.paths.interrupted.unlink(missing_ok=True)
        self.draining = draining

    def interrupt(self) -> list[str]:
        """Stops what would die with this machine, and returns those attempts."""
        self.draining = True
        write_whole(self.paths.interrupted, boot_id().encode())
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
        for kind in {queue.source for queue in queues} | self.sources.keys():
            self.loop.guarded(self._configure_source, kind)
        log.info("serving %s", ", ".join(self.placements))

    def _configure_source(self, kind: str) -> None:
        if kind not in self.sources:
            self.sources[kind] = load_plugin("source", kind)(self._link)
        self.sources[kind].configure([queue for queue in self.config.queues if queue.source == kind])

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
            leased = [gpu for attempt in self.ledger.live() for gpu in attempt.gpus]
            self._gpu_watch.look(leased, self.config.agent.gpus)

    def gpu_problems(self) -> dict[str, str]:
        return self._gpu_watch.problems(self.machine.gpus)

    def hold_up(self) -> str:
        """Why nothing at all is started just now."""
        if self.draining:
            return "the daemon is drained; `task-agent resume` ends that"
        if folder := short_of_room(self.paths, self.config.agent.disk):
            advice = "`task-agent rm ID` and `task-agent cache prune` free space"
            return f"the disk that holds {folder} is nearly full; {advice}"
        return ""

    def queue_problem(self, name: str) -> str:
        if not (placement := self.placements.get(name)):
            return f'the queue "{name}" is no longer configured; the task is kept until it is again'
        source = self.sources.get(placement.queue.source)
        from_source = source.problem(name) if source else f'the source "{placement.queue.source}" did not start'
        return (placement.problem or from_source or self.workers.problem(name)).replace("\nhint: ", "; ")

    def settle(self) -> None:
        """Acts on the state until acting changes it no more."""
        revision = None
        while revision != self.store.revision:
            revision = self.store.revision
            self._update_sources()
            self.loop.guarded(self._claim_next)
            self.workers.synchronise(self.ledger.live())

    def _update_sources(self) -> None:
        if self._told_sources == (state := (self.store.revision, list(self.workers.by_name))):
            return
        told = []
        for kind, source in self.sources.items():
            attempts = [attempt for attempt in self.store.open_attempts.values() if attempt.queue.source == kind]
            workers = []
            for worker in self.workers.by_name.values():
                held = {attempt.queue.name for attempt in attempts if attempt.worker == worker.name}
                queues = [name for name, queue in worker.queues.items() if queue.source == kind]
                if names := (*queues, *sorted(held.difference(queues))):
                    workers.append(WorkerInfo(worker.name, worker.gpus, names))
            for name, placement in self.placements.items():
                if placement.queue.source == kind and placement.pool and not placement.groups:
                    workers.append(WorkerInfo(placement.pool_name, placement.pool, (name,)))
            told.append(self.loop.guarded(source.update, attempts, workers))
        self._told_sources = state if all(told) else None

    def _claim_next(self) -> None:
        demands = dict(self._demands())
        live = self.ledger.live()
        leases = [Lease(attempt.queue.name, attempt.worker, attempt.gpus, attempt.queue.slots) for attempt in live]
        decision = schedule(list(demands), leases, [Gpu(id) for id in self.gpu_problems()])
        if decision is None or self.hold_up():
            return
        demand, group = decision
        is_ours = any(lease.worker == group.worker for lease in leases)
        if any(gpu.name for gpu in group.gpus) and not (is_ours or self._gpu_watch.just_read(group.gpus)):
            return self._look_at_gpus()  # somebody may have started on them; the reading's end brings us back here
        self._gpu_watch.leasing(group.gpus)
        queue = self.placements[demand.queue].queue
        if not self.store.find(demand.task):
            self._set_aside(self.paths.tasks / demand.task)
            self._set_aside(self.paths.records / demand.task)
        attempt = self.ledger.lease(demand.task, queue, group)
        self._turns[demand.queue, demands[demand]] = next(self._clock)
        self.loop.guarded(AttemptFolder.of(self.paths, attempt.id).create)
        self.sources[queue.source].claim(attempt)

    def _set_aside(self, folder: Path) -> None:
        """It is from a database that was replaced. Its result must not be taken for a new one, nor its files lost."""
        with suppress(FileNotFoundError):
            log.info("kept %s", folder.rename(folder.with_name(f"{folder.name}-before-{time.time_ns()}")))

    def _demands(self) -> Iterator[tuple[Demand, int | None]]:
        """What could start if there were room, each with the number of GPUs that its task asks for."""
        taken = {attempt.task for attempt in self.store.open_attempts.values()}
        for name, placement in self.placements.items():
            source = self.sources.get(placement.queue.source)
            for offer in source.offers(name) if source else ():
                if offer.task in taken or not re.fullmatch(r"[A-Za-z0-9]{1,64}", offer.task):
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
                    yield replace(demand, groups=tuple(groups), starting=starting), offer.gpus

    def _advance(self, id: str, progress: Progress) -> None:
        before = self.store.open_attempts.get(id)
        self.ledger.advance(id, progress)
        if before and not before.outcome and (after := self.store.open_attempts[id]).state is not before.state:
            count(self.statistics, before, after, self.store.task(after.task).submitted_at)
            log.info("task %s, attempt %d, on %s: %s", after.task, after.number, after.worker, after.state)
