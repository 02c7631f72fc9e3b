"""A task's code from a git repository: commit, submodules, large files and uncommitted changes."""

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
from task_agent.code.routes import for_repository, is_local, join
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
    """Checks out the task's own code. Logins that are meant for its server then serve the rest of the setup too."""
    setup.secret(*secrets_in(repository.url))
    bound = for_repository(settings, repository.url.strip())
    if bound != settings:
        setup.environment.update(git_environment(bound, setup))
    setup.record(commit=checkout_repository(repository, target, bound, setup))


def checkout_repository(repository: Repository, target: Path, settings: GitSettings, setup: Setup) -> str:
    """Makes `target`, and returns the full id of its commit."""
    patch = Patch(repository.patch, settings.skip_binary_changes)
    remote = Remote(repository.url, settings, setup)
    if repository.commit.strip():
        revision = remote.resolve(repository.commit)
    elif repository.tag.strip():
        revision = remote.resolve(repository.tag, "tag")
    else:
        revision = remote.resolve(repository.branch, "branch")
    checkouts = list(_with_submodules(remote, revision, target, patch.submodule_commits, settings, setup))
    commit = checkouts[0].commit
    patch.apply(target, commit, setup)
    for checkout in checkouts if settings.lfs else ():
        fetch_large_files(checkout.remote, checkout.folder, setup)
    return commit


def _with_submodules(
    remote: Remote, revision: Revision, target: Path, moved: Mapping[str, str], settings: GitSettings, setup: Setup
) -> Iterator[_Checkout]:
    commit = _from_mirror(Mirror(remote, setup), revision, target)
    name = re.sub("^refs/(heads|tags)/", "", revision.ref)
    setup.say(f"checked out {remote.url} at {commit[:12]}" + (f" ({name})" if name else ""))
    yield _Checkout(remote, target, commit)
    for submodule in _submodules(target, moved, setup) if settings.submodules else ():
        inner = Remote(join(remote.url, submodule.url), settings, setup)
        if is_local(inner.url) and not is_local(remote.url):
            raise PrepareFailed(f"the submodule {submodule.path!r} of {remote.url} names a folder on this machine")
        folder = path_inside(target, submodule.path, "the submodule")
        yield from _with_submodules(inner, Revision(submodule.commit), folder, {}, settings, setup)
        gitdir.add_config(target / ".git", gitdir.config_section("submodule", submodule.name, ("url", inner.url)))


def _from_mirror(mirror: Mirror, revision: Revision, target: Path) -> str:
    try:
        return mirror.check_out(revision, target)
    except FetchRefused:
        raise
    except (PrepareFailed, OSError):
        # Tried again even if the mirror is whole now, since another worker may just have mended it.
        mirror.drop_if_damaged()
        remove_tree(target)
        return mirror.check_out(revision, target)


def _submodules(target: Path, moved: Mapping[str, str], setup: Setup) -> Iterator[_Submodule]:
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
    if unknown := sorted(moved.keys() - commits.keys()):
        raise PrepareFailed(f"the task's patch adds the submodule {unknown[0]!r}", "commit and push that change")
    for path, commit in commits.items():
        keys = declared[names[path]]
        if keys.get("update") != "none":
            yield _Submodule(names[path], path, keys["url"], commit)
