"""Find or build a base: an environment that is built once for its key, sealed, and then shared by tasks.

The agent's cache and a cluster's cache volume both follow the rules here. They differ only in how they take a lock,
and in how they know that a task is using a base.
"""

import itertools
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Callable, ContextManager, Iterable, NamedTuple

from . import seals
from .fingerprints import FileStamp


class Base(NamedTuple):
    """A sealed environment in the cache."""

    path: Path
    reused: bool  # an earlier task built it


class BaseCache(ABC):
    """The bases in one folder.

    A base that is damaged or out of date may still have tasks running on it, so it is never built again in place. Each
    key has numbered generations instead, in the folders KEY-0, KEY-1 and so on.
    """

    network_error: "type[Exception]"  # what a build raises if it cannot reach an index

    def __init__(self, folder: Path, say: "Callable[[str], None]") -> None:
        self.folder, self._say = folder, say

    def obtain(self, key: str, build: "Callable[[Path], Iterable[FileStamp]]", max_age_s: "float | None") -> Base:
        """Return a verified base for `key`, pinned for this task. Build it if there is none, or it is too old.

        `build` gets a path at which there is nothing yet. It returns the stamps that it already knows of the files
        there, which then need not be read. If it fails for lack of a network, a base that is too old is used.
        """
        asked_at = time.time()
        not_before = None if max_age_s is None else asked_at - max_age_s
        try:
            base = self._find(key, not_before) or self._build(key, build, not_before)
        except self.network_error:
            earlier = self._find(key, not_before=None)
            if not earlier:
                raise
            self._say("newer versions cannot be looked for just now; using the earlier environment")
            return earlier
        if not base.reused:
            for other, sealed_at in self._sealed_generations(key):
                if other != base.path and sealed_at < asked_at:
                    self._retire(other)
        return base

    def _find(self, key: str, not_before: "float | None") -> "Base | None":
        for path, _ in self._sealed_generations(key):
            with self._lock(path, shared=True):
                if self._take(path, not_before):
                    return Base(path, reused=True)
        return None

    def _build(self, key: str, build: "Callable[[Path], Iterable[FileStamp]]", not_before: "float | None") -> Base:
        """Build in the first generation that is free, unless another task has built there while this one waited."""
        numbers = itertools.count()
        while True:
            path = self.folder / f"{key}-{next(numbers)}"
            with self._lock(path, shared=False):
                if self._take(path, not_before):
                    return Base(path, reused=True)
                if self._in_use(path) or seals.sealed_at(path):
                    continue
                seals.remove(path)
                if path.exists():  # it holds files of another user, such as a container's
                    continue
                self._pin(path)  # now, since a lock file that is deleted keeps nobody out
                try:
                    seals.seal(path, build(path))
                except BaseException:
                    seals.remove(path)
                    self._unpin(path)
                    raise
                return Base(path, reused=False)

    def _take(self, path: Path, not_before: "float | None") -> bool:
        """Pin the base if it is sealed, new enough and undamaged, and return whether it was. Hold its lock."""
        sealed_at = seals.sealed_at(path)
        if not sealed_at or (not_before is not None and sealed_at < not_before) or not self._verify(path):
            return False
        self._pin(path)
        return True

    def _sealed_generations(self, key: str) -> "list[tuple[Path, float]]":
        times = {path: seals.sealed_at(path) for path in self.folder.glob(f"{key}-*") if not path.suffix}
        return [(path, sealed_at) for path, sealed_at in times.items() if sealed_at]

    @abstractmethod
    def _lock(self, path: Path, shared: bool) -> "ContextManager[object]":
        """Lock one generation against all other tasks."""

    @abstractmethod
    def _verify(self, path: Path) -> bool:
        """Return whether the base is unchanged since it was sealed. Retire it if not."""

    @abstractmethod
    def _retire(self, path: Path) -> None:
        """See that the base is never handed out again. Tasks that run on it keep it."""

    @abstractmethod
    def _pin(self, path: Path) -> None:
        """Record that this task uses the base."""

    @abstractmethod
    def _unpin(self, path: Path) -> None:
        """Undo `_pin`, after a failed build."""

    @abstractmethod
    def _in_use(self, path: Path) -> bool:
        """Return whether a task may be running on the base."""
