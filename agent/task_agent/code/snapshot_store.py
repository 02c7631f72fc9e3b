"""The daemon's snapshots: a store for each project. It is state, not cache, as only a new submit can refill it."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from msgspec import msgpack

from task_agent.backend.setup import Setup
from task_agent.code import gitdir, history_packs
from task_agent.code.git import GitFailed, git
from task_agent.code.history_packs import HistoryPacks
from task_agent.code.object_store import ObjectStore
from task_agent.code.project import missing_history
from task_agent.model.errors import InvalidSpec, PrepareFailed, TaskAgentError
from task_agent.model.task import Snapshot
from task_agent.node.disk.files import path_inside, remove_tree
from task_agent.node.disk.locks import locked
from task_agent.node.paths import Paths


def receive_snapshot(paths: Paths, snapshot: Snapshot, packs: Sequence[str], builds_on: Snapshot | None) -> bool:
    """Take in a client's packs, durably. Return False if the client must send the whole snapshot instead.

    With no packs this is quick, and waits for no lock.
    """
    store = _store(paths, snapshot)
    if not packs:
        return store.seal.is_intact() and _complete_with(store, snapshot, [], builds_on)
    given = [path_inside(paths.spool, pack, "the pack") for pack in packs]
    with locked(store.lock):
        try:
            if not store.seal.is_intact():
                store.repair()
            return _complete_with(store, snapshot, given, builds_on)
        except (GitFailed, FileNotFoundError) as error:
            if builds_on:
                return False
            hint = "check for free space, and submit it again"
            raise TaskAgentError(f"the snapshot cannot be stored: {error}", hint) from error


def _complete_with(store: ObjectStore, snapshot: Snapshot, packs: list[Path], builds_on: Snapshot | None) -> bool:
    if _marker(store, snapshot).exists():
        return True
    if builds_on and not _marker(store, builds_on).exists():
        return False
    if packs:
        store.add(packs)
    store.markers.mkdir(exist_ok=True)
    _marker(store, snapshot).touch()
    return True


def checkout_snapshot(snapshot: Snapshot, target: Path, setup: Setup) -> None:
    """Write the submitter's files as they were, in a repository on their commit, so that edits show as edits."""
    store = _store(setup.paths, snapshot)
    with _lock(store, setup, shared=True):
        intact = store.seal.is_intact()
    if intact:
        with suppress(PrepareFailed, OSError):  # a failing disk breaks no seal, so the store is verified now
            return _check_out(store, snapshot, target, setup)
    try:
        _mend(store, snapshot, setup)
        remove_tree(target)
        _check_out(store, snapshot, target, setup)
    except (GitFailed, PrepareFailed) as error:
        message = f"the task's snapshot cannot be checked out: {error.message}"
        raise PrepareFailed(message, error.hint) from error


def _mend(store: ObjectStore, snapshot: Snapshot, setup: Setup) -> None:
    setup.say("verifying the project's snapshots")
    with _lock(store, setup, shared=False):
        store.repair()
        for what, revisions in (("files", f"{snapshot.tree}\n"), ("git history", missing_history(snapshot, None))):
            if not store.recover(revisions):
                raise PrepareFailed(f"the daemon's copy of its {what} is damaged or gone", "submit it again")
        remove_tree(store.path / history_packs.FOLDER)


def _check_out(store: ObjectStore, snapshot: Snapshot, target: Path, setup: Setup) -> None:
    head, refs, shallow = snapshot.head, snapshot.refs, snapshot.shallow
    gitdir.create(target, head=head, branch=snapshot.branch, refs=refs, origin=snapshot.origin, shallow=shallow)
    attributes = gitdir.turn_filters_off(target / ".git")
    gitdir.write_work_tree(target, snapshot.tree, store.objects, setup)
    attributes.unlink()
    if head:
        with _lock(store, setup, shared=True):
            HistoryPacks(store.path, target, setup).install(head, refs.values(), shallow)
        git(setup, target, "read-tree", "--reset", head)
        setup.record(commit=head)
    else:
        remove_tree(target / ".git")
    for folder in snapshot.empty_folders:
        path_inside(target, folder, "the folder").mkdir(parents=True, exist_ok=True)


def _lock(store: ObjectStore, setup: Setup, shared: bool) -> AbstractContextManager[None]:
    return setup.lock(store.lock, "a snapshot that is being stored", shared)


def _store(paths: Paths, snapshot: Snapshot) -> ObjectStore:
    if not all(name.isalnum() for name in (snapshot.store, snapshot.tree, snapshot.head or "0")):
        raise InvalidSpec("the snapshot is malformed")
    return ObjectStore(paths.snapshots / snapshot.store)


def _marker(store: ObjectStore, snapshot: Snapshot) -> Path:
    return store.markers / hashlib.sha256(msgpack.encode(snapshot, order="sorted")).hexdigest()[:32]
