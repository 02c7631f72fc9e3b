"""Polling one server: one request covers all of its queues, and another all of its running tasks."""

import logging
import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.source.api import ClearmlApi, InternalError, Rejected, server_backoff
from task_agent.clearml.source.failures import is_outage, log_failure
from task_agent.clearml.source.queues import ServerQueue, find_queue
from task_agent.clearml.source.status import TaskStatus, read_status, read_statuses
from task_agent.clearml.source.status_watch import StatusWatch
from task_agent.dispatcher.sources.contract import SourceContext
from task_agent.model.errors import InvalidConfig, TaskAgentError

FAST_S, RUNNING_S, SLOWEST_S = 0.1, 0.25, 1.0  # between polls: after activity, while tasks run, and at most
ACTIVE_S, STARTED_S = 180.0, 30.0  # how long polling stays fast after something has happened, and for a new queue
IDLE_POLLS_PER_S = 0.36  # for each worker: nine tenths of the requests of an idle clearml-agent
MAX_BUSY_SHARE = 0.25  # the largest share of the time to spend waiting for a slow server
MAX_UPLOADS_PER_S = 20
FIND_AGAIN_S = 5.0
VISIBLE_ENTRIES = 100
log = logging.getLogger(__name__)


class ServerPoller:
    """Polls a server on its own thread until `closed` is set.

    Other threads read its attributes without a lock, so their values are replaced whole, never changed in place.
    """

    def __init__(self, context: SourceContext, api: ClearmlApi) -> None:
        self.api = api
        self.served: Mapping[str, ClearmlOptions] = {}  # by the names of our queues
        self.queues: Mapping[str, ServerQueue] = {}  # likewise, once they are found
        self.watches: Sequence[StatusWatch] = ()
        self.worker_count = 0
        self.closed = False
        self._context = context
        self._missing: Mapping[str, str] = {}
        self._problem: str | None = None
        self._unwatched: set[str] = set()  # the tasks whose last poll failed, which has been logged
        self._active_until = self._find_at = self._latency_s = 0.0
        self._wake, self._recovered = threading.Event(), threading.Condition()
        self._lock = threading.Lock()
        threading.Thread(target=self._main, name="clearml polls", daemon=True).start()

    def serve(self, served: Mapping[str, ClearmlOptions]) -> None:
        """Set the queues to poll, by their local names, and stop polling any others."""
        with self._lock:
            self.queues = {name: queue for name, queue in self.queues.items() if served.get(name) == self.served[name]}
            self.served, self._find_at = served, 0
        self._wake.set()

    def poll_fast(self, for_s: float = ACTIVE_S) -> None:
        """Poll at the highest rate for a while, since one change is usually followed by more."""
        if not self._active:
            self._wake.set()
        self._active_until = max(self._active_until, time.monotonic() + for_s)

    def problem(self, name: str) -> str | None:
        """Return why this queue cannot be served: the server is unavailable, or has no such queue."""
        return self._problem or self._missing.get(name)

    @property
    def _active(self) -> bool:
        return time.monotonic() < self._active_until

    @property
    def _idle_s(self) -> float:
        return min(max(1 / (IDLE_POLLS_PER_S * (self.worker_count or 1)), RUNNING_S), SLOWEST_S)

    @property
    def pause_s(self) -> float:
        """The time between two polls."""
        wanted_s = FAST_S if self._active else RUNNING_S if self.watches else self._idle_s
        return min(max(wanted_s, self._latency_s / MAX_BUSY_SHARE), SLOWEST_S)

    @property
    def log_pause_s(self) -> float:
        """The time between two uploads of one task's log. Each makes the server refresh an index."""
        return max(self.pause_s, 2 * FAST_S, len(self.watches) / MAX_UPLOADS_PER_S)

    def wait_for_recovery(self, at_most_s: float) -> None:
        """Sleep, but return early if the server answers again after an outage."""
        with self._recovered:
            self._recovered.wait(at_most_s)

    def poll_queues(self) -> None:
        """Poll the queues now, on the caller's thread. A failure becomes their problem and is not raised."""
        try:
            self._poll_queues()
        except Exception as error:
            self._set_problem(error)

    def _main(self) -> None:
        backoff, queues_at = server_backoff(first_s=0.2), 0.0
        while not self.closed:
            self._wake.clear()
            began = time.monotonic()
            try:
                self._poll_tasks()
                self._find_queues()
                # A running task raises the rate of status polls only, not that of queue polls.
                if self._active or not self.watches or began >= queues_at:
                    self._poll_queues()
                    queues_at = began + self._idle_s
            except Exception as error:
                self._set_problem(error)
                self._wake.wait(backoff.next_s())
                continue
            self._set_problem(None)
            backoff.reset()
            took_s = time.monotonic() - began
            self._latency_s += (took_s - self._latency_s) / 10
            self._wake.wait(max(self.pause_s - took_s, FAST_S / 2))

    def _set_problem(self, error: Exception | None) -> None:
        problem = None if error is None else str(error) or repr(error)
        if problem == self._problem:
            return
        self._problem = problem
        if error:
            log.warning("%s", problem, exc_info=None if isinstance(error, TaskAgentError) else error)
        else:
            log.info("the ClearML server %s answers again", self.api.server.api)
            with self._recovered:
                self._recovered.notify_all()
        self._context.wake()

    def _poll_tasks(self) -> None:
        # Chosen before the request: an answer from before a task was started would look like an abort.
        watches = [watch for watch in self.watches if not watch.is_claiming]
        statuses: dict[str, TaskStatus] = {}
        with suppress(InternalError, Rejected):  # one damaged document may fail the request: each is then read alone
            statuses = read_statuses(self.api, [watch.attempt.task for watch in watches])
        unwatched = set()
        for watch in watches:
            task = watch.attempt.task
            try:
                watch.observe(statuses.get(task) or read_status(self.api, task))
            except Exception as error:
                if is_outage(error):
                    raise
                if task not in self._unwatched:
                    log_failure(task, "its status on the server cannot be followed", error)
                unwatched.add(task)
        self._unwatched = unwatched

    def _find_queues(self) -> None:
        """Look up the server's ids of the served queues that have none yet."""
        served = self.served
        wanted = {name: options for name, options in served.items() if not options.task and name not in self.queues}
        if not wanted or time.monotonic() < self._find_at:
            return
        ids, missing = {}, {}
        for name, options in wanted.items():
            try:
                ids[name] = find_queue(self.api, options, name)
            except InvalidConfig as error:
                missing[name] = str(error)
        with self._lock:
            if served is self.served:
                known = {queue.id: queue for queue in self.queues.values()}
                known = {id: ServerQueue(id) for id in ids.values()} | known  # local queues may share one
                self.queues = {**self.queues, **{name: known[id] for name, id in ids.items()}}
                self._missing, self._find_at = missing, time.monotonic() + FIND_AGAIN_S
        if ids:
            self.poll_fast(STARTED_S)
        self._context.wake()

    def _poll_queues(self) -> None:
        queues = {queue.id: queue for queue in self.queues.values()}
        answer = self.api.get_all("queues", ["entries", "tags"], id=list(queues), max_task_entries=VISIBLE_ENTRIES)
        for found in answer:
            queue, entries = queues.pop(found["id"]), found.get("entries") or []
            if entries != queue.entries:
                self.poll_fast()
            queue.entries, queue.tags = entries, found.get("tags") or []
            if entries and not re.fullmatch(r"[A-Za-z0-9]{1,64}", entries[0]["task"]):  # the server lets any text in
                log.warning("dropping %r from a ClearML queue: it is no task's id", entries[0]["task"])
                with suppress(TaskAgentError):
                    self.api.call("queues.remove_task", queue=queue.id, task=entries[0]["task"])
        if queues:  # deleted; one of the same name may follow
            with self._lock:
                self.queues = {name: queue for name, queue in self.queues.items() if queue.id not in queues}
        # Also when nothing has changed: a schedule, or the hold after a failed pop, may have run out.
        if queues or any(queue.entries for queue in self.queues.values()):
            self._context.wake()
