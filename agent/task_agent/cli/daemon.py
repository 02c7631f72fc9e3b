"""`daemon`: the daemon itself, or with clearml-agent's flags one profile of it."""

import os
from typing import Any

import click

from task_agent.clearml.commands.flags import daemon_flags, switch, words
from task_agent.clearml.commands.parsing import CompatCommand
from task_agent.cli.output import say
from task_agent.client.daemon import require_daemon_control, start_detached, stop_daemon
from task_agent.dispatcher.profile_marks import abandon, live_marks
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.node.paths import Paths
from task_agent.protocol.sockets import supervisor_pid


@click.command(cls=CompatCommand)
@switch("--detached", "-d", help="Run in the background.")
@words("--stop", metavar="[WORKER_ID...]", help="Stop the daemon, or the workers that ids or flags name. Tasks go on.")
@daemon_flags
@switch("--foreground", help="Print the output of the queues' tasks too.")
@switch("--status", help="Print the schedule, and whether this worker is running.")
def daemon(detached: bool, stop: list[str] | None, foreground: bool, status: bool, **flags: Any) -> None:
    """Run the supervisor, the dispatcher and the workers.

    With --queue or another of clearml-agent's flags, serve a ClearML server's queues. Each such command adds its
    queues to the one daemon, which it starts if need be, and the same command with --stop takes them away.
    """
    paths = Paths.find()
    if flags["queue"] == []:
        raise InvalidSpec("--queue names no queue", "write --queue NAME")
    if stop or status or any(value or value == [] for value in flags.values()):
        from task_agent.clearml.commands import profiles

        if stop is not None:
            profiles.stop_profiles(flags, paths, stop)
        elif status:
            profiles.print_schedule(flags, paths)
        else:
            profiles.start_profile(flags, paths, detached, show_logs=foreground)
    elif stop is not None:
        _stop_all(paths)
    else:
        _start(paths, detached)


def _start(paths: Paths, detached: bool) -> None:
    from task_agent.clearml.config.conf import config_files
    from task_agent.config.loading import queue_files

    has_server = config_files(None, os.environ) or "CLEARML_API_HOST" in os.environ
    # clearml-agent would serve the server's default queue. Stored profiles return with the daemon, and serve theirs.
    if has_server and not queue_files(paths.config) and not live_marks(paths):
        say("this command serves only the local queue; to serve the ClearML server's, add --queue default")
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
    require_daemon_control(paths, "stop")
    marks = live_marks(paths)
    for mark in marks:
        if mark.held:  # or its command would start the daemon again
            abandon(paths, mark.profile)
    stop_daemon(paths)
    say("the daemon has stopped; running tasks go on")
    for worker in sorted({mark.worker for mark in marks if not mark.held}):
        say(f"the worker {worker} returns with the daemon, unless you run: task-agent daemon --stop {worker}")
