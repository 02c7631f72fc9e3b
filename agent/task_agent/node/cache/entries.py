"""One cached thing: `<cache>/<kind>/<key>/`, with its lock, its last use and its users beside it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import remove_tree
from task_agent.node.disk.locks import try_lock


class CacheEntry(NamedTuple):
    """Whoever builds, changes or evicts it holds `lock`; whoever only copies from it holds that shared."""

    path: Path

    @classmethod
    def of(cls, cache: Path, kind: str, key: str) -> "CacheEntry":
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
        if self._users.is_file():
            self._users.unlink(missing_ok=True)
        self._users.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (self._users / pin_name(attempt)).symlink_to(attempt.private)
        self.touch()

    def unpin(self, attempt: AttemptFolder) -> None:
        (self._users / pin_name(attempt)).unlink(missing_ok=True)

    def is_pinned_by(self, attempt: AttemptFolder) -> bool:
        return os.path.lexists(self._users / pin_name(attempt))

    @contextmanager
    def if_idle(self) -> Iterator[bool]:
        """Whether nobody holds it or uses it. If so, the lock is held meanwhile."""
        self.path.parent.mkdir(parents=True, exist_ok=True)  # the cache may have been emptied by hand
        with open(self.lock, "ab") as lock:
            yield try_lock(lock.fileno()) and os.fstat(lock.fileno()).st_nlink > 0 and not self.in_use()

    def tidy(self) -> None:
        """Once it is gone, so is what stood beside it. Whoever waits for the lock then makes a new one."""
        with self.if_idle() as idle:
            if idle and not self.path.exists():
                with suppress(FileNotFoundError):
                    remove_tree(self._users)
                self.lock.unlink()

    def in_use(self) -> bool:
        """Also drops the pins of attempts that have ended."""
        with suppress(FileNotFoundError, NotADirectoryError):
            for pin in self._users.iterdir():
                if not _is_live(pin):
                    pin.unlink(missing_ok=True)
            return bool(os.listdir(self._users))
        return False


def entries_of(kind: Path) -> list[CacheEntry]:
    """The entries in this folder, with those of which only the lock is left, and those that have lost their lock."""
    try:
        names = os.listdir(kind)
    except OSError:
        return []
    stems = {name.rpartition(".")[0] for name in names if name.endswith((".lock", ".users"))}
    return [CacheEntry(kind / stem) for stem in sorted(stems)]


def _is_live(pin: Path) -> bool:
    try:
        return pin.is_symlink() and pin.exists()
    except OSError:  # the attempt's folder is closed or damaged, so it may well be running
        return True


def pin_name(attempt: AttemptFolder) -> str:
    return f"{attempt.path.parent.name}.{attempt.path.name}"
