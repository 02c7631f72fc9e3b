"""Uncommitted changes, as ClearML's SDK and users' git settings really write them."""

import codecs
import os
import re
from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.code.git import git
from task_agent.model.errors import PrepareFailed
from task_agent.node.disk.files import path_inside

_REMAKE = "make it with `git diff --binary --no-ext-diff --no-textconv --no-color --no-relative HEAD`"
_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@", re.MULTILINE)
# In place of its changes, when git did not have them or diff.submodule is "log".
_SUBMODULE_SUMMARY = re.compile(rb"^Submodule (.*) \w+\.\.\.?\w+( \(commits not present\)|.*\n  [<>])", re.MULTILINE)
_NAME = rb'"(?:[^"\\]|\\.)*"'


class _FileDiff:
    """What a patch says about one file."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.header = re.split(rb"^(?:@@ |GIT binary patch)", text, maxsplit=1, flags=re.MULTILINE)[0]
        self.prefixed, self.path = self._name()

    def _name(self) -> tuple[bool, str]:
        """Whether its names begin with a folder such as a/, and its path in the commit."""
        names = self.header.partition(b"\n")[0].removeprefix(b"diff --git ")
        if moved := re.search(rb"^(?:rename|copy) from (.*)", self.header, re.MULTILINE):
            return not names.startswith(moved[1] + b" "), _unquoted(moved[1])
        old, new = _unquoted(names[: len(names) // 2]), _unquoted(names[len(names) // 2 + 1 :])
        if old == new:
            return False, old
        if named := re.search(rb"^--- (?!/dev/null)([^\t\n]*)", self.header, re.MULTILINE):
            old = _unquoted(named[1])
        return True, old.partition("/")[2]

    def has(self, line: bytes) -> bool:
        return b"\n" + line in self.header

    @property
    def submodule_commit(self) -> str | None:
        """Where a submodule's pointer was moved to."""
        is_link = re.search(rb"^(index \S+|new file mode) 160000$", self.header, re.MULTILINE)
        moved = is_link and re.search(rb"^\+Subproject commit ([0-9a-f]+(-dirty)?)$", self.text, re.MULTILINE)
        return moved[1].decode() if moved else None

    def complete(self, root: Path) -> bytes:
        """The text as `git apply` takes it."""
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
    """Reading one refuses, before anything is fetched, what can never be applied."""

    def __init__(self, text: bytes, skip_binary: bool) -> None:
        text = _normalized(text)
        if text.startswith(b"# WARNING! git diff too large"):
            raise PrepareFailed("the task's uncommitted changes were too large to be stored", "commit and push them")
        if lost := _SUBMODULE_SUMMARY.search(text):
            raise _lost_submodule(os.fsdecode(lost[1]))
        preamble, *stanzas = re.split(rb"^(?=diff --git )", text, flags=re.MULTILINE)
        if merge := re.search(rb"^diff --(?:cc|combined) (.*)", text, re.MULTILINE):
            raise PrepareFailed(f"{_unquoted(merge[1])!r} had a merge conflict", "resolve it, and submit again")
        # `diff -u` names its files only in the lines before each one's hunks.
        self._plain = preamble if _HUNK.search(preamble) else b""
        if not stanzas and not self._plain and re.search(rb"^(?!Submodule )\s*\S", text, re.MULTILINE):
            start = os.fsdecode(text.partition(b"\n")[0][:80])
            raise PrepareFailed(f"the task's uncommitted changes are not a patch; they begin {start!r}", _REMAKE)

        self.submodule_commits: dict[str, str] = {}
        self._changes: list[_FileDiff] = []
        self._deleted: list[str] = []
        self._skipped: list[str] = []
        changes = [_FileDiff(stanza) for stanza in stanzas]
        for change in changes:
            if commit := change.submodule_commit:
                if commit.endswith("-dirty"):
                    raise _lost_submodule(change.path)
                self.submodule_commits[change.path] = commit
            elif change.has(b"Binary files "):
                (self._deleted if change.has(b"deleted file ") else self._skipped).append(change.path)
            elif not change.has(b"deleted file mode 160000"):
                self._changes.append(change)
        for edited in map(os.fsdecode, re.findall(rb"^Submodule (.*) contains modified content", text, re.MULTILINE)):
            if not any(f"{edited}/" in change.path for change in changes):
                raise _lost_submodule(edited)
        if self._skipped and not skip_binary:
            raise PrepareFailed(
                f"the task's uncommitted changes name binary files without holding them: {_listed(self._skipped)}",
                "commit and push these files, or set git.skip_binary_changes to run without their changes",
            )

    def apply(self, root: Path, commit: str, setup: Setup) -> None:
        """All of it, or none."""
        text = self._plain + b"".join(change.complete(root) for change in self._changes)
        if self._changes:
            prefixed = self._changes[0].prefixed
        else:
            prefixed = bool(re.search(rb'^(--- "?a|\+\+\+ "?b)/', text, re.MULTILINE))
        if text:
            options = ("--unidiff-zero", "--whitespace=nowarn", f"-p{int(prefixed)}")
            unknown = self._made_against_unknown(root, setup)
            result = git(setup, root, "apply", *options, *["--check"] * bool(unknown), stdin=text, check=False)
            if result.code or unknown:
                problems = "\n".join(map(self._explained, result.output.splitlines())) or (
                    f"    {_listed(unknown)}: the patch starts from a version that is in no pushed commit"
                )
                hint = f"if changes were staged or not pushed, or diff.relative is set, {_REMAKE}"
                raise PrepareFailed(f"the task's uncommitted changes do not fit commit {commit}:\n{problems}", hint)
        for path in self._deleted:
            folder, name = os.path.split(path)
            file = path_inside(root, folder, "the patch's folder") / name
            if ".git" in file.parts[len(root.parts) :] or not (file.is_file() or file.is_symlink()):
                raise PrepareFailed(f"the task's uncommitted changes delete {path!r}, which commit {commit} lacks")
            file.unlink()
        if self._skipped:
            setup.substituted(f"left out the uncommitted changes to binary files: {_listed(self._skipped)}")
        if changed := [*(change.path for change in self._changes), *self._deleted]:
            setup.say(f"applied uncommitted changes to {_listed(changed)}")

    def _made_against_unknown(self, root: Path, setup: Setup) -> list[str]:
        """The files that had further changes, staged or not pushed. Their hunks may fit all the same."""
        by_repository: dict[Path, dict[str, bytes]] = {}
        for change in self._changes:
            if (old := re.search(rb"^index (?!0+\.)([0-9a-f]+)\.\.", change.header, re.MULTILINE)) and (
                repository := _repository_of(root, change.path)
            ):
                by_repository.setdefault(repository, {})[change.path] = old[1]
        unknown = []
        for repository, blobs in by_repository.items():
            answer = git(setup, repository, "cat-file", "--batch-check", stdin=b"\n".join(blobs.values())).stdout
            unknown += [path for path, blob in blobs.items() if blob + b" missing" in answer]
        return unknown

    def _explained(self, line: str) -> str:
        if failed := re.fullmatch(r"error: patch failed: (.*):(\d+)", line):
            hunks = (
                hunk for change in self._changes if change.path == failed[1] for hunk in _HUNK.finditer(change.text)
            )
            if hunk := next((hunk for hunk in hunks if hunk[1].decode() == failed[2]), None):
                return f"    {failed[1]}: the hunk {hunk[0].decode()} does not match"
        return "    " + line.removeprefix("error: ").replace("No such file or directory", "not in this commit")


def _repository_of(root: Path, path: str) -> Path | None:
    """The checkout or the submodule that holds it."""
    folders = Path(os.path.realpath(root / path)).parents
    within = (folder for folder in folders if folder.is_relative_to(root.resolve()))
    return next((folder for folder in within if os.path.isdir(folder / ".git")), None)


def _normalized(text: bytes) -> bytes:
    text = text.removeprefix(codecs.BOM_UTF8).lstrip()
    if re.search(rb"^\x1b\[[\d;]*mdiff --git ", text, re.MULTILINE):  # color.ui = always
        text = re.sub(rb"\x1b\[[\d;]*m", b"", text)
    # Git ends none of its own lines in CRLF, so an editor has changed them all. Otherwise CRs are the files' own.
    if text.partition(b"\n")[0].endswith(b"\r"):
        text = text.replace(b"\r\n", b"\n")
    return text if text.endswith(b"\n") or not text else text + b"\n"


def _unquoted(name: bytes) -> str:
    if re.fullmatch(_NAME, name):
        name = name[1:-1].decode("unicode_escape", "replace").encode("latin-1", "replace")
    return os.fsdecode(name.replace(b"\0", b"?"))


def _listed(paths: list[str]) -> str:
    shown = ", ".join(path if path.isprintable() else repr(path) for path in paths[:10])
    return shown if len(paths) <= 10 else f"{shown} and {len(paths) - 10} more"


def _lost_submodule(path: str) -> PrepareFailed:
    hint = "commit and push them in the submodule, or make the patch with `git diff --submodule=diff HEAD`"
    return PrepareFailed(f"the submodule {path!r} had changes that the task's patch does not hold", hint)
