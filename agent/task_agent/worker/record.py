"""An attempt's record: how far it has got, in memory and in its folder."""

import errno
import logging
import threading
from collections.abc import Callable
from typing import Any

from msgspec import MsgspecError, json
from msgspec.structs import replace

from task_agent.model.attempt import Attempt, Phase, Progress
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.disk.files import write_atomically

log = logging.getLogger(__name__)


class ProgressRecord:
    """Holds the attempt's Progress. `changed` is called after each change, on the thread that made it."""

    def __init__(self, attempt: Attempt, folder: AttemptFolder, clock: Clock, changed: Callable[[], None]) -> None:
        self.progress = replace(attempt.progress, attempt=attempt.id)  # the dispatcher's copy, until `load`
        self.damaged = False
        self._folder, self._clock, self._changed = folder, clock, changed
        self._lock = threading.Lock()

    def load(self) -> None:
        """Takes over from an earlier worker. If its record is damaged, the dispatcher's older copy has to do."""
        known = self.progress
        try:
            saved = json.decode(self._folder.progress.read_bytes(), type=Progress)
            if saved.attempt != known.attempt:
                raise ValueError("it is not this attempt's")
        except FileNotFoundError:
            self.damaged = bool(known.setups) or self._folder.scratch.exists() or self._folder.log(Part.TASK).exists()
        except (MsgspecError, ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.EIO:
                raise  # which says nothing about the file
            log.warning("%s is damaged: %s", self._folder.progress, error)
            self.damaged = True
        else:
            self.progress = replace(saved, released_at=saved.released_at or known.released_at)
            self._changed()

    def update(self, phase: str = "", **fields: Any) -> None:
        """Changes fields of Progress in memory, and begins `phase` if one is named. It clears `waiting`."""
        with self._lock:
            progress = self._with(phase, fields)
            if progress == self.progress:
                return
            self.progress = progress
        self._changed()

    def save(self, phase: str = "", **fields: Any) -> None:
        """As `update`, but the change is on disk before anyone hears of it. After an OSError nothing has changed."""
        with self._lock:
            progress = self._with(phase, fields)
            self._folder.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder.progress, json.encode(progress))
            self.progress = progress
        self._changed()

    def save_if_possible(self, phase: str = "", **fields: Any) -> None:
        """For what must go ahead on a full disk too, such as stopping the task that fills it."""
        try:
            self.save(phase, **fields)
        except OSError:
            self.update(phase, **fields)

    def _with(self, phase: str, fields: dict[str, Any]) -> Progress:
        phases = self.progress.phases
        if phase and not (phases and phases[-1].name == phase):
            phases = (*phases, Phase(phase, self._clock.wall()))
        progress = replace(self.progress, **{"phases": phases, "waiting": "", **fields})
        # A backend's value of the wrong type is refused here. In a report it would spoil those of all other attempts.
        return json.decode(json.encode(progress), type=Progress)
