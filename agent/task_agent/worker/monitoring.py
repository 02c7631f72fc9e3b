"""The running stage: following a launched command to its end, and enforcing its timeout."""

from contextlib import suppress

from task_agent.backend import Exited, Lost, Pending, Running, Status
from task_agent.model.attempt import Facts, Outcome, Phase, Reason, Stop
from task_agent.model.units import format_duration
from task_agent.node.logs.trimming import trim_log
from task_agent.worker.closing import outcome_of
from task_agent.worker.context import AttemptContext
from task_agent.worker.poller import Subscription
from task_agent.worker.stopping import Stopper

TRIM_INTERVAL_S = 2.0
UNKILLABLE_AFTER_S = 10.0


class Monitor:
    """Follows one launched attempt. An error of the backend does not end it, unless a stop is overdue."""

    def __init__(self, context: AttemptContext) -> None:
        assert context.progress.handle
        self._context, self._clock, self._record = context, context.clock, context.record
        self._handle = context.progress.handle
        self._timeout_s = context.attempt.queue.timeout_s if context.spec.timeout_s is None else context.spec.timeout_s
        self._stopper = Stopper(context, self._handle)
        self._subscription: Subscription | None = None
        self._next_trim_at = self._clock.uptime()

    def run(self) -> None:
        """Return once the record has an outcome."""
        try:
            self._context.sleep(0)
            while not self._step():
                self._trim_log()
                self._context.sleep(self._seconds_until_next_step())
        finally:
            if self._subscription:
                self._context.poller.unsubscribe(self._subscription)

    def _step(self) -> bool:
        """Act on the backend's latest answer, and then on the deadlines. Return whether the attempt has ended."""
        answer = self._latest_answer()
        if answer is None:  # it may have ended while no worker was watching, and then no deadline applies
            return False
        try:
            if isinstance(answer, Exception):
                raise answer
            if isinstance(answer, Running | Exited):
                self._merge_facts(answer.facts)
            if isinstance(answer, Exited | Lost):
                self._save_outcome(answer)
                return True
            if not isinstance(answer, Pending):
                self._note_start()
            error = self._stopper.error
        except Exception as raised:
            if isinstance(answer, Exited | Lost) and isinstance(raised, OSError):
                raise  # its end cannot be recorded just now
            error = raised
        self._enforce_timeout()
        self._stopper.advance()
        stop = self._context.progress.stop
        if stop and self._stopper.force_if_overdue(error or self._stopper.error):
            self._context.save_outcome(Outcome(stop.reason, stop.message))
            return True
        self._show_waiting(answer, error)
        return False

    def _latest_answer(self) -> Status | Exception | None:
        if not self._subscription:
            try:
                self._subscription = self._context.poller.subscribe(self._handle, self._context.wake)
            except Exception as error:  # the backend cannot be loaded
                return error
        return self._subscription.answer

    def _merge_facts(self, reported: Facts | None) -> None:
        """Add what a cluster reports to the facts of the setup on this machine."""
        known = self._context.progress.facts
        merged = known.merged_with(reported) if reported else known
        if merged != known:
            self._record.save_if_possible(facts=merged)

    def _note_start(self) -> None:
        progress = self._context.progress
        if not progress.running_since:
            now = self._clock.now()
            self._record.save_if_possible("run", started_at=progress.started_at or now.wall, running_since=now)

    def _save_outcome(self, status: Exited | Lost) -> None:
        context, progress = self._context, self._context.progress
        if isinstance(status, Exited) and status.code is not None and progress.phase != "cleanup":
            self._note_exit(status.at or self._clock.wall())
        # A command that had ended by itself before it could be signalled keeps its own result.
        signalled = (
            isinstance(status, Lost) or self._stopper.bypassed_backend or (progress.kill_due and not status.by_itself)
        )
        told_by_source = progress.stop and progress.stop.delay_s
        outcome = outcome_of(status, progress.stop if signalled or told_by_source else None)
        files_in_boot = None
        if isinstance(status, Exited) and not status.synced:
            files_in_boot = self._clock.boot_id() if context.backend.places_tasks else progress.boot_id
        context.save_outcome(outcome, files_in_boot=files_in_boot)

    def _note_exit(self, at: float) -> None:
        """End the run phase at the time of the exit. The command may have run while no worker was watching."""
        progress = self._context.progress
        phases, started_at = progress.phases, progress.started_at
        if not started_at:
            started_at = progress.launched_at or at
            phases = (*phases, Phase("run", started_at))
        self._record.update(started_at=started_at, phases=(*phases, Phase("cleanup", max(at, started_at))))

    def _seconds_until_timeout(self) -> float | None:
        """Return None if there is no timeout, or the command has not started."""
        since = self._context.progress.running_since
        return max(self._timeout_s - self._clock.seconds_since(since), 0) if self._timeout_s and since else None

    def _enforce_timeout(self) -> None:
        if self._timeout_s and not self._context.progress.stop and self._seconds_until_timeout() == 0:
            limit = format_duration(self._timeout_s)
            self._context.request_stop(Stop(Reason.TIMEOUT, f"it ran for its timeout of {limit}"))

    def _seconds_until_next_step(self) -> float:
        if not (self._subscription and self._subscription.answer):
            return TRIM_INTERVAL_S
        is_stopping = self._context.progress.stop
        left_s = self._stopper.seconds_until_next_step() if is_stopping else self._seconds_until_timeout()
        return TRIM_INTERVAL_S if left_s is None else min(left_s, TRIM_INTERVAL_S)

    def _show_waiting(self, answer: Status | Exception, error: Exception | None) -> None:
        if error:
            self._context.show_error("its backend" if error is answer else "stopping it", error)
        elif isinstance(answer, Pending):
            self._context.show_waiting(answer.why)
        elif (self._stopper.overdue_s() or 0) > UNKILLABLE_AFTER_S:
            self._context.show_waiting("it was sent SIGKILL and has not ended; a driver or a file server may hold it")
        else:
            self._record.update()  # which clears the reason for waiting

    def _trim_log(self) -> None:
        if self._clock.uptime() >= self._next_trim_at:
            self._next_trim_at = self._clock.uptime() + TRIM_INTERVAL_S
            with suppress(OSError):
                trim_log(self._context.folder, self._context.attempt.queue.max_log_size)
