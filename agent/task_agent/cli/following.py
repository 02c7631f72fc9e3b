"""Showing a task's log as it grows: its own output on stdout, the agent's words on stderr."""

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO

from task_agent.cli.output import printable, say
from task_agent.model.attempt import Reason, State
from task_agent.model.logs import Chunk, Cursor, Part
from task_agent.model.units import format_duration
from task_agent.model.views import TaskDetail
from task_agent.protocol.connection import Client
from task_agent.protocol.messages import Abort, ReadLog, ShowTask

EXIT_INTERRUPTED = 130
WORTH_SAYING_S = 0.9


class ActivityLine:
    """What a task is doing before its command runs: one live line on a terminal, and plain lines otherwise."""

    def __init__(self) -> None:
        self.activity = ""
        self._since = time.monotonic()
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._drawn = self._said = False

    def update(self, activity: str) -> None:
        now = time.monotonic()
        if activity != self.activity:
            self.activity, self._since, self._said = activity, now, False
        if self._live and activity:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            line = f"… {printable(activity)} ({format_duration(now - self._since)})"
            print(f"\r\033[2m{line[: width - 1]}\033[0m\033[K", end="", file=sys.stderr, flush=True)
            self._drawn = True
        elif activity and not self._said and now - self._since > WORTH_SAYING_S:
            self._said = True
            say(activity)

    def mute(self) -> None:
        """The log already says what is going on."""
        self._said = True

    def clear(self) -> None:
        if self._drawn:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        self._drawn = False


def print_log(
    read: Callable[[ReadLog], Chunk], task: str, follow: bool, attempt: int | None = None, copy: BinaryIO | None = None
) -> None:
    cursor, line, last_output, whole_line = Cursor(attempt or 1), ActivityLine(), time.monotonic(), True
    while True:
        quiet_s = time.monotonic() - last_output
        try:
            chunk = read(ReadLog(task, cursor, follow, line.activity, later_attempts=attempt is None, quiet_s=quiet_s))
        finally:
            line.clear()
        cursor = chunk.next
        if chunk.data or chunk.activity != line.activity:
            last_output = time.monotonic()
        if chunk.data:
            stream = sys.stdout if cursor.part is Part.TASK else sys.stderr
            for sink in filter(None, (stream.buffer, copy)):
                sink.write(chunk.data)
                sink.flush()
            whole_line = chunk.data.endswith(b"\n")
        elif chunk.done or not follow:
            return
        if follow and whole_line:
            line.update(chunk.activity)
        else:
            line.activity = chunk.activity
        if chunk.data:
            line.mute()


def follow_to_the_end(
    client: Client, tasks: Sequence[str], attempt: int | None = None, copy: BinaryIO | None = None
) -> int:
    """Shows each task's log in turn, and returns the exit code of the first that did not complete.

    Ctrl-C aborts them all, and a second one does not wait for their grace.
    """
    interrupts = 0

    def abort(*_: object) -> None:
        nonlocal interrupts
        interrupts += 1
        if interrupts > 2:
            sys.exit(EXIT_INTERRUPTED)
        words = "killing it" if interrupts > 1 else "aborting; press Ctrl-C again to kill it without its grace"
        # First, since the same Ctrl-C has ended a `tee` that was reading our output.
        Client(client.paths).call(Abort(tuple(tasks), grace_s=0 if interrupts > 1 else None))
        os.write(2, f"\ntask-agent: {words}\n".encode())

    signal.signal(signal.SIGINT, abort)
    code = 0
    for task in tasks:
        if len(tasks) > 1:
            say(f"task {task}")
        print_log(lambda request: client.call(request, timeout_s=None), task, True, attempt, copy)
        ended = client.call(ShowTask(task), timeout_s=None)
        _summarise(ended)
        if ended.state is not State.COMPLETED:
            code = code or (EXIT_INTERRUPTED if interrupts and ended.reason is Reason.ABORTED else ended.exit_code or 1)
    return code


def _summarise(task: TaskDetail) -> None:
    took = f" after {format_duration(task.ended_at - task.started_at)}" if task.started_at and task.ended_at else ""
    why = "" if task.state is State.COMPLETED else f" ({task.reason})" if task.attempts else f": {task.message}"
    say(f"task {task.id} {task.state}{took}{why}")
    if folder := task.outputs_in:
        names = ", ".join(os.path.relpath(path, folder) for path in task.outputs[:5])
        more = f" and {task.output_count - 5} more" if task.output_count > 5 else ""
        say(f"the files that it wrote are in {folder}: {names}{more}")
    elif task.started_at:
        say(f"it ran in place, in {task.workdir}" if task.in_place else "it wrote no files")
