"""The running stage: following a launched command to its end, and keeping its deadlines."""

import signal
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from msgspec.structs import asdict, replace

from task_agent.backend import BackendUnavailable, Exited, Lost, Pending, Status
from task_agent.model.attempt import Facts, Outcome, Phase, Reason, Stop
from task_agent.model.units import format_duration
from task_agent.node.attempts.processes import signal_attempt_processes
from task_agent.node.logs.reading import trim_log
from task_agent.worker.closing import outcome_of
from task_agent.worker.context import AttemptContext
from task_agent.worker.forced_stop import force_end, runs_here
from task_agent.worker.poller import PATIENCE_S, RETRY_S, Subscription

LOG_CHECK_S = 2.0
UNKILLABLE_S = 10.0


class Monitor:
    """`run` returns once the record has an outcome. An error of the backend ends nothing, unless a stop is due."""

    def __init__(self, context: AttemptContext) -> None:
        self._context, self._clock, self._record = context, context.clock, context.record
        self._watch: Subscription | None = None
        self._stopping: Future[None] | None = None  # the backend's `stop`, until it has returned
        self._stop_called_at = -float("inf")
        self._stop_error: Exception | None = None
        self._terminated = False  # SIGTERM was delivered
        self._killed = False  # SIGKILL was asked for
        self._signalled_directly = False  # so the backend takes the end for the command's own
        self._trimmed_at = -float("inf")

    def run(self) -> None:
        try:
            self._context.pause(0)
            while not self._step():
                self._trim_log()
                self._context.pause(min(self._until_next_deadline(), LOG_CHECK_S))
        finally:
            if self._watch:
                self._context.watcher.remove(self._watch)

    def _step(self) -> bool:
        """Acts on the backend's latest answer, and then on the deadlines. Returns whether the attempt has ended."""
        answer = self._latest_answer()
        if answer is None:  # it may have ended while no worker was watching, and then no deadline applies
            return False
        try:
            if isinstance(answer, Exception):
                raise answer
            if self._observe(answer):
                return True
            error = self._stop_error
        except Exception as raised:
            if isinstance(answer, Exited | Lost) and isinstance(raised, OSError):
                raise  # its end cannot be recorded just now
            error = raised
        self._keep_timeout()
        self._deliver_stop()
        if self._end_by_force(error or self._stop_error):
            return True
        self._show_why_it_waits(answer, error)
        return False

    def _latest_answer(self) -> Status | Exception | None:
        if not self._watch:
            assert self._context.progress.handle
            try:
                self._watch = self._context.watcher.add(self._context.progress.handle, self._context.wake)
            except Exception as error:  # the backend cannot be loaded
                return error
        return self._watch.answer

    def _observe(self, status: Status) -> bool:
        progress = self._context.progress
        facts: Facts | None = getattr(status, "facts", None)
        if facts:
            merged = replace(progress.facts, **{name: value for name, value in asdict(facts).items() if value})
            # Those made during setup here stay beside those of the cluster.
            substitutions = dict.fromkeys((*progress.facts.substitutions, *facts.substitutions))
            merged = replace(merged, substitutions=tuple(substitutions))
            if merged != progress.facts:
                self._record.save_if_possible(facts=merged)
        if isinstance(status, Exited | Lost):
            self._conclude(status)
            return True
        if not isinstance(status, Pending) and not progress.running_since:
            now = self._clock.now()
            self._record.save_if_possible("run", started_at=progress.started_at or now.wall, running_since=now)
        return False

    def _conclude(self, status: Exited | Lost) -> None:
        context, progress = self._context, self._context.progress
        if isinstance(status, Exited) and status.code is not None and not _in_cleanup(progress.phases):
            self._note_exit(status.at or self._clock.wall())
        # A command that had ended by itself before it could be signalled keeps its own result.
        signalled = isinstance(status, Lost) or self._signalled_directly or (progress.kill_due and not status.by_itself)
        told_otherwise = progress.stop and progress.stop.delay_s
        outcome = outcome_of(status, progress.stop if signalled or told_otherwise else None)
        files_in_boot = ""
        if isinstance(status, Exited) and not status.synced:
            files_in_boot = self._clock.boot_id() if context.backend.places_tasks else progress.boot_id
        context.conclude(outcome, files_in_boot=files_in_boot)

    def _note_exit(self, at: float) -> None:
        """The command may have ended, or even begun, while no worker was watching."""
        progress = self._context.progress
        phases, started_at = progress.phases, progress.started_at
        if not started_at:
            started_at = progress.launched_at or at
            phases = (*phases, Phase("run", started_at))
        self._record.update(started_at=started_at, phases=(*phases, Phase("cleanup", max(at, started_at))))

    # Deadlines

    def _timeout_s(self) -> float | None:
        own_s = self._context.spec.timeout_s
        return self._context.attempt.queue.timeout_s if own_s is None else own_s

    def _until_timeout(self) -> float:
        timeout_s, since = self._timeout_s(), self._context.progress.running_since
        return timeout_s - self._clock.seconds_since(since) if timeout_s and since else float("inf")

    def _keep_timeout(self) -> None:
        if not self._context.progress.stop and self._until_timeout() <= 0:
            limit = format_duration(self._timeout_s() or 0)
            self._context.request_stop(Stop(Reason.TIMEOUT, f"it ran for its timeout of {limit}"))

    def _overdue_s(self) -> float:
        """Seconds since its grace ran out. Negative before that."""
        kill_due = self._context.progress.kill_due
        return self._clock.seconds_since(kill_due) if kill_due else -float("inf")

    def _until_next_deadline(self) -> float:
        if not (self._watch and self._watch.answer):
            return LOG_CHECK_S
        if not self._context.progress.stop:
            return max(self._until_timeout(), 0)
        if not self._context.progress.kill_due:
            return max(self._context.signal_due - self._clock.uptime(), 0)
        grace_left_s = -self._overdue_s()
        return min(grace_left_s, RETRY_S) if grace_left_s > 0 else RETRY_S

    # Stopping

    def _deliver_stop(self) -> None:
        """Sends SIGTERM once the stop's delay is over, and SIGKILL again and again once its grace is."""
        context, progress = self._context, self._context.progress
        if not (stop := progress.stop) or not (progress.kill_due or self._clock.uptime() >= context.signal_due):
            return
        grace_s = context.attempt.queue.stop_grace_s if stop.grace_s is None else stop.grace_s
        if grace_s < -self._overdue_s() or not progress.kill_due:
            # Saved before the signal: whatever the command then exits with, it was stopped.
            self._record.save_if_possible(kill_due=self._clock.now(plus_s=grace_s))
        self._collect_stop_result()
        grace_left_s = max(-self._overdue_s(), 0)
        first_kill = not (grace_left_s or self._killed)
        again = self._clock.uptime() - self._stop_called_at >= RETRY_S and not (grace_left_s and self._terminated)
        if not self._stopping and (first_kill or again):
            self._stop_called_at, self._killed = self._clock.uptime(), not grace_left_s
            self._stopping = context.in_background(partial(self._call_stop, grace_left_s))

    def _call_stop(self, grace_s: float) -> None:
        assert self._context.progress.handle
        self._context.watcher.stop(self._context.progress.handle, grace_s)

    def _collect_stop_result(self) -> None:
        """Notes how the last call of `stop` went. If the backend cannot signal a task on this machine, we do."""
        if not (call := self._stopping):
            return
        if call.done():
            self._stopping = None
            try:
                call.result()
                self._terminated, self._stop_error = True, None
            except Exception as error:
                self._stop_error = error
        elif self._clock.uptime() - self._stop_called_at > PATIENCE_S:
            self._stop_error = TimeoutError(f"it has not returned within {PATIENCE_S:g} s")
        if _is_broken(self._stop_error) and not self._terminated and runs_here(self._context):
            self._terminated = True
            self._signalled_directly |= signal_attempt_processes(self._context.folder.path, signal.SIGTERM)

    def _end_by_force(self, error: Exception | None) -> bool:
        context, stop = self._context, self._context.progress.stop
        if not (stop and _is_broken(error) and self._overdue_s() >= 0):
            return False
        self._signalled_directly = True
        if not force_end(context, self._overdue_s()):
            return False
        context.conclude(Outcome(stop.reason, stop.message))
        return True

    def _show_why_it_waits(self, answer: Status | Exception, error: Exception | None) -> None:
        if error:
            self._context.show_error("its backend" if error is answer else "stopping it", error)
        elif isinstance(answer, Pending):
            self._context.show_waiting(answer.why)
        elif self._overdue_s() > UNKILLABLE_S:
            self._context.show_waiting("it was sent SIGKILL and has not ended; a driver or a file server may hold it")
        else:
            self._context.show_waiting("")

    def _trim_log(self) -> None:
        if self._clock.uptime() - self._trimmed_at >= LOG_CHECK_S:
            self._trimmed_at = self._clock.uptime()
            with suppress(OSError):
                trim_log(self._context.folder, self._context.attempt.queue.max_log_size)


def _is_broken(error: Exception | None) -> bool:
    """An engine that does not answer is no broken backend: it comes back, and still knows the task."""
    return error is not None and not isinstance(error, BackendUnavailable)


def _in_cleanup(phases: tuple[Phase, ...]) -> bool:
    return bool(phases) and phases[-1].name == "cleanup"
