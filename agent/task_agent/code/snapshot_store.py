"""The daemon's side of snapshots: storing those that clients send, and checking one out for a task.

Each project has one store. It is state and not cache, since only a new submit can refill it.
"""

import hashlib
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

from msgspec import msgpack

from task_agent.backend.setup import Setup
from task_agent.code import gitdir, history_packs
from task_agent.code.git import GitFailed, git
from task_agent.code.history_packs import HistoryPacks
from task_agent.code.object_store import ObjectStore
from task_agent.code.snapshot_history import missing_history
from task_agent.model.errors import InvalidSpec, PrepareFailed, TaskAgentError
from task_agent.model.task import Snapshot
from task_agent.node.disk.files import path_inside, remove_tree
from task_agent.node.disk.locks import locked
from task_agent.node.paths import Paths
from task_agent.protocol.errors import SnapshotBaseMissing


def is_stored(paths: Paths, snapshot: Snapshot, base: Snapshot | None) -> bool:
    """Return whether the store has the snapshot already. Raises SnapshotBaseMissing if it lacks `base` too."""
    store = _store(paths, snapshot)
    is_intact = store.seal.is_intact()
    if is_intact and _marker(store, snapshot).exists():
        return True
    if base and not (is_intact and _marker(store, base).exists()):
        raise SnapshotBaseMissing("the daemon lacks the snapshot that this one builds on")
    return False


def receive_snapshot(paths: Paths, snapshot: Snapshot, packs: list[IO[bytes]], base: Snapshot | None) -> None:
    """Store a snapshot durably. The packs hold the objects that `base` lacks; with none, this waits for no lock.

    Raises:
        SnapshotBaseMissing: The client must send the whole snapshot instead.
    """
    store = _store(paths, snapshot)
    if base and not packs:
        if not is_stored(paths, snapshot, base):
            _mark_complete(store, snapshot)
        return
    with locked(store.lock):
        try:
            if not store.seal.is_intact():
                store.repair()
            if not is_stored(paths, snapshot, base):
                store.add(packs)
                _mark_complete(store, snapshot)
        except (GitFailed, FileNotFoundError) as error:
            if base:  # the fault may lie in what the store had before
                raise SnapshotBaseMissing(f"the snapshot cannot be added to the last one: {error}") from error
            hint = "check for free space, and submit it again"
            raise TaskAgentError(f"the snapshot cannot be stored: {error}", hint) from error


def _mark_complete(store: ObjectStore, snapshot: Snapshot) -> None:
    store.markers.mkdir(exist_ok=True)
    _marker(store, snapshot).touch()


def checkout_snapshot(snapshot: Snapshot, target: Path, setup: Setup) -> None:
    """Write the submitter's files as they were, in a repository on their commit, so that edits show as edits."""
    store = _store(setup.paths, snapshot)
    with _lock(store, setup, shared=True):
        intact = store.seal.is_intact()
    if intact:
        with suppress(PrepareFailed, OSError):  # a failing disk breaks no seal, so the store is verified now
            return _check_out(store, snapshot, target, setup)
    try:
        _repair(store, snapshot, setup)
        remove_tree(target)
        _check_out(store, snapshot, target, setup)
    except (GitFailed, PrepareFailed) as error:
        message = f"the task's snapshot cannot be checked out: {error.message}"
        raise PrepareFailed(message, error.hint) from error


def _repair(store: ObjectStore, snapshot: Snapshot, setup: Setup) -> None:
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
    """Return the file whose existence says that all of the snapshot's objects are in the store."""
    return store.markers / hashlib.sha256(msgpack.encode(snapshot, order="sorted")).hexdigest()[:32]
