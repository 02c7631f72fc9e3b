"""Keeping a task's log under `max_log_size`, by punching a hole in its middle."""

import subprocess
from contextlib import suppress

from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import write_atomically


def trim_log(folder: AttemptFolder, max_bytes: int) -> None:
    """Free the middle of a log that is over its limit. The task keeps appending, and offsets stay as they are."""
    log = folder.log(Part.TASK)
    with suppress(FileNotFoundError):
        size = log.stat().st_size
        first, last = max_bytes // 2, size - max_bytes // 2
        if size > max_bytes and (first, last) != read_gap(folder):
            write_atomically(folder.log_gap, f"{first} {last}".encode())
            punch = ["fallocate", "--punch-hole", f"--offset={first}", f"--length={last - first}", str(log)]
            subprocess.run(punch, check=False)  # a file system without holes keeps the bytes; readers skip them


def read_gap(folder: AttemptFolder) -> tuple[int, int] | None:
    """Return the offsets between which the log was trimmed, or None if it was not or the record is damaged."""
    try:
        first, last = map(int, folder.log_gap.read_bytes().split())
    except (OSError, ValueError):
        return None
    return (first, last) if first < last else None
