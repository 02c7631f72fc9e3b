"""The `list` command: show the workers that a ClearML server knows, on every machine."""

import os

import click

from task_agent.clearml.commands.flags import config_flags
from task_agent.clearml.commands.parsing import CompatCommand
from task_agent.clearml.config.conf import read_conf
from task_agent.clearml.config.server import Server
from task_agent.clearml.config.translate import sdk_config
from task_agent.cli.output import json_option, print_json, print_table
from task_agent.config.tree import get


@click.command("list", cls=CompatCommand)
@config_flags
@json_option
def list_workers(config_file: str | None, as_json: bool) -> None:
    """List the ClearML server's workers."""
    from task_agent.clearml.source.api import ClearmlApi

    conf = read_conf(config_file, os.environ)
    api = ClearmlApi(Server.of(sdk_config(conf), conf.environment))
    workers = sorted(api.call("workers.get_all", last_seen=0)["workers"], key=lambda worker: worker["id"])
    if as_json:
        return print_json(workers)
    rows = [
        (
            worker["id"],
            get(worker, "ip", ""),
            ", ".join(queue.get("name") or queue["id"] for queue in get(worker, "queues", ())),
            f"{get(worker, 'task.id', '')} {get(worker, 'task.name', '')}".strip(),
            get(worker, "last_activity_time", "")[:19].replace("T", " "),
        )
        for worker in workers
    ]
    print_table(("WORKER", "ADDRESS", "QUEUES", "TASK", "LAST SEEN (UTC)"), rows)
