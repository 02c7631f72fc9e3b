"""A note in a task's environment, for the follow-up tasks that are submitted from within that task.

The environment is deleted with its attempt, so a follow-up cannot use it as it would a user's activated one.
"""

from pathlib import Path

import msgspec

from task_agent.model.base import Value
from task_agent.model.task import InheritedPackages

_FILE = "handover.json"


class Handover(Value, frozen=True):
    """What a follow-up task needs in order to build the same environment."""

    code: str  # the root of the task's code
    packages: InheritedPackages | None = None
    activated: str | None = None  # the user's own environment, if the task ran on that
    python_path: tuple[str, ...] = ()  # stands for that environment's editable installs


def write_handover(layer: Path, handover: Handover) -> None:
    (layer / _FILE).write_bytes(msgspec.json.encode(handover))


def read_handover(prefix: Path) -> Handover | None:
    """Return the note in the environment at `prefix`, or None if that is not a task's environment."""
    file = prefix / _FILE
    return msgspec.json.decode(file.read_bytes(), type=Handover) if file.exists() else None
