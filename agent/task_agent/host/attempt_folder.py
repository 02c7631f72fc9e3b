"""The folder that holds the truth about one attempt."""

from pathlib import Path
from typing import NamedTuple

from task_agent.host.paths import Paths
from task_agent.model.logs import Part


class AttemptFolder(NamedTuple):
    path: Path

    @classmethod
    def of(cls, paths: Paths, attempt_id: str) -> "AttemptFolder":
        task, _, number = attempt_id.rpartition(".")
        return cls(paths.tasks / task / number)

    def create(self) -> None:
        self.output.mkdir(parents=True, exist_ok=True)
        self.path.mkdir(exist_ok=True)
        self.private.mkdir(mode=0o700, exist_ok=True)

    @property
    def output(self) -> Path:
        """TASK_AGENT_OUTPUT_DIR, which all attempts of a task share."""
        return self.path.parent / "output"

    @property
    def code(self) -> Path:
        return self.path / "code"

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
    def reserve(self) -> Path:
        """Space that is given up at the end, so that a task that fills the disk can still have its result recorded."""
        return self.path / "reserve"

    @property
    def secrets(self) -> Path:
        """What to mask in the log: one JSON string a line."""
        return self.path / "secrets"

    @property
    def log_gap(self) -> Path:
        """Where the task's log was cut for its size, if it was."""
        return self.path / "task.log.gap"

    @property
    def launched(self) -> Path:
        """Its time tells the files that the task wrote from those that it was given."""
        return self.path / "launched"

    def strays(self) -> list[Path]:
        """What is in this folder and is not the agent's."""
        return list(filter(self.is_stray, self.path.glob("*")))

    def is_stray(self, path: Path) -> bool:
        """For a path directly in this folder."""
        own = {self.code, self.layer, self.private, self.scratch, self.progress, self.reserve, self.secrets}
        own |= {self.log_gap, self.launched, *map(self.log, Part)}
        return path not in own and not path.name.startswith(".progress")

    def log(self, part: Part) -> Path:
        return self.path / f"{part.name.lower()}.log"
