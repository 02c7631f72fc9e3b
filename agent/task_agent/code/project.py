"""Which files make up the submitter's project: a git work tree, or a plain folder. Nothing here changes it."""

import os
import re
import stat
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from task_agent.model.errors import InvalidSpec
from task_agent.model.units import format_size

MAX_BYTES = 2 << 30
MAX_FILES = 500_000
_CLUTTER = {"__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".DS_Store", ".idea"}


class Project(NamedTuple):
    root: Path
    git_dir: Path | None = None  # the one that its work trees share
    head: str | None = None
    branch: str | None = None


class Listing(NamedTuple):
    """Paths are relative to the root."""

    files: list[str]
    empty_folders: list[str]
    left_behind: list[str]
    links: dict[str, str]  # those that would lead elsewhere from a checkout, and where they must lead


class Git:
    """A git command that is under way, so that several can run at once."""

    def __init__(self, cwd: Path, *arguments: str, env: Mapping[str, str] | None = None, stdout: int = -1) -> None:
        # A submit from one of git's hooks has variables that would point every command at that repository.
        own = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")}
        try:
            self._process = subprocess.Popen(
                ["git", *arguments], cwd=cwd, env={**own, **(env or {})}, stdin=-1, stdout=stdout, stderr=-1
            )
        except FileNotFoundError as error:
            raise InvalidSpec("git is not installed", "install it: sudo apt install git") from error

    def output(self, given: str = "", check: bool = True) -> str:
        stdout, stderr = self._process.communicate(os.fsencode(given))
        self.errors = stderr.decode(errors="replace")
        if check and self._process.returncode:
            problem = f"the project cannot be read: {self.errors.strip()}"
            raise InvalidSpec(problem, "mend that, list the path in .gitignore, or use --in-place")
        return os.fsdecode(stdout or b"")

    def paths(self) -> list[str]:
        return self.output().split("\0")[:-1]


def find_project(cwd: Path) -> Project:
    asked = ("--path-format=absolute", "--show-toplevel", "--git-common-dir", "HEAD", "--symbolic-full-name", "HEAD")
    ignored = Git(cwd, "check-ignore", ".")
    lookup = Git(cwd, "rev-parse", *asked, env={"LC_ALL": "C"})
    answers = lookup.output(check=False).splitlines()
    if "dubious ownership" in lookup.errors:
        problem, *_, command = lookup.errors.strip().splitlines()
        raise InvalidSpec(f"git: {problem}", f"if you trust it: {command.strip()}")
    # A folder that its repository ignores, such as one below a repository of dotfiles, stands for itself.
    if (ignored.output(check=False) and answers[0] != str(cwd)) or len(answers) < 2:
        return Project(cwd)
    if len(answers) < 4 or len(answers[2]) != 40:  # no commit yet, or one that is not SHA-1
        return Project(Path(answers[0]), Path(answers[1]))
    branch = answers[3].removeprefix("refs/heads/") if answers[3] != "HEAD" else None
    return Project(Path(answers[0]), Path(answers[1]), answers[2], branch)


def list_files(project: Project, spare_git_dir: Path, named: Sequence[str], excluded: Sequence[str]) -> Listing:
    """All but what git ignores, environments, and `excluded`. Files that are `named` are taken in any case."""
    root = project.root
    patterns = [f"/{_literal(path)}" for path in excluded]
    if root == Path.home():  # keys and caches live there
        patterns.append("/.*")
    plain = {"GIT_DIR": str(spare_git_dir), "GIT_WORK_TREE": str(root)}
    listing = Listing([], [], [], {})
    sizes: dict[str, int] = {}
    _list(root, "", patterns, None if project.git_dir else plain, listing, sizes)
    for path in named:
        sizes.setdefault(path, (root / path).stat().st_size)
    below = tuple(f"{path}/" for path in (*excluded, *listing.links))  # git may still track files behind a link
    files = [path for path in sizes if path not in excluded and not path.startswith(below)]
    if len(files) > MAX_FILES or sum(sizes[path] for path in files) > MAX_BYTES:
        raise _too_large(root, {path: sizes[path] for path in files})
    left = [path for path in listing.left_behind if path.rstrip("/") not in (*named, *excluded)]
    empty = [path for path in listing.empty_folders if path not in excluded and path.isprintable()]
    return Listing(files, empty, left, _relinked(root, listing.links, files))


def _relinked(root: Path, links: Mapping[str, str], files: Sequence[str]) -> dict[str, str]:
    """A relative link out of the project would dangle, and an absolute one into it would get round the snapshot."""
    relinked, taken = {}, set(files) if links else set()
    for path, target in links.items():
        if path not in taken or not os.path.exists(target):
            continue
        is_absolute, within = os.readlink(root / path).startswith("/"), os.path.relpath(target, root)
        if not Path(target).is_relative_to(root):
            if not is_absolute:
                relinked[path] = target
        elif is_absolute and (within in taken or within == "." or any(file.startswith(f"{within}/") for file in files)):
            relinked[path] = os.path.relpath(target, (root / path).parent)
    return relinked


def _list(
    root: Path,
    prefix: str,
    patterns: list[str],
    env: Mapping[str, str] | None,
    listing: Listing,
    sizes: dict[str, int],
) -> None:
    folder = root / prefix
    environments = [f"/{_literal(entry.name)}" for entry in os.scandir(folder) if _is_environment(entry.path)]
    excludes = [f"--exclude={pattern}" for pattern in (*patterns, *environments, *_CLUTTER)]
    taken = Git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard", *excludes, env=env)
    untracked = Git(folder, "ls-files", "-z", "--others", "--directory", *excludes, env=env)
    paths = taken.paths()
    deeper = tuple(path.removesuffix("pyvenv.cfg") for path in paths if path.endswith("/pyvenv.cfg"))
    deeper = tuple(path for path in deeper if (folder / path / "bin/activate").exists())
    base = os.fspath(folder)
    for path in paths:
        try:
            status = os.lstat(f"{base}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISDIR(status.st_mode):  # a submodule, or another repository that lies here
            if (folder / path / ".git").exists():
                _list(root, f"{prefix}{path.rstrip('/')}/", [], None, listing, sizes)
        elif not path.startswith(deeper):
            sizes[prefix + path] = status.st_size
            if stat.S_ISLNK(status.st_mode):
                listing.links[prefix + path] = os.path.realpath(folder / path)
    parents = {os.path.dirname(path) for path in paths}
    for path in untracked.paths():
        if not path.endswith("/"):
            is_left = prefix + path not in sizes
        elif is_left := _has_entries(folder / path):
            is_left = path not in paths and not any(f"{parent}/".startswith(path) for parent in parents)
        else:  # scripts expect their checkpoints/ to be there
            listing.empty_folders.append(prefix + path.rstrip("/"))
        if is_left and not path.endswith(".egg-info/"):
            listing.left_behind.append(prefix + path)


def _has_entries(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return True


def _is_environment(path: str) -> bool:
    return os.path.exists(f"{path}/pyvenv.cfg") or os.path.exists(f"{path}/conda-meta")


def _literal(path: str) -> str:
    return "".join(f"\\{character}" if character in "\\*?[ " else character for character in path)


def _too_large(root: Path, sizes: Mapping[str, int]) -> InvalidSpec:
    tops: dict[str, int] = {}
    for path, size in sizes.items():
        top = path.partition("/")[0]
        tops[top] = tops.get(top, 0) + size + 4096
    largest = sorted(tops, key=tops.__getitem__, reverse=True)[:3]
    return InvalidSpec(
        f"{root} holds {format_size(sum(sizes.values()))} in {len(sizes):,} files, and a snapshot may hold "
        f"{format_size(MAX_BYTES)} in {MAX_FILES:,}; the largest parts are {', '.join(largest)}",
        "pass data with --link PATH, list it in .gitignore, or use --in-place",
    )


def editable_folders(python: str, root: Path) -> tuple[str, ...]:
    """Where an environment's `pip install -e` finds packages in the project. The task must find its own copies."""
    found: list[Path] = []
    for packages in Path(python).parents[1].glob("lib/python*/site-packages"):
        for file in packages.glob("*.pth"):
            found += map(Path, file.read_text(errors="replace").splitlines())
        for file in packages.glob("__editable__*_finder.py"):
            mapping = re.search(r"^MAPPING\b.*", file.read_text(errors="replace"), re.MULTILINE)
            found += (Path(path).parent for path in re.findall(r"'[^'.]+': '([^']+)'", mapping[0] if mapping else ""))
    own = (path for path in found if path.is_relative_to(root) and "site-packages" not in path.parts)
    return tuple(dict.fromkeys(str(path.relative_to(root)) for path in own))
