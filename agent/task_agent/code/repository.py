"""Checking out a git repository, with its submodules, its LFS files and the task's uncommitted changes."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from task_agent.backend.setup import Setup
from task_agent.code import gitdir
from task_agent.code.credentials import git_environment
from task_agent.code.git import git
from task_agent.code.lfs import fetch_large_files
from task_agent.code.mirror import Mirror
from task_agent.code.patch import Patch
from task_agent.code.remote import FetchRefused, Remote, Revision
from task_agent.code.routes import for_repository, is_local, submodule_url
from task_agent.model.errors import PrepareFailed
from task_agent.model.git_settings import GitSettings
from task_agent.model.secrets import secrets_in
from task_agent.model.task import Repository
from task_agent.node.disk.files import path_inside, remove_tree


class _Checkout(NamedTuple):
    remote: Remote
    folder: Path
    commit: str


class _Submodule(NamedTuple):
    name: str
    path: str
    url: str
    commit: str


def checkout_task_repository(repository: Repository, target: Path, settings: GitSettings, setup: Setup) -> None:
    """Check out the task's own code, and record its commit. The logins for its server then serve the whole setup."""
    setup.secret(*secrets_in(repository.url))
    task_settings = for_repository(settings, repository.url.strip())
    if task_settings != settings:
        setup.environment.update(git_environment(task_settings, setup))
    setup.record(commit=checkout_repository(repository, target, task_settings, setup))


def checkout_repository(repository: Repository, target: Path, settings: GitSettings, setup: Setup) -> str:
    """Check out a repository into `target`, and return the full id of its commit."""
    patch = Patch(repository.patch, settings.skip_binary_changes)
    remote = Remote(repository.url, settings, setup)
    if repository.commit.strip():
        revision = remote.resolve(repository.commit)
    elif repository.tag.strip():
        revision = remote.resolve(repository.tag, "tag")
    else:
        revision = remote.resolve(repository.branch, "branch")
    checkouts = list(_check_out_recursively(remote, revision, target, patch.submodule_commits, settings, setup))
    commit = checkouts[0].commit
    patch.apply(target, commit, setup)
    for checkout in checkouts if settings.lfs else ():
        fetch_large_files(checkout.remote, checkout.folder, setup)
    return commit


def _check_out_recursively(
    remote: Remote, revision: Revision, target: Path, moved: Mapping[str, str], settings: GitSettings, setup: Setup
) -> Iterator[_Checkout]:
    """Check out a repository and its submodules, and yield each. `moved` has the commits that a patch gives those."""
    commit = _check_out_from_mirror(Mirror(remote, setup), revision, target)
    name = re.sub("^refs/(heads|tags)/", "", revision.ref or "")
    setup.say(f"checked out {remote.url} at {commit[:12]}" + (f" ({name})" if name else ""))
    yield _Checkout(remote, target, commit)
    for submodule in _submodules(target, moved, setup) if settings.submodules else ():
        inner = Remote(submodule_url(remote.url, submodule.url), settings, setup)
        if is_local(inner.url) and not is_local(remote.url):
            raise PrepareFailed(f"the submodule {submodule.path!r} of {remote.url} names a folder on this machine")
        folder = path_inside(target, submodule.path, "the submodule")
        yield from _check_out_recursively(inner, Revision(submodule.commit), folder, {}, settings, setup)
        gitdir.add_config(target / ".git", gitdir.config_section("submodule", submodule.name, ("url", inner.url)))


def _check_out_from_mirror(mirror: Mirror, revision: Revision, target: Path) -> str:
    """Check out the revision. After a failure that may be the mirror's fault, check that and try once more."""
    try:
        return mirror.check_out(revision, target)
    except FetchRefused:
        raise
    except (PrepareFailed, OSError):
        # Tried again even if the mirror is intact now, since another worker may just have repaired it.
        mirror.drop_if_damaged()
        remove_tree(target)
        return mirror.check_out(revision, target)


def _submodules(target: Path, moved: Mapping[str, str], setup: Setup) -> Iterator[_Submodule]:
    """Yield the submodules of a checkout, except those with `update = none`."""
    declared: dict[str, dict[str, str]] = {}
    if (target / ".gitmodules").is_file():
        listing = git(setup, target, "config", "--null", "--file", ".gitmodules", "--list").stdout
        for name, key, value in re.findall(r"(?:^|\0)submodule\.([^\n\0]*)\.(\w+)\n([^\0]*)", os.fsdecode(listing)):
            declared.setdefault(name, {})[key] = value
    names = {keys["path"].rstrip("/"): name for name, keys in declared.items() if keys.get("path") and "url" in keys}
    commits = {}
    if names:
        listing = git(setup, target, "--literal-pathspecs", "ls-files", "-z", "--stage", "--", *names).stdout
        links = re.findall(r"(?:^|\0)160000 (\w+) 0\t([^\0]*)", os.fsdecode(listing))
        commits = {path: moved.get(path, commit) for commit, path in links if path in names}
    unknown = sorted(moved.keys() - commits.keys())
    if unknown:
        raise PrepareFailed(f"the task's patch adds the submodule {unknown[0]!r}", "commit and push that change")
    for path, commit in commits.items():
        keys = declared[names[path]]
        if keys.get("update") != "none":
            yield _Submodule(names[path], path, keys["url"], commit)
