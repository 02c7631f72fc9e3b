"""The base class of backends that run a command on this machine, under a shim.

An attempt's scratch folder holds `lock`, which its shim holds while it lives; `boot`, the id of the boot in which the
shim started; and `record`, whose first line is `started SHIM_PID COMMAND_PID` until it becomes an exit record.
"""

import fcntl
import marshal
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from task_agent.backend import cgroups
from task_agent.backend.contract import Backend, BackendContext, OptionsT
from task_agent.backend.exit_record import ExitRecord
from task_agent.backend.job import Job
from task_agent.backend.launch import Launch, LaunchSpec
from task_agent.backend.status import Lost, Pending, Running, Status
from task_agent.backend.wrapper.log_copier import make_spare
from task_agent.model.attempt import Handle
from task_agent.model.errors import BackendUnavailable, PrepareFailed, TaskAgentError
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.processes import Unkillable, kill_attempt_processes, limit_marker
from task_agent.node.clock import boot_id
from task_agent.node.disk.files import fsync_path, open_log
from task_agent.node.disk.locks import try_lock
from task_agent.node.environment import inherited_environment

SHIM = Path(__file__).with_name("shim.py")
_STARTED = re.compile(r"started (?P<shim>\d+) (?P<command>\d+)( unkillable(?P<pids>( \d+)*)| (?P<full>disk-full))?")
_PID_TIMEOUT_S = 5.0


class _ShimState(NamedTuple):
    """If a record has a `first_line` but is neither `started` nor an `exit`, it is damaged."""

    alive: bool
    first_line: str
    started: re.Match[str] | None
    exit: ExitRecord | None


class ProcessBackend(Backend[OptionsT, Launch]):
    """A backend that runs commands as processes of this machine. A subclass implements only `prepare`.

    `prepare` returns a `Launch`. Variables, GPUs, the log, stopping and recovery after a crash are handled here. A
    subclass that calls `envs.prepare` also extends `destroy`, to call `envs.release`.
    """

    poll_s = 30.0  # the end of a shim wakes the worker

    def __init__(self, options: OptionsT, context: BackendContext) -> None:
        super().__init__(options, context)
        self._watched: set[str] = set()

    def start(self, job: Job, prepared: Launch) -> Handle:
        if handle := self.find(job.attempt):
            return handle
        _start_shim(job.compose(prepared), job.folder, cgroups.create(self._cgroup_name(job.attempt)))
        if handle := self.find(job.attempt):
            return handle
        if not job.folder.log(Part.TASK).stat().st_size:
            raise BackendUnavailable("its shim was killed before it could start the task")
        raise PrepareFailed("the task's shim did not start; its output is in the log")

    def find(self, attempt: str) -> Handle | None:
        shim = self._shim_state(attempt)
        return Handle(self.context.name, attempt) if shim.alive or shim.first_line else None

    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        return [self._inspect(handle.attempt) for handle in handles]

    def stop(self, handle: Handle, grace_s: float) -> None:
        deadline = time.monotonic() + _PID_TIMEOUT_S
        shim = self._shim_state(handle.attempt)
        while shim.alive and not (shim.started or shim.exit):
            if shim.first_line or time.monotonic() > deadline:
                raise TaskAgentError("its shim's record is damaged")
            time.sleep(0.005)  # the shim is about to record its pid
            shim = self._shim_state(handle.attempt)
        if shim.alive and shim.started:
            with suppress(ProcessLookupError):
                os.kill(int(shim.started["shim"]), signal.SIGUSR1 if grace_s else signal.SIGUSR2)

    def destroy(self, attempt: str) -> None:
        cgroups.remove(self._cgroup_name(attempt))

    def _inspect(self, attempt: str) -> Status:
        shim = self._shim_state(attempt)
        if shim.exit:
            return shim.exit.status()
        if not shim.alive:
            return self._kill_orphans(attempt, shim)
        self._wake_at_exit(attempt)
        if shim.started and shim.started["pids"] is not None:
            return Pending(Unkillable(map(int, shim.started["pids"].split())).message)
        if shim.started and shim.started["full"]:
            return Pending("it has exited, and its last output waits for room on the disk")
        return Running()

    def _kill_orphans(self, attempt: str, shim: _ShimState) -> Lost | Pending:
        """Kill what is left of an attempt whose shim has died without recording an exit."""
        folder = self.context.folder(attempt)
        rebooted = _read(folder.scratch / "boot") != boot_id()
        # After a reboot the session's number is somebody else's.
        session = int(shim.started["command"]) if shim.started and not rebooted else None
        try:
            cgroups.remove(self._cgroup_name(attempt))
            kill_attempt_processes(folder.path, session or None)  # it is 0 until the shim has forked
        except Unkillable as error:
            return Pending(error.message)
        if rebooted:
            return Lost("the machine restarted while it ran")
        cause = "its shim was killed" if shim.started else "its shim's record is damaged"
        return Lost(f"{cause}, so the task was ended")

    def _shim_state(self, attempt: str) -> _ShimState:
        scratch = self.context.folder(attempt).scratch
        # The lock is tested first: the record of a shim that was dead by then is its last.
        alive = False
        with suppress(FileNotFoundError), open(scratch / "lock") as lock:
            alive = not try_lock(lock.fileno(), shared=True)
        first_line = _read(scratch / "record").strip().partition("\n")[0].rstrip()
        started = _STARTED.fullmatch(first_line)
        exit = ExitRecord.read(scratch / "record") if first_line and not started else None
        return _ShimState(alive, first_line, started, exit)

    def _wake_at_exit(self, attempt: str) -> None:
        """Make sure that a thread is waiting for the attempt's shim to end."""

        def wait() -> None:
            try:
                with open(self.context.folder(attempt).scratch / "lock") as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH)
            except OSError:  # as when the worker is out of descriptors: the next `inspect` tries again
                return
            finally:
                self._watched.discard(attempt)
            self.context.wake()

        if attempt not in self._watched:
            self._watched.add(attempt)
            threading.Thread(target=wait, daemon=True).start()

    def _cgroup_name(self, attempt: str) -> str:
        return f"attempt-{self.context.agent_id}-{attempt}"


def _start_shim(launch: LaunchSpec, folder: AttemptFolder, cgroup: str | None) -> None:
    """Start a shim, and return once it has detached or died."""
    scratch = folder.scratch
    scratch.mkdir(exist_ok=True)
    view = launch.view[:] if launch.view else None  # marshal takes only a plain tuple
    request = (launch.argv, str(launch.cwd), launch.variables, launch.stop_grace_s, cgroup, view)
    with open(scratch / "lock", "w") as lock, open(open_log(folder.log(Part.TASK)), "ab") as log:
        # Taken here and handed down, so that there is no moment at which a shim lives and the lock is free.
        fcntl.flock(lock, fcntl.LOCK_EX)
        (scratch / "boot").write_text(boot_id())
        (scratch / "record").touch(0o600)
        make_spare(str(scratch / "spare"))
        fsync_path(scratch)
        subprocess.run(
            [sys.executable, "-I", "-S", SHIM, scratch, str(lock.fileno())],
            input=marshal.dumps((*request, limit_marker(folder.path))),
            stdout=log,
            stderr=log,
            cwd="/",
            env=inherited_environment(),
            pass_fds=[lock.fileno()],
            start_new_session=True,
            check=False,
        )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return ""
