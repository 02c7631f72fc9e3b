"""Finding and killing an attempt's processes, even those that have lost their parent.

Each process inherits two marks: the variable MARKER, and the resource limit from `limit_marker`.
"""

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
    """A process has survived SIGKILL, as it does while a driver or a file server holds it. Its GPUs are not free."""

    def __init__(self, pids: Iterable[int]) -> None:
        listed = ", ".join(map(str, sorted(pids)))
        super().__init__(f"process {listed} was sent SIGKILL and has not ended; a driver or a file server may hold it")


def limit_marker(folder: Path) -> int:
    """Return the soft limit on file locks that marks the attempt's processes.

    It identifies processes that clear or overwrite their variables. Linux does not enforce this limit.
    """
    import hashlib

    return int.from_bytes(hashlib.sha256(os.fsencode(folder)).digest()[:7])


def kill_attempt_processes(folder: Path, session: int | None = None) -> None:
    """Kill every process that has one of the attempt's marks or is in `session`, with its descendants, and wait.

    Args:
        folder: The attempt's `AttemptFolder.path`.
        session: The id of a session whose processes also belong to the attempt.

    Raises:
        Unkillable: Some are still there after KILL_PATIENCE_S.
    """
    import psutil

    seen: set[int] = set()
    unrelated: set[int] = set()
    deadline = time.monotonic() + KILL_PATIENCE_S
    while True:
        pids = set(psutil.pids()) - unrelated
        found = _find_marked(pids, folder, session, unrelated)
        # One that was gone before it could be looked at may have forked first, as a daemon does.
        if not found and (pids - unrelated <= seen or time.monotonic() > deadline):
            return
        if time.monotonic() > deadline and found <= seen:
            raise Unkillable(found)
        seen |= pids
        _signal(found, signal.SIGKILL)
        time.sleep(0.01 if found else 0.001)


def signal_attempt_processes(folder: Path, number: signal.Signals) -> bool:
    """Signal every process that has one of the attempt's marks, and its descendants. Return whether there was any."""
    import psutil

    found = _find_marked(set(psutil.pids()), folder, None, set())
    _signal(found, number)
    return bool(found)


def _find_marked(pids: set[int], folder: Path, session: int | None, unrelated: set[int]) -> set[int]:
    """Return the attempt's processes among `pids`. Add those that certainly are not to `unrelated`."""
    import psutil

    found: set[int] = set()
    limit = limit_marker(folder)
    for pid in pids:
        try:
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            is_ours = os.getsid(pid) == session or process.rlimit(psutil.RLIMIT_LOCKS)[0] == limit
            environment = {} if is_ours else process.environ()
            if is_ours or environment.get(MARKER) == str(folder):
                found.update(each.pid for each in (process, *process.children(recursive=True)))
            elif environment:  # it is empty during an exec
                unrelated.add(pid)
        except psutil.AccessDenied:
            unrelated.add(pid)
        except (psutil.Error, ProcessLookupError):
            continue
    return found


def _signal(pids: set[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
