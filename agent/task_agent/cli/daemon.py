"""The `daemon` command: run or stop the daemon, or with clearml-agent's flags one of its profiles."""

import os
from typing import Any

import click

from task_agent.clearml.commands.daemon import handle_profile_flags, warn_if_server_is_not_served
from task_agent.clearml.commands.flags import daemon_flags, switch, words
from task_agent.clearml.commands.parsing import CompatCommand
from task_agent.cli.output import say
from task_agent.client.daemon import start_detached, stop_daemon_and_held_profiles
from task_agent.model.errors import TaskAgentError
from task_agent.node.paths import Paths
from task_agent.protocol.sockets import supervisor_pid


@click.command(cls=CompatCommand)
@switch("--detached", "-d", help="Run in the background.")
@words("--stop", metavar="[WORKER_ID...]", help="Stop the daemon, or the workers that ids or flags name. Tasks go on.")
@daemon_flags
@switch("--foreground", help="Print the output of the queues' tasks too.")
@switch("--status", help="Print the schedule, and whether this worker is running.")
def daemon(detached: bool, stop: list[str] | None, **flags: Any) -> None:
    """Run the supervisor, the dispatcher and the workers.

    With --queue or another of clearml-agent's flags, serve a ClearML server's queues. Each such command adds its
    queues to the one daemon, which it starts if need be, and the same command with --stop takes them away.
    """
    paths = Paths.find()
    if handle_profile_flags(flags, paths, detached, stop):
        return
    if stop is not None:
        _stop_all(paths)
    else:
        _start(paths, detached)


def _start(paths: Paths, detached: bool) -> None:
    warn_if_server_is_not_served(paths)
    if detached and supervisor_pid(paths) is None:
        for notice in start_detached(paths, os.environ):
            say(notice)
        say(f"the daemon is running (pid {supervisor_pid(paths)}); its log is {paths.state}/daemon.log")
    else:
        from task_agent.supervisor.main import run_supervisor

        run_supervisor(paths)  # which refuses to be a second one


def _stop_all(paths: Paths) -> None:
    if supervisor_pid(paths) is None:
        raise TaskAgentError(f"no daemon is running on {paths.state}")
    workers = stop_daemon_and_held_profiles(paths)
    say("the daemon has stopped; running tasks go on")
    for worker in workers:
        say(f"the worker {worker} returns with the daemon, unless you run: task-agent daemon --stop {worker}")
