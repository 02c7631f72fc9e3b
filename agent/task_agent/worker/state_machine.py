"""The state machine of one attempt. It runs on a thread of its own, so its errors and hangs affect no other."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum, auto

from task_agent.model.attempt import Progress
from task_agent.model.errors import Cancelled
from task_agent.node.attempts import live_attempts
from task_agent.worker import finishing
from task_agent.worker.context import AttemptContext
from task_agent.worker.launching import Launcher
from task_agent.worker.limits import Limits
from task_agent.worker.log_context import prefix_log_lines
from task_agent.worker.monitoring import Monitor


class AttemptStage(Enum):
    """Each stage ends by changing the record, and the record alone says which comes next.

    SETUP ──► RUNNING ──► CLEANUP ──► SYNC ──► ENDED
      └──────────────────────▲
    """

    SETUP = auto()  # until there is a handle, or an outcome
    RUNNING = auto()  # until there is an outcome
    CLEANUP = auto()  # until the GPUs are released
    SYNC = auto()  # until the files and the log are on disk
    ENDED = auto()

    @classmethod
    def of(cls, progress: Progress) -> "AttemptStage":
        if progress.ended_at:
            return cls.ENDED
        if progress.outcome:
            return cls.SYNC if progress.released_at else cls.CLEANUP
        return cls.RUNNING if progress.handle else cls.SETUP


class AttemptMachine:
    """Runs one attempt's stages in order. A stage that raises is begun again, as it would be after a restart."""

    def __init__(self, context: AttemptContext, limits: Limits, restart_worker: Callable[[], None]) -> None:
        self._context, self._limits, self._restart_worker = context, limits, restart_worker
        self._held = ExitStack()
        self._admitted = False

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"attempt {self._context.attempt.id}", daemon=True).start()

    def _run(self) -> None:
        context = self._context
        prefix_log_lines(context.attempt)
        with self._held:
            self._retry_forever("reading its record", self._load_record)
            while (stage := AttemptStage.of(context.progress)) is not AttemptStage.ENDED:
                self._retry_forever(f"its {stage.name.lower()} stage", self._run_stage)

    def _retry_forever(self, action: str, step: Callable[[], None]) -> None:
        backoff = self._context.backoff(max_s=2)
        while True:
            try:
                return step()
            except Exception as error:
                self._context.show_error(action, error)
                backoff.wait()

    def _load_record(self) -> None:
        context = self._context
        context.record.load()
        if context.progress.stop:  # a timeout, which only this record knows of
            context.request_stop(context.progress.stop)
        if not context.progress.ended_at:
            with suppress(OSError):  # on a full disk, a running task must still be adopted
                live_attempts.register(context.paths, context.attempt)

    def _run_stage(self) -> None:
        match AttemptStage.of(self._context.progress):
            case AttemptStage.SETUP:
                self._wait_for_admission()
                self._limits.syncs.note_setup(self._context.attempt.id)
                Launcher(self._context, self._limits.setups, self._restart_worker).run()
            case AttemptStage.RUNNING:
                Monitor(self._context).run()
            case AttemptStage.CLEANUP:
                finishing.clean_up(self._context)
            case AttemptStage.SYNC:
                finishing.sync(self._context, self._limits.syncs)

    def _wait_for_admission(self) -> None:
        """Wait until the worker has open files to spare. An attempt that may be running already does not wait."""
        context, attempts = self._context, self._limits.attempts

        def while_waiting() -> None:
            context.show_waiting(f"its worker has open files for {attempts.limit} tasks at once; raise `ulimit -n`")
            context.raise_if_stopped()

        if not (self._admitted or context.progress.launched_at or context.record.damaged):
            with suppress(Cancelled):  # the launcher then ends it
                self._held.enter_context(attempts.acquire(while_waiting))
                self._admitted = True
