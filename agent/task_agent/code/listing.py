"""Which of a project's files go into its snapshot."""

import os
import stat
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from task_agent.code.git import GitProcess, user_git_environment
from task_agent.code.project import Project
from task_agent.model.errors import InvalidSpec
from task_agent.model.units import format_size

MAX_BYTES = 2 << 30
MAX_FILES = 500_000
# git compares times in whole seconds, so it can miss a second change to a file that was written this recently.
_RECENT_S = 1.1
_CLUTTER = ("__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".DS_Store", ".idea")


class Listing:
    """All but what git ignores, environments, and `excluded`. Files that are `named` are taken in any case.

    Paths are relative to the root. `unchanged` is the part of an earlier listing's `files` that still holds.
    """

    def __init__(
        self,
        project: Project,
        spare_git_dir: Path,
        named: Sequence[str],
        excluded: Sequence[str],
        unchanged: Mapping[str, int],
    ) -> None:
        self._root, self._unchanged = project.root, unchanged
        self._targets: dict[str, str] = {}  # of symbolic links
        self.files: dict[str, int] = {}  # with their sizes; a link's is 0
        self.recent: list[str] = []
        self.empty_folders: list[str] = []
        self.left_behind: list[str] = []

        patterns = [f"/{_literal(path)}" for path in excluded]
        if project.root == Path.home():  # keys and caches live there
            patterns.append("/.*")
        as_repository = user_git_environment(os.environ, GIT_DIR=spare_git_dir, GIT_WORK_TREE=project.root)
        self._add_repository("", patterns, None if project.git_dir else as_repository)
        for path in named:
            self._add(path)
        # git may still track files in an excluded folder, or behind a link.
        if omitted := tuple(f"{path}/" for path in (*excluded, *self._targets)):
            self.files = {path: size for path, size in self.files.items() if not path.startswith(omitted)}
        for path in excluded:
            self.files.pop(path, None)
        self.empty_folders = [path for path in self.empty_folders if path not in excluded]
        self.left_behind = [path for path in self.left_behind if path.rstrip("/") not in (*named, *excluded)]
        if len(self.files) > MAX_FILES or sum(self.files.values()) > MAX_BYTES:
            raise self._too_large()

    def relinked(self) -> dict[str, str]:
        """The links that would lead elsewhere from a checkout, and where they must lead.

        A relative link out of the project would dangle, and an absolute one into it would get round the snapshot.
        """
        relinked, in_order = {}, sorted(self.files) if self._targets else []
        for path, target in self._targets.items():
            if path not in self.files or not os.path.exists(target):
                continue
            is_absolute, within = os.readlink(self._root / path).startswith("/"), os.path.relpath(target, self._root)
            if not Path(target).is_relative_to(self._root):
                if not is_absolute:
                    relinked[path] = target
            elif is_absolute and (within in self.files or within == "." or _any_below(f"{within}/", in_order)):
                relinked[path] = os.path.relpath(target, (self._root / path).parent)
        return relinked

    def _add_repository(self, prefix: str, patterns: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        folder = self._root / prefix
        environments = [f"/{_literal(entry.name)}" for entry in os.scandir(folder) if _is_environment(entry)]
        excludes = [f"--exclude={pattern}" for pattern in (*patterns, *environments, *_CLUTTER)]
        taken = GitProcess(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard", *excludes, env=env)
        untracked = GitProcess(folder, "ls-files", "-z", "--others", "--directory", *excludes, env=env)
        paths = sorted(taken.paths())
        deeper = [path.removesuffix("pyvenv.cfg") for path in paths if path.endswith("/pyvenv.cfg")]
        deeper_environments = tuple(path for path in deeper if (folder / path / "bin/activate").exists())
        for path in paths:
            if path.startswith(deeper_environments):
                continue
            if size := self._unchanged.get(prefix + path):
                self.files[prefix + path] = size
            else:
                self._add(prefix + path)
        for path in filter(str.isprintable, untracked.paths()):
            if path.endswith("/") and _is_empty(folder / path):  # scripts expect their checkpoints/ to be there
                self.empty_folders.append(prefix + path.rstrip("/"))
            elif not (prefix + path in self.files or path.endswith(".egg-info/") or _any_below(path, paths)):
                self.left_behind.append(prefix + path)

    def _add(self, path: str) -> None:
        file = f"{self._root}/{path}"
        try:
            status = os.lstat(file)
        except (FileNotFoundError, NotADirectoryError):
            return
        if status.st_ctime > time.time() - _RECENT_S:
            self.recent.append(path)
        if stat.S_ISLNK(status.st_mode):
            self.files[path], self._targets[path] = 0, os.path.realpath(file)
        elif not stat.S_ISDIR(status.st_mode):
            self.files[path] = status.st_size
        elif os.path.exists(f"{file}/.git"):  # a submodule, or another repository that lies here
            self._add_repository(f"{path.rstrip('/')}/")

    def _too_large(self) -> InvalidSpec:
        parts: Counter[str] = Counter()
        for path, size in self.files.items():
            parts[path.partition("/")[0]] += size + 4096
        return InvalidSpec(
            f"{self._root} holds {format_size(sum(self.files.values()))} in {len(self.files):,} files, and a snapshot "
            f"may hold {format_size(MAX_BYTES)} in {MAX_FILES:,}; "
            f"the largest parts are {', '.join(part for part, _ in parts.most_common(3))}",
            "pass data with --link PATH, list it in .gitignore, or use --in-place",
        )


def _any_below(folder: str, in_order: Sequence[str]) -> bool:
    at = bisect_left(in_order, folder)
    return folder.endswith("/") and at < len(in_order) and in_order[at].startswith(folder)


def _is_empty(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return not any(entries)
    return False


def _is_environment(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) and any(os.path.exists(f"{entry.path}/{sign}") for sign in ("pyvenv.cfg", "conda-meta"))


def _literal(path: str) -> str:
    return "".join(f"\\{character}" if character in "\\*?[ " else character for character in path)
