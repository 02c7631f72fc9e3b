"""Sealed bases: built once for each key, and shared by all tasks."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from task_agent.cache.entries import Entry
from task_agent.envs import guarding
from task_agent.envs.portable import sealing
from task_agent.envs.program import NoNetwork
from task_agent.host.files import remove_tree
from task_agent.host.processes import boot_id
from task_agent.host.setup import Setup


class Base(NamedTuple):
    path: Path
    reused: bool


def obtain(
    setup: Setup,
    kind: str,
    key: str,
    build: Callable[[Path], object],
    refresh_s: float | None,
    whole: Callable[[Path], bool],
    exposed: bool = True,
) -> Base:
    """Pins the base for this attempt. `build` is given a path at which there is nothing yet.

    A base that is retired or due may still be in use, so each key has numbered generations. `whole` is a quick look
    for damage. `exposed` is False if the task cannot write to the base, whoever it runs as.
    """
    cache, asked_at = setup.paths.cache, time.time()
    suspects = guarding.suspects(cache, setup.folder)

    def pin(entry: Entry) -> None:
        entry.pin(setup.folder)
        if exposed:
            guarding.note_use(cache, entry, setup.folder)

    def take(entry: Entry, max_age_s: float | None) -> bool:
        sealed_at = sealing.sealed_at(entry.path)
        if not sealed_at or (max_age_s is not None and sealed_at < asked_at - max_age_s):
            return False
        # A power cut may have kept the seal and lost what was written before it.
        seen = _boot_mark(entry)
        if (suspects and exposed) or not seen.exists():
            guarding.check(cache, entry.path)
            seen.touch()
        if not (sealing.sealed_at(entry.path) and whole(entry.path)):
            sealing.retire(entry.path)
            return False
        pin(entry)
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
        guarding.check(cache, suspect)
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
            pin(entry)
            break
    for older in _generations(cache / kind, key):
        if older != entry and (sealing.sealed_at(older.path) or asked_at) < asked_at:
            guarding.retire(older)
    return Base(entry.path, False)


def _generations(folder: Path, key: str) -> list[Entry]:
    return [Entry(path) for path in folder.glob(f"{key}-*") if not path.suffix]


def _boot_mark(entry: Entry) -> Path:
    return entry.path / sealing.NOTES / f"boot-{boot_id()}"
