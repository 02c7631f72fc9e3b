"""The part of a backend that runs a command on this machine, under a shim."""

import fcntl
import marshal
import os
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
    PrepareFailed,
    Reason,
    Running,
    Status,
)
from task_agent.backend.contract import OptionsT
from task_agent.envs import View
from task_agent.host.files import open_log, sync_folder
from task_agent.host.locks import try_lock
from task_agent.host.processes import MARKER, boot_id, inherited_environment, kill_marked
from task_agent.model.logs import Part
from task_agent_backends import cgroups

SHIM = Path(__file__).with_name("shim.py")
_CAUSES = {
    "oom": (Reason.OUT_OF_MEMORY, "the kernel killed it for lack of memory"),
    "shutdown": (Reason.INTERRUPTED, "it was told to stop from outside, as at a shutdown"),
}


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    environment: dict[str, str]  # put over the daemon's and the job's
    view: View | None = None  # from `envs.view_of`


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
        launch = (prepared.argv, str(job.cwd), environment, job.queue.stop_grace_s, cgroup, view)
        with open(scratch / "lock", "w") as lock, open(open_log(job.folder.log(Part.TASK)), "ab") as log:
            # Taken here and handed down, so that there is no moment at which a shim lives and the lock is free.
            fcntl.flock(lock, fcntl.LOCK_EX)
            (scratch / "boot").write_text(boot_id())
            (scratch / "record").touch(0o600)
            sync_folder(scratch)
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
        while True:
            alive, record = self._state(handle.attempt)
            if record or not alive:
                break
            time.sleep(0.005)  # the shim is about to record its pid
        if alive and record[0] == "started":
            with suppress(ProcessLookupError):
                os.kill(int(record[1]), signal.SIGUSR1 if grace_s else signal.SIGUSR2)

    def destroy(self, attempt: str) -> None:
        cgroups.remove(self._cgroup_name(attempt))

    def _inspect(self, attempt: str) -> Status:
        alive, record = self._state(attempt)
        folder = self.context.folder(attempt)
        if record[:1] == ["exited"]:
            reason, message = _CAUSES.get(record[2], (None, ""))
            at = (folder.scratch / "record").stat().st_mtime
            return Exited(int(record[1]), reason, message, at=at, by_itself=record[2] in ("itself", "oom"))
        if alive:
            self._watch(attempt)
            return Running()
        boot = folder.scratch / "boot"
        if not boot.exists() or boot.read_text() != boot_id():
            return Lost("the machine restarted while it ran")
        cgroups.remove(self._cgroup_name(attempt))
        kill_marked(folder.path, session=int(record[2]) or None if record else None)
        return Lost("its shim was killed, so the task was ended")

    def _state(self, attempt: str) -> tuple[bool, list[str]]:
        """Whether the shim lives, and then its record: in this order, a dead shim's record is its last."""
        scratch = self.context.folder(attempt).scratch
        try:
            with open(scratch / "lock") as lock:
                alive = not try_lock(lock.fileno(), shared=True)
            return alive, (scratch / "record").read_text().split()
        except FileNotFoundError:
            return False, []

    def _watch(self, attempt: str) -> None:
        def wait() -> None:
            with suppress(FileNotFoundError), open(self.context.folder(attempt).scratch / "lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
            self._watched.discard(attempt)
            self.context.wake()

        if attempt not in self._watched:
            self._watched.add(attempt)
            threading.Thread(target=wait, daemon=True).start()

    def _cgroup_name(self, attempt: str) -> str:
        return f"attempt-{self.context.agent_id}-{attempt}"
