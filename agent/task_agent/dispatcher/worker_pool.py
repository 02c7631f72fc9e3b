"""The dispatcher's side of its workers: which should exist, and what each has been told."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import zmq

from task_agent.dispatcher.circus_client import Child, CircusControl
from task_agent.dispatcher.scheduling.placement import Placement
from task_agent.model.attempt import Attempt, Gpu, Progress, Stop
from task_agent.model.settings import QueueSettings
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol import restarts
from task_agent.protocol.loop import Loop
from task_agent.protocol.messages import PROTOCOL, Assign, Report
from task_agent.protocol.sockets import Binding, new_socket, workers_socket

ON_DEMAND_IDLE_S = 600.0
SILENT_S = 10.0  # three missed heartbeats
REPLACE_AFTER_S = 20.0
log = logging.getLogger(__name__)


@dataclass
class Worker:
    name: str
    gpus: tuple[Gpu, ...]
    queues: dict[str, QueueSettings] = field(default_factory=dict)
    standing: bool = False  # a queue names its group; otherwise it was added for an attempt
    used_at: float = 0.0
    pid: int | None = None
    held: dict[str, Stop | None] | None = None  # None until it has said
    problems: dict[str, str | None] = field(default_factory=dict)
    quiet_s: float = 0.0  # since its last report
    replacements: int = 0  # since its last report

    @property
    def is_silent(self) -> bool:
        return self.quiet_s >= SILENT_S

    def alive(self) -> bool:
        return self.pid is not None and os.path.exists(f"/proc/{self.pid}")


class Workers:
    def __init__(
        self, paths: Paths, loop: Loop, clock: Clock, circus: CircusControl, advance: Callable[[str, Progress], None]
    ) -> None:
        self.by_name: dict[str, Worker] = {}
        self._advance = advance
        self._paths, self._loop, self._clock, self._circus = paths, loop, clock, circus
        self._listened_at = clock.uptime()
        self._on_demand: set[str] = set()  # the queues whose workers are worth keeping for a while
        self.others: list[Child] = []  # further processes for circus to keep
        self._socket = new_socket(zmq.ROUTER)
        self._socket.router_handover = True  # a restarted worker has its predecessor's name
        loop.every(2, Binding(self._socket.bind, workers_socket(paths)).restore)
        loop.every(1, self._replace_silent)
        loop.on_message(self._socket, self._receive)

    def configure(self, placements: Mapping[str, Placement]) -> None:
        for worker in self.by_name.values():
            worker.standing, worker.queues, worker.used_at = False, {}, 0.0
        self._on_demand = {name for name, placement in placements.items() if placement.pool}
        for placement in placements.values():
            for group in placement.groups:
                worker = self.by_name.setdefault(group.worker, Worker(group.worker, group.gpus))
                worker.standing = True
                worker.queues[placement.queue.name] = placement.queue
        for worker in self.by_name.values():
            self._introduce(worker)

    def synchronise(self, live: Sequence[Attempt]) -> None:
        """Sends each worker what it has not been told. Only a worker with no attempt is ever stopped."""
        now = self._clock.uptime()
        for attempt in live:
            worker = self.by_name.setdefault(attempt.worker, Worker(attempt.worker, attempt.gpus))
            if attempt.queue.name in self._on_demand:
                worker.used_at = now
            if attempt.spec and worker.held is not None and worker.held.get(attempt.id, False) != attempt.stop:
                worker.held[attempt.id] = attempt.stop
                self._send(worker.name, Assign((attempt,)))
        busy = {attempt.worker for attempt in live}
        for name, worker in list(self.by_name.items()):
            lingers = worker.used_at and now - worker.used_at < ON_DEMAND_IDLE_S
            if not (worker.standing or name in busy or lingers):
                del self.by_name[name]
                restarts.forget(self._paths, f"worker {name}")
        self._circus.keep([*(("worker", name) for name in self.by_name), *self.others])

    def problem(self, queue: str, worker: str | None = None) -> str:
        """Why a queue's attempts cannot be given to that worker, or to any, just now."""
        workers = [each for each in self.by_name.values() if queue in each.queues and worker in (None, each.name)]
        problems = [self._problem(each, queue) for each in workers]
        return problems[0] if problems and all(problems) else ""

    def _problem(self, worker: Worker, queue: str) -> str:
        if worker.is_silent or queue not in worker.problems:
            return self.trouble(worker.name) or f"its worker {worker.name} is starting"
        return worker.problems[queue] or ""

    def trouble(self, name: str) -> str:
        """Says so if the worker keeps dying, or has fallen silent."""
        if problem := restarts.crash_loop(self._paths, f"worker {name}", self._clock.uptime()):
            return problem
        if name in self.silent():
            return f"the worker {name} does not answer; it is given nothing, and is replaced if that lasts"
        return ""

    def silent(self) -> list[str]:
        return [worker.name for worker in self.by_name.values() if worker.is_silent]

    def starting(self, queue: str) -> tuple[str, ...]:
        """The queue's workers that have yet to say whether its backend is usable."""
        unheard = (each for each in self.by_name.values() if queue in each.queues.keys() - each.problems)
        return tuple(each.name for each in unheard if not each.is_silent)

    def _replace_silent(self) -> None:
        now = self._clock.uptime()
        # A time in which the dispatcher itself stood still, as in a paused virtual machine, says nothing of a worker.
        listened_s, self._listened_at = min(now - self._listened_at, 2), now
        for worker in self.by_name.values():
            worker.quiet_s += listened_s
            # Each successor gets twice as long, lest a machine that is only very slow never gets one started.
            if worker.quiet_s >= REPLACE_AFTER_S * (2 ** (worker.replacements + 1) - 1):
                log.warning("worker %s has been silent for %d s, and is replaced", worker.name, worker.quiet_s)
                worker.replacements += 1
                self._circus.kill(("worker", worker.name))

    def _introduce(self, worker: Worker) -> None:
        self._send(worker.name, Assign(queues=tuple(worker.queues.values())))

    def _send(self, name: str, message: Assign) -> None:
        self._socket.send_multipart([name.encode(), PROTOCOL, msgspec.msgpack.encode(message)])

    def _receive(self, frames: list[bytes]) -> None:
        worker = self.by_name.get(frames[0].decode(errors="replace"))
        if worker is None:
            return
        if frames[1:] == [b""]:  # ZeroMQ sends this on each new connection
            worker.held = None
            self._introduce(worker)
            return
        if frames[1] != PROTOCOL:
            log.error("worker %s is of another version; restart the daemon", worker.name)
            return
        report = msgspec.msgpack.decode(frames[2], type=Report)
        if not report.introduced:
            self._introduce(worker)
        worker.pid, worker.problems = report.pid, report.problems
        worker.quiet_s, worker.replacements = 0.0, 0
        if report.held is not None:
            worker.held = dict(report.held)
        # If one cannot be recorded, the next `held` lacks what has ended, which is then sent and reported again.
        for id, progress in report.progress.items():
            self._loop.guarded(self._advance, id, progress)
