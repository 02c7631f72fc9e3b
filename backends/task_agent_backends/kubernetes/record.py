"""The stored state of an attempt's pod, which is all that a new worker needs to go on."""

from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from msgspec import MsgspecError, Struct, json

from task_agent.backend import Cause, Exited, ExitRecord, Facts, Lost, Moment, write_atomically


class PodStage(IntEnum):
    CREATING = 0  # the Job and its Secret
    WAITING = 1  # for a pod to run
    DELIVERING = 2  # from here on, the command may be running
    SETUP = 3
    TASK = 4
    COLLECTING = 5
    COLLECTED = 6


@dataclass(frozen=True)
class PodRecord:
    """`record.json` in the attempt's scratch folder."""

    namespace: str
    job: str
    container: str
    with_uv: bool
    carries_output: bool  # the output folder is copied in and out, as there is no output volume
    pull_timeout_s: float
    setup_timeout_s: float
    stage: PodStage = PodStage.CREATING
    pod: str | None = None  # the only one that is ever given the code
    setup_log_start: int = 0  # where the pod's part of the setup log begins
    setup_due: Moment | None = None
    setup_timed_out: bool = False
    facts: Facts | None = None  # set if the command was launched
    exit: ExitRecord | None = None  # as pod.sh wrote it
    remarks: tuple[str, ...] = ()  # what went wrong in bringing the files back
    exited: Exited | None = None
    lost: Lost | None = None

    @property
    def code(self) -> int | None:
        return self.exit.code if self.exit else None

    @property
    def signalled_by_cluster(self) -> bool:
        return self.exit is not None and self.exit.cause is Cause.OUTSIDE

    @property
    def result(self) -> Exited | Lost | None:
        return self.exited or self.lost

    @classmethod
    def read(cls, scratch: Path) -> "PodRecord | None":
        """Return the record, or None if it is missing or damaged."""
        try:
            data = (scratch / "record.json").read_bytes()
            record = json.decode(data, type=cls)
            return replace(record, exit=record.exit or json.decode(data, type=_Format1Exit).upgrade())
        except (FileNotFoundError, MsgspecError, UnicodeDecodeError):
            return None

    @staticmethod
    def exists(scratch: Path) -> bool:
        return (scratch / "record.json").exists()

    def write(self, scratch: Path) -> None:
        write_atomically(scratch / "record.json", json.encode(self))


class _Format1Exit(Struct):
    """The fields in which stored format 1 kept the exit record."""

    code: int | None = None
    signalled_by_cluster: bool = False
    by_itself: bool = False

    def upgrade(self) -> ExitRecord | None:
        cause = Cause.OUTSIDE if self.signalled_by_cluster else Cause.ITSELF if self.by_itself else Cause.AGENT
        return None if self.code is None else ExitRecord(self.code, cause)
