"""From what a job left on the shared file system and what Slurm says of it, to its status."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from task_agent.backend import Exited, Lost, Pending, Reason, Running, Status
from task_agent_backends.slurm.controller import Listed

OUTPUT = "slurm.out"  # Slurm's own words; the task writes to its log
FORGOTTEN = Listed("", "FORGOTTEN", "", "")
_ENDS = {
    "TIMEOUT": (Reason.TIMEOUT, "it reached Slurm's time limit"),
    "DEADLINE": (Reason.TIMEOUT, "it could not end by its deadline in Slurm"),
    "PREEMPTED": (Reason.PREEMPTED, "Slurm preempted it for another job"),
    "NODE_FAIL": (Reason.NODE_FAILED, "its node failed"),
    "BOOT_FAIL": (Reason.NODE_FAILED, "its node failed to boot"),
    "OUT_OF_MEMORY": (Reason.OUT_OF_MEMORY, "it went over its memory in Slurm; raise slurm.memory"),
    "CANCELLED": (Reason.CANCELLED, "its job was cancelled in Slurm"),
}
ENDED = {*_ENDS, "COMPLETED", "FAILED", FORGOTTEN.state}
# What slurmstepd writes as it ends a job, for when Slurm has forgotten it. The first that matches counts.
_LAST_WORDS = {
    "TIMEOUT": "DUE TO TIME LIMIT",
    "PREEMPTED": "DUE TO PREEMPTION",
    "NODE_FAIL": "DUE TO NODE FAILURE",
    "OUT_OF_MEMORY": "oom.kill",
    "CANCELLED": r"CANCELLED AT (?!.*REQUEUE)",
}


class Traces(NamedTuple):
    """What job.sh has recorded."""

    started: bool = False
    code: int | None = None
    cause: str = ""
    withdrawn: bool = False
    ended_at: float | None = None

    @classmethod
    def read(cls, scratch: Path, name: str) -> "Traces":
        files = os.listdir(scratch)  # unlike a look at one name, this gets past NFS's memory of a missing file
        record = (scratch / "exit").read_text(errors="replace").split() if "exit" in files else []
        if len(record) == 2 and record[0].isdecimal():
            return cls(True, int(record[0]), record[1], ended_at=min((scratch / "exit").stat().st_mtime, time.time()))
        return cls(f"{name}.taken" in files, withdrawn=f"{name}.withdrawn" in files)

    @property
    def conclusive(self) -> bool:
        """Otherwise Slurm may know more: it sent a signal, or the kernel did."""
        return self.code is not None and (self.cause == "agent" or (self.cause == "itself" and self.code < 128))


def status_of(traces: Traces, job: Listed | None, scratch: Path) -> Status:
    """`job` is what Slurm said before the traces were read, or None if it has not been asked about this job."""
    if traces.conclusive or traces.withdrawn:
        return _own_end(traces, scratch, by_itself=traces.cause == "itself")
    if job and job.state in ENDED:
        return _ended(traces, job, scratch)
    if traces.started:
        if traces.code is not None and job and job.state in ("PENDING", "SPECIAL_EXIT", "REQUEUE_HOLD"):
            return Exited(traces.code, Reason.INTERRUPTED, "its job was requeued in Slurm")
        return Running()
    if job and job.state == "PENDING" and job.reason != "None":
        return Pending(f"Slurm job {job.id} is pending: {job.reason}")
    return Pending("waiting for Slurm to start its job")


def _own_end(traces: Traces, scratch: Path, by_itself: bool = False) -> Exited:
    """job.sh records a success only once the files are synced."""
    killed: tuple[str, ...] = ()
    with suppress(FileNotFoundError):
        killed = tuple(filter(None, (scratch / "killed").read_text(errors="replace").splitlines()))
    return Exited(traces.code, at=traces.ended_at, by_itself=by_itself, synced=traces.code == 0, killed=killed)


def _ended(traces: Traces, job: Listed, scratch: Path) -> Status:
    words = ""
    with suppress(FileNotFoundError):
        words = (scratch / OUTPUT).read_text(errors="replace")[-2000:].strip()
    state = job.state
    if job is FORGOTTEN:
        state = next((state for state, pattern in _LAST_WORDS.items() if re.search(pattern, words)), state)
    if state in _ENDS:
        reason, message = _ENDS[state]
        return Exited(traces.code, reason, message, at=traces.ended_at, never_ran=not traces.started)
    if traces.code is not None and (traces.cause != "slurm" or job is not FORGOTTEN):
        return _own_end(traces, scratch)
    if traces.started:
        return Lost(f"its Slurm job ended, and how cannot be told any more. {words}".strip())
    if job is FORGOTTEN:
        return Lost("its Slurm job ended without starting it, and Slurm has forgotten why")
    if not job.nodes:
        return Exited(None, Reason.SETUP_FAILED, f"Slurm refused the job: {job.reason}")
    why = words or f"the node does not seem to see {scratch.parent}; `task-agent doctor` checks that"
    return Exited(None, Reason.SETUP_FAILED, f"Slurm job {job.id} could not start it on {job.nodes}: {why}")
