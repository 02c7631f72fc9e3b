"""Taking a snapshot of a project, in the submitter's process.

The files are hashed into a git tree byte for byte, using an index of our own, and the objects go to the daemon as
packs. The index is kept, so the next snapshot reads and sends only what has changed.
"""

import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from task_agent.code import gitdir
from task_agent.code.git import GitFailed, GitProcess, isolated_git_environment
from task_agent.code.listing import Listing
from task_agent.code.project import History, Project, below, missing_history
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Snapshot, TaskSpec
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import write_atomically
from task_agent.node.disk.locks import locked
from task_agent.node.paths import Paths
from task_agent.node.service_user import is_service_user

# Takes the task, its packs, and the snapshot that they add to. Gives the ids, or none if the daemon lacks that one.
Send = Callable[[TaskSpec, tuple[str, ...], Snapshot | None], tuple[str, ...]]
_NAMED_LEFT_BEHIND = 5


class Sent(Struct):
    """The last snapshot that the daemon accepted. The index `index-<tree>` holds exactly its files."""

    snapshot: Snapshot
    names: bytes  # each ends in a NUL; they need not be text
    sizes: list[int]
    recent: bytes  # the names of those that must be read again, whatever git says
    index_checksum: int  # git does not verify an index when it reads one


class Snapshotter:
    def __init__(self, paths: Paths, project: Project) -> None:
        self._paths, self._project = paths, project
        identity = os.fsencode(f"{os.getuid()}\0{project.root}\0{paths.state}")
        self._key = hashlib.sha256(identity).hexdigest()[:24]
        # The cache of a service is not its users' to write.
        own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "task-agent")
        self._entry = CacheEntry.of(paths.cache if is_service_user(paths) else own, "submits", self._key)
        self._git_dir, self._work = self._entry.path, self._entry.path / "work"
        self._index = self._work / "index"
        self._env = isolated_git_environment(
            os.environ,
            GIT_DIR=self._git_dir,
            GIT_WORK_TREE=project.root,
            GIT_INDEX_FILE=self._index,
            GIT_OBJECT_DIRECTORY=self._work / "objects",
        )
        self._packs: list[Path] = []

    def submit(self, spec: TaskSpec, named: Sequence[str], send: Send) -> tuple[str, ...]:
        """Sends `spec` with the project as its code. Files that are `named` go along even if git ignores them."""
        if not self._paths.spool.exists():
            self._paths.create()
        self._git_dir.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(self._entry.lock):
            self._entry.touch()
            if last := self._last_sent():
                with suppress(GitFailed):  # the commit that was sent may have been rewritten away
                    if ids := self._submit(spec, named, send, last):
                        return ids
            shutil.rmtree(self._git_dir, ignore_errors=True)
            gitdir.initialize(self._git_dir, bare=True)
            try:
                return self._submit(spec, named, send, None)
            except GitFailed as error:
                hint = "mend that, list the path in .gitignore, or use --in-place"
                raise InvalidSpec(f"the project cannot be read: {error}", hint) from error

    def _last_sent(self) -> Sent | None:
        """Return the last snapshot, unless its record or its index is missing or damaged."""
        with suppress(OSError, DecodeError):
            checksum, _, record = (self._git_dir / "sent").read_bytes().partition(b"\n")
            if checksum == b"%d" % zlib.crc32(record):
                last = msgpack.decode(record, type=Sent)
                if last.index_checksum == zlib.crc32(self._index_of(last.snapshot).read_bytes()):
                    return last
        return None

    def _index_of(self, snapshot: Snapshot) -> Path:
        return self._git_dir / f"index-{snapshot.tree}"

    def _submit(self, spec: TaskSpec, named: Sequence[str], send: Send, last: Sent | None) -> tuple[str, ...]:
        history, earlier = History(self._project), last.snapshot if last else None
        ours = (below(self._project.root, path) for path in (self._paths.state, self._paths.cache, self._paths.config))
        shutil.rmtree(self._work, ignore_errors=True)
        (self._work / "objects").mkdir(parents=True)
        gitdir.turn_filters_off(self._git_dir)
        try:
            unchanged, changed = self._compare_with(last) if last else ({}, [])
            listing = Listing(self._project, self._git_dir, named, [*spec.links, *filter(None, ours)], unchanged)
            stale = [*changed, *(path for path in unchanged if path not in listing.files)]
            tree = self._write_tree(stale, [path for path in listing.files if path not in unchanged], earlier)
            snapshot = history.describe(Snapshot(self._key, tree, tuple(listing.empty_folders)))
            if revisions := missing_history(snapshot, earlier):
                self._pack(revisions, "--revs", "--delta-base-offset")
            left_behind = tuple(listing.left_behind[:_NAMED_LEFT_BEHIND])
            spec = replace(spec, code=snapshot, left_behind=left_behind, links=listing.relinked() | spec.links)
            if ids := send(spec, tuple(pack.name for pack in self._packs), earlier):
                with suppress(OSError):  # the task is accepted, and this only makes the next submit quicker
                    self._remember(snapshot, listing, last)
            return ids
        finally:
            while self._packs:
                self._packs.pop().unlink(missing_ok=True)
            shutil.rmtree(self._work, ignore_errors=True)

    def _compare_with(self, last: Sent) -> tuple[dict[str, int], list[str]]:
        """Begins with its index. Returns those of its files that are as they were, with their sizes, and the others."""
        os.link(self._index_of(last.snapshot), self._index)  # git replaces an index, and never writes into one
        comparing = self._git("diff-files", "-z", "--name-only")
        unchanged = dict(zip(_split(last.names), last.sizes, strict=True))
        for path in (changed := [*comparing.paths(), *_split(last.recent)]):
            unchanged.pop(path, None)
        return unchanged, changed

    def _write_tree(self, stale: list[str], new: list[str], earlier: Snapshot | None) -> str:
        if earlier and not (stale or new):
            return earlier.tree
        self._update_index(stale, "--force-remove")
        _, git_dir, head, _ = self._project
        if head and not earlier:  # files that are as in the commit come with its history, and need no object here
            self._update_index(new, "--add", "--remove", "--info-only")
            env = self._env | {"GIT_OBJECT_DIRECTORY": f"{git_dir}/objects"}
            edited = GitProcess(
                self._project.root, "diff-index", "-z", "--cached", "--name-only", head, env=env
            ).paths()
            self._update_index(edited, "--force-remove")
            new = [*set(new).intersection(edited)]
        self._update_index(new, "--add", "--remove", "--replace")
        tree = self._git("write-tree", "--missing-ok").output().strip()
        if not earlier or tree != earlier.tree:
            # Everything that is new, and nothing else, is in the otherwise empty object folder.
            objects = self._git("cat-file", "--batch-all-objects", "--batch-check=%(objectname)").output()
            self._pack(objects, "--window=0", "--compression=1", env=self._env)
        return tree

    def _git(self, *args: str) -> GitProcess:
        return GitProcess(self._project.root, "-c", "core.looseCompression=0", *args, env=self._env)

    def _update_index(self, files: Collection[str], *options: str) -> None:
        if files:
            self._git("update-index", "-z", *options, "--stdin").output(_terminated(files))

    def _pack(self, objects: str, *options: str, env: Mapping[str, str] | None = None) -> None:
        self._packs.append(self._paths.spool / f"{os.urandom(12).hex()}.pack")
        with self._packs[-1].open("xb") as pack:
            os.fchmod(pack.fileno(), 0o640)  # a service reads it through the folder's group
            arguments = ("pack-objects", "-q", "--stdout", *options)
            GitProcess(self._project.root, *arguments, env=env, stdout=pack.fileno()).output(objects)

    def _remember(self, snapshot: Snapshot, listing: Listing, last: Sent | None) -> None:
        index = self._index.read_bytes()
        # Its header counts its files. One that vanished after the listing must not pass for unchanged next time.
        if int.from_bytes(index[8:12]) != len(listing.files):
            return
        self._index.replace(self._index_of(snapshot))
        names, recent = (os.fsencode(_terminated(paths)) for paths in (listing.files, listing.recent))
        if (sent := Sent(snapshot, names, list(listing.files.values()), recent, zlib.crc32(index))) != last:
            record = msgpack.encode(sent)
            write_atomically(self._git_dir / "sent", b"%d\n%s" % (zlib.crc32(record), record), durable=False)
        if last and last.snapshot.tree != snapshot.tree:
            self._index_of(last.snapshot).unlink()


def _terminated(paths: Collection[str]) -> str:
    return "\0".join([*paths, ""])


def _split(names: bytes) -> list[str]:
    return os.fsdecode(names).split("\0")[:-1]
