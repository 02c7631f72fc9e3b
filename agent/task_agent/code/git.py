"""Running git on local files: as a tool of an attempt's setup, or directly where there is no attempt."""

import os
import subprocess
import weakref
from collections.abc import Mapping
from pathlib import Path
from subprocess import PIPE
from typing import TYPE_CHECKING

from task_agent.model.errors import InvalidSpec, TaskAgentError

if TYPE_CHECKING:
    from task_agent.backend.setup import Setup, ToolResult

# A process that a git hook started has these, and they would point every git command at the hook's repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


def user_git_environment(environment: Mapping[str, str], **variables: str | Path) -> dict[str, str]:
    """Return the variables for a git that follows its user's settings, and prints English that we can parse."""
    kept = {name: value for name, value in environment.items() if name not in _HOOK_VARIABLES}
    return kept | {"LC_ALL": "C"} | {name: str(value) for name, value in variables.items()}


def isolated_git_environment(environment: Mapping[str, str], **variables: str | Path) -> dict[str, str]:
    """Return the variables for a git that ignores this machine's settings, such as `core.autocrlf`."""
    kept = {name: value for name, value in environment.items() if not name.startswith("GIT_")}
    return user_git_environment(
        kept, GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1", GIT_ATTR_NOSYSTEM="1", **variables
    )


def git(
    setup: "Setup", folder: Path, *args: str | Path, stdin: bytes = b"", check: bool = True, objects: Path | None = None
) -> "ToolResult":
    """Run git in the repository at `folder`. With `objects`, it reads that folder of objects in place of its own."""
    # The folder is named, so that git never takes a repository further up for a damaged one here.
    env = isolated_git_environment(setup.environment, GIT_DIR=".git" if (folder / ".git").exists() else ".")
    if objects:
        env["GIT_OBJECT_DIRECTORY"] = str(objects)
    argv = ["git", "-c", f"core.attributesFile={os.devnull}", *args]
    return setup.run(argv, cwd=folder, env=env, stdin=stdin, capture=True, quiet=True, check=check)


class GitFailed(TaskAgentError):
    """A git command failed. The message is git's own, so the caller adds what it was doing."""


class GitProcess:
    """A git command that starts at once and is waited for later, so that several can run in parallel."""

    def __init__(
        self, cwd: Path, *args: str, env: Mapping[str, str] | None = None, stdin: int = PIPE, stdout: int = PIPE
    ) -> None:
        env = env or user_git_environment(os.environ)
        try:
            self._process = subprocess.Popen(["git", *args], cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=PIPE)
        except FileNotFoundError as error:
            raise InvalidSpec("git is not installed", "install it: sudo apt install git") from error
        # An error in one command leaves those that run beside it unread. This closes their pipes and reaps them.
        weakref.finalize(self, self._process.__exit__, None, None, None)

    def output(self, stdin: str = "", check: bool = True) -> str:
        """Send `stdin`, wait for the end, and return its stdout. With `check`, raise GitFailed if it failed."""
        stdout, stderr = self._process.communicate(os.fsencode(stdin))
        self.errors = stderr.decode(errors="replace").strip()
        if check and self._process.returncode:
            raise GitFailed(self.errors)
        return os.fsdecode(stdout or b"")

    def paths(self) -> list[str]:
        """Wait for the end, and return the paths that it printed with `-z`."""
        return self.output().split("\0")[:-1]
