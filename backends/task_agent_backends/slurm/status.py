"""Deriving a job's status from its files on the shared file system and from what Slurm says about it."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from task_agent.backend import Cause, Exited, ExitRecord, Lost, Pending, Reason, Running, Status
from task_agent_backends.slurm.controller import ListedJob

OUTPUT = "slurm.out"  # Slurm's own messages; the task writes to its log
FORGOTTEN = ListedJob("", "FORGOTTEN", "", "")
_REASONS = {
    "TIMEOUT": (Reason.TIMEOUT, "it reached Slurm's time limit"),
    "DEADLINE": (Reason.TIMEOUT, "it could not end by its deadline in Slurm"),
    "PREEMPTED": (Reason.PREEMPTED, "Slurm preempted it for another job"),
    "NODE_FAIL": (Reason.NODE_FAILED, "its node failed"),
    "BOOT_FAIL": (Reason.NODE_FAILED, "its node failed to boot"),
    "OUT_OF_MEMORY": (Reason.OUT_OF_MEMORY, "it went over its memory in Slurm; raise slurm.memory"),
    "CANCELLED": (Reason.CANCELLED, "its job was cancelled in Slurm"),
}
ENDED = {*_REASONS, "COMPLETED", "FAILED", FORGOTTEN.state}
# What slurmstepd writes as it ends a job, for when Slurm has forgotten it. The first that matches counts.
_STEPD_MESSAGES = {
    "TIMEOUT": "DUE TO TIME LIMIT",
    "PREEMPTED": "DUE TO PREEMPTION",
    "NODE_FAIL": "DUE TO NODE FAILURE",
    "OUT_OF_MEMORY": "oom.kill",
    "CANCELLED": r"CANCELLED AT (?!.*REQUEUE)",
}


class JobFiles(NamedTuple):
    """What job.sh has recorded."""

    started: bool = False
    exit: ExitRecord | None = None
    withdrawn: bool = False

    @classmethod
    def read(cls, scratch: Path, name: str) -> "JobFiles":
        names = os.listdir(scratch)  # unlike a lookup of one name, this gets past NFS's cache of missing files
        exit = ExitRecord.read(scratch / "exit") if "exit" in names else None
        return cls(bool(exit) or f"{name}.taken" in names, exit, f"{name}.withdrawn" in names)

    @property
    def conclusive(self) -> bool:
        """Whether the exit record is final. If Slurm or the kernel may have sent a signal, Slurm knows more."""
        exit = self.exit
        return exit is not None and (exit.cause is Cause.AGENT or (exit.cause is Cause.ITSELF and exit.code < 128))


def status_of(files: JobFiles, job: ListedJob | None, scratch: Path) -> Status:
    """Return a job's status. `job` is what Slurm said before the files were read, or None if it was not asked."""
    if files.exit and files.conclusive:
        return files.exit.status()
    if files.withdrawn:
        return Exited(None)
    if job and job.state in ENDED:
        return _final_status(files, job, scratch)
    if files.started:
        if files.exit and job and job.state in ("PENDING", "SPECIAL_EXIT", "REQUEUE_HOLD"):
            return Exited(files.exit.code, Reason.INTERRUPTED, "its job was requeued in Slurm")
        return Running()
    if job and job.state == "PENDING" and job.reason != "None":
        return Pending(f"Slurm job {job.id} is pending: {job.reason}")
    return Pending("waiting for Slurm to start its job")


def _final_status(files: JobFiles, job: ListedJob, scratch: Path) -> Status:
    """Return the status of a job that Slurm says has ended."""
    output = ""
    with suppress(FileNotFoundError):
        output = (scratch / OUTPUT).read_text(errors="replace")[-2000:].strip()
    state = job.state
    if job is FORGOTTEN:
        state = next((state for state, pattern in _STEPD_MESSAGES.items() if re.search(pattern, output)), state)
    if state in _REASONS:
        reason, message = _REASONS[state]
        code, at = (files.exit.code, files.exit.at) if files.exit else (None, None)
        return Exited(code, reason, message, at=at, never_ran=not files.started)
    if files.exit and (files.exit.cause is not Cause.OUTSIDE or job is not FORGOTTEN):
        # Slurm did not end the job. A signal may have reached only the batch script, so the exit code decides.
        return replace(files.exit, cause=Cause.UNKNOWN).status()
    if files.started:
        return Lost(f"its Slurm job ended, and how cannot be told any more. {output}".strip())
    if job is FORGOTTEN:
        return Lost("its Slurm job ended without starting it, and Slurm has forgotten why")
    if not job.nodes:
        return Exited(None, Reason.SETUP_FAILED, f"Slurm refused the job: {job.reason}")
    why = output or f"the node does not seem to see {scratch.parent}; `task-agent doctor` checks that"
    return Exited(None, Reason.SETUP_FAILED, f"Slurm job {job.id} could not start it on {job.nodes}: {why}")
