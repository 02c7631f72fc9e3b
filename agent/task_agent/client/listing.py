"""Listing the files of a project that go into its snapshot."""

import os
import stat
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from task_agent.client.project import Project, home_folder
from task_agent.code.git import GitProcess, user_git_environment
from task_agent.model.errors import InvalidSpec
from task_agent.model.units import format_size

MAX_BYTES = 2 << 30
MAX_FILES = 500_000
# git compares times in whole seconds, so it can miss a second change to a file that was written this recently.
_RECENT_S = 1.1
_TOOL_FILES = ("__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".DS_Store", ".idea")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class FileListing:
    """All of a project's files except environments, tools' caches and what git ignores. Paths are relative to the root.

    Args:
        project: The project.
        empty_git_dir: A repository that tracks nothing, through which git can list a plain folder.
        required: Files to include in any case.
        excluded: Files and folders to leave out.
        unchanged: The files of an earlier listing that are known to be as they were, with their sizes.

    Raises:
        InvalidSpec: There are too many files, or they are too large.
    """

    def __init__(
        self,
        project: Project,
        empty_git_dir: Path,
        required: Sequence[str],
        excluded: Sequence[str],
        unchanged: Mapping[str, int],
    ) -> None:
        self._root, self._unchanged = project.root, unchanged
        self._env = user_git_environment(project.variables)
        self._link_targets: dict[str, str] = {}
        self.files: dict[str, int] = {}  # with their sizes; a link's is 0
        self.recent: list[str] = []  # changed so lately that git may miss another change
        self.empty_folders: list[str] = []
        self.left_behind: list[str] = []  # ignored by git

        patterns = [f"/{_escape_pattern(path)}" for path in excluded]
        if project.root == home_folder(project.variables):  # keys and caches live there
            patterns.append("/.*")
        as_repository = user_git_environment(project.variables, GIT_DIR=empty_git_dir, GIT_WORK_TREE=project.root)
        self._add_repository("", patterns, self._env if project.git_dir else as_repository)
        for path in required:
            self._add(path)
        # git may still track files in an excluded folder, or behind a link.
        if omitted := tuple(f"{path}/" for path in (*excluded, *self._link_targets)):
            self.files = {path: size for path, size in self.files.items() if not path.startswith(omitted)}
        for path in excluded:
            self.files.pop(path, None)
        self.empty_folders = [path for path in self.empty_folders if path not in excluded]
        self.left_behind = [path for path in self.left_behind if path.rstrip("/") not in (*required, *excluded)]
        if len(self.files) > MAX_FILES or sum(self.files.values()) > MAX_BYTES:
            raise self._too_large_error()

    def link_fixes(self) -> dict[str, str]:
        """Return the links that would lead elsewhere from a checkout, each with the target that it needs there.

        A relative link out of the project would dangle, and an absolute one into it would bypass the snapshot.
        """
        fixes = {}
        sorted_paths = sorted(self.files) if self._link_targets else []
        for path, target in self._link_targets.items():
            if path not in self.files or not os.path.exists(target):
                continue
            is_absolute = os.readlink(self._root / path).startswith("/")
            within = os.path.relpath(target, self._root)
            if not Path(target).is_relative_to(self._root):
                if not is_absolute:
                    fixes[path] = target
            elif is_absolute and (within in self.files or within == "." or _has_path_below(f"{within}/", sorted_paths)):
                fixes[path] = os.path.relpath(target, (self._root / path).parent)
        return fixes

    def _add_repository(self, prefix: str, patterns: Sequence[str], env: Mapping[str, str]) -> None:
        folder = self._root / prefix
        environments = [f"/{_escape_pattern(entry.name)}" for entry in os.scandir(folder) if _is_environment(entry)]
        excludes = [f"--exclude={pattern}" for pattern in (*patterns, *environments, *_TOOL_FILES)]
        ls_files = partial(GitProcess, folder, "ls-files", "-z", *excludes, env=env)
        included = ls_files("--cached", "--others", "--exclude-standard")
        untracked = ls_files("--others", "--directory")
        paths = sorted(included.paths())
        with_config = [path.removesuffix("pyvenv.cfg") for path in paths if path.endswith("/pyvenv.cfg")]
        nested_environments = tuple(path for path in with_config if (folder / path / "bin/activate").exists())
        for path in paths:
            if path.startswith(nested_environments):
                continue
            if size := self._unchanged.get(prefix + path):
                self.files[prefix + path] = size
            else:
                self._add(prefix + path)
        for path in filter(str.isprintable, untracked.paths()):
            if path.endswith("/") and _is_empty(folder / path):  # scripts expect their checkpoints/ to be there
                self.empty_folders.append(prefix + path.rstrip("/"))
            elif not (prefix + path in self.files or path.endswith(".egg-info/") or _has_path_below(path, paths)):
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
            self.files[path], self._link_targets[path] = 0, os.path.realpath(file)
        elif not stat.S_ISDIR(status.st_mode):
            self.files[path] = status.st_size
        elif os.path.exists(f"{file}/.git"):  # a submodule, or another repository inside this one
            self._add_repository(f"{path.rstrip('/')}/", (), self._env)

    def _too_large_error(self) -> InvalidSpec:
        parts: Counter[str] = Counter()
        for path, size in self.files.items():
            parts[path.partition("/")[0]] += size + 4096
        return InvalidSpec(
            f"{self._root} holds {format_size(sum(self.files.values()))} in {len(self.files):,} files, and a snapshot "
            f"may hold {format_size(MAX_BYTES)} in {MAX_FILES:,}; "
            f"the largest parts are {', '.join(part for part, _ in parts.most_common(3))}",
            "pass data with --link PATH, list it in .gitignore, or use --in-place",
        )


def _has_path_below(folder: str, sorted_paths: Sequence[str]) -> bool:
    index = bisect_left(sorted_paths, folder)
    return folder.endswith("/") and index < len(sorted_paths) and sorted_paths[index].startswith(folder)


def _is_empty(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return not any(entries)
    return False


def _is_environment(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) and any(os.path.exists(f"{entry.path}/{name}") for name in _ENVIRONMENT_MARKERS)


def _escape_pattern(path: str) -> str:
    return "".join(f"\\{character}" if character in "\\*?[ " else character for character in path)
