"""A worker: it holds the attempts that the dispatcher gives it, and nothing that a restart would lose."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec

from task_agent.model.attempt import Attempt, Progress
from task_agent.model.settings import QueueSettings
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop
from task_agent.protocol.messages import Assign, Report
from task_agent.threads import in_background
from task_agent.worker.context import AttemptContext
from task_agent.worker.limits import Limits
from task_agent.worker.poller import StatusPoller
from task_agent.worker.state_machine import AttemptMachine

HEARTBEAT_S = 3.0
PROBE_S = 60.0
PROBE_PATIENCE_S = 30.0


class Worker:
    """Runs on `loop`, and never waits there for a disk or a backend. `restart` has the process replaced."""

    def __init__(
        self, paths: Paths, loop: Loop, clock: Clock, send: Callable[[Report], None], restart: Callable[[], None]
    ) -> None:
        self._paths, self._loop, self._clock, self._send, self._restart = paths, loop, clock, send, restart
        self._attempts: dict[str, AttemptContext] = {}
        self._limits = Limits(clock)
        self._watchers: dict[bytes, StatusPoller] = {}
        self._watchers_lock = threading.Lock()
        self._queues: tuple[QueueSettings, ...] | None = None
        self._problems: dict[str, str] = {}
        self._probed_at: float | None = None  # None while a probe is under way
        self._sent: dict[str, Progress] = {}
        loop.every(HEARTBEAT_S, self._beat)

    def receive(self, message: Assign) -> None:
        for attempt in message.attempts:
            self._take(attempt)
        if message.queues is not None:
            if message.queues != self._queues:
                unchanged = {queue.name for queue in message.queues if queue in (self._queues or ())}
                self._problems = {name: problem for name, problem in self._problems.items() if name in unchanged}
                self._queues = message.queues
                self._probe()
            self._sent.clear()
            self._beat()

    def _take(self, attempt: Attempt) -> None:
        if context := self._attempts.get(attempt.id):
            return context.reassign(attempt)
        changed = partial(self._loop.soon, self._report)
        context = AttemptContext(attempt, self._paths, self._clock, partial(self._watcher, attempt.queue), changed)
        AttemptMachine(context, self._limits, self._restart).start()
        self._attempts[attempt.id] = context  # last: one that we do not say we hold is sent again

    def _watcher(self, queue: QueueSettings) -> StatusPoller:
        """From any thread. Queues whose backends have the same settings share one."""
        key = msgspec.json.encode((queue.backend, queue.sections.get(queue.backend, {})))
        with self._watchers_lock:
            if key not in self._watchers:
                self._watchers[key] = StatusPoller(queue, self._paths, self._clock)
            return self._watchers[key]

    def _report(self, with_held: bool = False) -> None:
        """An ended attempt is let go at once. If that report is lost, the dispatcher sends the attempt again."""
        now = {id: context.progress for id, context in self._attempts.items()}
        changed = {id: progress for id, progress in now.items() if self._sent.get(id) is not progress}
        self._sent = {id: progress for id, progress in now.items() if not progress.ended_at}
        for id in now.keys() - self._sent.keys():
            del self._attempts[id]
        if changed or with_held:
            held = {id: context.attempt.stop for id, context in self._attempts.items()} if with_held else None
            self._send(Report(os.getpid(), changed, held, self._problems, introduced=self._queues is not None))

    def _beat(self) -> None:
        due_s = HEARTBEAT_S - 1 if any(self._problems.values()) else PROBE_S
        if self._probed_at is not None and self._clock.uptime() - self._probed_at > due_s:
            self._probe()
        self._report(with_held=True)

    def _probe(self) -> None:
        queues = self._queues or ()
        by_watcher: dict[StatusPoller, list[str]] = {}
        for queue in queues:
            try:
                by_watcher.setdefault(self._watcher(queue), []).append(queue.name)
            except Exception as error:
                self._problems[queue.name] = f'backend "{queue.backend}" cannot be used: {error}'
        self._probed_at = None if by_watcher else self._clock.uptime()

        def done(names: list[str], problem: Future[str]) -> None:
            if queues == self._queues:
                self._problems.update(dict.fromkeys(names, problem.result()))
                self._probed_at = self._clock.uptime()
                self._report(with_held=True)

        for watcher, names in by_watcher.items():
            self._loop.background(partial(self._check, watcher), partial(done, names))

    def _check(self, watcher: StatusPoller) -> str:
        """Why the backend is unusable, if it is. A usable one also gets to sweep."""
        backend = watcher.backend
        try:
            checks = in_background(backend.probe).result(PROBE_PATIENCE_S)
            if failed := [check for check in checks if not check.ok]:
                problem = "; ".join(filter(None, (f"{failed[0].subject}: {failed[0].detail}", failed[0].fix)))
                return f'backend "{backend.context.name}" is unavailable: {problem}'
        except TimeoutError:
            return f'backend "{backend.context.name}" is unavailable: its check has not returned'
        except Exception as error:
            return f'backend "{backend.context.name}" is unavailable: {error}'
        sweep = partial(backend.sweep, self._is_live)
        self._loop.soon(lambda: self._loop.one_at_a_time(f"sweep {id(backend)}", sweep))
        return ""

    def _is_live(self, attempt: str) -> bool:
        """Also for other workers' attempts."""
        return (self._paths.live / attempt).exists() or AttemptFolder.of(self._paths, attempt).private.exists()
