"""The setup stage: preparing and launching an attempt's command, or adopting one that an earlier worker launched."""

import errno
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from task_agent.backend import Job
from task_agent.backend.setup import Setup
from task_agent.model.attempt import Handle, Outcome, Reason, Stop
from task_agent.model.errors import BackendUnavailable, Cancelled, PrepareFailed, TaskAgentError, ToolKilled
from task_agent.model.logs import Part
from task_agent.model.units import format_duration
from task_agent.node.attempts.processes import kill_attempt_processes
from task_agent.node.disk.files import move_aside
from task_agent.node.disk.space import storage_problem
from task_agent.worker import hooks, outputs
from task_agent.worker.context import AttemptContext
from task_agent.worker.job import make_job, make_setup
from task_agent.worker.poller import HUNG_AFTER_S
from task_agent.worker.semaphore import FairSemaphore
from task_agent.worker.stopping import end_by_force, is_broken_backend

T = TypeVar("T")
MAX_SETUPS = 20  # a setup that takes its worker down each time must not be repeated for ever
MAX_KILLED_TOOLS = 2  # a build that runs out of memory will do so again
RESERVED_BYTES = 1 << 20
_EXHAUSTION_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN)
log = logging.getLogger(__name__)


@dataclass
class Launcher:
    """Sets up and launches one attempt. Errors that are not the task's fault are retried; others fail it."""

    context: AttemptContext
    setups: FairSemaphore
    restart_worker: Callable[[], None]
    _killed_tools: int = 0

    def run(self) -> None:
        """Return once the record has a handle or an outcome."""
        context = self.context
        try:
            self._launch_or_adopt()
        except Cancelled:
            stop = context.progress.stop or Stop(Reason.INTERRUPTED, "the machine restarted during its setup")
            context.save_outcome(Outcome(stop.reason, stop.message))
        except (TaskAgentError, OSError) as error:
            reason = getattr(error, "reason", None)  # a URLError's, or a plugin's own, may be any text
            context.save_outcome(Outcome(reason if isinstance(reason, Reason) else Reason.SETUP_FAILED, str(error)))
        except Exception as error:
            context.log_error("its setup", error)
            message = f"the agent failed: {error!r}; its log has the traceback"
            context.save_outcome(Outcome(Reason.SETUP_FAILED, message))

    def _launch_or_adopt(self) -> None:
        context, backoff = self.context, self.context.backoff()
        while not self._adopt():
            setups_before = context.progress.setups
            try:
                return self._launch()
            except Exception as error:
                if self._adopt():  # `start` failed, but not before the command was on its way
                    return
                if isinstance(error, Cancelled) or not self._wait_until_retryable(error, backoff.next_s()):
                    raise
                context.record.update(setups=setups_before)

    def _wait_until_retryable(self, error: Exception, pause_s: float) -> bool:
        """Wait until another try makes sense, and return True. Return False if the error is the task's own."""
        context = self.context
        if storage_problem(context.paths):
            while problem := storage_problem(context.paths):
                self._wait(problem, 1)
        elif isinstance(error, BackendUnavailable):
            self._wait(error.message, pause_s)
        elif exhausted := _exhausted_resource(error):
            self._wait(f"the worker cannot set it up just now: {exhausted}", pause_s)
        elif isinstance(error, ToolKilled) and self._killed_tools < MAX_KILLED_TOOLS:
            self._killed_tools += 1
            make_setup(context.attempt, context.paths).say(f"{error.message}; setting up again")
        else:
            return False
        return True

    def _wait(self, why: str, seconds: float) -> None:
        """Show why the attempt waits, and sleep. Raise Cancelled if it is told to stop."""
        self.context.show_waiting(why)
        self.context.raise_if_stopped()
        self.context.sleep(seconds)
        self.context.raise_if_stopped()

    # Recovery

    def _adopt(self) -> bool:
        """Look for a launch whose handle was never saved. False is proof that the command has not run."""
        context, record = self.context, self.context.record
        if not (context.progress.launched_at or record.damaged):
            return False
        record.update(launched_at=context.progress.launched_at or context.clock.wall())  # in doubt, its files stay
        handle = self._find()
        if handle:
            record.update(handle=handle)
        elif record.damaged and context.folder.log(Part.TASK).exists():
            # It may have run, and been cleaned up after. The handle keeps it from being requeued as never started.
            lost = Outcome(Reason.INTERRUPTED, "its record was damaged, so how it ended cannot be told")
            handle = Handle(context.attempt.queue.backend, context.attempt.id)
            context.save_outcome(lost, handle=handle)
        record.damaged = False
        return handle is not None

    def _find(self) -> Handle | None:
        """Ask the backend for the attempt's handle until it answers, or until the attempt is ended by force."""
        context, began = self.context, self.context.clock.uptime()
        backoff = context.backoff()
        while True:
            try:
                return context.call_with_timeout(lambda: context.backend.find(context.attempt.id))
            except Exception as error:
                context.show_error("its backend's search for it", error)
                broken = is_broken_backend(error)
            if broken and context.progress.stop and end_by_force(context, context.clock.uptime() - began):
                raise Cancelled
            backoff.wait()

    # One try at the setup and the launch

    def _launch(self) -> None:
        context, record = self.context, self.context.record
        context.raise_if_stopped()
        rebooted = context.progress.boot_id != context.clock.boot_id() and not context.backend.places_tasks
        if rebooted or not context.folder.private.exists():
            raise Cancelled("its GPUs, or the files that its source gave it, may be gone: back to its queue")
        if context.progress.setups >= MAX_SETUPS:
            raise PrepareFailed(f"its worker died in each of {MAX_SETUPS} tries at the setup", "see the daemon's log")
        setup = make_setup(context.attempt, context.paths, record.update)
        with self.setups.acquire(context.raise_if_stopped):
            job, prepared = self._wait_for_setup(context.in_background(partial(self._prepare, setup)), setup)
            # Saved before launch: if the worker dies next, recovery looks for this attempt instead of starting another.
            record.save("launch", launched_at=context.clock.wall(), facts=setup.facts, workdir=str(job.cwd))
            context.raise_if_stopped()
            self._start(job, prepared)

    def _prepare(self, setup: Setup) -> tuple[Job, Any]:
        """Check out the code, build the environment and run `hooks.before`.

        This runs on a thread that may be abandoned, so it must launch nothing.
        """
        context, attempt, folder = self.context, self.context.attempt, self.context.folder
        if context.progress.setups:
            kill_attempt_processes(folder.path)  # the tools of a worker that was killed
            context.backend.destroy(attempt.id)
        else:
            move_aside(folder.code)  # an earlier attempt may have written to that very place
        setup.check()
        context.record.save("code", setups=context.progress.setups + 1, launched_at=None)
        if attempt.number > 1:
            setup.say(f"attempt {attempt.number}")
        job = make_job(attempt, setup)
        image = context.spec.container.image
        if image and not context.backend.runs_images:
            setup.say(f"the image {image} is not used: this queue's backend is {attempt.queue.backend}")
        setup.phase("environment")
        prepared = context.backend.prepare(job)
        if attempt.queue.hooks.before:
            setup.phase("before hook")
            hooks.run_before(attempt, setup, job.cwd)
        setup.check()
        with folder.reserve.open("wb") as reserve, suppress(OSError):
            os.posix_fallocate(reserve.fileno(), 0, RESERVED_BYTES)
        outputs.take_inventory(context.spec, folder, context.paths)
        return job, prepared

    def _wait_for_setup(self, preparing: Future[T], setup: Setup) -> T:
        """Return the result of `_prepare`, or cancel it at a stop or `setup_timeout`. Abandon it if it ignores that."""
        context, limit_s = self.context, self.context.attempt.queue.setup_timeout_s
        done = context.wait_for(preparing, limit_s, give_up=lambda: context.progress.stop is not None)
        if not (done or context.progress.stop):
            late = f"its setup took over {format_duration(limit_s)} (setup_timeout)"
            context.request_stop(Stop(Reason.SETUP_FAILED, late))
        if not context.progress.stop:
            return preparing.result()
        setup.cancel()
        if not context.wait_for(preparing, HUNG_AFTER_S):
            log.error("its setup does not react to being cancelled, and is left behind")
            with suppress(BackendUnavailable):
                kill_attempt_processes(context.folder.path)
        raise Cancelled

    def _start(self, job: Job, prepared: Any) -> None:
        """Have the backend launch the command, and record its handle."""
        context = self.context
        starting = context.in_background(lambda: context.backend.start(job, prepared))
        deadline = context.clock.uptime() + context.attempt.queue.setup_timeout_s
        stopped_for_s = 0.0
        while not context.wait_for(starting, HUNG_AFTER_S):
            context.show_waiting("its backend has not returned from starting it")
            stopped_for_s += HUNG_AFTER_S if context.progress.stop else 0
            if stopped_for_s > HUNG_AFTER_S or context.clock.uptime() > deadline:
                # A `start` that is left behind might yet launch the command, on GPUs that are another's by then.
                log.error("its backend hangs in `start`; only restarting the worker ends that call")
                self.restart_worker()
        handle = starting.result()
        if not isinstance(handle, Handle):
            raise TypeError(f"the backend's start returned {handle!r}, which is not a Handle")
        # Recovery can find the handle again, so it is saved with the next change, off the way to the first line.
        context.record.update(handle=handle)


def _exhausted_resource(error: BaseException | None) -> str | None:
    """Return what the worker has run out of, such as open files, if that caused the error."""
    while error:
        if isinstance(error, OSError) and error.errno in _EXHAUSTION_ERRNOS:
            return os.strerror(error.errno).lower()
        error = error.__cause__
    return None
