"""The entries of the cache. Each is a folder `<cache>/<kind>/<key>/`, with its lock file and its pins beside it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import remove_tree
from task_agent.node.disk.locks import try_lock

BASE_KINDS = ("envs", "conda")
DOWNLOAD_KINDS = ("uv", "packages")  # the installers' own caches; bases hold hard links into their unpacked packages


class CacheEntry(NamedTuple):
    """One entry. Whoever builds, changes or evicts it holds `lock`; whoever only reads it holds that shared."""

    path: Path

    @classmethod
    def of(cls, cache: Path, kind: str, key: str) -> "CacheEntry":
        return cls(cache / kind / key)

    @property
    def lock(self) -> Path:
        """The entry's lock file. Its modification time is the entry's last use."""
        return self.path.with_name(f"{self.path.name}.lock")

    @property
    def _users(self) -> Path:
        return self.path.with_name(f"{self.path.name}.users")

    def touch(self) -> None:
        """Record that the entry was used now."""
        self.lock.touch()

    def pin(self, attempt: AttemptFolder) -> None:
        """Keep the entry from eviction until the attempt has ended, whichever processes die meanwhile.

        Hold the lock.
        """
        if self._users.is_file():
            self._users.unlink(missing_ok=True)
        self._users.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (self._users / _pin_name(attempt)).symlink_to(attempt.private)
        self.touch()

    def unpin(self, attempt: AttemptFolder) -> None:
        (self._users / _pin_name(attempt)).unlink(missing_ok=True)

    def is_pinned_by(self, attempt: AttemptFolder) -> bool:
        return os.path.lexists(self._users / _pin_name(attempt))

    @contextmanager
    def if_idle(self) -> Iterator[bool]:
        """Yield whether nobody has locked or pinned the entry. If so, its lock is held for the block."""
        self.path.parent.mkdir(parents=True, exist_ok=True)  # the cache may have been emptied by hand
        with open(self.lock, "ab") as lock:
            yield try_lock(lock.fileno()) and os.fstat(lock.fileno()).st_nlink > 0 and not self.in_use()

    def remove_leftovers(self) -> None:
        """Delete the lock file and the pins of an entry that is gone. Whoever waits for the lock makes a new one."""
        with self.if_idle() as idle:
            if idle and not self.path.exists():
                with suppress(FileNotFoundError):
                    remove_tree(self._users)
                self.lock.unlink()

    def in_use(self) -> bool:
        """Return whether a running attempt has pinned the entry. Delete the pins of attempts that have ended."""
        with suppress(FileNotFoundError, NotADirectoryError):
            for pin in self._users.iterdir():
                if not _is_live(pin):
                    pin.unlink(missing_ok=True)
            return bool(os.listdir(self._users))
        return False


def entries_of(cache: Path, kinds: Iterable[str]) -> list[CacheEntry]:
    """Return the entries of these kinds, also those of which only the lock file or only the pins are left."""
    entries = []
    for kind in kinds:
        with suppress(OSError):
            keys = {name.rpartition(".")[0] for name in os.listdir(cache / kind) if name.endswith((".lock", ".users"))}
            entries += [CacheEntry.of(cache, kind, key) for key in sorted(keys)]
    return entries


def _is_live(pin: Path) -> bool:
    try:
        return pin.is_symlink() and pin.exists()
    except OSError:  # the attempt's folder is closed or damaged, so it may well be running
        return True


def _pin_name(attempt: AttemptFolder) -> str:
    return f"{attempt.path.parent.name}.{attempt.path.name}"
