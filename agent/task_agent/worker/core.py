"""The worker's exchange with the dispatcher: taking assigned attempts, and reporting their progress."""

import os
from collections.abc import Callable
from functools import partial

from task_agent.model.attempt import Attempt, Progress
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.plugins import source_conventions
from task_agent.protocol.loop import Loop
from task_agent.protocol.messages import Assign, Report
from task_agent.worker.backend_pool import BackendPool
from task_agent.worker.context import AttemptContext
from task_agent.worker.limits import Limits
from task_agent.worker.state_machine import AttemptMachine

HEARTBEAT_S = 3.0


class Worker:
    """Runs the attempts that the dispatcher assigns. It keeps no state that a restart would lose.

    Its methods run on `loop`, and never wait there for a disk or a backend. `restart` ends the process, so that the
    supervisor replaces it.
    """

    def __init__(
        self, paths: Paths, loop: Loop, clock: Clock, send: Callable[[Report], None], restart: Callable[[], None]
    ) -> None:
        self._paths, self._loop, self._clock, self._send, self._restart = paths, loop, clock, send, restart
        self._attempts: dict[str, AttemptContext] = {}
        self._reported: dict[str, Progress] = {}
        self._limits = Limits(clock)
        self._backends = BackendPool(paths, loop, clock, on_probed=partial(self._report, with_held=True))
        # Read once, before attempts can use up the open files: a failed read would withhold nothing from any task.
        source_conventions()
        loop.every(HEARTBEAT_S, self._heartbeat)

    def receive(self, message: Assign) -> None:
        """Start or update the message's attempts. If it lists queues, answer with a full report."""
        for attempt in message.attempts:
            if attempt.id in self._attempts:
                self._attempts[attempt.id].reassign(attempt)
            else:
                self._start(attempt)
        if message.queues is not None:
            self._backends.set_queues(message.queues)
            self._reported.clear()
            self._heartbeat()

    def _start(self, attempt: Attempt) -> None:
        get_poller = partial(self._backends.poller_for, attempt.queue)
        on_change = partial(self._loop.soon, self._report)
        context = AttemptContext(attempt, self._paths, self._clock, get_poller, on_change)
        AttemptMachine(context, self._limits, self._restart).start()
        self._attempts[attempt.id] = context  # last: the dispatcher resends any attempt that is not reported as held

    def _heartbeat(self) -> None:
        self._backends.probe_if_due()
        self._report(with_held=True)

    def _report(self, with_held: bool = False) -> None:
        """Send the progress that has changed and, if `with_held` is set, the list of all attempts held here.

        An ended attempt is dropped at once. If that report is lost, the dispatcher assigns the attempt again.
        """
        current = {id: context.progress for id, context in self._attempts.items()}
        changed = {id: progress for id, progress in current.items() if self._reported.get(id) is not progress}
        self._reported = {id: progress for id, progress in current.items() if not progress.ended_at}
        for id in current.keys() - self._reported.keys():
            del self._attempts[id]
        if changed or with_held:
            held = {id: context.attempt.stop for id, context in self._attempts.items()} if with_held else None
            introduced = self._backends.queues is not None
            self._send(Report(os.getpid(), changed, held, self._backends.problems, introduced=introduced))
