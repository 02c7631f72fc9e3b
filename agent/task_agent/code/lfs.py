"""Fetching the files that Git LFS keeps outside the repository."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.code.git import git
from task_agent.code.gitdir import add_config, config_section
from task_agent.code.remote import Remote
from task_agent.model.errors import PrepareFailed
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import remove_tree

_IN_LFS = ":(attr:filter=lfs)"
_MAX_POINTER_BYTES = 1024
_POINTER = re.compile(rb"version https://git-lfs\S+\s.*?oid sha256:([0-9a-f]{64})", re.DOTALL)


def fetch_large_files(remote: Remote, target: Path, setup: Setup) -> None:
    """Replace the LFS pointers in the work tree, patched ones too, by the real files. Downloads are cached."""
    pointers = _pointers(target, setup)
    if not pointers:
        return
    if not shutil.which("git-lfs", path=setup.environment.get("PATH")):
        hint = "install git-lfs, or set git.lfs = false to get only the pointer files"
        raise PrepareFailed(f"{remote.url} keeps files in Git LFS, and git-lfs is not installed", hint)
    setup.say(f"checking out the LFS files of {remote.url}")
    paths = b"\0".join(map(os.fsencode, pointers))
    # Only those that a patch changed: adding a file that git has already would touch the pack that holds it.
    patched = git(setup, target, "ls-files", "-z", "--modified", "--others", "--", _IN_LFS).stdout.split(b"\0")
    added = b"\0".join(path for path in patched if os.fsdecode(path) in pointers)
    git(setup, target, "update-index", "--add", "-z", "--stdin", stdin=added)
    for path in pointers:
        (target / path).unlink()
    # Not `required` here, so that git also works in an image without git-lfs.
    add_config(target / ".git", config_section("filter", "lfs", ("process", "git-lfs filter-process")))

    def arguments(url: str) -> list[str]:
        options = ["-c", "filter.lfs.required=true", "-c", f"remote.origin.url={url}", "--literal-pathspecs"]
        return [*options, "checkout", "--pathspec-from-file=-", "--pathspec-file-nul"]

    entry = CacheEntry.of(setup.paths.cache, "lfs", remote.cache_key(remote.source))
    objects = {entry.path / "objects" / digest[:2] / digest[2:4] / digest for digest in pointers.values()}
    all_cached = all(map(_is_intact, objects))
    with setup.lock(entry.lock, f"another task that fetches the large files of {remote.url}", shared=all_cached):
        entry.path.mkdir(exist_ok=True)
        entry.touch()
        if not all_cached:
            remove_tree(entry.path / "incomplete")  # git-lfs would resume from these, whatever they hold
            for damaged in (path for path in objects if not _is_intact(path)):
                damaged.unlink(missing_ok=True)
        # `-c lfs.storage` would also apply to a remote that is a folder on this machine.
        (target / ".git/lfs").symlink_to(entry.path)
        try:
            remote.run(arguments, target, stdin=paths)
        finally:
            (target / ".git/lfs").unlink()


def _pointers(target: Path, setup: Setup) -> dict[str, str]:
    """Return the path of each LFS pointer in the work tree, with the digest of its object."""
    # The index holds each path as plain text, which spares most repositories a process.
    if b".gitattributes" not in (target / ".git/index").read_bytes():
        return {}
    listing = git(setup, target, "ls-files", "-z", "--cached", "--others", "--", _IN_LFS).stdout
    pointers = {}
    for path in map(os.fsdecode, listing.split(b"\0")):
        file = target / path
        is_small = not file.is_symlink() and file.is_file() and file.stat().st_size < _MAX_POINTER_BYTES
        pointer = _POINTER.match(file.read_bytes()) if is_small else None
        if pointer:
            pointers[path] = pointer[1].decode()
    return pointers


def _is_intact(path: Path) -> bool:
    """Return whether a cached object is there and has the digest that names it. git-lfs looks only at its size."""
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == path.name
    return False
