"""The git objects of one project's snapshots: adding packs, and recovering from damage."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryFile
from typing import IO

from task_agent.code import gitdir, history_packs
from task_agent.code.git import GitFailed, GitProcess, isolated_git_environment
from task_agent.code.seal import Seal
from task_agent.node.disk.files import fsync_path, remove_tree

MAX_PACKS = 20  # each costs every submit and checkout a look at its index
_DAMAGED = "damaged"  # an object folder for the packs that failed verification
_COMPLETE = "snapshots"


class ObjectStore:
    """A bare repository with no refs. Whoever changes it holds `lock`."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock, self.objects = path, path / "lock", path / "objects"
        self.markers = path / _COMPLETE  # one file for each snapshot whose objects are all here
        self.seal = Seal(path, skip=(self.lock.name, _COMPLETE, _DAMAGED, history_packs.FOLDER))
        self._packs = self.objects / "pack"

    def add(self, packs: list[IO[bytes]]) -> None:
        """Add these packs and sync them to disk. The seal must be intact."""
        try:
            for pack in packs:
                self._index(pack)
            if len(list(self._packs.glob("*.pack"))) > MAX_PACKS:
                # This keeps every object, though no ref names one.
                self._git("repack", "--geometric=2", "-d", "-n", "-q").output()
        finally:
            # A git that fails, as on a full disk, leaves what it had written so far.
            for unfinished in list(self._packs.glob("tmp_*")):
                unfinished.unlink(missing_ok=True)
        self.seal.renew()

    def repair(self) -> None:
        """Make the store if need be, have git verify every pack, and set aside those that fail."""
        remove_tree(self.markers)  # so that the next submit sends everything
        gitdir.initialize(self.path, bare=True)
        for file in self.path.glob("uncommitted/objects/pack/*"):  # where stored format 1 kept some of them
            file.rename(self._packs / file.name)
        fsync_path(self._packs)
        remove_tree(self.path / "uncommitted")
        for pack in list(self._packs.glob("*.pack")):
            try:
                self._git("verify-pack", str(pack.with_suffix(".idx"))).output()
            except GitFailed:
                self._set_aside(pack)
        for file in list(self._packs.iterdir()):  # an index without its pack, or what a killed git left
            if file.suffix not in (".pack", ".idx") or not file.with_suffix(".pack").exists():
                file.unlink()
        for folder in (self.objects, self.path, self.path.parent, self.path.parent.parent):
            fsync_path(folder)
        self.seal.renew()

    def recover(self, revisions: str) -> bool:
        """Bring back what `revisions` reach from wherever copies are left, and return whether all of it is here.

        `revisions` is input for `git pack-objects --revs`. Git names each recovered object by its contents, so a
        damaged one stays missing, and never passes for the real one.
        """
        if self._has_all(revisions):
            return True
        for pack in self.path.glob(f"{history_packs.FOLDER}/*/*.pack"):
            with suppress(GitFailed, OSError), open(os.open(pack, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                self._index(file)
        with suppress(GitFailed), TemporaryFile(dir=self.path) as salvaged:
            self._pack(revisions, salvaged.fileno(), GIT_ALTERNATE_OBJECT_DIRECTORIES=_DAMAGED)
            salvaged.seek(0)
            self._index(salvaged)
        self.seal.renew()
        return self._has_all(revisions)

    def _set_aside(self, pack: Path) -> None:
        """Move a damaged pack out of use, and salvage what can be read from it."""
        folder = self.path / _DAMAGED / "pack"
        folder.mkdir(parents=True, exist_ok=True)
        for file in list(self._packs.glob(f"{pack.stem}.*")):
            shutil.move(file, folder / file.name)
        with suppress(OSError), (folder / pack.name).open("rb") as damaged:
            try:
                self._index(damaged)  # this works if only its index was damaged
            except GitFailed:
                # Git does not open a pack that was cut short, but it can unpack the objects before the cut.
                damaged.seek(0)
                unpacking = self._git("unpack-objects", "-r", stdin=damaged.fileno(), GIT_OBJECT_DIRECTORY=_DAMAGED)
                unpacking.output(check=False)

    def _has_all(self, revisions: str) -> bool:
        """Return whether every object that `revisions` reach is here and readable."""
        with suppress(GitFailed):
            self._pack(revisions, DEVNULL)
            return True
        return False

    def _pack(self, revisions: str, stdout: int, **variables: str) -> None:
        arguments = ("pack-objects", "-q", "--revs", "--stdout", "--window=0")
        self._git(*arguments, stdin=PIPE, stdout=stdout, **variables).output(revisions)

    def _index(self, pack: IO[bytes]) -> None:
        self._git("index-pack", "--stdin", stdin=pack.fileno()).output()

    def _git(self, *args: str, stdin: int = PIPE, stdout: int = PIPE, **variables: str) -> GitProcess:
        env = isolated_git_environment(os.environ, GIT_DIR=".", **variables)
        return GitProcess(self.path, *args, env=env, stdin=stdin, stdout=stdout)
