"""The dispatcher's side of its workers: which should exist, what each has been sent, and which are silent."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import zmq

from task_agent.dispatcher.circus_client import Child, CircusClient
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
class WorkerState:
    """What the dispatcher knows of one worker."""

    name: str
    gpus: tuple[Gpu, ...]
    queues: dict[str, QueueSettings] = field(default_factory=dict)  # empty if it was started for an attempt
    keep_until: float = 0.0  # the uptime until which it is kept without queues or attempts
    pid: int | None = None
    held: dict[str, Stop | None] | None = None  # its attempts, each with the last stop sent; None until it reports
    problems: dict[str, str | None] = field(default_factory=dict)  # as in its last report
    quiet_s: float = 0.0  # since its last report
    replacements: int = 0  # since its last report

    @property
    def is_silent(self) -> bool:
        return self.quiet_s >= SILENT_S

    def is_alive(self) -> bool:
        return self.pid is not None and os.path.exists(f"/proc/{self.pid}")


class WorkerPool:
    """`record` is called with an attempt's id and its progress, for each that a worker reports."""

    def __init__(
        self, paths: Paths, loop: Loop, clock: Clock, circus: CircusClient, record: Callable[[str, Progress], None]
    ) -> None:
        self.by_name: dict[str, WorkerState] = {}
        self.other_children: list[Child] = []  # further processes for circus to run
        self._paths, self._loop, self._clock, self._circus, self._record = paths, loop, clock, circus, record
        self._silence_counted_at = clock.uptime()
        self._queues_with_pools: set[str] = set()  # their workers start on demand, and are worth keeping for a while
        self._socket = new_socket(zmq.ROUTER)
        self._socket.router_handover = True  # a restarted worker has its predecessor's name
        loop.every(2, Binding(self._socket.bind, workers_socket(paths)).restore)
        loop.every(1, self._replace_silent)
        loop.on_message(self._socket, self._receive)

    def configure(self, placements: Mapping[str, Placement]) -> None:
        """Give each group that a queue names a worker, and send every worker its queues."""
        for worker in self.by_name.values():
            worker.queues, worker.keep_until = {}, 0.0
        self._queues_with_pools = {name for name, placement in placements.items() if placement.pool}
        for name, placement in placements.items():
            for group in placement.groups:
                worker = self.by_name.setdefault(group.worker, WorkerState(group.worker, group.gpus))
                worker.queues[name] = placement.queue
        for worker in self.by_name.values():
            self._send_queues(worker)

    def synchronise(self, live: Sequence[Attempt]) -> None:
        """Send each worker its new attempts and stops, and start or stop workers. One with an attempt is kept."""
        now = self._clock.uptime()
        for attempt in live:
            worker = self.by_name.setdefault(attempt.worker, WorkerState(attempt.worker, attempt.gpus))
            if attempt.queue.name in self._queues_with_pools:
                worker.keep_until = now + ON_DEMAND_IDLE_S
            if attempt.spec and worker.held is not None and (attempt.id, attempt.stop) not in worker.held.items():
                worker.held[attempt.id] = attempt.stop
                self._send(worker, Assign((attempt,)))
        busy = {attempt.worker for attempt in live}
        for name, worker in list(self.by_name.items()):
            if not (worker.queues or name in busy or now < worker.keep_until):
                del self.by_name[name]
                restarts.forget(self._paths, f"worker {name}")
        self._circus.set_children([*(("worker", name) for name in self.by_name), *self.other_children])

    def queue_problem(self, queue: str, worker: str | None = None) -> str | None:
        """Return why none of the queue's workers, or else the one named, can take its attempts now."""
        workers = [each for each in self.by_name.values() if queue in each.queues and worker in (None, each.name)]
        problems = [self._problem_with_queue(each, queue) for each in workers]
        return problems[0] if problems and all(problems) else None

    def _problem_with_queue(self, worker: WorkerState, queue: str) -> str | None:
        if worker.is_silent or queue not in worker.problems:
            return self.process_problem(worker.name) or f"its worker {worker.name} is starting"
        return worker.problems[queue]

    def process_problem(self, name: str) -> str | None:
        """Return a message if the worker of this name keeps dying, or is silent."""
        if problem := restarts.crash_loop(self._paths, f"worker {name}", self._clock.uptime()):
            return problem
        if name in self.silent():
            return f"the worker {name} does not answer; it is given nothing, and is replaced if that lasts"
        return None

    def silent(self) -> list[str]:
        return [worker.name for worker in self.by_name.values() if worker.is_silent]

    def starting(self, queue: str) -> list[str]:
        """Return the names of the queue's workers that have yet to report whether its backend is usable."""
        workers = (each for each in self.by_name.values() if queue in each.queues and not each.is_silent)
        return [each.name for each in workers if queue not in each.problems]

    def _replace_silent(self) -> None:
        now = self._clock.uptime()
        # Time in which the dispatcher itself stood still, as in a paused virtual machine, says nothing of a worker.
        elapsed_s = min(now - self._silence_counted_at, 2)
        self._silence_counted_at = now
        for worker in self.by_name.values():
            worker.quiet_s += elapsed_s
            # Each successor gets twice as long, so that one can start on a machine that is only very slow.
            if worker.quiet_s >= REPLACE_AFTER_S * (2 ** (worker.replacements + 1) - 1):
                log.warning("worker %s has been silent for %d s, and is replaced", worker.name, worker.quiet_s)
                worker.replacements += 1
                self._circus.kill(("worker", worker.name))

    def _send_queues(self, worker: WorkerState) -> None:
        self._send(worker, Assign(queues=tuple(worker.queues.values())))

    def _send(self, worker: WorkerState, message: Assign) -> None:
        self._socket.send_multipart([worker.name.encode(), PROTOCOL, msgspec.msgpack.encode(message)])

    def _receive(self, frames: list[bytes]) -> None:
        worker = self.by_name.get(frames[0].decode(errors="replace"))
        if worker is None:
            return
        if frames[1:] == [b""]:  # ZeroMQ sends this on each new connection
            worker.held = None
            self._send_queues(worker)
            return
        if frames[1] != PROTOCOL:
            log.error("worker %s is of another version; restart the daemon", worker.name)
            return
        report = msgspec.msgpack.decode(frames[2], type=Report)
        if not report.introduced:
            self._send_queues(worker)
        worker.pid, worker.problems = report.pid, report.problems
        worker.quiet_s, worker.replacements = 0.0, 0
        if report.held is not None:
            worker.held = dict(report.held)
        # If one cannot be recorded, the next `held` lacks what has ended, which is then sent and reported again.
        for attempt_id, progress in report.progress.items():
            self._loop.run_guarded(self._record, attempt_id, progress)
