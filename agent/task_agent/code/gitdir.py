"""Writing a checkout's own `.git`, which works in a container and after its source is gone."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from task_agent.code.git import git

if TYPE_CHECKING:
    from task_agent.backend.setup import Setup

_MAX_CHECKOUT_WORKERS = 8


def config_section(name: str, subsection: str | None, *values: tuple[str, str]) -> str:
    """Return one section of a git configuration file."""

    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    header = f"[{name}]" if subsection is None else f"[{name} {quoted(subsection)}]"
    return header + "\n" + "".join(f"\t{key} = {quoted(value)}\n" for key, value in values)


def add_config(git_dir: Path, text: str) -> None:
    """Append text to a repository's configuration."""
    with open(git_dir / "config", "ab") as config:
        config.write(os.fsencode(text))


def initialize(git_dir: Path, bare: bool, sha256: bool = False) -> None:
    """Make an empty repository, without the cost of a process. One that exists gets a new config and HEAD."""
    for folder in ("objects/pack", "refs", "info"):
        (git_dir / folder).mkdir(parents=True, exist_ok=True)
    (git_dir / "config").unlink(missing_ok=True)
    core = config_section("core", None, ("repositoryformatversion", str(int(sha256))), ("bare", str(bare).lower()))
    add_config(git_dir, core + (config_section("extensions", None, ("objectformat", "sha256")) if sha256 else ""))
    (git_dir / "HEAD").write_text("ref: refs/heads/main\n")


def create(
    target: Path,
    *,
    head: str | None,
    branch: str | None = None,
    refs: Mapping[str, str] = {},
    origin: str | None = None,
    shallow: Iterable[str] = (),
) -> None:
    """Make `target/.git` with these refs, and no objects yet.

    `head` is a commit id, or None before the first commit. With `branch`, a short name, HEAD is on that branch.
    """
    git_dir = target / ".git"
    initialize(git_dir, bare=False, sha256=len(head or "") == 64)
    if head and branch:
        refs = {**refs, f"refs/heads/{branch}": head}
    if head or branch:
        (git_dir / "HEAD").write_bytes(os.fsencode(f"ref: refs/heads/{branch}\n" if branch else f"{head}\n"))
    (git_dir / "packed-refs").write_bytes(os.fsencode("".join(f"{refs[name]} {name}\n" for name in sorted(refs))))
    boundary = "".join(f"{commit}\n" for commit in shallow)
    if boundary:
        (git_dir / "shallow").write_text(boundary)
    if origin:
        fetch = "+refs/heads/*:refs/remotes/origin/*"
        add_config(git_dir, config_section("remote", "origin", ("url", origin), ("fetch", fetch)))


def turn_filters_off(git_dir: Path) -> Path:
    """Make git ignore the filters in `.gitattributes`, and return the file to delete in order to undo that."""
    attributes = git_dir / "info/attributes"
    attributes.write_text("* -text -filter -ident -working-tree-encoding\n")
    return attributes


def write_work_tree(target: Path, tree: str, objects: Path, setup: "Setup") -> None:
    """Write the files of a tree or commit, and the index.

    They come from the source's `objects`, and never from the checkout's, which another task may have written to.
    """
    workers = min(len(os.sched_getaffinity(0)), _MAX_CHECKOUT_WORKERS)
    git(setup, target, "-c", f"checkout.workers={workers}", "read-tree", "--reset", "-u", tree, objects=objects)
