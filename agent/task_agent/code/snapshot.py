"""Taking a snapshot of a project, in the submitter's process.

The files are hashed into a git tree byte for byte, using an index of our own, and the objects go to the daemon as
packs. The index is kept, so the next snapshot reads and sends only what has changed.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, Struct, msgpack

from task_agent.cache.entries import Entry
from task_agent.code.project import Git, Listing, Project, list_files
from task_agent.code.snapshot_history import History, missing_history
from task_agent.host.account import is_daemons_user
from task_agent.host.files import write_whole
from task_agent.host.paths import Paths
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Snapshot

T = TypeVar("T")
Submitter = Callable[[Snapshot, Listing, tuple[str, ...], Snapshot | None], T]


class Sent(Struct):
    """The last snapshot that the daemon accepted. The index `index-<tree>` holds exactly its files."""

    snapshot: Snapshot
    files: bytes  # names need not be text


class Snapshotter:
    def __init__(self, paths: Paths, project: Project) -> None:
        self._paths, self._project = paths, project
        identity = os.fsencode(f"{os.getuid()}\0{project.root}\0{paths.state}")
        self._key = hashlib.sha256(identity).hexdigest()[:24]
        # The cache of a service is not its users' to write.
        own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "task-agent")
        self._entry = Entry.of(paths.cache if is_daemons_user(paths) else own, "submits", self._key)
        self._git_dir = self._entry.path
        self._packs: list[Path] = []

    def send(
        self,
        named: Sequence[str],
        excluded: Sequence[str],
        submit: Submitter[T],
    ) -> T:
        """`submit` gets the snapshot, its packs, and the one that they add to. Its result is false if that is gone."""
        self._git_dir.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._entry.lock.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._entry.touch()
            if not (attributes := self._git_dir / "info/attributes").exists():
                from task_agent.code.gitdir import initialize

                shutil.rmtree(self._git_dir, ignore_errors=True)
                initialize(self._git_dir, bare=True)
                write_whole(attributes, b"* -text -filter -ident -working-tree-encoding\n")
            listing = list_files(self._project, self._git_dir, named, excluded)
            if last := self._last_sent():
                with suppress(InvalidSpec):  # the index may be damaged, or the commit that was sent rewritten away
                    if result := self._send(listing, last, submit):
                        return result
            return self._send(listing, None, submit)

    def _last_sent(self) -> Sent | None:
        try:
            last = msgpack.decode((self._git_dir / "sent").read_bytes(), type=Sent)
        except (FileNotFoundError, DecodeError):
            return None
        return last if (self._git_dir / f"index-{last.snapshot.tree}").exists() else None

    def _send(
        self,
        listing: Listing,
        last: Sent | None,
        submit: Submitter[T],
    ) -> T:
        work = self._git_dir / "work"
        shutil.rmtree(work, ignore_errors=True)
        (work / "objects").mkdir(parents=True)
        try:
            if last:  # git replaces an index, and never writes into one
                os.link(self._git_dir / f"index-{last.snapshot.tree}", work / "index")
            history = History(self._project)
            tree = self._write_tree(work, listing.files, last)
            earlier = last.snapshot if last else None
            snapshot = history.describe(Snapshot(self._key, tree, tuple(listing.empty_folders)))
            if revisions := missing_history(snapshot, earlier):
                self._pack(revisions, "--revs", "--delta-base-offset")
            result = submit(snapshot, listing, tuple(pack.name for pack in self._packs), earlier)
            if result:
                self._remember(work, snapshot, listing, last)
            return result
        finally:
            while self._packs:
                self._packs.pop().unlink(missing_ok=True)
            shutil.rmtree(work, ignore_errors=True)

    def _write_tree(self, work: Path, files: list[str], last: Sent | None) -> str:
        root = self._project.root
        env = {
            "GIT_DIR": str(self._git_dir),
            "GIT_WORK_TREE": str(root),
            "GIT_INDEX_FILE": str(work / "index"),
            "GIT_OBJECT_DIRECTORY": str(work / "objects"),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        if gone := set(os.fsdecode(last.files).split("\0") if last else ()).difference(files, [""]):
            Git(root, "update-index", "-z", "--force-remove", "--stdin", env=env).output("\0".join([*gone, ""]))
        update = ("-c", "core.looseCompression=0", "update-index", "-z", "--add", "--remove", "--replace", "--stdin")
        if not last and self._project.head:
            self._index_unchanged(files, env)
        Git(root, *update, env=env).output("\0".join([*files, ""]))
        if last and (work / "index").samefile(self._git_dir / f"index-{last.snapshot.tree}"):
            return last.snapshot.tree
        tree = Git(root, "write-tree", "--missing-ok", env=env).output().strip()
        if not last or tree != last.snapshot.tree:
            # Everything that is new, and nothing else, is in the otherwise empty object folder.
            listed = Git(root, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)", env=env).output()
            self._pack(listed, "--window=0", "--compression=1", env=env)
        return tree

    def _index_unchanged(self, files: list[str], env: dict[str, str]) -> None:
        """Files that are as in the commit come with its history, so they are indexed without writing any object."""
        root, git_dir, head, _ = self._project
        Git(root, "update-index", "-z", "--add", "--remove", "--info-only", "--stdin", env=env).output(
            "\0".join([*files, ""])
        )
        compare = ("diff-index", "-z", "--cached", "--name-only", str(head))
        changed = Git(root, *compare, env={**env, "GIT_OBJECT_DIRECTORY": f"{git_dir}/objects"}).output()
        Git(root, "update-index", "-z", "--force-remove", "--stdin", env=env).output(changed)

    def _pack(self, objects: str, *options: str, env: dict[str, str] | None = None) -> None:
        self._packs.append(self._paths.spool / f"{os.urandom(12).hex()}.pack")
        with self._packs[-1].open("xb") as pack:
            os.fchmod(pack.fileno(), 0o640)  # a service reads it through the folder's group
            Git(self._project.root, "pack-objects", "-q", "--stdout", *options, env=env, stdout=pack.fileno()).output(
                objects
            )

    def _remember(self, work: Path, snapshot: Snapshot, listing: Listing, last: Sent | None) -> None:
        index = self._git_dir / f"index-{snapshot.tree}"
        with suppress(OSError):  # the task is accepted, and this only makes the next submit quicker
            (work / "index").replace(index)
            if not last or last.snapshot != snapshot:
                write_whole(
                    self._git_dir / "sent",
                    msgpack.encode(Sent(snapshot, os.fsencode("\0".join(listing.files)))),
                    durable=False,
                )
                for stale in set(self._git_dir.glob("index-*")) - {index}:
                    stale.unlink()
