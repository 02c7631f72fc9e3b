"""Commands that change what a running daemon does."""

import click

from task_agent.cli.output import say
from task_agent.host.paths import Paths
from task_agent.ipc.client import Client
from task_agent.model.messages import Drain, Reload


@click.command()
def reload() -> None:
    """Apply the configuration files. Running tasks are not touched, and a bad file changes nothing."""
    Client(Paths.find()).call(Reload())
    say("reloaded")


@click.command()
@click.option("--wait", is_flag=True, help="Return once no task is running.")
@click.option("--interrupt", is_flag=True, help="For a shutdown: stop running tasks too, as interrupted, and wait.")
def drain(wait: bool, interrupt: bool) -> None:
    """Start no more tasks until `resume`. Those that run go on."""
    if interrupt:
        from task_agent.supervisor.launch import interrupt_tasks

        interrupt_tasks(Paths.find())
    else:
        Client(Paths.find()).call(Drain(draining=True, wait=wait), timeout_s=None)
    say("drained; `task-agent resume` starts tasks again")


@click.command()
def resume() -> None:
    """Start tasks again after `drain`."""
    Client(Paths.find()).call(Drain(draining=False))
    say("resumed")
