"""The daemon's snapshots: a store for each project. It is state, not cache, as nothing can refill it.

A store is a bare repository with the project's commits, which every checkout's `.git` gets. Uncommitted files are in a
second one within it, which none gets: it may hold a secret that the user has since deleted or ignored.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import msgpack

from task_agent.code import gitdir
from task_agent.code.git import Git, GitFailed, git, without_settings
from task_agent.host.files import inside, remove_tree, sync_folder
from task_agent.host.locks import locked
from task_agent.host.paths import Paths
from task_agent.host.setup import Setup
from task_agent.model.errors import InvalidSpec, PrepareFailed, TaskAgentError
from task_agent.model.task import Snapshot

MAX_PACKS = 40  # each costs every checkout two links


def receive_snapshot(paths: Paths, snapshot: Snapshot, packs: Sequence[str], builds_on: Snapshot | None) -> bool:
    """Takes in a client's packs, durably. False if they count on a snapshot that is not here."""
    store = _store(paths, snapshot)
    if _marker(store, snapshot).exists():
        return True
    if builds_on and not _marker(store, builds_on).exists():
        return False
    if given := [inside(paths.spool, pack, "the pack") for pack in packs]:
        uncommitted = [pack for pack in given if pack.name.endswith(gitdir.UNCOMMITTED)]
        with locked(store / "lock"):
            try:
                _add_packs(store, [pack for pack in given if pack not in uncommitted])
                _add_packs(store / "uncommitted", uncommitted)
            except GitFailed as error:
                hint = "check for free space, and submit it again"
                raise TaskAgentError(f"the snapshot cannot be stored: {error}", hint) from error
    _marker(store, snapshot).parent.mkdir(parents=True, exist_ok=True)
    _marker(store, snapshot).touch()
    return True


def _add_packs(store: Path, packs: Sequence[Path]) -> None:
    if not (store / "HEAD").exists():
        for leftover in ("objects", "refs", "info"):
            remove_tree(store / leftover)
        gitdir.initialize(store, bare=True)
        for written in (store / "HEAD", store / "config", store / "objects", store, store.parent, store.parent.parent):
            sync_folder(written)
    if not packs:
        return
    env = without_settings(os.environ, GIT_DIR=store)
    for pack in packs:
        with open(os.open(pack, os.O_RDONLY | os.O_NOFOLLOW), "rb") as given:
            Git(store, "index-pack", "--stdin", env=env, stdin=given.fileno()).output()
    if len(list(store.glob("objects/pack/*.pack"))) > MAX_PACKS:
        # This keeps every object, though no ref names one.
        Git(store, "repack", "--geometric=2", "-d", "-n", "-q", env=env).output()
    sync_folder(store / "objects/pack")


def checkout_snapshot(snapshot: Snapshot, target: Path, setup: Setup) -> None:
    """The submitter's files as they were, in a repository on their commit, so that their edits show as edits."""
    store = _store(setup.paths, snapshot)
    try:
        with setup.lock(store / "lock", "a snapshot that is being stored", shared=True):
            gitdir.create(
                target,
                store,
                head=snapshot.head,
                branch=snapshot.branch,
                refs=snapshot.refs,
                origin=snapshot.origin,
                shallow=snapshot.shallow,
            )
        attributes = gitdir.turn_filters_off(target / ".git")
        alternates = target / ".git/objects/info/alternates"
        alternates.parent.mkdir()
        alternates.write_bytes(bytes(store / "uncommitted/objects"))
        gitdir.fill(target, snapshot.tree, setup)
        alternates.unlink()
        attributes.unlink()
        if snapshot.head:
            git(setup, target, "read-tree", "--reset", snapshot.head)
            setup.record(commit=snapshot.head)
        else:
            remove_tree(target / ".git")
    except (PrepareFailed, FileNotFoundError) as error:
        remove_tree(store / "snapshots")  # so that the next submit sends everything
        raise PrepareFailed(f"the task's snapshot cannot be checked out: {error}", "submit it again") from error
    for folder in snapshot.empty_folders:
        inside(target, folder, "the folder").mkdir(parents=True, exist_ok=True)


def _store(paths: Paths, snapshot: Snapshot) -> Path:
    if not all(name.isalnum() for name in (snapshot.store, snapshot.tree, snapshot.head or "0")):
        raise InvalidSpec("the snapshot is malformed")
    return paths.snapshots / snapshot.store


def _marker(store: Path, snapshot: Snapshot) -> Path:
    """Says that all of a snapshot's objects are in the store."""
    return store / "snapshots" / hashlib.sha256(msgpack.encode(snapshot, order="sorted")).hexdigest()[:32]
