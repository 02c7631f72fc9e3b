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

from task_agent.client.listing import FileListing
from task_agent.client.project import Project, ProjectHistory, home_folder, relative_to_root
from task_agent.code import gitdir
from task_agent.code.git import GitFailed, GitProcess, isolated_git_environment, user_git_environment
from task_agent.code.snapshot_history import missing_history
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Snapshot, TaskSpec
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import write_atomically
from task_agent.node.disk.locks import locked
from task_agent.node.paths import Paths
from task_agent.node.service_user import is_service_user
from task_agent.protocol.errors import SnapshotBaseMissing

# Submits a spec with its pack files and the snapshot that they add to, and returns the ids.
Send = Callable[[TaskSpec, Sequence[Path], Snapshot | None], tuple[str, ...]]
_MAX_LEFT_BEHIND = 5  # paths that the spec names, as a hint for a task that fails


class SentSnapshot(Struct):
    """The last snapshot that the daemon accepted. The index `index-<tree>` holds exactly its files."""

    snapshot: Snapshot
    names: bytes  # each ends in a NUL; they need not be text
    sizes: list[int]
    recent: bytes  # the names of those that must be read again, whatever git says
    index_checksum: int  # git does not verify an index when it reads one


class Snapshotter:
    """Takes snapshots of one project for one daemon, and keeps its index in the user's cache."""

    def __init__(self, paths: Paths, project: Project) -> None:
        self._paths, self._project = paths, project
        identity = os.fsencode(f"{os.getuid()}\0{project.root}\0{paths.state}")
        self._key = hashlib.sha256(identity).hexdigest()[:24]
        # Users cannot write to the cache of the packaged service.
        user_cache = project.variables.get("XDG_CACHE_HOME") or home_folder(project.variables) / ".cache"
        cache = paths.cache if is_service_user(paths) else Path(user_cache, "task-agent")
        self._entry = CacheEntry.of(cache, "submits", self._key)
        self._git_dir, self._work = self._entry.path, self._entry.path / "work"
        self._index = self._work / "index"
        self._env = isolated_git_environment(
            project.variables,
            GIT_DIR=self._git_dir,
            GIT_WORK_TREE=project.root,
            GIT_INDEX_FILE=self._index,
            GIT_OBJECT_DIRECTORY=self._work / "objects",
        )
        self._packs: list[Path] = []

    def submit(self, spec: TaskSpec, required: Sequence[str], send: Send) -> tuple[str, ...]:
        """Call `send` with a snapshot as the spec's code, and return its result.

        Only what changed since the last snapshot is packed. If the daemon lacks that one, `send` is called again with
        everything. The `required` files are included even if git ignores them.

        Raises:
            InvalidSpec: The project is too large, or a file cannot be read.
        """
        if is_service_user(self._paths) and not self._paths.cache.exists():
            self._paths.create()  # the cache may be inside the state folder, which must not get the default mode
        self._git_dir.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(self._entry.lock):
            self._entry.touch()
            if last := self._last_sent():
                # Git fails if the commit that was sent has since been rewritten away.
                with suppress(GitFailed, SnapshotBaseMissing):
                    return self._submit(spec, required, send, last)
            shutil.rmtree(self._git_dir, ignore_errors=True)
            gitdir.initialize(self._git_dir, bare=True)
            try:
                return self._submit(spec, required, send, None)
            except GitFailed as error:
                hint = "fix that, list the path in .gitignore, or use --in-place"
                raise InvalidSpec(f"the project cannot be read: {error}", hint) from error

    def _last_sent(self) -> SentSnapshot | None:
        """Return the last snapshot, unless its record or its index is missing or damaged."""
        with suppress(OSError, DecodeError):
            checksum, _, record = (self._git_dir / "sent").read_bytes().partition(b"\n")
            if checksum == b"%d" % zlib.crc32(record):
                last = msgpack.decode(record, type=SentSnapshot)
                if last.index_checksum == zlib.crc32(self._index_of(last.snapshot).read_bytes()):
                    return last
        return None

    def _index_of(self, snapshot: Snapshot) -> Path:
        return self._git_dir / f"index-{snapshot.tree}"

    def _submit(
        self, spec: TaskSpec, required: Sequence[str], send: Send, last: SentSnapshot | None
    ) -> tuple[str, ...]:
        history = ProjectHistory(self._project)
        base = last.snapshot if last else None
        agent_folders = (relative_to_root(self._project.root, folder) for folder in self._paths)
        excluded = [*spec.links, *filter(None, agent_folders)]
        shutil.rmtree(self._work, ignore_errors=True)
        (self._work / "objects").mkdir(parents=True)
        gitdir.turn_filters_off(self._git_dir)
        try:
            unchanged, changed = self._compare_with(last) if last else ({}, [])
            listing = FileListing(self._project, self._git_dir, required, excluded, unchanged)
            stale = [*changed, *(path for path in unchanged if path not in listing.files)]
            new = [path for path in listing.files if path not in unchanged]
            tree = self._write_tree(stale, new, base)
            snapshot = history.add_to(Snapshot(self._key, tree, tuple(listing.empty_folders)))
            if revisions := missing_history(snapshot, base):
                user_env = user_git_environment(self._project.variables)
                self._pack(revisions, "--revs", "--delta-base-offset", env=user_env)
            left_behind = tuple(listing.left_behind[:_MAX_LEFT_BEHIND])
            spec = replace(spec, code=snapshot, left_behind=left_behind, links=listing.link_fixes() | spec.links)
            ids = send(spec, self._packs, base)
            with suppress(OSError):  # the task is accepted, and this only makes the next submit quicker
                self._remember(snapshot, listing, last)
            return ids
        finally:
            self._packs = []
            shutil.rmtree(self._work, ignore_errors=True)

    def _compare_with(self, last: SentSnapshot) -> tuple[dict[str, int], list[str]]:
        """Start from the last snapshot's index. Return its unchanged files with their sizes, and its other files."""
        os.link(self._index_of(last.snapshot), self._index)  # git replaces an index, and never writes into one
        comparing = self._git("diff-files", "-z", "--name-only")
        unchanged = dict(zip(_split_names(last.names), last.sizes, strict=True))
        changed = [*comparing.paths(), *_split_names(last.recent)]
        for path in changed:
            unchanged.pop(path, None)
        return unchanged, changed

    def _write_tree(self, stale: list[str], new: list[str], base: Snapshot | None) -> str:
        """Take `stale` out of the index and put `new` in, pack the new objects, and return the id of the tree."""
        if base and not (stale or new):
            return base.tree
        self._update_index(stale, "--force-remove")
        git_dir, head = self._project.git_dir, self._project.head
        if head and not base:  # files that are as in the commit come with its history, and need no object here
            self._update_index(new, "--add", "--remove", "--info-only")
            env = self._env | {"GIT_OBJECT_DIRECTORY": f"{git_dir}/objects"}
            diff = GitProcess(self._project.root, "diff-index", "-z", "--cached", "--name-only", head, env=env)
            edited = diff.paths()
            self._update_index(edited, "--force-remove")
            new = [*set(new).intersection(edited)]
        self._update_index(new, "--add", "--remove", "--replace")
        tree = self._git("write-tree", "--missing-ok").output().strip()
        if not base or tree != base.tree:
            # Everything that is new, and nothing else, is in the otherwise empty object folder.
            objects = self._git("cat-file", "--batch-all-objects", "--batch-check=%(objectname)").output()
            self._pack(objects, "--window=0", "--compression=1", env=self._env)
        return tree

    def _git(self, *args: str) -> GitProcess:
        return GitProcess(self._project.root, "-c", "core.looseCompression=0", *args, env=self._env)

    def _update_index(self, files: Collection[str], *options: str) -> None:
        if files:
            self._git("update-index", "-z", *options, "--stdin").output(_join_names(files))

    def _pack(self, objects: str, *options: str, env: Mapping[str, str]) -> None:
        self._packs.append(self._work / f"{len(self._packs)}.pack")
        with self._packs[-1].open("xb") as pack:
            arguments = ("pack-objects", "-q", "--stdout", *options)
            GitProcess(self._project.root, *arguments, env=env, stdout=pack.fileno()).output(objects)

    def _remember(self, snapshot: Snapshot, listing: FileListing, last: SentSnapshot | None) -> None:
        """Keep the index and the listing, as the start of the next snapshot."""
        index = self._index.read_bytes()
        # Its header counts its files. One that vanished after the listing must not pass for unchanged next time.
        if int.from_bytes(index[8:12]) != len(listing.files):
            return
        self._index.replace(self._index_of(snapshot))
        names, recent = (os.fsencode(_join_names(paths)) for paths in (listing.files, listing.recent))
        sent = SentSnapshot(snapshot, names, list(listing.files.values()), recent, zlib.crc32(index))
        if sent != last:
            record = msgpack.encode(sent)
            write_atomically(self._git_dir / "sent", b"%d\n%s" % (zlib.crc32(record), record), durable=False)
        if last and last.snapshot.tree != snapshot.tree:
            self._index_of(last.snapshot).unlink()


def _join_names(paths: Collection[str]) -> str:
    return "\0".join([*paths, ""])


def _split_names(names: bytes) -> list[str]:
    return os.fsdecode(names).split("\0")[:-1]
