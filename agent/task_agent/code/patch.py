"""Applying a task's uncommitted changes, in any form that ClearML's SDK or a user's git settings give them."""

import codecs
import os
import re
from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.code.git import git
from task_agent.model.errors import PrepareFailed
from task_agent.model.units import format_list
from task_agent.node.disk.files import path_inside

_REMAKE_HINT = "make it with `git diff --binary --no-ext-diff --no-textconv --no-color --no-relative HEAD`"
_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@", re.MULTILINE)
# What git prints in place of a submodule's changes, when it lacks them or diff.submodule is "log".
_SUBMODULE_SUMMARY = re.compile(rb"^Submodule (.*) \w+\.\.\.?\w+( \(commits not present\)|.*\n  [<>])", re.MULTILINE)
_QUOTED_NAME = rb'"(?:[^"\\]|\\.)*"'


class _FileDiff:
    """The part of a patch that is about one file."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.header = re.split(rb"^(?:@@ |GIT binary patch)", text, maxsplit=1, flags=re.MULTILINE)[0]
        self.prefixed, self.path = self._parse_names()

    def _parse_names(self) -> tuple[bool, str]:
        """Return whether its names have a prefix such as `a/`, and the file's path in the commit."""
        names = self.header.partition(b"\n")[0].removeprefix(b"diff --git ")
        if moved := re.search(rb"^(?:rename|copy) from (.*)", self.header, re.MULTILINE):
            return not names.startswith(moved[1] + b" "), _unquoted(moved[1])
        old, new = _unquoted(names[: len(names) // 2]), _unquoted(names[len(names) // 2 + 1 :])
        if old == new:
            return False, old
        if named := re.search(rb"^--- (?!/dev/null)([^\t\n]*)", self.header, re.MULTILINE):
            old = _unquoted(named[1])
        return True, old.partition("/")[2]

    def header_has(self, line: bytes) -> bool:
        return b"\n" + line in self.header

    @property
    def submodule_commit(self) -> str | None:
        """The commit that it moves a submodule to, or None if it is not about a submodule."""
        is_link = re.search(rb"^(index \S+|new file mode) 160000$", self.header, re.MULTILINE)
        moved = is_link and re.search(rb"^\+Subproject commit ([0-9a-f]+(-dirty)?)$", self.text, re.MULTILINE)
        return moved[1].decode() if moved else None

    def repaired_text(self, root: Path) -> bytes:
        """Return the text with the defects fixed that `git apply` would refuse."""
        hunks = list(_HUNK.finditer(self.text))
        if not hunks:
            return self.text
        text = self.text
        # The SDK adds to a requirements.txt that may not exist, without saying that the file is new.
        is_plain_addition = len(hunks) == 1 and hunks[0][0].startswith(b"@@ -0,0 ") and self.header.count(b"\n") == 3
        if is_plain_addition and not os.path.lexists(root / self.path):
            text = re.sub(rb"\n--- .*", b"\nnew file mode 100644\n--- /dev/null", text, count=1)
        # Text that was stripped has lost the blank lines of context at its end.
        body = self.text[hunks[-1].end() :].split(b"\n")[1:-1]
        lacks_old = int(hunks[-1][2] or 1) - sum(line[:1] in (b"", b" ", b"-") for line in body)
        lacks_new = int(hunks[-1][3] or 1) - sum(line[:1] in (b"", b" ", b"+") for line in body)
        return text + b" \n" * lacks_old if lacks_old == lacks_new <= 3 else text


class Patch:
    """A parsed patch. Parsing raises PrepareFailed for one that can never apply, before anything is fetched."""

    def __init__(self, text: bytes, skip_binary: bool) -> None:
        text = _normalized(text)
        if text.startswith(b"# WARNING! git diff too large"):
            raise PrepareFailed("the task's uncommitted changes were too large to be stored", "commit and push them")
        if lost := _SUBMODULE_SUMMARY.search(text):
            raise _lost_submodule_error(os.fsdecode(lost[1]))
        preamble, *sections = re.split(rb"^(?=diff --git )", text, flags=re.MULTILINE)
        if merge := re.search(rb"^diff --(?:cc|combined) (.*)", text, re.MULTILINE):
            raise PrepareFailed(f"{_unquoted(merge[1])!r} had a merge conflict", "resolve it, and submit again")
        # `diff -u` names its files only in the lines before each one's hunks.
        self._plain_diff = preamble if _HUNK.search(preamble) else b""
        if not sections and not self._plain_diff and re.search(rb"^(?!Submodule )\s*\S", text, re.MULTILINE):
            start = os.fsdecode(text.partition(b"\n")[0][:80])
            raise PrepareFailed(f"the task's uncommitted changes are not a patch; they begin {start!r}", _REMAKE_HINT)

        self.submodule_commits: dict[str, str] = {}
        self._diffs: list[_FileDiff] = []
        self._deleted: list[str] = []
        self._skipped: list[str] = []
        diffs = [_FileDiff(section) for section in sections]
        for diff in diffs:
            if commit := diff.submodule_commit:
                if commit.endswith("-dirty"):
                    raise _lost_submodule_error(diff.path)
                self.submodule_commits[diff.path] = commit
            elif diff.header_has(b"Binary files "):
                paths = self._deleted if diff.header_has(b"deleted file ") else self._skipped
                paths.append(diff.path)
            elif not diff.header_has(b"deleted file mode 160000"):
                self._diffs.append(diff)
        for edited in map(os.fsdecode, re.findall(rb"^Submodule (.*) contains modified content", text, re.MULTILINE)):
            if not any(f"{edited}/" in diff.path for diff in diffs):
                raise _lost_submodule_error(edited)
        if self._skipped and not skip_binary:
            names = _format_paths(self._skipped)
            raise PrepareFailed(
                f"the task's uncommitted changes name binary files without holding them: {names}",
                "commit and push these files, or set git.skip_binary_changes to run without their changes",
            )

    def apply(self, root: Path, commit: str, setup: Setup) -> None:
        """Apply the whole patch to the checkout of `commit` at `root`, or raise PrepareFailed."""
        text = self._plain_diff + b"".join(diff.repaired_text(root) for diff in self._diffs)
        if self._diffs:
            prefixed = self._diffs[0].prefixed
        else:
            prefixed = bool(re.search(rb'^(--- "?a|\+\+\+ "?b)/', text, re.MULTILINE))
        if text:
            options = ("--unidiff-zero", "--whitespace=nowarn", f"-p{int(prefixed)}")
            unknown = self._files_with_unknown_base(root, setup)
            dry_run = ["--check"] if unknown else []  # it will be refused, but git's own errors say more
            result = git(setup, root, "apply", *options, *dry_run, stdin=text, check=False)
            if result.code or unknown:
                problems = "\n".join(map(self._explain_error, result.output.splitlines())) or (
                    f"    {_format_paths(unknown)}: the patch starts from a version that is in no pushed commit"
                )
                hint = f"if changes were staged or not pushed, or diff.relative is set, {_REMAKE_HINT}"
                raise PrepareFailed(f"the task's uncommitted changes do not fit commit {commit}:\n{problems}", hint)
        for path in self._deleted:
            folder, name = os.path.split(path)
            file = path_inside(root, folder, "the patch's folder") / name
            if ".git" in file.parts[len(root.parts) :] or not (file.is_file() or file.is_symlink()):
                raise PrepareFailed(f"the task's uncommitted changes delete {path!r}, which commit {commit} lacks")
            file.unlink()
        if self._skipped:
            setup.substituted(f"left out the uncommitted changes to binary files: {_format_paths(self._skipped)}")
        changed = [*(diff.path for diff in self._diffs), *self._deleted]
        if changed:
            setup.say(f"applied uncommitted changes to {_format_paths(changed)}")

    def _files_with_unknown_base(self, root: Path, setup: Setup) -> list[str]:
        """Return the files whose old version is in no fetched commit. Their hunks may fit, and still miss changes."""
        by_repository: dict[Path, dict[str, bytes]] = {}
        for diff in self._diffs:
            old = re.search(rb"^index (?!0+\.)([0-9a-f]+)\.\.", diff.header, re.MULTILINE)
            repository = _repository_of(root, diff.path) if old else None
            if old and repository:
                by_repository.setdefault(repository, {})[diff.path] = old[1]
        unknown = []
        for repository, blobs in by_repository.items():
            answer = git(setup, repository, "cat-file", "--batch-check", stdin=b"\n".join(blobs.values())).stdout
            unknown += [path for path, blob in blobs.items() if blob + b" missing" in answer]
        return unknown

    def _explain_error(self, line: str) -> str:
        """Return a line of git's errors in words that name the hunk or the file."""
        if failed := re.fullmatch(r"error: patch failed: (.*):(\d+)", line):
            path, line_number = failed.groups()
            for diff in self._diffs:
                for hunk in _HUNK.finditer(diff.text):
                    if diff.path == path and hunk[1].decode() == line_number:
                        return f"    {path}: the hunk {hunk[0].decode()} does not match"
        return "    " + line.removeprefix("error: ").replace("No such file or directory", "not in this commit")


def _repository_of(root: Path, path: str) -> Path | None:
    """Return the checkout or the submodule that holds the path."""
    folders = Path(os.path.realpath(root / path)).parents
    within = (folder for folder in folders if folder.is_relative_to(root.resolve()))
    return next((folder for folder in within if os.path.isdir(folder / ".git")), None)


def _normalized(text: bytes) -> bytes:
    """Return the patch without what editors and git's colours have added to it."""
    text = text.removeprefix(codecs.BOM_UTF8).lstrip()
    if re.search(rb"^\x1b\[[\d;]*mdiff --git ", text, re.MULTILINE):  # color.ui = always
        text = re.sub(rb"\x1b\[[\d;]*m", b"", text)
    # Git ends none of its own lines in CRLF, so an editor has changed them all. Otherwise CRs are the files' own.
    if text.partition(b"\n")[0].endswith(b"\r"):
        text = text.replace(b"\r\n", b"\n")
    return text if text.endswith(b"\n") or not text else text + b"\n"


def _unquoted(name: bytes) -> str:
    if re.fullmatch(_QUOTED_NAME, name):
        name = name[1:-1].decode("unicode_escape", "replace").encode("latin-1", "replace")
    return os.fsdecode(name.replace(b"\0", b"?"))


def _format_paths(paths: list[str]) -> str:
    return format_list([path if path.isprintable() else repr(path) for path in paths], limit=10)


def _lost_submodule_error(path: str) -> PrepareFailed:
    hint = "commit and push them in the submodule, or make the patch with `git diff --submodule=diff HEAD`"
    return PrepareFailed(f"the submodule {path!r} had changes that the task's patch does not hold", hint)
