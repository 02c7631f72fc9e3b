"""Mirrors: the bare copies of repositories in the cache, from which checkouts are made."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from task_agent.backend.setup import Setup
from task_agent.code import gitdir, history_packs
from task_agent.code.git import git
from task_agent.code.history_packs import HistoryPacks
from task_agent.code.remote import FetchRefused, Remote, Revision
from task_agent.code.seal import Seal
from task_agent.model.errors import PrepareFailed
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import remove_tree, walk

# Everything arrives as packs, so that the seal has few files to look at. Repacking happens under our lock.
_FETCH = ["-c", "fetch.unpackLimit=1", "-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false"]
_FETCH += ["--git-dir=.", "fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--update-shallow"]
_FETCH += ["--no-write-fetch-head"]  # even a fetch that fails would write that file, and break the seal
_ALL_REFS = ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]


class _MirroredCommit(NamedTuple):
    commit: str
    refs: dict[str, str]


class Mirror:
    """The cached copy of one remote for one login. Workers share it, and take its lock to fetch."""

    def __init__(self, remote: Remote, setup: Setup) -> None:
        source = remote.source.rstrip("/")
        name = re.sub(r"[^a-zA-Z0-9]+", "-", source.removesuffix(".git").rpartition("/")[2])[:40].strip("-")
        digest = remote.cache_key(source)
        self._entry = CacheEntry.of(setup.paths.cache, "git", f"{name}-{digest}")
        self._path = self._entry.path
        self._seal = Seal(self._path, skip=(history_packs.FOLDER,))
        self._remote = remote
        self._setup = setup

    def check_out(self, revision: Revision, target: Path) -> str:
        """Make `target`, fetching only if the revision is not here yet. Return the full commit id."""
        commit = self._fetch_and_write_git_dir(revision, target)
        # Without the lock, which a stream of long checkouts would keep from a task that needs to fetch.
        gitdir.write_work_tree(target, commit, self._path / "objects", self._setup)
        return commit

    def drop_if_damaged(self) -> None:
        """Have git check the mirror, and delete it if it is damaged."""
        with self._lock(shared=False):
            self._drop_if_damaged()

    def _fetch_and_write_git_dir(self, revision: Revision, target: Path) -> str:
        with self._lock(shared=True):
            found = self._find(revision) if self._seal.is_intact() else None
            if found:
                return self._write_git_dir(found, revision, target)
        with self._lock(shared=False):
            if not self._seal.is_intact():
                return self._write_git_dir(self._restore(revision), revision, target)
            # Looked for again: another worker may have fetched it meanwhile.
            return self._write_git_dir(self._find(revision) or self._fetch(revision), revision, target)

    def _restore(self, revision: Revision) -> _MirroredCommit:
        """Fetch into a mirror that is new, was changed from outside, or whose last fetch was cut short."""
        self._drop_if_damaged()
        if self._seal.path.exists():
            # No check notices a lost tag, which would change what `git describe` says. The fetch brings them back.
            (self._path / "packed-refs").unlink(missing_ok=True)
            return self._fetch(revision)
        try:
            return self._fetch(revision)
        except FetchRefused:
            found = self._find(revision)  # an earlier version sealed nothing, and a known commit needs no server
            if found:
                return found
            raise

    def _drop_if_damaged(self) -> None:
        remove_tree(self._path / history_packs.FOLDER)
        if self._path.exists() and (
            not (self._path / "config").exists()
            or git(self._setup, self._path, "fsck", "--no-dangling", "--no-progress", check=False).code
        ):
            self._setup.say(f"the cached copy of {self._remote.url} is damaged; fetching it anew")
            remove_tree(self._path)

    def _lock(self, shared: bool) -> AbstractContextManager[None]:
        return self._setup.lock(self._entry.lock, f"another task that uses {self._remote.url}", shared)

    def _find(self, revision: Revision) -> _MirroredCommit | None:
        """Return the revision's commit with all the mirror's refs, or None if the mirror lacks it."""
        if not self._path.exists():
            return None
        # One process prints the commit, then the id of each ref, then the name of each.
        arguments = ("rev-parse", f"{revision.id}^{{commit}}", "--all", "--symbolic", "--all", "--")
        result = git(self._setup, self._path, *arguments, check=False)
        if result.code:
            return None
        commit, *listed, _ = map(os.fsdecode, result.stdout.split())
        half = len(listed) // 2
        return _MirroredCommit(commit, dict(zip(listed[half:], listed[:half], strict=True)))

    def _write_git_dir(self, found: _MirroredCommit, revision: Revision, target: Path) -> str:
        """Give `target` a `.git` with the refs and the history that a fresh clone would have. Return the commit id."""
        refs = {name: value for name, value in found.refs.items() if not name.startswith("refs/fetched/")}
        if revision.branch:
            refs[f"refs/remotes/origin/{revision.branch}"] = found.commit
        elif revision.ref and revision.ref.startswith("refs/tags/"):
            refs[revision.ref] = revision.id
        shallow = self._path / "shallow"
        boundary = shallow.read_text().split() if shallow.exists() else []
        origin, branch = self._remote.url, revision.branch
        gitdir.create(target, head=found.commit, branch=branch, refs=refs, origin=origin, shallow=boundary)
        HistoryPacks(self._path, target, self._setup).install(found.commit, refs.values(), boundary)
        self._entry.touch()
        return found.commit

    def _fetch(self, revision: Revision) -> _MirroredCommit:
        """Fetch all branches and tags, and then the revision itself if it is on none of them."""
        if not any(self._path.glob("objects/pack/*.pack")):
            remove_tree(self._path)
            gitdir.initialize(self._path, bare=True, sha256=len(revision.id) == 64)
        for entry in walk(self._path):  # what a killed git left; we hold the lock, so no git is running here
            if entry.is_file() and (entry.name.endswith((".lock", ".keep")) or entry.name.startswith("tmp_")):
                os.unlink(entry.path)
        route = self._remote.route
        self._setup.say(f"fetching {route.url} {route.how}".rstrip())
        self._run_fetch(["--prune"], _ALL_REFS)
        found = self._find(revision)
        if not found and len(revision.id) in (40, 64):  # on no branch: a pull request's, or since rebased
            self._run_fetch([], [f"+{revision.id}:refs/fetched/{revision.id}"])
            found = self._find(revision)
        if not found:
            hint = "push the commit; if it is on no branch, or its id is ambiguous, give the whole id"
            raise PrepareFailed(f"{self._remote.url} has no commit {revision.id}", hint)
        return found

    def _run_fetch(self, options: list[str], refs: list[str]) -> None:
        self._remote.run(lambda url: [*_FETCH, *options, "--", url, *refs], self._path)
        git(self._setup, self._path, "pack-refs", "--all")
        self._seal.renew()
