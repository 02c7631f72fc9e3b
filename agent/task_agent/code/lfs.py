"""Files that Git LFS keeps outside the repository."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from task_agent.cache.entries import Entry
from task_agent.code.git import git
from task_agent.code.gitdir import add_config, config_section
from task_agent.code.remote import Remote
from task_agent.host.setup import Setup
from task_agent.model.errors import PrepareFailed

_MAX_POINTER_BYTES = 1024
_POINTER = re.compile(rb"version https://git-lfs\S+\s.*?oid sha256:([0-9a-f]{64})", re.DOTALL)


def fetch_large_files(remote: Remote, target: Path, setup: Setup) -> None:
    """Puts the real files in place of the pointers in the work tree, patched ones too. Each is downloaded once."""
    if not (pointers := _pointers(target, setup)):
        return
    if not shutil.which("git-lfs", path=setup.environment.get("PATH")):
        hint = "install git-lfs, or set git.lfs = false to get only the pointer files"
        raise PrepareFailed(f"{remote.url} keeps files in Git LFS, and git-lfs is not installed", hint)
    setup.say(f"checking out the LFS files of {remote.url}")
    paths = b"\0".join(map(os.fsencode, pointers))
    git(setup, target, "update-index", "--add", "-z", "--stdin", stdin=paths)
    for path in pointers:
        (target / path).unlink()
    # Not `required` here, so that git also works in an image without git-lfs.
    add_config(target / ".git", config_section("filter", "lfs", ("process", "git-lfs filter-process")))

    def arguments(url: str) -> list[str]:
        options = ["-c", "filter.lfs.required=true", "-c", f"remote.origin.url={url}", "--literal-pathspecs"]
        return [*options, "checkout", "--pathspec-from-file=-", "--pathspec-file-nul"]

    entry = Entry.of(setup.paths.cache, "lfs", hashlib.sha256(os.fsencode(remote.source)).hexdigest()[:16])
    objects = {entry.path / "objects" / digest[:2] / digest[2:4] / digest for digest in pointers.values()}
    all_here = all(path.exists() for path in objects)
    with setup.lock(entry.lock, f"another task that fetches the large files of {remote.url}", shared=all_here):
        entry.path.mkdir(exist_ok=True)
        entry.touch()
        _drop_damaged(objects)
        # `-c lfs.storage` would also apply to a remote that is a folder on this machine.
        (target / ".git/lfs").symlink_to(entry.path)
        try:
            remote.run(arguments, target, stdin=paths)
        finally:
            (target / ".git/lfs").unlink()


def _pointers(target: Path, setup: Setup) -> dict[str, str]:
    """The object that each path stands for."""
    # The index holds each path as plain text, which spares most repositories a process.
    if b".gitattributes" not in (target / ".git/index").read_bytes():
        return {}
    listing = git(setup, target, "ls-files", "-z", "--cached", "--others", "--", ":(attr:filter=lfs)").stdout
    pointers = {}
    for path in map(os.fsdecode, listing.split(b"\0")):
        file = target / path
        is_small = not file.is_symlink() and file.is_file() and file.stat().st_size < _MAX_POINTER_BYTES
        if is_small and (pointer := _POINTER.match(file.read_bytes())):
            pointers[path] = pointer[1].decode()
    return pointers


def _drop_damaged(objects: set[Path]) -> None:
    """git-lfs itself looks only at their sizes."""
    for path in objects:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != path.name:
                path.unlink()
