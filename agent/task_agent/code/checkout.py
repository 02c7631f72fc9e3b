"""Putting a task's code in its attempt's folder."""

import os
from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.code.repository import checkout_task_repository
from task_agent.code.snapshot_store import checkout_snapshot
from task_agent.model.errors import InvalidSpec, PrepareFailed
from task_agent.model.git_settings import GitSettings
from task_agent.model.task import InPlace, Repository, Snapshot, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import path_inside, remove_tree


def code_root(spec: TaskSpec, folder: AttemptFolder) -> Path:
    """Return the top folder of the task's code."""
    return Path(spec.code.path) if isinstance(spec.code, InPlace) else folder.code


def place_code(spec: TaskSpec, git: GitSettings, setup: Setup) -> None:
    """Check out the task's code, and add its extra files and links. What an earlier try left is removed first."""
    root = setup.folder.code
    remove_tree(root)
    match spec.code:
        case InPlace():
            return
        case Snapshot():
            checkout_snapshot(spec.code, root, setup)
        case Repository():
            checkout_task_repository(spec.code, root, git, setup)
        case None:
            root.mkdir()
    for name, contents in spec.files.items():
        path = _make_parent_for(root, name, "the file")
        if not os.path.lexists(path):
            path.write_bytes(contents)
    for name, target in spec.links.items():
        if os.path.isabs(target) and not os.path.exists(target):
            raise PrepareFailed(f"{target}, which the task links to, is gone", "put it back, and retry the task")
        path = _make_parent_for(root, name, "the link")
        if path.is_dir() and not path.is_symlink():
            remove_tree(path)
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def _make_parent_for(root: Path, name: str, what: str) -> Path:
    """Check that `name` is below `root` and outside `.git`, create its folder, and return its path."""
    folder, base = os.path.split(os.path.normpath(name))
    if base in ("", ".", "..") or "\0" in base or ".git" in Path(name).parts:
        raise InvalidSpec(f"{what} {name!r} cannot be put in the task's code", "give a path below the code's root")
    parent = path_inside(root, folder, f"the folder of {what}")
    parent.mkdir(parents=True, exist_ok=True)
    return parent / base
