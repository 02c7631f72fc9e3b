"""How often each of the daemon's processes has died in a row, in a file that commands can read without asking it."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, json

from task_agent.backoff import Backoff
from task_agent.node.disk.files import read_json
from task_agent.node.paths import Paths

SHORT_LIFE_S = 10.0
MAX_BACK_OFF_S = 60.0
DEATHS_IN_A_LOOP = 3


class _LastStart(Struct, frozen=True):
    began: float  # the machine's uptime
    deaths: int = 0  # of its predecessors in a row, each soon after its start
    error: str | None = None  # why it is about to end

    def is_failing(self, now: float) -> bool:
        return bool(self.error) or now - self.began < SHORT_LIFE_S


def note_start(paths: Paths, name: str, now: float) -> None:
    """Record that the process has started. Deaths are counted here, since a killed process cannot count its own."""
    last = _read(paths, name)
    _write(paths, name, _LastStart(now, last.deaths + 1 if last and last.is_failing(now) else 0))


def note_failure(paths: Paths, name: str, now: float, error: str) -> float:
    """Record why the process is failing. Return how long it should wait to exit, since circus restarts it at once."""
    start = _read(paths, name)
    if start is None:  # the disk takes no record
        return 5
    backoff = Backoff(0.25, MAX_BACK_OFF_S)
    backoff.failures = start.deaths if now - start.began < MAX_BACK_OFF_S else 0
    _write(paths, name, _LastStart(start.began, backoff.failures, error))
    return backoff.next_s()


def crash_loop(paths: Paths, name: str, now: float) -> str | None:
    """Return a message if the process of this name keeps dying."""
    start = _read(paths, name)
    if not (start and start.deaths >= DEATHS_IN_A_LOOP and start.is_failing(now)):
        return None
    return f"the {name} has died {start.deaths} times in a row: {start.error or 'see the log of the daemon'}"


def forget(paths: Paths, name: str | None = None) -> None:
    """Delete the record of a process that was stopped on purpose or, without a name, all records."""
    for file in [_file(paths, name)] if name else paths.run.glob("*.restarts"):
        with suppress(OSError):
            file.unlink()


def _file(paths: Paths, name: str) -> Path:
    return paths.run / f"{name.replace('/', '_')}.restarts"


def _read(paths: Paths, name: str) -> _LastStart | None:
    return read_json(_file(paths, name), _LastStart)


def _write(paths: Paths, name: str, start: _LastStart) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with suppress(OSError), open(os.open(_file(paths, name), flags, 0o644), "wb") as file:
        file.write(json.encode(start))
