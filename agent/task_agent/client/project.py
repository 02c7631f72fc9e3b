"""Finding the submitter's project, which is a git work tree or a plain folder, and reading its history."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from task_agent.code.git import GitProcess, user_git_environment
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Snapshot

MAX_HISTORY_BYTES = 256 << 20  # beyond this, a task's repository is shallow


class Project(NamedTuple):
    root: Path
    variables: Mapping[str, str]  # the submitter's, with which git is run
    git_dir: Path | None = None  # the one that its work trees share
    head: str | None = None
    branch: str | None = None


def find_project(folder: Path, variables: Mapping[str, str]) -> Project:
    """Return the git work tree that holds `folder`, or else that folder itself. Raises InvalidSpec."""
    env = user_git_environment(variables)
    query = ("--path-format=absolute", "--show-toplevel", "--git-common-dir", "HEAD", "--symbolic-full-name", "HEAD")
    ignored = GitProcess(folder, "check-ignore", ".", env=env)
    lookup = GitProcess(folder, "rev-parse", *query, env=env)
    answers = lookup.output(check=False).split("\n")[:-1]
    if answers[1:] and not answers[1].startswith("/"):  # git has no way to quote these answers
        raise InvalidSpec(f"the path of the repository at {str(folder)!r} has a line break in it", "rename that folder")
    if "dubious ownership" in lookup.errors:
        problem, *_, command = lookup.errors.splitlines()
        raise InvalidSpec(f"git: {problem}", f"if you trust it: {command.strip()}")
    # A folder that its repository ignores, such as one below a repository of dotfiles, is its own project.
    if (ignored.output(check=False) and answers[0] != str(folder)) or len(answers) < 2:
        return Project(folder, variables)
    if len(answers) < 4 or len(answers[2]) != 40:  # no commit yet, or one that is not SHA-1
        return Project(Path(answers[0]), variables, Path(answers[1]))
    branch = answers[3].removeprefix("refs/heads/") if answers[3] != "HEAD" else None
    return Project(Path(answers[0]), variables, Path(answers[1]), answers[2], branch)


def home_folder(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("HOME") or Path.home())


def relative_to_root(root: Path, path: str | Path) -> str | None:
    """Return the absolute `path` relative to `root`, or None if it is outside. A final link is not followed."""
    absolute = Path(os.path.normpath(path))
    located = absolute.parent.resolve() / absolute.name
    return str(located.relative_to(root)) if located.is_relative_to(root) else None


class ProjectHistory:
    """The commits and tags that make a task's checkout a working repository.

    Git is started at once, and works while the caller lists the files. `add_to` reads its answers.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        if project.head:
            git = partial(GitProcess, project.root, env=user_git_environment(project.variables))
            tags = ("--format=%(refname) %(objectname)", "--merged", project.head, "refs/tags")
            self._tags = git("for-each-ref", *tags)
            self._remote = git("config", "--get-regexp", r"^remote\.(origin\.url|.*\.promisor)$")
            self._sizes = git("count-objects", "--verbose")

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with the project's commit, branch, tags and origin, less the origin's login."""
        git_dir, head, branch = self._project.git_dir, self._project.head, self._project.branch
        if not (head and git_dir):
            return snapshot
        refs = dict(line.split(" ") for line in self._tags.output().splitlines())
        remote = dict(line.partition(" ")[::2] for line in self._remote.output(check=False).splitlines())
        origin = re.sub(r"^(https?://)[^/]*@", r"\1", remote.pop("remote.origin.url", "")) or None
        shallow = tuple((git_dir / "shallow").read_text().split()) if (git_dir / "shallow").exists() else ()
        is_partial_clone = bool(remote)  # which would have to fetch its whole history first
        size = 1024 * sum(map(int, re.findall(r"^size(?:-pack)?: (\d+)", self._sizes.output(), re.MULTILINE)))
        if is_partial_clone or size > MAX_HISTORY_BYTES:
            shallow, refs = (head,), {}
        if branch:
            refs[f"refs/heads/{branch}"] = head
        return replace(snapshot, head=head, refs=refs, branch=branch, shallow=shallow, origin=origin)
