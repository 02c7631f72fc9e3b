"""How far an attempt's pod has got. It is all that a new worker needs to go on."""

from enum import IntEnum
from pathlib import Path

from msgspec import MsgspecError, json

from task_agent.backend import Exited, Lost
from task_agent.model.attempt import Facts, Moment
from task_agent.model.base import Value
from task_agent.node.disk.files import write_atomically


class Stage(IntEnum):
    CREATING = 0  # the Job and its Secret
    WAITING = 1  # for a pod to run
    DELIVERING = 2  # from here on, the command may be running
    SETUP = 3
    TASK = 4
    COLLECTING = 5
    COLLECTED = 6


class Record(Value, frozen=True):
    namespace: str
    job: str
    container: str
    with_uv: bool
    carries_output: bool
    pull_timeout_s: float
    setup_timeout_s: float
    stage: Stage = Stage.CREATING
    pod: str = ""  # the only one that is ever given the code
    setup_log_start: int = 0  # where the pod's part of the setup log begins
    setup_due: Moment | None = None
    setup_timed_out: bool = False
    facts: Facts | None = None  # set if the command was launched
    code: int | None = None
    signalled_by_cluster: bool = False
    by_itself: bool = False
    killed: tuple[str, ...] = ()  # what the command left running
    remarks: tuple[str, ...] = ()
    exited: Exited | None = None
    lost: Lost | None = None

    @property
    def result(self) -> Exited | Lost | None:
        return self.exited or self.lost

    @classmethod
    def read(cls, scratch: Path) -> "Record | None":
        """None if there is none, or if it is damaged."""
        try:
            return json.decode((scratch / "record.json").read_bytes(), type=cls)
        except (FileNotFoundError, MsgspecError, UnicodeDecodeError):
            return None

    @staticmethod
    def exists(scratch: Path) -> bool:
        return (scratch / "record.json").exists()

    def write(self, scratch: Path) -> None:
        write_atomically(scratch / "record.json", json.encode(self))
