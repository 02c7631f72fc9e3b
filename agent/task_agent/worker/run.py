"""One attempt in a worker: setup, launch and end. A successor goes on from its record, wherever a crash fell."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec import json
from msgspec.structs import replace

from task_agent.backend import Backend
from task_agent.code.checkout import code_root
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.disk import FULL, short_of_room
from task_agent.host.files import discard, remove_tree, write_whole
from task_agent.host.logs import read_secrets
from task_agent.host.paths import Paths
from task_agent.host.processes import boot_id, kill_marked
from task_agent.model.attempt import Attempt, Handle, Outcome, Phase, Progress, Reason, Stop
from task_agent.model.errors import BackendUnavailable, Cancelled, PrepareFailed, TaskAgentError, ToolKilled
from task_agent.model.logs import Part
from task_agent.model.secrets import hide
from task_agent.model.units import format_duration
from task_agent.worker import closing, hooks, outputs
from task_agent.worker.job import make_job, make_setup

T = TypeVar("T")
MAX_SETUPS = 20  # a setup that takes its worker down each time must not do so for ever
MAX_KILLED_TOOLS = 2  # a build that runs out of memory will do so again
LISTED_OUTPUTS = 20
RESERVED_BYTES = 1 << 20
log = logging.getLogger(__name__)


class Run:
    def __init__(
        self, attempt: Attempt, backend: Backend[Any, Any], paths: Paths, changed: Callable[["Run"], None]
    ) -> None:
        assert attempt.spec
        self.attempt, self.spec, self.backend = attempt, attempt.spec, backend
        self.folder = AttemptFolder.of(paths, attempt.id)
        self.progress = attempt.progress
        with suppress(FileNotFoundError):
            self.progress = json.decode(self.folder.progress.read_bytes(), type=Progress)
        self._paths, self._changed = paths, changed
        self._lock = threading.RLock()
        self._setup_began: float | None = None  # of this try: waiting for a daemon, an engine or a disk does not count
        self._setup = make_setup(attempt, paths, self.update)

    def update(self, phase: str = "", **fields: Any) -> None:
        """Changes the record in memory, and tells the dispatcher."""
        with self._lock:
            self.progress = self._with(phase, fields)
        self._changed(self)

    def save(self, phase: str = "", patient: bool = True, **fields: Any) -> None:
        """As `update`, but on disk before anyone hears of it. On a full disk it waits, or else does without."""
        while True:
            try:
                with self._lock:
                    progress = self._with(phase, fields)
                    self.folder.path.mkdir(parents=True, exist_ok=True)
                    write_whole(self.folder.progress, json.encode(progress))
                    self.progress = progress
                return self._changed(self)
            except OSError as error:
                if not patient:
                    return self.update(phase, **fields)
                self.update(waiting=f"its record cannot be written: {error.strerror}")
                time.sleep(1)

    def _with(self, phase: str, fields: dict[str, Any]) -> Progress:
        phases = self.progress.phases
        if phase and not (phases and phases[-1].name == phase):
            phases = (*phases, Phase(phase, time.time()))
        return replace(self.progress, **{"phases": phases, "waiting": "", **fields})

    def request_stop(self, stop: Stop) -> None:
        """Cancels the setup, or `hooks.after`. While the command runs, it is the watcher that acts on this."""
        with self._lock:
            self.update(stop=stop.after(self.progress.stop, self.attempt.queue.stop_grace_s))
        self._setup.cancel()

    def exited(self, at: float) -> None:
        """The command may have ended, or even begun, while no worker was watching."""
        with self._lock:
            phases, started_at = self.progress.phases, self.progress.started_at
            if not started_at:
                started_at = self.progress.launched_at or at
                phases = (*phases, Phase("run", started_at))
            self.update(started_at=started_at, phases=(*phases, Phase("cleanup", max(at, started_at))))

    def keep_setup_deadline(self) -> None:
        limit_s, began = self.attempt.queue.setup_timeout_s, self._setup_began
        if began and time.monotonic() - began > limit_s and not self.progress.stop:
            self.request_stop(
                Stop(Reason.SETUP_FAILED, f"its setup took over {format_duration(limit_s)} (setup_timeout)")
            )

    def begin(self) -> Outcome | None:
        """Returns None once there is a handle to watch, or else how the attempt has ended."""
        if self.progress.outcome or self.progress.handle:
            return self.progress.outcome
        try:
            self._launch_or_adopt()
        except Cancelled:
            stop = self.progress.stop or Stop(Reason.INTERRUPTED, "the machine restarted during its setup")
            return Outcome(stop.reason, stop.message)
        except (TaskAgentError, OSError) as error:
            return Outcome(getattr(error, "reason", Reason.SETUP_FAILED), str(error))
        except Exception as error:
            log.exception("task %s: setup failed", self.attempt.task)
            return Outcome(Reason.SETUP_FAILED, f"the agent failed: {error!r}; its log has the traceback")
        return None

    def _launch_or_adopt(self) -> None:
        pause_s, killed_tools = 0.1, 0
        while not self._adopt():
            try:
                self._setup_began = time.monotonic()
                try:
                    return self._launch()
                finally:
                    self._setup_began = None
            except Exception as error:
                if self._adopt():  # `start` failed, but not before the command was on its way
                    return
                if isinstance(error, BackendUnavailable):
                    self.update(waiting=error.message)
                    self._setup.check(pause_s := min(pause_s * 2, 10))
                elif isinstance(error, ToolKilled) and (killed_tools := killed_tools + 1) <= MAX_KILLED_TOOLS:
                    self._setup.say(f"{error.message}; setting up again")
                elif isinstance(error, Cancelled) or not short_of_room(self._paths, FULL):
                    raise
                while full := short_of_room(self._paths, FULL):
                    self.update(waiting=f"the disk that holds {full} is full")
                    self._setup.check(1)
                self.update(setups=self.progress.setups - 1)

    def _adopt(self) -> bool:
        if self.progress.launched_at and (handle := self._patiently(lambda: self.backend.find(self.attempt.id))):
            self._launched(handle)
        return self.progress.handle is not None

    def _launch(self) -> None:
        attempt, setup = self.attempt, self._setup
        if self.progress.setups:
            kill_marked(self.folder.path)  # the tools of a worker that was killed
            self._patiently(lambda: self.backend.destroy(self.attempt.id))
        rebooted = self.progress.boot_id != boot_id() and not self.backend.places_tasks
        if rebooted or not self.folder.private.exists():
            setup.cancel()  # its GPUs, or the files that its source gave it, may be gone: back to its queue
        setup.check()
        if self.progress.setups >= MAX_SETUPS:
            raise PrepareFailed(f"its worker died in each of {MAX_SETUPS} tries at the setup", "see the daemon's log")
        outputs.forget_launch(self.folder)
        self.save("code", setups=self.progress.setups + 1)
        if attempt.number > 1:
            setup.say(f"attempt {attempt.number}")
        job = make_job(attempt, setup)
        if self.spec.container.image and not self.backend.runs_images:
            setup.say(
                f"the image {self.spec.container.image} is not used: this queue's backend is {attempt.queue.backend}"
            )
        setup.phase("environment")
        prepared = self.backend.prepare(job)
        if attempt.queue.hooks.before:
            setup.phase("before hook")
            hooks.run_before(attempt, setup, job.cwd)
        setup.check()
        with self.folder.reserve.open("wb") as reserve, suppress(OSError):
            os.posix_fallocate(reserve.fileno(), 0, RESERVED_BYTES)
        outputs.mark_launch(self.folder)
        # Saved before launch: if the worker dies next, recovery looks for this attempt instead of starting another.
        self.save("launch", launched_at=time.time(), facts=setup.facts, workdir=str(job.cwd))
        setup.check()
        self._launched(self.backend.start(job, prepared))

    def _launched(self, handle: Handle) -> None:
        # Recovery can find the handle again, so it is saved with the next change, off the way to the first line.
        self.update(handle=handle)

    def _patiently(self, call: Callable[[], T]) -> T:
        """For calls that nothing else can stand in for."""
        pause_s = 0.1
        while True:
            try:
                return call()
            except BackendUnavailable as error:
                self.update(waiting=error.message)
                time.sleep(pause_s := min(pause_s * 2, 10))

    def finish(self, outcome: Outcome) -> None:
        """Nothing of the command runs any more. Each step here is safe to repeat."""
        if not self.progress.ended_at:
            outcome = replace(outcome, message=hide(outcome.message, read_secrets(self.folder)))
            self.folder.reserve.unlink(missing_ok=True)
            # Saved before `destroy`, which takes the backend's own record of the result with it.
            self.save("cleanup", outcome=outcome)
            files: list[str] = []
            untouched: list[Path] = []
            try:
                self._patiently(lambda: self.backend.destroy(self.attempt.id))
                remove_tree(self.folder.scratch)
                remove_tree(self.folder.private)
                self._close(outcome)
            except Exception:
                log.exception("task %s: cleaning up failed", self.attempt.task)
            with suppress(OSError):
                files, untouched = outputs.collect(self.folder)
                for path in untouched:
                    discard(path, self._paths.trash)
                self.folder.output.rmdir()  # only if it is empty
            files = [os.fsencode(file).decode(errors="replace") for file in files]
            within = os.path.commonpath([*map(os.path.dirname, files)]) if files else None
            self.save(
                outputs=tuple(files[:LISTED_OUTPUTS]), output_count=len(files), outputs_in=within, ended_at=time.time()
            )
        self._changed(self)
        outputs.forget_launch(self.folder)

    def _close(self, outcome: Outcome) -> None:
        setup = self._setup = make_setup(self.attempt, self._paths, part=Part.CLOSING)
        if outcome.reason is not Reason.SUCCESS:
            setup.say(f"{outcome.state} ({outcome.reason}): {outcome.message}")
        if self.attempt.queue.hooks.after and self.progress.setups:
            root = code_root(self.spec, self.folder)
            cwd = Path(self.progress.workdir or root)
            kill_marked(self.folder.path)  # the same hook, if a worker died while it ran
            hooks.run_after(self.attempt, setup, cwd if cwd.is_dir() else self.folder.path, outcome)
        if self.attempt.queue.hooks.before or self.attempt.queue.hooks.after:
            kill_marked(self.folder.path)  # what they left running may be on the GPUs
        for words in closing.advice(outcome, self.spec, self.folder):
            setup.say(words)
