"""`daemon`."""

import os

import click

from task_agent.cli.output import say
from task_agent.host.paths import Paths
from task_agent.ipc.sockets import supervisor_pid
from task_agent.model.errors import TaskAgentError
from task_agent.supervisor.launch import start_detached, stop_daemon


@click.command()
@click.option("--detached", "-d", is_flag=True, help="Run in the background.")
@click.option("--stop", is_flag=True, help="Stop the daemon. Its tasks go on, and the next one adopts them.")
def daemon(detached: bool, stop: bool) -> None:
    """Run the supervisor, the dispatcher and the workers."""
    paths = Paths.find()
    if stop:
        if not stop_daemon(paths):
            raise TaskAgentError(f"no daemon is running on {paths.state}")
        say("the daemon has stopped; running tasks go on")
    elif detached and supervisor_pid(paths) is None:
        start_detached(paths, os.environ)
        say(f"the daemon is running (pid {supervisor_pid(paths)}); its log is {paths.state}/daemon.log")
    else:
        from task_agent.supervisor.main import run_supervisor

        run_supervisor(paths)  # which refuses to be a second one
