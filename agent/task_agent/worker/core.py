"""A worker: it holds the attempts that the dispatcher gives it, and nothing that a restart would lose."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import msgspec
import zmq

from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.paths import Paths
from task_agent.ipc.loop import Loop
from task_agent.ipc.sockets import endpoint, new_socket, workers_socket
from task_agent.model.attempt import Attempt, Outcome, Progress
from task_agent.model.messages import PROTOCOL, Assign, Report
from task_agent.model.settings import QueueSettings
from task_agent.worker.run import Run
from task_agent.worker.watcher import Watcher

HEARTBEAT_S = 3.0
PROBE_S = 60.0
AT_ONCE = 16  # setups; and, apart from them, clean-ups
log = logging.getLogger(__name__)


class Worker:
    def __init__(self, name: str, paths: Paths, loop: Loop) -> None:
        self._paths, self._loop = paths, loop
        self._runs: dict[str, Run] = {}
        self._setups: dict[Run, Future[bool]] = {}
        self._watchers: dict[bytes, Watcher] = {}
        self._queues: tuple[QueueSettings, ...] | None = None
        self._problems: dict[str, str] = {}
        self._probed_at: float | None = None  # None while a probe is under way
        self._sent: dict[str, Progress] = {}
        self._beginning, self._finishing = ThreadPoolExecutor(AT_ONCE), ThreadPoolExecutor(AT_ONCE)
        self._socket = new_socket(zmq.DEALER)
        self._socket.identity = name.encode()
        self._socket.probe_router = True  # greets each new dispatcher, which then compares its state with ours
        self._socket.immediate = True  # what cannot be sent now is dropped, not sent stale
        self._socket.connect(endpoint(workers_socket(paths)))
        loop.on_message(self._socket, self._receive)
        loop.every(HEARTBEAT_S, self._beat)

    def _receive(self, frames: list[bytes]) -> None:
        if frames[0] != PROTOCOL:
            log.error("the dispatcher is of another version; restart the daemon")
            return
        message = msgspec.msgpack.decode(frames[1], type=Assign)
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
        watcher = self._watcher(attempt.queue)
        run = self._runs.get(attempt.id)
        fresh = run is None
        if run is None:
            run = self._runs[attempt.id] = Run(attempt, watcher.backend, self._paths, self._changed)
        is_news = run.attempt.stop != attempt.stop
        run.attempt = attempt
        if attempt.stop and (is_news or not run.progress.outcome):
            run.request_stop(attempt.stop)
            watcher.wake()
            # One that still waits for its turn to be set up need not wait in order to end.
            fresh |= run in self._setups and self._setups[run].cancel()
        if fresh:
            pool = self._finishing if attempt.stop or run.progress.launched_at else self._beginning
            self._setups[run] = pool.submit(self._loop.guarded, self._begin, run, watcher)

    def _begin(self, run: Run, watcher: Watcher) -> None:
        if outcome := run.begin():
            self._end(run, outcome)
        else:
            watcher.add(run)

    def _end(self, run: Run, outcome: Outcome) -> None:
        self._finishing.submit(self._loop.guarded, run.finish, outcome)

    def _watcher(self, queue: QueueSettings) -> Watcher:
        """Queues whose backends have the same settings share one."""
        key = msgspec.json.encode((queue.backend, queue.sections.get(queue.backend, {})))
        if key not in self._watchers:
            self._watchers[key] = Watcher(queue, self._paths, self._end)
        return self._watchers[key]

    def _changed(self, run: Run) -> None:
        self._loop.soon(self._report)

    def _report(self, with_held: bool = False) -> None:
        """An ended attempt is let go at once. If that report is lost, the dispatcher sends the attempt again."""
        now = {id: run.progress for id, run in self._runs.items()}
        changed = {id: progress for id, progress in now.items() if self._sent.get(id) is not progress}
        self._sent = {id: progress for id, progress in now.items() if not progress.ended_at}
        for id in now.keys() - self._sent.keys():
            self._setups.pop(self._runs.pop(id), None)
        if changed or with_held:
            held = {id: run.attempt.stop for id, run in self._runs.items()} if with_held else None
            report = Report(os.getpid(), changed, held, self._problems, introduced=self._queues is not None)
            with suppress(zmq.Again):
                self._socket.send_multipart([PROTOCOL, msgspec.msgpack.encode(report)], zmq.NOBLOCK)

    def _beat(self) -> None:
        for run in self._runs.values():
            run.keep_setup_deadline()
        due_s = HEARTBEAT_S - 1 if any(self._problems.values()) else PROBE_S
        if self._probed_at is not None and time.monotonic() - self._probed_at > due_s:
            self._probe()
        self._report(with_held=True)

    def _probe(self) -> None:
        queues = self._queues or ()
        by_watcher: dict[Watcher, list[str]] = {}
        for queue in queues:
            try:
                by_watcher.setdefault(self._watcher(queue), []).append(queue.name)
            except Exception as error:
                self._problems[queue.name] = f'backend "{queue.backend}" cannot be used: {error}'
        self._probed_at = None if by_watcher else time.monotonic()

        def done(names: list[str], problem: Future[str]) -> None:
            if queues == self._queues:
                self._problems.update(dict.fromkeys(names, problem.result()))
                self._probed_at = time.monotonic()
                self._report(with_held=True)

        for watcher, names in by_watcher.items():
            self._loop.background(partial(self._check, watcher), partial(done, names))

    def _check(self, watcher: Watcher) -> str:
        """Why the backend is unusable, if it is. A usable one also gets to sweep."""
        backend = watcher.backend
        try:
            if failed := [check for check in backend.probe() if not check.ok]:
                problem = "; ".join(filter(None, (f"{failed[0].subject}: {failed[0].detail}", failed[0].fix)))
                return f'backend "{backend.context.name}" is unavailable: {problem}'
        except Exception as error:
            return f'backend "{backend.context.name}" is unavailable: {error}'
        sweep = partial(backend.sweep, lambda attempt: AttemptFolder.of(self._paths, attempt).private.exists())
        self._finishing.submit(self._loop.guarded, sweep)
        return ""
