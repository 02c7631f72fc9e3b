"""The commits and tags that go with a snapshot, so that a task's checkout is a working repository."""

import re

from msgspec.structs import replace

from task_agent.code.project import Git, Project
from task_agent.model.task import Snapshot

MAX_HISTORY_BYTES = 256 << 20  # beyond this, a task's repository is shallow


class History:
    """Asks git at once, and collects the answers later."""

    def __init__(self, project: Project) -> None:
        self._project = project
        if project.head:
            tags = ("--format=%(refname) %(objectname)", "--merged", project.head, "refs/tags")
            self._tags = Git(project.root, "for-each-ref", *tags)
            self._remote = Git(project.root, "config", "--get-regexp", r"^remote\.(origin\.url|.*\.promisor)$")

    def describe(self, snapshot: Snapshot) -> Snapshot:
        _, git_dir, head, branch = self._project
        if not (head and git_dir):
            return snapshot
        refs = dict(line.split(" ") for line in self._tags.output().splitlines())
        remote = dict(line.partition(" ")[::2] for line in self._remote.output(check=False).splitlines())
        origin = re.sub(r"^(https?://)[^/]*@", r"\1", remote.pop("remote.origin.url", "")) or None
        shallow = tuple((git_dir / "shallow").read_text().split()) if (git_dir / "shallow").exists() else ()
        is_partial_clone = bool(remote)  # which would have to fetch its whole history first
        if (
            is_partial_clone
            or sum(pack.stat().st_size for pack in git_dir.glob("objects/pack/*.pack")) > MAX_HISTORY_BYTES
        ):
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
