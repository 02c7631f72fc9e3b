"""Where an attempt's files are."""

import os
from pathlib import Path
from typing import NamedTuple

from task_agent.model.logs import Part
from task_agent.node.disk.files import move_aside, restore_access
from task_agent.node.paths import Paths


class AttemptFolder(NamedTuple):
    """The paths of one attempt's files.

    They are in two trees. The task's tree holds its code and whatever it writes, and no name in it means anything
    to the agent. The agent's tree holds records, logs and secrets.

    Attributes:
        path: The attempt's folder in the agent's tree: `tasks/.agent/attempts/TASK/NUMBER`.
        workspace: The attempt's folder in the task's tree: `tasks/TASK/NUMBER`.
    """

    path: Path
    workspace: Path

    @classmethod
    def of(cls, paths: Paths, attempt_id: str) -> "AttemptFolder":
        """Return the folder of the attempt with this id, such as "41.2". Nothing is created."""
        task, _, number = attempt_id.rpartition(".")
        records, workspace = paths.records / task / number, paths.tasks / task / number
        return cls(workspace if records.is_symlink() else records, workspace)

    @property
    def has_format_1(self) -> bool:
        """Whether the records are still in the workspace, where stored format 1 put them."""
        return self.path == self.workspace

    def create(self) -> None:
        """Create the folders in both trees. Safe to repeat.

        An earlier attempt may have removed the access to one, or put a file in its place. Both are put right.
        """
        self.path.parent.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.tree, self.output, self.workspace):
            if os.path.lexists(folder) and not os.path.isdir(folder):
                move_aside(folder)
            folder.mkdir(exist_ok=True)
            restore_access(folder)

    def relocate(self, text: str, home: Path) -> str:
        """Rewrite the paths in `text` for an export, in which the folder `home` holds `code`, `env` and `output`."""
        for old, new in ((self.output, home / "output"), (self.path, home), (self.workspace, home)):
            text = text.replace(str(old), str(new))
        return text

    # The task's tree

    @property
    def tree(self) -> Path:
        """The top of the task's tree, which holds the workspaces of all its attempts."""
        return self.workspace.parent

    @property
    def output(self) -> Path:
        """The folder in TASK_AGENT_OUTPUT_DIR, which all attempts of a task share."""
        return self.tree / "output"

    @property
    def code(self) -> Path:
        """The attempt's checkout."""
        return self.workspace / "code"

    # The agent's tree

    @property
    def layer(self) -> Path:
        """The attempt's own Python environment, which is layered on a shared one from the cache."""
        return self.path / "env"

    @property
    def private(self) -> Path:
        """The folder for files that only the task may read, such as credentials.

        It exists exactly as long as the attempt is live. A backend that runs tasks elsewhere makes it appear there.
        """
        return self.path / "private"

    @property
    def scratch(self) -> Path:
        """The folder for the backend's own records. The backend creates it; the agent removes it after `destroy`."""
        return self.path / "backend"

    @property
    def progress(self) -> Path:
        """The file with the worker's record of the attempt."""
        return self.path / "progress.json"

    @property
    def inventory(self) -> Path:
        """The file that lists what the task was given, to tell that from what it wrote."""
        return self.path / "inventory"

    @property
    def reserve(self) -> Path:
        """A file that is deleted at the end to free space, so that the result can be saved even on a full disk."""
        return self.path / "reserve"

    @property
    def secrets(self) -> Path:
        """The file with the secrets to mask in the log. A spare copy lies beside it."""
        return self.path / "secrets"

    @property
    def git_logins(self) -> Path:
        """The folder with the passwords that git uses during the setup. It is removed when the attempt ends."""
        return self.path / ".git-logins"

    @property
    def log_gap(self) -> Path:
        """The file that says where the task's log was trimmed, if it was."""
        return self.path / "task.log.gap"

    def log(self, part: Part) -> Path:
        """Return the file with this part of the log. Backends append the command's output to `log(Part.TASK)`."""
        return self.path / f"{part.name.lower()}.log"
