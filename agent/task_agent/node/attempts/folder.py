"""Where an attempt's files are. There are two trees: the task's, and the agent's."""

import os
from pathlib import Path
from typing import NamedTuple

from task_agent.model.logs import Part
from task_agent.node.disk.files import move_aside, restore_access
from task_agent.node.paths import Paths


class AttemptFolder(NamedTuple):
    """`path` holds the agent's records. No name in `workspace`, or elsewhere in `tree`, means anything to it."""

    path: Path  # tasks/.agent/attempts/ID/N
    workspace: Path  # tasks/ID/N

    @classmethod
    def of(cls, paths: Paths, attempt_id: str) -> "AttemptFolder":
        task, _, number = attempt_id.rpartition(".")
        records, workspace = paths.records / task / number, paths.tasks / task / number
        return cls(workspace if records.is_symlink() else records, workspace)

    @property
    def has_format_1(self) -> bool:
        """Whether the records are still in the workspace, where stored format 1 put them."""
        return self.path == self.workspace

    def create(self) -> None:
        """Makes the folders in both trees. An earlier attempt may have closed one, or put a file in its place."""
        self.path.parent.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.tree, self.output, self.workspace):
            if os.path.lexists(folder) and not os.path.isdir(folder):
                move_aside(folder)
            folder.mkdir(exist_ok=True)
            restore_access(folder)

    def relocate(self, text: str, home: Path) -> str:
        """Rewrites the paths in `text` for an export, in which one folder holds `code`, `env` and `output`."""
        for old, new in ((self.output, home / "output"), (self.path, home), (self.workspace, home)):
            text = text.replace(str(old), str(new))
        return text

    # The task's tree

    @property
    def tree(self) -> Path:
        """The top of the task's tree, for all its attempts."""
        return self.workspace.parent

    @property
    def output(self) -> Path:
        """TASK_AGENT_OUTPUT_DIR, which all attempts of a task share."""
        return self.tree / "output"

    @property
    def code(self) -> Path:
        return self.workspace / "code"

    # The agent's tree

    @property
    def layer(self) -> Path:
        """The attempt's own environment."""
        return self.path / "env"

    @property
    def private(self) -> Path:
        """Files that the task must be able to read and nobody else, such as credentials.

        It exists exactly as long as the attempt is live. A backend that runs tasks elsewhere makes it appear there.
        """
        return self.path / "private"

    @property
    def scratch(self) -> Path:
        """The backend's own records. Removed after `destroy`."""
        return self.path / "backend"

    @property
    def progress(self) -> Path:
        return self.path / "progress.json"

    @property
    def inventory(self) -> Path:
        """The files that the task was given, against which those that it wrote are told."""
        return self.path / "inventory"

    @property
    def reserve(self) -> Path:
        """Space that is given up at the end, so that a task that fills the disk can still have its result recorded."""
        return self.path / "reserve"

    @property
    def secrets(self) -> Path:
        """What to mask in the log: a checksum, then one JSON string a line. A spare copy lies beside it."""
        return self.path / "secrets"

    @property
    def git_logins(self) -> Path:
        """The passwords that git uses during the setup. Removed when the attempt ends."""
        return self.path / ".git-logins"

    @property
    def log_gap(self) -> Path:
        """Where the task's log was cut for its size, if it was."""
        return self.path / "task.log.gap"

    def log(self, part: Part) -> Path:
        return self.path / f"{part.name.lower()}.log"
