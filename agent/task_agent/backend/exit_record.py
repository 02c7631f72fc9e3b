"""The record in which a wrapper says how its command ended.

The shim, a container's init.sh, pod.sh and Slurm's job.sh all write these lines, in any order:

    exit CODE CAUSE       once the command has ended; CAUSE is a value of `Cause`
    killed COMMAND LINE   for each process that the command left running
    synced                if the task's files and log are on disk

Other lines are ignored, so a wrapper may keep notes of its own in the same file.
"""

import os
import re
import time
from enum import StrEnum
from pathlib import Path

from task_agent.backend.status import Exited
from task_agent.model.attempt import Reason
from task_agent.model.base import Value

_MAX_BYTES = 1 << 20  # a task may be able to write to its record
_MAX_KILLED = 100


class Cause(StrEnum):
    """What ended a command.

    Attributes:
        ITSELF: It ended before any stop reached it.
        OUT_OF_MEMORY: The kernel killed it, or one of its processes.
        AGENT: `Backend.stop` signalled it.
        OUTSIDE: Anyone else signalled it: a shutdown, an administrator, the cluster.
        UNKNOWN: A signal may or may not have reached it.
    """

    ITSELF = "itself"
    OUT_OF_MEMORY = "oom"
    AGENT = "agent"
    OUTSIDE = "outside"
    UNKNOWN = "unknown"


_EXIT_LINE = re.compile(rf"^exit (\d{{1,3}}) ({'|'.join(Cause)}) *$", re.MULTILINE)
_EXPLANATIONS = {
    Cause.OUT_OF_MEMORY: (Reason.OUT_OF_MEMORY, "the kernel killed it, or one of its processes, for lack of memory"),
    Cause.OUTSIDE: (Reason.INTERRUPTED, "it was stopped from outside, as at a shutdown"),
}


class ExitRecord(Value, frozen=True):
    """A decoded exit record.

    Attributes:
        code: The exit code, which is 128 + N after signal N.
        cause: What ended the command.
        killed: The command lines of the processes that it left running.
        synced: Whether its files and log are on disk.
        at: When it ended, in seconds since the epoch, if that is known.
    """

    code: int
    cause: Cause
    killed: tuple[str, ...] = ()
    synced: bool = False
    at: float | None = None

    @classmethod
    def decode(cls, data: bytes, at: float | None = None) -> "ExitRecord | None":
        """Decode a record's text.

        Args:
            data: What the wrapper wrote.
            at: When it wrote that.

        Returns:
            The record, or None if it has no valid `exit` line: the command is still running, or the text is damaged.
        """
        text = data.decode(errors="replace")
        ending = _EXIT_LINE.search(text) or _EXIT_LINE.search(_from_format_1(text))
        if not ending:
            return None
        lines = text.split("\n")
        killed = [line.removeprefix("killed ") for line in lines if line.startswith("killed ") and line != "killed "]
        return cls(int(ending[1]), Cause(ending[2]), tuple(killed[:_MAX_KILLED]), "synced" in lines, at)

    @classmethod
    def read(cls, path: Path) -> "ExitRecord | None":
        """Decode the record in a file, whose modification time is taken as the time of the exit.

        Returns:
            The record, or None if the file is missing or has no valid `exit` line.
        """
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_BYTES)
                # Another machine may have written it, and its clock may be ahead.
                return cls.decode(data, at=min(os.fstat(file.fileno()).st_mtime, time.time()))
        except FileNotFoundError:
            return None

    def status(self) -> Exited:
        """Return what `Backend.inspect` should report, unless an engine or a cluster knows a better reason."""
        reason, message = _EXPLANATIONS.get(self.cause, (None, ""))
        by_itself = self.cause in (Cause.ITSELF, Cause.OUT_OF_MEMORY)
        return Exited(
            self.code, reason, message, at=self.at, by_itself=by_itself, synced=self.synced, killed=self.killed
        )


# Stored format 1: the wrappers of tasks that were started before an upgrade.

_FORMAT_1_EXIT = re.compile(r"^(?:exited )?(\d+)(?: (\w+))? *$", re.MULTILINE)
_FORMAT_1_CAUSES = {
    "stop": "agent",
    "shutdown": "outside",
    "cluster": "outside",
    "slurm": "outside",
    "unsure": "unknown",
}


def _from_format_1(text: str) -> str:
    """Return the `exit` line for `exited CODE CAUSE` (shim), `CODE CAUSE` (pod, job) or `exited CODE` (container)."""
    ending = _FORMAT_1_EXIT.search(text)
    if not ending:
        return ""
    code, cause = ending.groups("")
    if not cause and ending[0].startswith("exited"):  # a container gave the cause on a line of its own
        notes = text.split()
        cause = "outside" if "told" in notes else "oom" if "out-of-memory" in notes and code != "0" else "itself"
    return f"exit {code} {_FORMAT_1_CAUSES.get(cause, cause)}"
