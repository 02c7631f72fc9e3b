"""Files that Git LFS keeps outside the repository."""

import hashlib
import os
import shutil
from pathlib import Path

from task_agent.cache.entries import Entry
from task_agent.code.gitdir import add_config, config_section, git
from task_agent.code.remote import Remote
from task_agent.host.setup import Setup
from task_agent.model.errors import PrepareFailed


def fetch_large_files(remote: Remote, target: Path, setup: Setup) -> None:
    """Puts the real files in place of their pointers. Each is downloaded once."""
    if not _uses_lfs(target, setup):
        return
    if not shutil.which("git-lfs", path=setup.environment.get("PATH")):
        hint = "install git-lfs, or set git.lfs = false to get only the pointer files"
        raise PrepareFailed(f"{remote.url} keeps files in Git LFS, and git-lfs is not installed", hint)
    # Not `required`, so that git also works in an image without git-lfs.
    add_config(target / ".git", config_section("filter", "lfs", ("process", "git-lfs filter-process")))
    entry = Entry.of(setup.paths.cache, "lfs", hashlib.sha256(os.fsencode(remote.source)).hexdigest()[:16])
    with setup.lock(entry.lock, f"another task that fetches the large files of {remote.url}"):
        entry.touch()
        setup.say(f"fetching the LFS files of {remote.url}")
        options = ["-c", f"lfs.storage={entry.path}", "-c", "lfs.fetchexclude="]
        remote.run(lambda url: [*options, "-c", f"remote.route.url={url}", "lfs", "pull", "route"], target)


def _uses_lfs(target: Path, setup: Setup) -> bool:
    # The index holds each path as plain text, which spares most repositories a process.
    if b".gitattributes" not in (target / ".git/index").read_bytes():
        return False
    return bool(git(setup, target, "ls-files", "--", ":(attr:filter=lfs)").stdout)
