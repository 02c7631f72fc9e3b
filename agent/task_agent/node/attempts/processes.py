"""This machine's processes: what they inherit, what they are called, and ending those that have lost their parent."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from task_agent.model.errors import BackendUnavailable
from task_agent.node.environment import MARKER

KILL_PATIENCE_S = 2.0


class Unkillable(BackendUnavailable):
    """A process outlives SIGKILL, as it does while a driver or a file server holds it. Its GPUs are not free yet."""

    def __init__(self, pids: Iterable[int]) -> None:
        listed = ", ".join(map(str, sorted(pids)))
        super().__init__(f"process {listed} was sent SIGKILL and has not ended; a driver or a file server may hold it")


def limit_marker(folder: Path) -> int:
    """A second mark, for processes that clear or overwrite their variables: their soft limit on file locks.

    Linux enforces no such limit, and a process inherits it whatever else it leaves behind.
    """
    import hashlib

    return int.from_bytes(hashlib.sha256(os.fsencode(folder)).digest()[:7])


def kill_attempt_processes(folder: Path, session: int | None = None) -> None:
    """Kills whatever carries one of the attempt's marks or is in its session, with all descendants, and waits.

    Raises Unkillable if that takes longer than KILL_PATIENCE_S.
    """
    import psutil

    seen: set[int] = set()
    strangers: set[int] = set()
    deadline = time.monotonic() + KILL_PATIENCE_S
    while True:
        pids = set(psutil.pids()) - strangers
        found = _marked(pids, folder, session, strangers)
        # One that was gone before it could be looked at may have forked first, as a daemon does.
        if not found and (pids - strangers <= seen or time.monotonic() > deadline):
            return
        if time.monotonic() > deadline and found <= seen:
            raise Unkillable(found)
        seen |= pids
        _signal(found, signal.SIGKILL)
        time.sleep(0.01 if found else 0.001)


def signal_attempt_processes(folder: Path, number: signal.Signals) -> bool:
    """Signals whatever carries one of the attempt's marks, with all descendants. Returns whether there was any."""
    import psutil

    found = _marked(set(psutil.pids()), folder, None, set())
    _signal(found, number)
    return bool(found)


def _marked(pids: set[int], folder: Path, session: int | None, strangers: set[int]) -> set[int]:
    """Adds to `strangers` those that are certainly not the attempt's."""
    import psutil

    found: set[int] = set()
    limit = limit_marker(folder)
    for pid in pids:
        try:
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            is_ours = os.getsid(pid) == session or process.rlimit(psutil.RLIMIT_LOCKS)[0] == limit
            if is_ours or (environment := process.environ()).get(MARKER) == str(folder):
                found.update(each.pid for each in (process, *process.children(recursive=True)))
            elif environment:  # it is empty during an exec
                strangers.add(pid)
        except psutil.AccessDenied:
            strangers.add(pid)
        except (psutil.Error, ProcessLookupError):
            continue
    return found


def _signal(pids: set[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
