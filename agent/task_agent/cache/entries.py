"""One cached thing: `<cache>/<kind>/<key>/`, with its lock, its last use and its users beside it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from task_agent.host.attempt_folder import AttemptFolder


class Entry(NamedTuple):
    """Whoever builds, changes or evicts it holds `lock`; whoever only copies from it holds that shared."""

    path: Path

    @classmethod
    def of(cls, cache: Path, kind: str, key: str) -> "Entry":
        return cls(cache / kind / key)

    @property
    def lock(self) -> Path:
        """Its modification time is the entry's last use."""
        return self.path.with_name(f"{self.path.name}.lock")

    @property
    def _users(self) -> Path:
        return self.path.with_name(f"{self.path.name}.users")

    def touch(self) -> None:
        self.lock.touch()

    def pin(self, attempt: AttemptFolder) -> None:
        """Keeps it from eviction until the attempt has ended, whichever processes die meanwhile. Hold the lock."""
        self._users.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (self._users / f"{attempt.path.parent.name}.{attempt.path.name}").symlink_to(attempt.private)
        self.touch()

    def in_use(self) -> bool:
        """Also drops the pins of attempts that have ended."""
        with suppress(FileNotFoundError):
            for pin in self._users.iterdir():
                if not pin.exists():
                    pin.unlink(missing_ok=True)
            return bool(os.listdir(self._users))
        return False
