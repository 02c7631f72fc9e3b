"""What keeps every task from starting: a drain, a shutdown, a failing disk, or a bulk request that is under way."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from task_agent.dispatcher.active_settings import ActiveSettings
from task_agent.dispatcher.lifecycle import Lifecycle
from task_agent.dispatcher.recovery.database import DatabaseRecovery
from task_agent.dispatcher.store import StoreFailed
from task_agent.model.attempt import Attempt, Reason, Stop
from task_agent.model.errors import InvalidConfig
from task_agent.node.clock import Clock
from task_agent.node.disk.files import write_atomically
from task_agent.node.disk.space import folder_low_on_space, read_only_disk
from task_agent.node.paths import Paths
from task_agent.plugins import load_plugin
from task_agent.protocol.loop import Loop

log = logging.getLogger(__name__)


class StartGate:
    def __init__(
        self,
        paths: Paths,
        loop: Loop,
        clock: Clock,
        lifecycle: Lifecycle,
        recovery: DatabaseRecovery,
        config: ActiveSettings,
    ) -> None:
        self._paths, self._clock, self._recovery, self._config = paths, clock, recovery, config
        self._lifecycle, self._store = lifecycle, lifecycle.store
        self._pauses = 0
        was_drained = self._store.retry_after_rebuild(lambda: self._store.recall("draining", bool))
        self.draining = was_drained or self._is_shutting_down()
        loop.every(2, self._test_failed_database)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Start no task within the block. For a coroutine that must reach its tasks before the scheduler does."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def blocked_reason(self) -> str | None:
        """Return why no task may start now, if there is a reason. A pause is too short to count as one."""
        return "the daemon is drained; `task-agent resume` ends that" if self.draining else self.disk_problem()

    def disk_problem(self) -> str | None:
        problem = read_only_disk(self._paths) or self._recovery.problem
        if problem:
            return problem
        if folder := folder_low_on_space(self._paths, self._config.agent.disk):
            advice = "`task-agent rm ID` and `task-agent cache prune` free space"
            return f"the disk that holds {folder} is nearly full; {advice}"
        return self._store.db.write_failure

    def set_draining(self, draining: bool) -> None:
        """Begin or end a drain, which lasts across restarts and reboots."""
        self._store.remember("draining", draining)
        self._paths.interrupted.unlink(missing_ok=True)
        self.draining = draining

    def shut_down(self) -> list[str]:
        """Drain until the next boot, and stop the attempts that would die with this machine. Return their ids."""
        self.draining = True
        with suppress(OSError):  # only a restarted dispatcher reads it, and tasks get their grace on a full disk too
            write_atomically(self._paths.interrupted, self._clock.boot_id().encode())
        here = [attempt.id for attempt in self._store.live_attempts() if _stops_at_shutdown(attempt)]
        for attempt_id in here:
            self._lifecycle.stop(attempt_id, Stop(Reason.INTERRUPTED, "the machine or the service was being shut down"))
        return here

    def _is_shutting_down(self) -> bool:
        try:
            return self._paths.interrupted.read_bytes().strip() == self._clock.boot_id().encode()
        except OSError:
            return False

    def _test_failed_database(self) -> None:
        """Try a write after one has failed. Nothing starts until one succeeds, and there may be no other to try."""
        if self._store.db.write_failure:
            with suppress(StoreFailed):
                self._store.remember("written again", self._clock.now())


def _stops_at_shutdown(attempt: Attempt) -> bool:
    try:
        return not load_plugin("backend", attempt.queue.backend).places_tasks
    except InvalidConfig as error:
        # Its worker could not stop it either, so the shutdown would wait in vain. And it may be a cluster's job.
        log.warning("task %s cannot be stopped for the shutdown: %s", attempt.task, error.message)
        return False
