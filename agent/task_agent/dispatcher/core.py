"""The dispatcher proper: from settings, offers and leases to claims."""

import itertools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from task_agent.config.loading import load_settings
from task_agent.dispatcher.gpu_watch import ForeignUse, survey
from task_agent.dispatcher.ledger import Ledger
from task_agent.dispatcher.placement import Machine, Placement, place_all
from task_agent.dispatcher.scheduler import Demand, Lease, schedule
from task_agent.dispatcher.source_link import SourceLink
from task_agent.dispatcher.statistics import count
from task_agent.dispatcher.store import Store, StoreFailed
from task_agent.dispatcher.workers import Workers
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.disk import short_of_room
from task_agent.host.files import write_whole
from task_agent.host.gpus import read_gpus
from task_agent.host.paths import Paths
from task_agent.host.plugins import load_plugin
from task_agent.host.processes import boot_id
from task_agent.host.profile_marks import is_abandoned
from task_agent.ipc.loop import Loop
from task_agent.model.attempt import Gpu, Progress, Reason, Stop
from task_agent.model.errors import InvalidConfig, InvalidSpec
from task_agent.model.settings import QueueSettings, Settings
from task_agent.model.views import Statistics
from task_agent.sources.contract import Source, WorkerInfo

Profiles = dict[str, tuple[QueueSettings, ...]]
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
        self.foreign = ForeignUse()
        self.sources: dict[str, Source] = {}
        self.placements: dict[str, Placement] = {}
        self.machine = Machine()
        self.config_problem = ""
        stored = self.store.recall("profiles", Profiles) or {}
        self.profiles = {name: queues for name, queues in stored.items() if not is_abandoned(paths, name)}
        shutting_down = self.paths.interrupted.exists() and self.paths.interrupted.read_text().strip() == boot_id()
        self.draining = shutting_down or bool(self.store.recall("draining", bool))
        self._link = SourceLink(paths, loop, self.ledger)
        self._turns: dict[tuple[str, int | None], int] = {}
        self._clock = itertools.count(1)
        self._told_sources: object = None
        # A dispatcher that crashed comes back with the settings that were in force, whatever the files say by now.
        settings = self.store.recall("settings", Settings)
        if settings and self.store.recall("supervisor", str) == _supervisor():
            self._apply(settings, self.profiles)
        else:
            self.reload()

    def reload(self) -> None:
        try:
            self._apply(load_settings(self.paths.config), self.profiles)
        except InvalidConfig as error:
            self.config_problem = f"the last reload failed, and the old settings are in force: {error.message}"
            raise InvalidConfig(f"{error.message}\nThe old settings stay in force.", error.hint) from error
        self.config_problem = ""
        log.info("serving %s", ", ".join(self.placements))

    def set_profile(self, name: str, queues: tuple[QueueSettings, ...] | None) -> None:
        others = {key: value for key, value in self.profiles.items() if key != name}
        self._apply(self.settings, others if queues is None else {**others, name: queues})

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

    def _apply(self, settings: Settings, profiles: Profiles) -> None:
        queues = [*settings.queues.values(), *itertools.chain(*profiles.values())]
        names = [queue.name for queue in queues]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidConfig(f'the queue "{twice[0]}" is defined twice', "rename one, or stop the other's profile")
        if profiles != (self.store.recall("profiles", Profiles) or {}):
            self.store.remember("profiles", profiles)
        with suppress(StoreFailed), self.store.transaction():  # a daemon must be able to start on a full disk
            self.store.remember("settings", settings)
            self.store.remember("supervisor", _supervisor())
        self.settings, self.profiles, self._queues = settings, profiles, queues
        metrics = settings.agent.metrics
        self.workers.others = [("metrics", metrics.address, str(metrics.port))] if metrics.port else []
        self.set_machine(survey(settings.agent.gpus))
        kinds = {queue.source for queue in (*queues, *(each.queue for each in self.store.open_attempts.values()))}
        for kind in kinds | self.sources.keys():
            self.loop.guarded(self._configure_source, kind)

    def _configure_source(self, kind: str) -> None:
        if kind not in self.sources:
            self.sources[kind] = load_plugin("source", kind)(self._link)
        self.sources[kind].configure([queue for queue in self._queues if queue.source == kind])

    def set_machine(self, machine: Machine) -> None:
        self.machine = machine
        self.placements = place_all(self._queues, machine)
        self.workers.configure(self.placements)
        self._told_sources = None

    def leased_gpus(self) -> list[Gpu]:
        return [gpu for attempt in self.ledger.live() for gpu in attempt.gpus]

    def hold_up(self) -> str:
        """Why nothing at all is started just now."""
        if self.draining:
            return "the daemon is drained; `task-agent resume` ends that"
        if folder := short_of_room(self.paths, self.settings.agent.disk):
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
        decision = schedule(list(demands), leases, [Gpu(id) for id in self.foreign.problems()])
        if decision is None or self.hold_up():
            return
        if any(gpu.uuid for gpu in decision[1].gpus):  # somebody may have started on them since the last look
            self.foreign.observe(read_gpus(), self.leased_gpus(), self.settings.agent.gpus)
            if not (decision := schedule(list(demands), leases, [Gpu(id) for id in self.foreign.problems()])):
                return
        demand, group = decision
        queue = self.placements[demand.queue].queue
        attempt = self.ledger.lease(demand.task, queue, group)
        self._turns[demand.queue, demands[demand]] = next(self._clock)
        self.loop.guarded(AttemptFolder.of(self.paths, attempt.id).create)
        self.sources[queue.source].claim(attempt)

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
                    ready = tuple(group for group in demand.groups if not self.workers.problem(name, group.worker))
                    yield replace(demand, groups=ready), offer.gpus

    def _advance(self, id: str, progress: Progress) -> None:
        before = self.store.open_attempts.get(id)
        self.ledger.advance(id, progress)
        if before and not before.outcome and (after := self.store.open_attempts[id]).state is not before.state:
            count(self.statistics, before, after, self.store.task(after.task).submitted_at)
            log.info("task %s, attempt %d, on %s: %s", after.task, after.number, after.worker, after.state)


def _supervisor() -> str:
    """Tells one run of the daemon from the next, also in a container, where pids repeat."""
    with open(f"/proc/{os.getppid()}/stat") as stat:
        started = stat.read().rpartition(")")[2].split()[19]
    return f"{boot_id()} {os.getppid()} {started}"
