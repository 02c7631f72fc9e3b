"""How often each of the daemon's processes has died in a row, in a file that commands can read without asking it."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import MsgspecError, Struct, json

from task_agent.node.paths import Paths

SHORT_LIFE_S = 10.0
MAX_BACK_OFF_S = 60.0
DEATHS_IN_A_LOOP = 3


class _Life(Struct, frozen=True):
    began: float  # the machine's uptime
    deaths: int = 0  # of its predecessors in a row, each soon after its start
    error: str = ""  # why it is about to end

    def is_failing(self, now: float) -> bool:
        return bool(self.error) or now - self.began < SHORT_LIFE_S


def note_start(paths: Paths, name: str, now: float) -> None:
    """Counts starts, since a process that is killed cannot count its own death."""
    last = _read(paths, name)
    _write(paths, name, _Life(now, last.deaths + 1 if last and last.is_failing(now) else 0))


def note_failure(paths: Paths, name: str, now: float, error: str) -> float:
    """Returns how long to wait before exiting, as circus restarts a child at once however often it fails."""
    life = _read(paths, name)
    if life is None:  # the disk takes no record
        return 5
    deaths = life.deaths if now - life.began < MAX_BACK_OFF_S else 0
    _write(paths, name, _Life(life.began, deaths, error))
    return min(0.25 * 2.0 ** min(deaths, 10), MAX_BACK_OFF_S)


def crash_loop(paths: Paths, name: str, now: float) -> str:
    """Says so if the process of this name keeps dying."""
    life = _read(paths, name)
    if not (life and life.deaths >= DEATHS_IN_A_LOOP and life.is_failing(now)):
        return ""
    return f"the {name} has died {life.deaths} times in a row: {life.error or 'see the log of the daemon'}"


def forget(paths: Paths, name: str | None = None) -> None:
    """For a process that was stopped on purpose, or without a name for all."""
    for file in [_file(paths, name)] if name else paths.run.glob("*.restarts"):
        with suppress(OSError):
            file.unlink()


def _file(paths: Paths, name: str) -> Path:
    return paths.run / f"{name.replace('/', '_')}.restarts"


def _read(paths: Paths, name: str) -> _Life | None:
    try:
        return json.decode(_file(paths, name).read_bytes(), type=_Life)
    except (OSError, MsgspecError, UnicodeDecodeError):
        return None


def _write(paths: Paths, name: str, life: _Life) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with suppress(OSError), open(os.open(_file(paths, name), flags, 0o644), "wb") as file:
        file.write(json.encode(life))
