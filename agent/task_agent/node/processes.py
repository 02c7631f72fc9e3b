"""This machine's processes: what they inherit, what they are called, and ending those that have lost their parent."""

import os
import signal
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from task_agent.model.errors import BackendUnavailable

KILL_PATIENCE_S = 2.0
# Everything that is started for an attempt inherits this variable, whose value is the attempt's folder.
MARKER = "TASK_AGENT_ATTEMPT_DIR"
# What tells the daemon's own processes apart; a task that inherited these would act on the daemon's behalf.
_DAEMON_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "INVOCATION_ID", "JOURNAL_STREAM", MARKER)


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def inherited_environment(from_profile: Mapping[str, str] | None = None) -> dict[str, str]:
    """What programs that run on this machine for a task get from the daemon, or from their queue's profile."""
    folders = {name: value for name, value in os.environ.items() if name.startswith("TASK_AGENT_")}
    return for_tasks(os.environ if from_profile is None else {**folders, **from_profile})


def for_tasks(environment: Mapping[str, str]) -> dict[str, str]:
    from task_agent.plugins import source_conventions

    withheld = tuple(prefix for each in source_conventions().values() for prefix in each.withheld_prefixes)
    names = (name for name in environment if name not in _DAEMON_ONLY and not name.startswith(withheld))
    return {name: environment[name] for name in names}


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


def kill_marked(folder: Path, session: int | None = None) -> None:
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


def signal_marked(folder: Path, number: signal.Signals) -> bool:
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


def set_title(title: str) -> None:
    """What `ps` shows in place of this process's command line."""
    from setproctitle import setproctitle

    os.environ["SPT_NOENV"] = "1"  # or the title would overwrite /proc/PID/environ
    setproctitle(title)
    del os.environ["SPT_NOENV"]
