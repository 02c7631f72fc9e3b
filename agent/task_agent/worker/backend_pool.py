"""A worker's backend objects: loading them, probing their health, and having them sweep up leftovers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec

from task_agent.backend import Backend
from task_agent.model.settings import QueueSettings
from task_agent.node.attempts import live_attempts
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop
from task_agent.threads import in_background
from task_agent.worker.poller import StatusPoller

PROBE_INTERVAL_S = 60.0
UNHEALTHY_PROBE_INTERVAL_S = 2.0  # which means at every heartbeat
PROBE_TIMEOUT_S = 30.0


class BackendPool:
    """One backend object, with its poller, for all queues that have the same backend settings.

    Only `poller_for` may be called from another thread than `loop`'s.
    """

    def __init__(self, paths: Paths, loop: Loop, clock: Clock, on_probed: Callable[[], None]) -> None:
        self.queues: tuple[QueueSettings, ...] | None = None  # None until the dispatcher has sent them
        self.problems: dict[str, str | None] = {}  # for each probed queue: why its backend is unusable, if it is
        self._paths, self._loop, self._clock, self._on_probed = paths, loop, clock, on_probed
        self._pollers: dict[bytes, StatusPoller] = {}
        self._pollers_lock = threading.Lock()
        self._probed_at: float | None = None  # None while a probe is under way

    def poller_for(self, queue: QueueSettings) -> StatusPoller:
        """Return the poller of the queue's backend, and load that if need be."""
        key = msgspec.json.encode((queue.backend, queue.sections.get(queue.backend, {})))
        with self._pollers_lock:
            if key not in self._pollers:
                self._pollers[key] = StatusPoller(queue, self._paths, self._clock)
            return self._pollers[key]

    def set_queues(self, queues: tuple[QueueSettings, ...]) -> None:
        """Set the queues that this worker serves, and probe their backends if anything has changed."""
        if queues != self.queues:
            unchanged = {queue.name for queue in queues if queue in (self.queues or ())}
            self.problems = {name: problem for name, problem in self.problems.items() if name in unchanged}
            self.queues = queues
            self._probe_all()

    def probe_if_due(self) -> None:
        interval_s = UNHEALTHY_PROBE_INTERVAL_S if any(self.problems.values()) else PROBE_INTERVAL_S
        if self._probed_at is not None and self._clock.uptime() - self._probed_at > interval_s:
            self._probe_all()

    def _probe_all(self) -> None:
        queues = self.queues or ()
        queue_names: dict[StatusPoller, list[str]] = {}
        for queue in queues:
            try:
                queue_names.setdefault(self.poller_for(queue), []).append(queue.name)
            except Exception as error:
                self.problems[queue.name] = f'backend "{queue.backend}" cannot be used: {error}'
        self._probed_at = None if queue_names else self._clock.uptime()

        def record(poller: StatusPoller, probe: Future[str | None]) -> None:
            problem, backend = probe.result(), poller.backend
            if problem is None:
                sweep = partial(backend.sweep, partial(live_attempts.is_live, self._paths))
                self._loop.one_at_a_time(f"sweep {id(backend)}", sweep)
            else:
                problem = f'backend "{backend.context.name}" is unavailable: {problem}'
            if queues == self.queues:  # otherwise a reload came in between, and began a newer probe
                self.problems.update(dict.fromkeys(queue_names[poller], problem))
                self._probed_at = self._clock.uptime()
                self._on_probed()

        for poller in queue_names:
            self._loop.background(partial(_probe, poller.backend), partial(record, poller))


def _probe(backend: Backend[Any, Any]) -> str | None:
    """Return why the backend is unusable, or None if it passes its checks."""
    try:
        for check in in_background(backend.probe).result(PROBE_TIMEOUT_S):
            if not check.ok:
                return f"{check.subject}: {check.detail}" + (f"; {check.fix}" if check.fix else "")
    except TimeoutError:
        return "its check has not returned"
    except Exception as error:
        return str(error)
    return None
