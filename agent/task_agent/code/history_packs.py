"""The packs that go into a checkout's `.git`: exactly the history that its refs reach.

They are made from a snapshot store or a mirror, whose own files no checkout gets. So a task neither sees commits that
were amended away or belong to another task, nor can it damage the source. Checkouts with the same history share the
packs, and a new commit adds one small pack to those of its parent.
"""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from msgspec import Struct, json

from task_agent.backend.setup import Setup
from task_agent.code.git import git
from task_agent.code.seal import Seal
from task_agent.node.disk.files import read_json, remove_tree

FOLDER = "histories"  # within the source repository
MAX_COPIED_BYTES = 4 << 20  # larger files are hard links, to spare time and disk
_KEPT_HISTORIES = 8
_MAX_PACKS = 12
_STABLE_DEPTH = 30  # commits this far back are seldom rewritten, so their pack outlives an amend or a rebase


class _Pack(Struct, frozen=True):
    """A folder with one pack: the objects that `tips` reach and earlier packs lack."""

    name: str
    tips: tuple[str, ...]


class _PackedHistory(Struct, frozen=True):
    shallow: tuple[str, ...]
    layers: tuple[_Pack, ...]  # each builds on those before it


class HistoryPacks:
    """Packs history from `source` for the checkout `target`, which must already have its refs.

    The caller must hold the lock of `source`, at least shared.
    """

    def __init__(self, source: Path, target: Path, setup: Setup) -> None:
        self._objects, self._folder = source / "objects", source / FOLDER
        self._target, self._setup = target, setup

    def install(self, head: str, refs: Iterable[str], shallow: Iterable[str]) -> None:
        """Give the checkout the objects that `head` and `refs` reach, down to the `shallow` commits."""
        tips, boundary = sorted({head, *refs}), tuple(sorted(shallow))
        record = self._folder / f"{hashlib.sha256(json.encode((tips, boundary))).hexdigest()[:32]}.json"
        with self._lock(shared=True):
            history = self._read_if_intact(record)
            if history:
                return self._copy(history)
        with self._lock(shared=False):
            history = self._read_if_intact(record)  # another worker may have packed it meanwhile
            if history is None:
                history = _PackedHistory(boundary, self._packs_for(head, tips, boundary))
                record.write_bytes(json.encode(history))
                self._drop_old(keep=record)
            self._copy(history)

    def _lock(self, shared: bool) -> AbstractContextManager[None]:
        return self._setup.lock(self._folder / "lock", "another task that packs this history", shared)

    def _read_if_intact(self, record: Path) -> _PackedHistory | None:
        history = _read(record)
        return history if history and all(self._seal(pack).is_intact() for pack in history.layers) else None

    def _copy(self, history: _PackedHistory) -> None:
        for pack in history.layers:
            for file in (self._folder / pack.name).glob("pack-*"):
                copy = self._target / ".git/objects/pack" / file.name
                if file.stat().st_size > MAX_COPIED_BYTES:
                    with suppress(OSError):  # another file system, or too many links
                        copy.hardlink_to(file)
                if not copy.exists():
                    shutil.copy(file, copy)

    def _packs_for(self, head: str, tips: list[str], shallow: tuple[str, ...]) -> tuple[_Pack, ...]:
        """Return the packs for this history, and make those that no earlier history can supply."""
        packs = self._reusable_packs(tips, shallow)
        if len(packs) >= _MAX_PACKS:
            del packs[1:]
        if not packs:
            ancestors = self._git("rev-list", "--first-parent", f"--max-count={_STABLE_DEPTH}", head, "--")
            packs.append(self._make_pack(ancestors[-1:], below=()))
        packed = {tip for pack in packs for tip in pack.tips}
        rest = [tip for tip in tips if tip not in packed]
        if rest:
            packs.append(self._make_pack(rest, below=packed))
        return tuple(packs)

    def _reusable_packs(self, tips: list[str], shallow: tuple[str, ...]) -> list[_Pack]:
        """Return the longest run of an earlier history's packs that are intact and hold nothing beyond `tips`."""
        earlier = [history for history in map(_read, self._records()) if history and history.shallow == shallow]
        candidates = {tip for history in earlier for pack in history.layers for tip in pack.tips}
        if not candidates:
            return []
        # This lists the commits and tags that only the earlier histories reach. It fails if the source lost one.
        arguments = ("rev-list", "--objects", "--no-object-names", "--filter=tree:0", "--stdin")
        revisions = _revisions_input(candidates, tips)
        result = git(self._setup, self._target, *arguments, stdin=revisions, objects=self._objects, check=False)
        unreachable = candidates if result.code else set(result.stdout.decode().split())
        best: list[_Pack] = []
        for history in earlier:
            usable = []
            for pack in history.layers:
                if unreachable.intersection(pack.tips) or not self._seal(pack).is_intact():
                    break
                usable.append(pack)
            best = max(best, usable, key=len)
        return best

    def _make_pack(self, tips: list[str], below: Collection[str]) -> _Pack:
        pack = _Pack(os.urandom(8).hex(), tuple(tips))
        folder = self._folder / pack.name
        folder.mkdir()
        options = ("-q", "--revs", "--delta-base-offset", "--non-empty", "--window=0")  # it keeps the source's deltas
        self._git("pack-objects", *options, folder / "pack", stdin=_revisions_input(tips, below))
        self._seal(pack).renew()
        return pack

    def _drop_old(self, keep: Path) -> None:
        """Delete all but the most recent histories, and the packs that none of those uses."""
        kept = [keep, *(record for record in self._records() if record != keep)][:_KEPT_HISTORIES]
        needed = {"lock", *(record.name for record in kept)}
        needed |= {pack.name for history in map(_read, kept) if history for pack in history.layers}
        for path in list(self._folder.iterdir()):
            if path.name not in needed:
                remove_tree(path)

    def _records(self) -> list[Path]:
        """Return the files that describe the packed histories, newest first."""
        return sorted(self._folder.glob("*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)

    def _seal(self, pack: _Pack) -> Seal:
        return Seal(self._folder / pack.name, linked=True)

    def _git(self, *arguments: str | Path, stdin: bytes = b"") -> list[str]:
        return git(self._setup, self._target, *arguments, stdin=stdin, objects=self._objects).stdout.decode().split()


def _read(record: Path) -> _PackedHistory | None:
    return read_json(record, _PackedHistory)


def _revisions_input(included: Iterable[str], excluded: Iterable[str]) -> bytes:
    return "".join([*(f"{tip}\n" for tip in included), *(f"^{tip}\n" for tip in excluded)]).encode()
