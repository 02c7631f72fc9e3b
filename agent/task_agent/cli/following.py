"""Printing a task's log as it grows: its own output to stdout, and agent messages to stderr."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from task_agent.cli.output import printable, say
from task_agent.client import Client
from task_agent.model.attempt import Reason, State
from task_agent.model.logs import Chunk, Part
from task_agent.model.units import format_duration
from task_agent.model.views import TaskDetail

EXIT_INTERRUPTED = 130
PRINT_ACTIVITY_AFTER_S = 0.9  # where there is no terminal


class ActivityLine:
    """Shows what a task is doing before its command runs: one live line on a terminal, and plain lines otherwise."""

    def __init__(self) -> None:
        self._activity = ""
        self._since = time.monotonic()
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._drawn = self._printed = False

    def update(self, activity: str) -> None:
        now = time.monotonic()
        if activity != self._activity:
            self._activity, self._since, self._printed = activity, now, False
        if self._live and activity:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            line = f"… {printable(activity)} ({format_duration(now - self._since)})"
            print(f"\r\033[2m{line[: width - 1]}\033[0m\033[K", end="", file=sys.stderr, flush=True)
            self._drawn = True
        elif activity and not self._printed and now - self._since > PRINT_ACTIVITY_AFTER_S:
            self._printed = True
            say(activity)

    def mute(self) -> None:
        """Print no plain line for the present activity, since the log already shows it."""
        self._printed = True

    def clear(self) -> None:
        if self._drawn:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        self._drawn = False


def print_log(chunks: Iterable[Chunk], show_activity: bool, copy: BinaryIO | None = None) -> None:
    """Print the chunks as they arrive, and write them to `copy` too."""
    line, at_line_start = ActivityLine(), True
    try:
        for chunk in chunks:
            line.clear()
            if chunk.data:
                stream = sys.stdout if chunk.next.part is Part.TASK else sys.stderr
                for sink in filter(None, (stream.buffer, copy)):
                    sink.write(chunk.data)
                    sink.flush()
                at_line_start = chunk.data.endswith(b"\n")
            if show_activity and at_line_start:
                line.update(chunk.activity)
            if chunk.data:
                line.mute()
    finally:
        line.clear()


def follow_to_the_end(
    client: Client, tasks: Sequence[str], attempt: int | None = None, copy: BinaryIO | None = None
) -> int:
    """Print each task's log in turn, and return the exit code of the first that did not complete, or else 0.

    Ctrl-C aborts them all, a second one kills them without their grace, and a third exits.
    """
    interrupts = 0

    def abort(*_: object) -> None:
        nonlocal interrupts
        interrupts += 1
        if interrupts > 2:
            sys.exit(EXIT_INTERRUPTED)
        message = "killing it" if interrupts > 1 else "aborting; press Ctrl-C again to kill it without its grace"
        # Before printing, since the same Ctrl-C has ended a `tee` that was reading our output.
        # On a client of its own, since the signal has interrupted a request of the other.
        Client(client.paths).abort(tasks, grace_s=0 if interrupts > 1 else None)
        os.write(2, f"\ntask-agent: {message}\n".encode())

    signal.signal(signal.SIGINT, abort)
    client.timeout_s = None  # tasks outlive a stopped daemon, and so does this
    code = 0
    for task in tasks:
        if len(tasks) > 1:
            say(f"task {task}")
        print_log(client.read_log(task, follow=True, attempt=attempt), show_activity=True, copy=copy)
        ended = client.show(task)
        _print_summary(ended)
        if code == 0 and ended.state is not State.COMPLETED:
            was_interrupted = interrupts and ended.reason is Reason.ABORTED
            code = EXIT_INTERRUPTED if was_interrupted else ended.exit_code or 1
    return code


def _print_summary(task: TaskDetail) -> None:
    took = f" after {format_duration(task.ended_at - task.started_at)}" if task.started_at and task.ended_at else ""
    why = ""
    if task.state is not State.COMPLETED:
        why = f" ({task.reason})" if task.attempts else f": {task.message}"
    say(f"task {task.id} {task.state}{took}{why}")
    if folder := task.outputs_in:
        names = ", ".join(os.path.relpath(path, folder) for path in task.outputs[:5])
        more = f" and {task.output_count - 5} more" if task.output_count > 5 else ""
        say(f"the files that it wrote are in {folder}: {names}{more}")
    elif task.started_at:
        say(f"it ran in place, in {task.workdir}" if task.in_place else "it wrote no files")
