"""Stopping a launched command: SIGTERM, then SIGKILL, and ending it directly if its backend is broken."""

import signal
from concurrent.futures import Future
from contextlib import suppress

from task_agent.model.attempt import Handle
from task_agent.model.errors import BackendUnavailable
from task_agent.node.attempts.processes import kill_attempt_processes, signal_attempt_processes
from task_agent.worker.context import AttemptContext
from task_agent.worker.poller import HUNG_AFTER_S, RETRY_S

# Destroying a pod loses what it wrote, so a backend whose tasks are not local processes gets this long to recover.
FORCE_DESTROY_AFTER_S = 120.0


class Stopper:
    """Carries out the stop request in an attempt's record, one step at each call of `advance`."""

    def __init__(self, context: AttemptContext, handle: Handle) -> None:
        self.error: Exception | None = None  # from the last call of the backend's `stop`
        self.bypassed_backend = False  # we signalled it ourselves, so the backend thinks that it ended by itself
        self._context, self._clock, self._handle = context, context.clock, handle
        self._call: Future[None] | None = None  # the backend's `stop`, until it has returned
        self._called_at = 0.0
        self._sigterm_delivered = False
        self._sigkill_requested = False

    def overdue_s(self) -> float | None:
        """Return the seconds since the grace period ended: negative during it, and None before it has begun."""
        kill_due = self._context.progress.kill_due
        return self._clock.seconds_since(kill_due) if kill_due else None

    def seconds_until_next_step(self) -> float:
        overdue_s = self.overdue_s()
        if overdue_s is None:
            return self._delay_left_s()
        return min(-overdue_s, RETRY_S) if overdue_s < 0 else RETRY_S

    def advance(self) -> None:
        """Send SIGTERM once the stop's delay is over, and SIGKILL repeatedly once its grace period is."""
        context, stop, overdue_s = self._context, self._context.progress.stop, self.overdue_s()
        if not stop or (overdue_s is None and self._delay_left_s()):
            return
        grace_s = stop.grace_or(context.attempt.queue.stop_grace_s)
        if overdue_s is None or grace_s < -overdue_s:  # a later request may shorten the grace period
            # Saved before the signal: whatever the command then exits with, it was stopped.
            context.record.save_if_possible(kill_due=self._clock.now(plus_s=grace_s))
        self._check_last_call()
        grace_left_s = max(-(self.overdue_s() or 0), 0)
        if not self._call and self._is_call_due(grace_left_s):
            self._called_at, self._sigkill_requested = self._clock.uptime(), not grace_left_s
            self._call = context.in_background(lambda: context.poller.stop(self._handle, grace_left_s))

    def force_if_overdue(self, error: Exception | None) -> bool:
        """End the command by force if `error` shows a broken backend and the grace is over. Return whether it ended."""
        overdue_s = self.overdue_s()
        if not is_broken_backend(error) or overdue_s is None or overdue_s < 0:
            return False
        self.bypassed_backend = True
        return end_by_force(self._context, overdue_s)

    def _delay_left_s(self) -> float:
        due = self._context.sigterm_due
        return 0 if due is None else max(due - self._clock.uptime(), 0)

    def _is_call_due(self, grace_left_s: float) -> bool:
        may_retry = self._clock.uptime() - self._called_at >= RETRY_S
        if grace_left_s:
            return not self._sigterm_delivered and (may_retry or self.error is None)
        return may_retry or not self._sigkill_requested

    def _check_last_call(self) -> None:
        """Note how the last call of `stop` went. If the backend cannot signal a local task, signal it directly."""
        call = self._call
        if not call:
            return
        if call.done():
            self._call = None
            try:
                call.result()
                self._sigterm_delivered, self.error = True, None
            except Exception as error:
                self.error = error
        elif self._clock.uptime() - self._called_at > HUNG_AFTER_S:
            self.error = TimeoutError(f"it has not returned within {HUNG_AFTER_S:g} s")
        if is_broken_backend(self.error) and not self._sigterm_delivered and _runs_local_processes(self._context):
            self._sigterm_delivered = True
            if signal_attempt_processes(self._context.folder.path, signal.SIGTERM):
                self.bypassed_backend = True


def is_broken_backend(error: Exception | None) -> bool:
    """Return whether the error is a fault of the backend. An engine that is unavailable comes back with its tasks."""
    return error is not None and not isinstance(error, BackendUnavailable)


def end_by_force(context: AttemptContext, overdue_s: float) -> bool:
    """End an attempt without its backend's `stop`. Return whether there is proof that nothing of it still runs."""
    try:
        if _runs_local_processes(context):
            kill_attempt_processes(context.folder.path)
        elif overdue_s >= FORCE_DESTROY_AFTER_S:
            context.call_with_timeout(lambda: context.backend.destroy(context.attempt.id))
        else:
            return False
    except Exception as error:
        context.show_error("ending it by force", error)
        return False
    return True


def _runs_local_processes(context: AttemptContext) -> bool:
    """Return whether the task is made of ordinary processes on this machine. Assume so if the backend fails to load."""
    with suppress(Exception):
        return context.backend.runs_on_host
    return True
