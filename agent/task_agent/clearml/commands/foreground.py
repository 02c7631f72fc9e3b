"""A command that stays for as long as its profile is served, as a terminal or a systemd unit expects."""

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

LOOK_EVERY_S = 1.0
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_START = "from task_agent.client.daemon import Paths, ensure_daemon; ensure_daemon(Paths.find())"


def in_systemd_unit() -> bool:
    return "INVOCATION_ID" in os.environ


def start_daemon_outside_unit(paths: Paths) -> None:
    """Stopping a unit kills all in its cgroup, so the daemon, which others share, gets a scope of its own if it can."""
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
    """Its running tasks go on, and are reported."""
    with changing_marks(paths):
        abandon(paths, profile)
        with suppress(Unreachable):  # the next daemon finds the mark
            Client(paths, timeout_s=30).set_profile(profile, None)
            remove_mark(paths, profile)


def hold(mark: int, profile: str, queues: Sequence[str], detached: bool, show_logs: bool) -> NoReturn:
    """Becomes this module, which sheds all that read the command line: half of the memory. `mark` is a descriptor."""
    if detached:  # a unit of Type=forking counts as failed unless a process stays in it
        if os.fork():
            os._exit(0)
        os.setsid()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nowhere, stream)
    os.set_inheritable(mark, True)
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)  # until the new process can handle them
    os.execv(sys.executable, [sys.executable, "-Pm", __name__, str(mark), "logs" * show_logs, profile, *queues])


def _stay(paths: Paths, mark: int, show_logs: bool, profile: str, queues: Sequence[str]) -> None:
    """Says what the profile's tasks do, until a signal or a `--stop` ends it."""

    def stopped() -> bool:
        return os.fstat(mark).st_nlink == 0

    def rest() -> None:
        time.sleep(LOOK_EVERY_S)
        if stopped():
            raise KeyboardInterrupt

    def absent() -> None:
        rest()
        with suppress(Unreachable):  # a service is not ours to start, and comes back by itself
            start_daemon_outside_unit(paths)

    for number in _ENDING:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    commentary = ProgressPrinter(Client(paths, absent, timeout_s=None), queues, show_logs)
    with suppress(KeyboardInterrupt):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
        while True:
            rest()
            commentary.update()
    if not stopped():
        end_profile(paths, profile)
    with suppress(OSError):  # the terminal may be gone
        say(f"the worker {profile} takes no more tasks; running ones go on, and `task-agent abort ID` ends one")


class ProgressPrinter:
    """Says what holds some queues up, and when their tasks start and end."""

    def __init__(self, client: Client, queues: Sequence[str], show_logs: bool) -> None:
        self._client = client
        self._queues, self._show_logs = queues, show_logs
        self._problems = dict.fromkeys(queues, "")
        self._following: dict[str, Cursor] = {}
        self._began_at = time.time()
        self._told: set[tuple[str, float | None]] | None = None  # the ends that are no news, by task and time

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
        if self._told is None:  # times are compared only this once, since the clock may be set back
            self._told = {end for end in ends if end[1] <= self._began_at}
        for task in tasks.values():
            if task.id in self._following or (task.name and (task.id, task.ended_at) not in self._told):
                self._report(task)
        self._told |= ends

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
        _stay(Paths.find(), int(sys.argv[1]), bool(sys.argv[2]), sys.argv[3], sys.argv[4:])
    except TaskAgentError as error:
        sys.exit(f"error: {error}")
