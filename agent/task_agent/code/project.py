"""The submitter's project, a git work tree or a plain folder, and its history. Nothing here changes it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from task_agent.code.git import GitProcess
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Snapshot

MAX_HISTORY_BYTES = 256 << 20  # beyond this, a task's repository is shallow


class Project(NamedTuple):
    root: Path
    git_dir: Path | None = None  # the one that its work trees share
    head: str | None = None
    branch: str | None = None


def find_project(cwd: Path) -> Project:
    asked = ("--path-format=absolute", "--show-toplevel", "--git-common-dir", "HEAD", "--symbolic-full-name", "HEAD")
    ignored = GitProcess(cwd, "check-ignore", ".")
    lookup = GitProcess(cwd, "rev-parse", *asked)
    answers = lookup.output(check=False).split("\n")[:-1]
    if answers[1:] and not answers[1].startswith("/"):  # git has no way to quote these answers
        raise InvalidSpec(f"the path of the repository at {str(cwd)!r} has a line break in it", "rename that folder")
    if "dubious ownership" in lookup.errors:
        problem, *_, command = lookup.errors.splitlines()
        raise InvalidSpec(f"git: {problem}", f"if you trust it: {command.strip()}")
    # A folder that its repository ignores, such as one below a repository of dotfiles, stands for itself.
    if (ignored.output(check=False) and answers[0] != str(cwd)) or len(answers) < 2:
        return Project(cwd)
    if len(answers) < 4 or len(answers[2]) != 40:  # no commit yet, or one that is not SHA-1
        return Project(Path(answers[0]), Path(answers[1]))
    branch = answers[3].removeprefix("refs/heads/") if answers[3] != "HEAD" else None
    return Project(Path(answers[0]), Path(answers[1]), answers[2], branch)


def below(root: Path, path: str | Path) -> str | None:
    """`path` relative to `root`, if it is there. Its last part may be a link that leads elsewhere."""
    absolute = Path(os.path.abspath(path))
    located = absolute.parent.resolve() / absolute.name
    return str(located.relative_to(root)) if located.is_relative_to(root) else None


class History:
    """The commits and tags that make a task's checkout a working repository. Git is asked at once, and read later."""

    def __init__(self, project: Project) -> None:
        self._project = project
        if project.head:
            tags = ("--format=%(refname) %(objectname)", "--merged", project.head, "refs/tags")
            self._tags = GitProcess(project.root, "for-each-ref", *tags)
            self._remote = GitProcess(project.root, "config", "--get-regexp", r"^remote\.(origin\.url|.*\.promisor)$")
            self._sizes = GitProcess(project.root, "count-objects", "--verbose")

    def describe(self, snapshot: Snapshot) -> Snapshot:
        _, git_dir, head, branch = self._project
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


def missing_history(snapshot: Snapshot, earlier: Snapshot | None) -> str:
    """What a daemon that has `earlier` lacks, as input for `git pack-objects --revs`."""
    known: set[str] = set()
    if earlier and earlier.head:
        as_deep = earlier.shallow == snapshot.shallow
        known = {earlier.head, *earlier.refs.values()} if as_deep else {f"{earlier.head}^{{tree}}"}
    if not snapshot.head or not (wanted := {snapshot.head, *snapshot.refs.values()} - known):
        return ""
    lines = (*(f"--shallow {id}" for id in snapshot.shallow), *wanted, *(f"^{id}" for id in known))
    return "".join(f"{line}\n" for line in lines)
