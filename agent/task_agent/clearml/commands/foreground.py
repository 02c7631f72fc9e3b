"""Keeping a `daemon --queue` command running while its profile is served, as a terminal or a systemd unit expects."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from task_agent.cli.output import say
from task_agent.client import Client
from task_agent.client.daemon import ensure_daemon
from task_agent.dispatcher.profile_marks import abandon, changing_marks, remove_mark
from task_agent.model.errors import TaskAgentError, Unreachable
from task_agent.model.logs import Cursor
from task_agent.model.views import TaskView
from task_agent.node.paths import Paths

POLL_S = 1.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_START = "from task_agent.client.daemon import Paths, ensure_daemon; ensure_daemon(Paths.find())"


def in_systemd_unit() -> bool:
    return "INVOCATION_ID" in os.environ


def start_daemon_outside_unit(paths: Paths) -> None:
    """Start the daemon, in a systemd scope of its own if this process is in a unit.

    Stopping a unit kills everything in its cgroup, and other commands share the daemon.
    """
    if in_systemd_unit() and not paths.packaged:
        scope = ["systemd-run", "--scope", "--quiet", "--no-ask-password", "--description=task-agent"]
        scope += ["--user"] if os.getuid() else []
        environment = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}", **os.environ, **paths.environment()}
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*scope, sys.executable, "-Pc", _START], env=environment, capture_output=True, check=True)
            return
        say("the daemon starts inside this unit; unless that has KillMode=process, stopping it ends every task")
    ensure_daemon(paths)


def end_profile(paths: Paths, profile: str) -> None:
    """Remove a profile from the daemon. Its running tasks go on, and are reported."""
    with changing_marks(paths):
        abandon(paths, profile)
        with suppress(Unreachable):  # the next daemon finds the mark
            Client(paths, timeout_s=30).set_profile(profile, None)
            remove_mark(paths, profile)


def hold(mark: int, profile: str, queues: Sequence[str], detached: bool, show_logs: bool) -> NoReturn:
    """Replace this process with one that keeps the profile's mark locked. `mark` is the mark's descriptor.

    The new process runs only this module, and so needs half the memory.
    """
    if detached:  # a unit of Type=forking counts as failed unless a process stays in it
        if os.fork():
            os._exit(0)
        os.setsid()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nowhere, stream)
    os.set_inheritable(mark, True)
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until the new process can handle them
    os.execv(
        sys.executable, [sys.executable, "-Pm", __name__, str(mark), "logs" if show_logs else "", profile, *queues]
    )


def _run_until_stopped(paths: Paths, mark: int, show_logs: bool, profile: str, queues: Sequence[str]) -> None:
    """Print what the profile's tasks do, until a signal or a `--stop` ends it."""

    def stopped() -> bool:
        return os.fstat(mark).st_nlink == 0

    def pause() -> None:
        time.sleep(POLL_S)
        if stopped():
            raise KeyboardInterrupt

    def restart_daemon() -> None:
        pause()
        with suppress(Unreachable):  # a service is not ours to start, and comes back by itself
            start_daemon_outside_unit(paths)

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    printer = ProgressPrinter(Client(paths, restart_daemon, timeout_s=None), queues, show_logs)
    with suppress(KeyboardInterrupt):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        while True:
            pause()
            printer.update()
    if not stopped():
        end_profile(paths, profile)
    with suppress(OSError):  # the terminal may be gone
        say(f"the worker {profile} takes no more tasks; running ones go on, and `task-agent abort ID` ends one")


class ProgressPrinter:
    """Prints the problems of some queues, and when their tasks start and end."""

    def __init__(self, client: Client, queues: Sequence[str], show_logs: bool) -> None:
        self._client = client
        self._queues, self._show_logs = queues, show_logs
        self._problems = dict.fromkeys(queues, "")
        self._following: dict[str, Cursor] = {}
        self._began_at = time.time()
        self._printed_ends: set[tuple[str, float | None]] | None = None  # by task and time

    def update(self) -> None:
        for queue in self._client.status().queues:
            if self._problems.get(queue.name, queue.problem) != queue.problem:
                self._problems[queue.name] = queue.problem
                say(f"{queue.name}: {queue.problem or 'working again'}")
        tasks = {task.id: task for task in self._client.tasks(limit=100) if task.queue in self._queues}
        for id in self._following.keys() - tasks.keys():
            try:
                tasks[id] = self._client.show(id)
            except TaskAgentError:  # removed meanwhile
                del self._following[id]
        ends = {(task.id, task.ended_at) for task in tasks.values() if task.ended_at}
        if self._printed_ends is None:  # times are compared only this once, since the clock may be set back
            self._printed_ends = {end for end in ends if end[1] <= self._began_at}
        for task in tasks.values():
            if task.id in self._following or (task.name and (task.id, task.ended_at) not in self._printed_ends):
                self._report(task)
        self._printed_ends |= ends

    def _report(self, task: TaskView) -> None:
        if task.id not in self._following:
            say(f"task {task.id} ({task.name}) began on {task.worker}")
            self._following[task.id] = Cursor(task.attempts)
        if self._show_logs:
            for chunk in self._client.read_log(task.id, start=self._following[task.id]):
                self._following[task.id] = chunk.next
                click.echo(chunk.data, nl=False)
        if task.state.ended:
            say(f"task {task.id} {task.state} ({task.reason})")
            del self._following[task.id]


if __name__ == "__main__":
    try:
        _run_until_stopped(Paths.find(), int(sys.argv[1]), bool(sys.argv[2]), sys.argv[3], sys.argv[4:])
    except TaskAgentError as error:
        sys.exit(f"error: {error}")
