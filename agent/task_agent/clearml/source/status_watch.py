"""Stopping an attempt when its task's status on the server calls for that."""

import math
import threading
import time

from msgspec.structs import replace

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.source.api import ClearmlApi
from task_agent.clearml.source.status import CLAIM_KEY, TaskStatus, read_status
from task_agent.dispatcher.sources.contract import SourceContext
from task_agent.model.attempt import Attempt, Reason, Stop

STOP_REQUESTED = "stopped on the ClearML server"
MARKED_FAILED = "marked failed on the ClearML server"
UPLOADS_S = 10.0  # after its callback the SDK finishes uploading, waits two seconds, and kills itself


def stop_for(status: TaskStatus, taken: bool) -> Stop | None:
    """Return the stop that this status calls for. A task that was marked completed may run on."""
    if taken:
        return Stop(Reason.ABORTED, "another agent has taken the task over")
    if status.stop_requested:
        return Stop(Reason.ABORTED, STOP_REQUESTED)
    if status.open or status.name == "completed":
        return None
    if status.name == "failed":
        return Stop(Reason.MARKED_FAILED, MARKED_FAILED)
    if status.stopped_by_script:
        return Stop(Reason.ABORTED, status.reason)
    what = {"created": "reset or dequeued", "queued": "enqueued again"}
    return Stop(Reason.ABORTED, f"{what.get(status.name, status.name)} on the ClearML server")


class StatusWatch:
    """The latest record of an attempt and the latest status of its task, shared by all threads of the source."""

    def __init__(self, context: SourceContext, attempt: Attempt, options: ClearmlOptions, worker: str) -> None:
        self.attempt = attempt  # the dispatcher's thread replaces it
        self.options, self.worker = options, worker
        self.status: TaskStatus | None = None
        self.stop: Stop | None = None  # kept once seen, since the SDK's next status call would erase it
        self.taken = False  # by another agent
        self.read_only = False  # the task on the server is gone, wiped or another's: nothing more is written to it
        self._signal_at = math.inf
        self._finish_by: float | None = None
        self._context = context
        self._lock = threading.Lock()

    @property
    def is_claiming(self) -> bool:
        return self.attempt.spec is None and not self.attempt.outcome

    def refresh(self, api: ClearmlApi) -> TaskStatus:
        """Read the status from the server now, act on it, and return it."""
        status = read_status(api, self.attempt.task)
        self.observe(status)
        return status

    def observe(self, status: TaskStatus) -> None:
        """Record a status, and stop the attempt if it calls for that."""
        with self._lock:
            self.status, attempt = status, self.attempt
            # A pinned task may run on several machines at once: `execute` is how each rank of a job starts.
            self.taken = status.taken_from(attempt) and not (self.options.task and attempt.spec)
            marked = attempt.spec is not None and CLAIM_KEY in status.runtime
            self.read_only |= self.taken or not (marked or status.open)
            if attempt.outcome:
                return
            if not self._may_finish(status):
                self.stop = self.stop or stop_for(status, self.taken)
            if self.stop:
                self._request_stop(self.stop, self._delay_s(status))

    def _may_finish(self, status: TaskStatus) -> bool:
        """Return whether a script that has stopped or published its task still has time to end, or to restart the task.

        It gets the queue's `stop_grace`. The worker is not told meanwhile, since a stop would override the exit code.
        """
        if self.taken or not (status.stopped_by_script or status.name in ("publishing", "published")):
            self._finish_by = None
            return False
        self._finish_by = self._finish_by or time.monotonic() + self.attempt.queue.stop_grace_s
        return self._has_launched and time.monotonic() < self._finish_by

    @property
    def _has_launched(self) -> bool:
        """Whether the command may be running. A script can change its status before the worker reports `started_at`."""
        return bool(self.attempt.progress.launched_at or self.attempt.progress.started_at)

    def _request_stop(self, stop: Stop, delay_s: float) -> None:
        """Ask the dispatcher to stop the attempt, unless an earlier request is due as soon."""
        signal_at = time.monotonic() + delay_s if delay_s else 0
        if signal_at < self._signal_at:
            self._context.stop(self.attempt.id, replace(stop, delay_s=delay_s))
            self._signal_at = signal_at

    def _delay_s(self, status: TaskStatus) -> float:
        """Return how long to hold SIGTERM back. A script that marks its task failed is usually about to exit."""
        if self.taken or not self._has_launched:
            return 0
        return max(self._callback_s(status), self.attempt.queue.stop_grace_s if status.name == "failed" else 0)

    def _callback_s(self, status: TaskStatus) -> float:
        """Return how long to wait for an abort callback. The SDK polls for aborts, and `queued` is not one."""
        timeout_s = status.number("_abort_callback_timeout")
        if timeout_s <= 0 or status.name == "queued":
            return 0
        if status.runtime.get("_abort_callback_completed"):
            return UPLOADS_S
        return min(timeout_s + status.number("_abort_poll_freq"), self.options.abort_callback_limit_s)
