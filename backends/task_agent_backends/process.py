"""The part of a backend that runs a command on this machine, under a shim."""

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
from dataclasses import dataclass
from pathlib import Path

from task_agent.backend import (
    Backend,
    BackendContext,
    BackendUnavailable,
    Exited,
    Handle,
    Job,
    Lost,
    Pending,
    PrepareFailed,
    Reason,
    Running,
    Status,
)
from task_agent.backend.contract import OptionsT
from task_agent.envs import View
from task_agent.model.errors import TaskAgentError
from task_agent.model.logs import Part
from task_agent.node.attempts.processes import Unkillable, kill_attempt_processes, limit_marker
from task_agent.node.clock import boot_id
from task_agent.node.disk.files import fsync_path, open_log
from task_agent.node.disk.locks import try_lock
from task_agent.node.environment import MARKER, inherited_environment
from task_agent_backends import cgroups
from task_agent_backends.log_copier import make_spare

SHIM = Path(__file__).with_name("shim.py")
_RECORD = re.compile(r"started \d+ \d+( unkillable( \d+)*| disk-full)?|exited \d+ (itself|oom|stop|shutdown)")
_PID_PATIENCE_S = 5.0
_CAUSES = {
    "oom": (Reason.OUT_OF_MEMORY, "the kernel killed it for lack of memory"),
    "shutdown": (Reason.INTERRUPTED, "it was told to stop from outside, as at a shutdown"),
}


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    environment: dict[str, str]  # put over the daemon's and the job's
    view: View | None = None  # from `envs.private_view`


class ProcessBackend(Backend[OptionsT, Launch]):
    """A subclass supplies `prepare`."""

    poll_s = 30.0  # the end of a shim wakes the worker

    def __init__(self, options: OptionsT, context: BackendContext) -> None:
        super().__init__(options, context)
        self._watched: set[str] = set()

    def start(self, job: Job, prepared: Launch) -> Handle:
        if handle := self.find(job.attempt):
            return handle
        scratch = job.folder.scratch
        scratch.mkdir(exist_ok=True)
        gpus = ",".join(gpu.cuda_name for gpu in job.gpus)
        environment = {
            **inherited_environment(job.queue.inherited),
            **job.environment,
            **prepared.environment,
            "PWD": str(job.cwd),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order, in which GPUs are leased
            "CUDA_VISIBLE_DEVICES": gpus,
            "NVIDIA_VISIBLE_DEVICES": gpus or "none",
            MARKER: str(job.folder.path),
        }
        cgroup = cgroups.create(self._cgroup_name(job.attempt))
        view = prepared.view and prepared.view[:]  # marshal takes only a plain tuple
        mark = limit_marker(job.folder.path)
        launch = (prepared.argv, str(job.cwd), environment, job.queue.stop_grace_s, cgroup, view, mark)
        with open(scratch / "lock", "w") as lock, open(open_log(job.folder.log(Part.TASK)), "ab") as log:
            # Taken here and handed down, so that there is no moment at which a shim lives and the lock is free.
            fcntl.flock(lock, fcntl.LOCK_EX)
            (scratch / "boot").write_text(boot_id())
            (scratch / "record").touch(0o600)
            make_spare(str(scratch / "spare"))
            fsync_path(scratch)
            subprocess.run(
                [sys.executable, "-I", "-S", SHIM, scratch, str(lock.fileno())],
                input=marshal.dumps(launch),
                stdout=log,
                stderr=log,
                cwd="/",
                env=inherited_environment(),
                pass_fds=[lock.fileno()],
                start_new_session=True,
                check=False,
            )
        if handle := self.find(job.attempt):
            return handle
        if not job.folder.log(Part.TASK).stat().st_size:
            raise BackendUnavailable("its shim was killed before it could start the task")
        raise PrepareFailed("the task's shim did not start; its output is in the log")

    def find(self, attempt: str) -> Handle | None:
        alive, record = self._state(attempt)
        return Handle(self.context.name, attempt) if alive or record else None

    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        return [self._inspect(handle.attempt) for handle in handles]

    def stop(self, handle: Handle, grace_s: float) -> None:
        deadline = time.monotonic() + _PID_PATIENCE_S
        while True:
            alive, record = self._state(handle.attempt)
            if not alive or record[:1] in (["started"], ["exited"]):
                break
            if record or time.monotonic() > deadline:
                raise TaskAgentError("its shim's record is damaged")
            time.sleep(0.005)  # the shim is about to record its pid
        if alive and record[0] == "started":
            with suppress(ProcessLookupError):
                os.kill(int(record[1]), signal.SIGUSR1 if grace_s else signal.SIGUSR2)

    def destroy(self, attempt: str) -> None:
        cgroups.remove(self._cgroup_name(attempt))

    def _inspect(self, attempt: str) -> Status:
        alive, record = self._state(attempt)
        if record[:1] == ["exited"]:
            return _exited(self.context.folder(attempt).scratch, int(record[1]), record[2])
        if not alive:
            return self._end_orphans(attempt, record)
        self._watch(attempt)
        match record[3:]:
            case ["unkillable", *pids]:
                return Pending(Unkillable(map(int, pids)).message)
            case ["disk-full"]:
                return Pending("it has exited, and its last output waits for room on the disk")
        return Running()

    def _end_orphans(self, attempt: str, record: list[str]) -> Lost | Pending:
        """The shim has gone without recording an exit."""
        folder = self.context.folder(attempt)
        rebooted = _read(folder.scratch / "boot") != boot_id()
        # After a reboot the session's number is somebody else's.
        session = int(record[2]) if record[:1] == ["started"] and not rebooted else 0
        try:
            cgroups.remove(self._cgroup_name(attempt))
            kill_attempt_processes(folder.path, session or None)
        except Unkillable as error:
            return Pending(error.message)
        if rebooted:
            return Lost("the machine restarted while it ran")
        cause = "its shim was killed" if record[:1] == ["started"] else "its shim's record is damaged"
        return Lost(f"{cause}, so the task was ended")

    def _state(self, attempt: str) -> tuple[bool, list[str]]:
        """Whether the shim lives, and then its record's words: in this order, a dead shim's record is its last."""
        scratch = self.context.folder(attempt).scratch
        alive = False
        with suppress(FileNotFoundError), open(scratch / "lock") as lock:
            alive = not try_lock(lock.fileno(), shared=True)
        text = _read(scratch / "record").strip()
        return alive, text.split() if not text or _RECORD.fullmatch(text) else ["damaged"]

    def _watch(self, attempt: str) -> None:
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


def _exited(scratch: Path, code: int, cause: str) -> Exited:
    reason, message = _CAUSES.get(cause, (None, ""))
    return Exited(
        code,
        reason,
        message,
        at=(scratch / "record").stat().st_mtime,
        by_itself=cause in ("itself", "oom"),
        synced=(scratch / "synced").exists(),
        killed=tuple(_read(scratch / "killed").splitlines()),
    )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return ""
