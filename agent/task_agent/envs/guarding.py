"""Noticing that a task has changed a base. Root ignores file modes, and an owner can change them.

A link in `<cache>/uses` says that an attempt can write to a base. It stays until the base has been compared with its
fingerprint, whichever process dies first.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

from task_agent.cache import uv
from task_agent.cache.entries import Entry, pin_name
from task_agent.envs.portable import dists, sealing
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import remove_tree, walk
from task_agent.host.paths import Paths

log = logging.getLogger(__name__)


def note_use(cache: Path, entry: Entry, folder: AttemptFolder) -> None:
    (cache / "uses").mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (cache / "uses" / f"{pin_name(folder)}@{entry.path.parent.name}@{entry.path.name}").symlink_to(folder.private)


def release(paths: Paths, folder: AttemptFolder) -> None:
    """After an attempt: checks the bases that it could write to, and lets go of them. Safe to repeat."""
    for use in (paths.cache / "uses").glob(f"{pin_name(folder)}@*"):
        entry = _settle(paths.cache, use)
        if not sealing.sealed_at(entry.path):
            entry.unpin(folder)
            retire(entry)


def suspects(cache: Path, own: AttemptFolder) -> set[Path]:
    """The bases that a running task may have changed. Those of tasks that ended unchecked are checked now."""
    found = set()
    for use in (cache / "uses").glob("*"):
        if not use.exists():
            _settle(cache, use)
        elif os.geteuid() == 0 and not use.name.startswith(f"{pin_name(own)}@"):
            found.add(_used(cache, use).path)
    return found


def check(cache: Path, base: Path) -> None:
    """Retires it if it has changed, along with whatever shares the changed files."""
    try:
        changed = sealing.changes(base) if sealing.sealed_at(base) else []
    except (OSError, ValueError):  # with no fingerprint to go by, every file is in doubt
        changed = [os.path.relpath(entry.path, base) for entry in walk(base)]
    # A file that was written in place is also the installer's cached copy, and that of other bases.
    if shared := {str(base / path) for path in changed if _is_shared(base / path)}:
        owners = dists.installed(base.glob("lib/*/site-packages")).values()
        if names := [dist.name for dist in owners if shared.intersection(dist.files())]:
            for tag in cache.glob("uv/*/CACHEDIR.TAG"):
                uv.forget(tag.parent, names)
        for other in base.parent.iterdir():
            with suppress(OSError, ValueError):
                if other != base and sealing.sealed_at(other) and sealing.changes(other):
                    retire(Entry(other))
    if changed:
        log.warning("%s was changed, and will be built anew: %s", base, ", ".join(changed[:5]))
        sealing.retire(base)  # last, so that a crash before this has it all done again


def retire(entry: Entry) -> None:
    """It is never handed out again, and is deleted now unless it is in use."""
    sealing.retire(entry.path)
    with suppress(FileNotFoundError), entry.if_idle() as idle:  # the cache may have been emptied by hand
        if idle and not sealing.sealed_at(entry.path):  # it may have been built anew meanwhile
            remove_tree(entry.path)


def _used(cache: Path, use: Path) -> Entry:
    return Entry.of(cache, *use.name.split("@")[1:])


def _settle(cache: Path, use: Path) -> Entry:
    entry = _used(cache, use)
    check(cache, entry.path)
    use.unlink(missing_ok=True)
    return entry


def _is_shared(path: Path) -> bool:
    with suppress(OSError):
        return not path.is_dir() and path.lstat().st_nlink > 1
    return False
