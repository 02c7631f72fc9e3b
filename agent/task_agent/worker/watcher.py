"""One thread that watches all of a backend's attempts, and keeps their deadlines."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict, replace

from task_agent.backend import Backend, BackendUnavailable, Exited, Lost, Pending, Status
from task_agent.backend.loading import make_backend
from task_agent.host.logs import trim_log
from task_agent.host.paths import Paths
from task_agent.model.attempt import Outcome, Reason, Stop
from task_agent.model.settings import QueueSettings
from task_agent.model.units import format_duration
from task_agent.worker.closing import outcome_of
from task_agent.worker.run import Run

LOG_CHECK_S = 2.0
log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, queue: QueueSettings, paths: Paths, ended: Callable[[Run, Outcome], None]) -> None:
        self._bell = threading.Event()
        self.wake = self._bell.set
        self.backend: Backend[Any, Any] = make_backend(queue, paths, self.wake)
        self._ended = ended
        self._runs: list[Run] = []
        self._signalled: set[Run] = set()
        self._trimmed_at = 0.0
        threading.Thread(target=self._watch, daemon=True).start()

    def add(self, run: Run) -> None:
        self._runs.append(run)
        self.wake()

    def _watch(self) -> None:
        while True:
            self._bell.clear()
            runs = list(self._runs)
            wait_s = min(self.backend.poll_s, LOG_CHECK_S)
            try:
                self._inspect(runs)
                wait_s = min([wait_s, *(self._keep_deadlines(run) for run in runs if run in self._runs)])
                self._trim(runs)
            except BackendUnavailable as error:  # which says nothing about the tasks
                wait_s = 1.0
                for run in runs:
                    if run in self._runs and run.progress.waiting != error.message:
                        run.update(waiting=error.message)
            except Exception:
                log.exception("watching failed")
                wait_s = 5.0
            self._bell.wait(wait_s if self._runs else None)

    def _inspect(self, runs: list[Run]) -> None:
        handles = [run.progress.handle for run in runs if run.progress.handle]
        for run, status in zip(runs, self.backend.inspect(handles) if runs else [], strict=True):
            self._observe(run, status)

    def _observe(self, run: Run, status: Status) -> None:
        progress = run.progress
        if facts := getattr(status, "facts", None):
            merged = replace(progress.facts, **{name: value for name, value in asdict(facts).items() if value})
            if merged != progress.facts:
                run.save(patient=False, facts=merged)
        if isinstance(status, Pending):
            if progress.waiting != status.why:
                run.update(waiting=status.why)
        elif isinstance(status, Exited | Lost):
            self._runs.remove(run)
            self._signalled.discard(run)
            if isinstance(status, Exited) and status.code is not None:
                run.exited(status.at or time.time())
            # A command that had ended by itself before it could be signalled keeps its own result.
            reached = isinstance(status, Lost) or (progress.kill_at and not status.by_itself)
            counts = reached or (progress.stop and progress.stop.signal_at)
            self._ended(run, outcome_of(status, progress.stop if counts else None))
        elif not progress.started_at:
            run.save("run", patient=False, started_at=time.time())
        elif progress.waiting:
            run.update(waiting="")

    def _keep_deadlines(self, run: Run) -> float:
        """Returns the seconds until the next."""
        queue, now = run.attempt.queue, time.time()
        timeout_s = queue.timeout_s if run.spec.timeout_s is None else run.spec.timeout_s
        if not run.progress.stop:
            if not (timeout_s and run.progress.started_at):
                return LOG_CHECK_S
            if (left_s := run.progress.started_at + timeout_s - now) > 0:
                return left_s
            run.request_stop(Stop(Reason.TIMEOUT, f"it ran for its timeout of {format_duration(timeout_s)}"))
        stop, handle = run.progress.stop, run.progress.handle
        assert stop and handle
        if stop.signal_at > now:
            return stop.signal_at - now
        kill_at = now + (queue.stop_grace_s if stop.grace_s is None else stop.grace_s)
        if run.progress.kill_at is None or kill_at < run.progress.kill_at:
            # Saved before the signal: whatever the command then exits with, it was stopped.
            run.save(patient=False, kill_at=kill_at)
        left_s = max((run.progress.kill_at or now) - now, 0)
        if run not in self._signalled or not left_s:
            self.backend.stop(handle, left_s)
            self._signalled.add(run)
        return left_s or 0.25

    def _trim(self, runs: list[Run]) -> None:
        if time.monotonic() - self._trimmed_at >= LOG_CHECK_S:
            self._trimmed_at = time.monotonic()
            for run in runs:
                with suppress(OSError):
                    trim_log(run.folder, run.attempt.queue.max_log_size)
