"""Sealed bases: built once for each key, shared by all tasks, and retired if one of them changes it."""

import itertools
import logging
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from task_agent.cache.entries import Entry
from task_agent.envs.notes import key_of
from task_agent.envs.portable import dists, sealing
from task_agent.envs.program import NoNetwork, uv_path
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import remove_tree, walk
from task_agent.host.paths import Paths
from task_agent.host.processes import boot_id
from task_agent.host.setup import Setup, try_lock

__all__ = ["Base", "key_of", "obtain", "release"]

log = logging.getLogger(__name__)


class Base(NamedTuple):
    path: Path
    reused: bool


def obtain(
    setup: Setup,
    kind: str,
    key: str,
    build: Callable[[Path], object],
    refresh_s: float | None = None,
    whole: Callable[[Path], bool] = lambda path: True,
    exposed: bool = True,
) -> Base:
    """Pins the base for this attempt. `build` is given a path at which there is nothing yet.

    A base that is retired or due may still be in use, so each key has numbered generations. `whole` is a quick look
    for damage. `exposed` is False if the task cannot write to the base, whoever it runs as.
    """
    cache, asked_at = setup.paths.cache, time.time()
    suspects = _suspects(cache, setup.folder)

    def take(entry: Entry, max_age_s: float | None) -> bool:
        sealed_at = sealing.sealed_at(entry.path)
        if not sealed_at or (max_age_s is not None and sealed_at < asked_at - max_age_s):
            return False
        # A power cut may have kept the seal and lost what was written before it.
        seen = _boot_mark(entry)
        if (suspects and exposed) or not seen.exists():
            _check(cache, entry.path)
            seen.touch()
        if not (sealing.sealed_at(entry.path) and whole(entry.path)):
            sealing.retire(entry.path)
            return False
        entry.pin(setup.folder)
        if exposed:
            _note_use(cache, entry, setup.folder)
        return True

    def find(max_age_s: float | None) -> Base | None:
        for entry in filter(lambda entry: sealing.sealed_at(entry.path), _generations(cache / kind, key)):
            with setup.lock(entry.lock, "the environment", shared=True):
                if take(entry, max_age_s):
                    return Base(entry.path, True)
        return None

    if base := find(refresh_s):
        return base
    for suspect in suspects:  # what they changed must be out of the installer's cache before it is linked again
        _check(cache, suspect)
    for number in itertools.count():
        entry = Entry.of(cache, kind, f"{key}-{number}")
        with setup.lock(entry.lock, "another task, which is building the same environment"):
            if take(entry, refresh_s):
                return Base(entry.path, True)
            if entry.in_use() or sealing.sealed_at(entry.path):
                continue
            remove_tree(entry.path)
            try:
                build(entry.path)
            except BaseException as error:
                remove_tree(entry.path)
                if isinstance(error, NoNetwork) and (base := find(None)):
                    setup.say("newer versions cannot be looked for just now; using the earlier environment")
                    return base
                raise
            sealing.seal(entry.path)
            _boot_mark(entry).touch()
            take(entry, None)
            break
    for older in _generations(cache / kind, key):
        if older != entry and (sealing.sealed_at(older.path) or asked_at) < asked_at:
            sealing.retire(older.path)
            _delete_if_unused(older)
    return Base(entry.path, False)


def release(paths: Paths, folder: AttemptFolder) -> None:
    """After an attempt: checks the bases that it could write to, and lets go of them. Safe to repeat."""
    for use in (paths.cache / "uses").glob(f"{_name(folder)}@*"):
        entry = _entry(paths.cache, use)
        _check(paths.cache, entry.path)
        use.unlink(missing_ok=True)
        if not sealing.sealed_at(entry.path):
            entry.path.with_name(f"{entry.path.name}.users").joinpath(_name(folder)).unlink(missing_ok=True)
            _delete_if_unused(entry)


def _generations(folder: Path, key: str) -> list[Entry]:
    with suppress(FileNotFoundError):
        return [Entry(folder / name) for name in os.listdir(folder) if name.startswith(key) and "." not in name]
    return []


def _boot_mark(entry: Entry) -> Path:
    return entry.path / sealing.NOTES / f"boot-{boot_id()}"


def _name(folder: AttemptFolder) -> str:
    return f"{folder.path.parent.name}.{folder.path.name}"


def _note_use(cache: Path, entry: Entry, folder: AttemptFolder) -> None:
    """It stays until the base has been checked, whichever process dies first."""
    (cache / "uses").mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (cache / "uses" / f"{_name(folder)}@{entry.path.parent.name}@{entry.path.name}").symlink_to(folder.private)


def _entry(cache: Path, use: Path) -> Entry:
    return Entry.of(cache, *use.name.split("@")[1:])


def _suspects(cache: Path, own: AttemptFolder) -> set[Path]:
    """The bases that a running task may have changed. Those of tasks that ended unchecked are checked now."""
    suspects = set()
    for use in (cache / "uses").glob("*"):
        if not use.exists():
            _check(cache, _entry(cache, use).path)
            use.unlink(missing_ok=True)
        elif os.geteuid() == 0 and not use.name.startswith(f"{_name(own)}@"):
            suspects.add(_entry(cache, use).path)
    return suspects


def _check(cache: Path, base: Path) -> None:
    try:
        changed = sealing.changes(base) if sealing.sealed_at(base) else []
    except (OSError, ValueError):  # with no fingerprint to go by, every file is in doubt
        changed = [os.path.relpath(entry.path, base) for entry in walk(base)]
    # A file that was written in place is also the installer's cached copy, and that of other bases.
    shared = {str(base / path) for path in changed if _links(base / path) > 1}
    if shared:
        owners = dists.installed(base.glob("lib/*/site-packages")).values()
        if names := [dist.name for dist in owners if shared.intersection(dist.files())]:
            _forget(cache, names)
        for other in base.parent.iterdir():
            with suppress(OSError, ValueError):
                if other != base and sealing.sealed_at(other) and sealing.changes(other):
                    sealing.retire(other)
                    _delete_if_unused(Entry(other))
    if changed:
        log.warning("%s was changed, and will be built anew: %s", base, ", ".join(changed[:5]))
        sealing.retire(base)  # last, so that a crash before this has it all done again


def _links(path: Path) -> int:
    with suppress(OSError):
        return 0 if path.is_dir() else path.lstat().st_nlink
    return 0


def _forget(cache: Path, names: list[str]) -> None:
    for folder in cache.glob("uv/*/CACHEDIR.TAG"):
        argv = [uv_path(), "cache", "clean", "--quiet", "--no-config", f"--cache-dir={folder.parent}", "--force"]
        subprocess.run([*argv, "--", *names], cwd="/", check=False)


def _delete_if_unused(entry: Entry) -> None:
    with open(entry.lock, "ab") as lock:
        if try_lock(lock.fileno()) and not entry.in_use() and not sealing.sealed_at(entry.path):
            remove_tree(entry.path)
