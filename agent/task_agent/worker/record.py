"""An attempt's record: its Progress, in memory and in `progress.json`."""

import errno
import logging
import threading
from collections.abc import Callable
from typing import TypedDict, Unpack

from msgspec import MsgspecError, json
from msgspec.structs import replace

from task_agent.model.attempt import Attempt, Facts, Handle, Moment, Outcome, Phase, Progress, Stop
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.disk.files import write_atomically

log = logging.getLogger(__name__)


class ProgressChanges(TypedDict, total=False):
    """The fields of Progress that a worker changes."""

    phases: tuple[Phase, ...]
    facts: Facts
    waiting: str
    setups: int
    workdir: str
    launched_at: float | None
    handle: Handle | None
    started_at: float
    running_since: Moment
    stop: Stop
    kill_due: Moment
    outcome: Outcome
    files_in_boot: str | None
    released_at: float
    outputs: tuple[str, ...]
    output_count: int
    outputs_in: str | None
    kept_files: bool
    ended_at: float
    ended: Moment


class ProgressRecord:
    """Holds one attempt's Progress. `on_change` is called after each change, on the thread that made it."""

    def __init__(self, attempt: Attempt, folder: AttemptFolder, clock: Clock, on_change: Callable[[], None]) -> None:
        self.progress = replace(attempt.progress, attempt=attempt.id)  # the dispatcher's copy, until `load`
        self.damaged = False  # `load` found the file lost or unreadable, so the command may have been launched
        self._folder, self._clock, self._on_change = folder, clock, on_change
        self._lock = threading.Lock()

    def load(self) -> None:
        """Read what an earlier worker saved. If that is damaged, keep the dispatcher's older copy and set `damaged`."""
        known = self.progress
        try:
            saved = json.decode(self._folder.progress.read_bytes(), type=Progress)
            if saved.attempt != known.attempt:
                raise ValueError("it is not this attempt's")
        except FileNotFoundError:
            self.damaged = bool(known.setups) or self._folder.scratch.exists() or self._folder.log(Part.TASK).exists()
        except (MsgspecError, ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.EIO:
                raise  # the file may be fine, so it is read again later
            log.warning("%s is damaged: %s", self._folder.progress, error)
            self.damaged = True
        else:
            self.progress = replace(saved, released_at=saved.released_at or known.released_at)
            self._on_change()

    def update(self, phase: str | None = None, **changes: Unpack[ProgressChanges]) -> None:
        """Change fields in memory only, and begin `phase` if one is named. `waiting` is cleared unless it is given."""
        with self._lock:
            progress = self._changed_progress(phase, changes)
            if progress == self.progress:
                return
            self.progress = progress
        self._on_change()

    def save(self, phase: str | None = None, **changes: Unpack[ProgressChanges]) -> None:
        """Like `update`, but write the change to disk before it is reported. After an OSError nothing has changed."""
        with self._lock:
            progress = self._changed_progress(phase, changes)
            self._folder.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder.progress, json.encode(progress))
            self.progress = progress
        self._on_change()

    def save_if_possible(self, phase: str | None = None, **changes: Unpack[ProgressChanges]) -> None:
        """Like `save`, but fall back to `update`, so that a task that fills the disk can still be stopped."""
        try:
            self.save(phase, **changes)
        except OSError:
            self.update(phase, **changes)

    def _changed_progress(self, phase: str | None, changes: ProgressChanges) -> Progress:
        phases = self.progress.phases
        if phase and phase != self.progress.phase:
            phases = (*phases, Phase(phase, self._clock.wall()))
        progress = replace(self.progress, **{"phases": phases, "waiting": "", **changes})
        # A backend's value of the wrong type is refused here. In a report it would spoil those of all other attempts.
        return json.decode(json.encode(progress), type=Progress)
